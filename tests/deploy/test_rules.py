"""Each rule under `promtool test rules`, on simulated series a minute apart."""

import subprocess
import sys
from pathlib import Path

import yaml

from tests.labs.support import require

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = DEPLOY / "prometheus/rules.yaml"


def gpu(name, index=0, more="", host="Hostname"):
    return f'DCGM_{name}{{{host}="n1",gpu="{index}",UUID="GPU-{index}",instance="ip:9400",{more}}}'


def mig(name, number, profile, more=""):
    return gpu(name, more=f'GPU_I_ID="{number}",GPU_I_PROFILE="{profile}",{more}')


XID, COUNT = gpu("FI_DEV_XID_ERRORS"), gpu("EXP_XID_ERRORS_COUNT", more='xid="48"')
ECC, REMAP = gpu("FI_DEV_ECC_DBE_VOL_TOTAL"), gpu("FI_DEV_ROW_REMAP_FAILURE")
REASONS, NEW_REASONS = gpu("FI_DEV_CLOCK_THROTTLE_REASONS"), gpu("FI_DEV_CLOCKS_EVENT_REASONS")
FIRST, SECOND = gpu("FI_DEV_FB_USED"), gpu("FI_DEV_FB_USED", 1)
EXPORTER, SERVER = 'up{job="nvidia-dcgm-exporter"}', 'up{job="gputally"}'
COLLECTED = 'gputally_collected_timestamp_seconds{cluster="alpha"}'

# For each alert: inputs on which it fires once at minute 40, and inputs on which it does not.
ALERTS = {
    "GpuCriticalXid": (
        [{XID: "0x30 79x10"}, {XID: "45x40", COUNT: "1x5"}, {XID: "48x40", COUNT: "1x40"}],
        [{XID: "13x40"}, {XID: "0x40", COUNT: "0x40"}, {XID: "179x40"}],
    ),
    "GpuUncorrectedEcc": ([{ECC: "0x30 2x10"}], [{ECC: "0x40"}, {ECC: "9223372036854775792x40"}]),
    "GpuRowRemapFailed": ([{REMAP: "1x40"}], [{REMAP: "0x40"}]),
    "GpuSlowdown": (
        [{REASONS: f"{0x8}x40"}, {REASONS: f"{0x24}x40"}, {NEW_REASONS: f"{0x80}x40"}],
        [{REASONS: f"{0x117}x40"}, {REASONS: f"0x35 {0x40}x5"}],
    ),
    "GpuMissing": (
        [{FIRST: "1x40", SECOND: "1x15"}],
        [
            {FIRST: "1x40", SECOND: "1x40"},
            {mig("FI_DEV_FB_USED", 1, "3g.40gb"): "1x40", mig("FI_DEV_FB_USED", 2, "3g.40gb"): "1"},
        ],
    ),
    "GpuExporterDown": (
        [{EXPORTER: "1x20 0x20"}],
        [{EXPORTER: "1x36 0x4"}, {'up{job="node"}': "0x40"}],
    ),
    "GputallyCollectorStale": (
        [{COLLECTED: "0x40", COLLECTED.replace("alpha", "beta"): "0+60x40"}],
        [{COLLECTED: "-300+60x40"}],
    ),
    "GputallyDown": (
        [{SERVER: "0x40"}, {'gputally_report_up{report="nodes"}': "0x40"}],
        [{SERVER: "1x40"}],
    ),
}
ENGINE = "FI_PROF_GR_ENGINE_ACTIVE"
RECORDS = [
    ("card:gpu_utilization:ratio", {gpu("FI_DEV_GPU_UTIL"): 50, gpu(ENGINE): 0.1}, 0.5),
    ("card:gpu_utilization:ratio", {gpu("FI_DEV_GPU_UTIL_RATIO", host="hostname"): 0.5}, 0.5),
    (
        "card:gpu_utilization:ratio",
        {mig(ENGINE, 1, "3g.40gb"): 1, mig(ENGINE, 2, "1g.10gb"): 0.5},
        0.5,
    ),
    ("card:gpu_utilization:ratio", {mig(ENGINE, 1, "2g.12gb", 'modelName="NVIDIA A30"'): 1}, 0.5),
    ("card:gpu_memory_used:bytes", {FIRST: 2, gpu("FI_DEV_FB_USED_BYTES"): 2**21}, 2**21),
    ("card:gpu_power:watts", {mig("FI_DEV_POWER_USAGE", n, "3g.40gb"): 200 for n in (1, 2)}, 200),
    ("card:gpu_temperature:celsius", {gpu("FI_DEV_GPU_TEMP"): 60}, 60),
    ("card:gpu_temperature:celsius", {gpu("FI_DEV_GPU_TEMP"): 2147483632}, None),
    ("host:gpu_cards:count", {FIRST: 1, SECOND: 1, gpu("FI_DEV_FB_USED", 1, 'hpc_job="7"'): 1}, 2),
]


def case(inputs, expression, minute, expected):
    samples = [] if expected is None else [{"labels": "{}", "value": expected}]
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": str(text)} for name, text in inputs.items()],
        "promql_expr_test": [
            {"expr": f"sum({expression})", "eval_time": f"{minute}m", "exp_samples": samples}
        ],
    }


def test_each_alert_fires_and_keeps_quiet_and_each_record_is_right(tmp_path):
    require("promtool")
    rules = [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]
    names = {rule.get("alert") or rule["record"] for rule in rules}
    assert names == {*ALERTS, *(name for name, *_ in RECORDS)}
    cases = [case(inputs, f'{name}{{host="n1"}}', 1, value) for name, inputs, value in RECORDS]
    for name, (firing, quiet) in ALERTS.items():
        alerts = f'ALERTS{{alertname="{name}",alertstate="firing"}}'
        cases += [case(inputs, alerts, 40, 1) for inputs in firing]
        cases += [case(inputs, alerts, 40, None) for inputs in quiet]
    file = tmp_path / "cases.yaml"
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "1m", "tests": cases}
    file.write_text(yaml.safe_dump(suite))
    subprocess.run(["promtool", "test", "rules", file], check=True)


def test_the_generated_files_are_up_to_date():
    subprocess.run([sys.executable, DEPLOY / "monitoring/generate.py", "--check"], check=True)
