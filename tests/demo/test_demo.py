"""One run of the real command, and then each planted story, as the reports find it."""

import io
import json
import os
import re
import subprocess
import sys
import time
from contextlib import redirect_stdout

import httpx
import pytest

from gputally.cli.main import run
from gputally.demo import stories
from gputally.demo.fleet import simulate
from gputally.demo.habits import OWNERS
from gputally.demo.kubernetes import pod_name
from tests.demo.conftest import NOW

# The command as `make demo` runs it, but on the store that the run above has filled.
SERVING = """
from gputally.cli import demo_site
demo_site.build_site = lambda *_, **__: "demo.db.d/config.yaml"
demo_site.add_facts = lambda *_: None
from gputally.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def planted(in_utc):
    return simulate(NOW).planted


@pytest.fixture(scope="module")
def in_utc():

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("GPUTALLY_")]:
            patch.delenv(name)
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture(scope="module")
def tables(demo, in_utc):
    """`tables("free")` is that report's rows, by table."""
    known = {}

    def ask(words):
        if words not in known:
            with redirect_stdout(io.StringIO()) as out:
                status = run([*words.split(), "--config", str(demo.config), "-o", "json"])
            report = json.loads(out.getvalue())
            assert (status, report["problems"], report["simulated"]) == (0, [], True)
            known[words] = {name: table["rows"] for name, table in report["tables"].items()}
        return known[words]

    return ask


def only(rows, **wanted):
    (row,) = [row for row in rows if wanted.items() <= row.items()]
    return row


def test_each_printed_report_says_that_it_is_simulated(demo):
    reports = demo.stdout.split("\n$ gputally ")[1:]
    assert {"free", "job", "alerts"} <= {report.split()[0] for report in reports}
    assert all("SIMULATED" in report for report in reports)


def test_busy_jobs_that_are_not_efficient(tables):
    report = tables("workloads")
    ranked = {(row["name"], row["activity"]) for row in report["gains"]}
    assert {("protein-lm", "communication"), ("vla-train", "input")} <= ranked
    assert len(report["activities"]) == 5
    assert not {"cfd-solve", "md-replica", "chat-llm"} & {name for name, _ in ranked}


def test_it_leaves_only_the_store_and_its_folder(demo):
    left = {path.name for path in demo.home.iterdir()} - {"demo.db-wal", "demo.db-shm"}
    assert left == {".config", ".kube", "bin", "demo.db", "demo.db.d"}


def test_it_serves_without_sign_in_and_says_on_each_page_that_it_is_simulated(demo, planted):
    hoarder = planted[stories.HOARDER].slurm_id
    with subprocess.Popen(
        [sys.executable, "-c", SERVING, "demo", "--port", "0"],
        env={"HOME": str(demo.home), "TZ": "UTC"},
        cwd=demo.home,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
            paths = ("", "free", "mine", f"job?id={hoarder}", "card?card=a07/2", "audit", "nope")
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                pages = {path: client.get(path) for path in paths}
        finally:
            server.terminate()
    assert server.returncode == 0
    assert [each.status_code for each in pages.values()] == [200] * 6 + [404]
    assert all("Simulated data" in each.text for each in pages.values())
    assert hoarder in pages["mine"].text
    assert "XID 48" in pages["card?card=a07/2"].text


def test_nobody_can_be_mailed(demo, ask):
    outcome = ask("alerts", "critical-gpu-health", "--send", "--since=1h", "--config", demo.config)
    assert outcome.status == 2
    assert "simulated" in outcome.stderr


def test_the_fleet_has_every_way_of_sharing_and_kind_of_work(tables):
    workloads = tables("workloads --since 12h")["workloads"]
    assert {row["sharing"] for row in workloads} == set(
        "none mig time-slicing fraction vgpu".split()
    )
    kinds = "job array Job PyTorchJob Deployment InferenceService Notebook Pod".split()
    assert {row["kind"] for row in workloads} == set(kinds)
    assert sum(row["gpus"] for row in tables("nodes")["groups"]) == pytest.approx(216)


def test_the_queue(tables, planted):
    waiting = {row["name"].rstrip("-0123456789") for row in tables("workloads")["waiting"]}
    assert {"moe-train", "hparam-sweep", "reward-model"} <= waiting
    reasons = {row["reason"].partition(":")[0] for row in tables("workloads")["waiting"]}
    assert {
        "QOSMaxGRESPerUser",
        "Dependency",
        "JobHeldUser",
        "Queued",
        "SchedulingGated",
    } <= reasons
    assert all(row["runs"] and row["waiting"] for row in tables("waits")["causes"])
    ours, plain = tables("waits")["accuracy"]
    assert ours["error_mean_seconds"] < plain["error_mean_seconds"]


def test_stranded_and_drained_cards(tables):
    nodes = tables("free")["nodes"]
    assert only(nodes, node="a11")["stranded"] == 3
    drained = only(nodes, node="a07")
    assert drained["unavailable"] == 4
    assert "Xid 48" in drained["reason"]


def test_the_hoarder_and_the_forgotten_notebook(tables, planted):
    findings = tables("alerts idle-interactive-job gpu-memory-without-compute --since 1d")[
        "findings"
    ]
    hoarder = only(findings, id=planted[stories.HOARDER].slurm_id)
    assert (hoarder["rule"], hoarder["gpu_hours"]) == (
        "idle-interactive-job",
        pytest.approx(4 * 63),
    )
    assert "search/scratch-0" in {row["id"] for row in findings}
    assert any(row["id"].startswith("assistant/chat-llm-staging") for row in findings)


def test_the_hung_job_and_its_look_alikes(tables, planted):
    finding = only(tables("alerts hung-job")["findings"])
    assert (finding["id"], finding["stopped_card"]) == (planted[stories.HUNG].slurm_id, "h02/3")
    assert "XID 31" in finding["fault"]
    rows = tables("ledger --by workload --since 30d")["ledger"]
    hung = sorted(row["hung_hours"] for row in rows if row["hung_hours"])
    assert hung == pytest.approx([16 * 70 / 60, 15 * 3.4], rel=0.05)


def test_the_oversized_job(tables, planted):
    job = planted[stories.OVERSIZED].slurm_id
    row = only(tables(f"job {job}")["job"])
    assert row["gpu_hours"] == pytest.approx(31)
    assert row["util_pct"] == pytest.approx(13, abs=0.5)
    assert row["mem_peak_gib"] == pytest.approx(4.8, abs=0.05)
    assert only(tables("alerts gpu-model-too-powerful --since 2d")["findings"], id=job)


def test_the_faults_and_no_others(tables, planted):
    findings = tables("health --since 3d")["findings"]
    assert {(row["node"], row["index"], row["check"], row["severity"]) for row in findings} == {
        ("a07", 2, "xid", "critical"),
        ("a07", 2, "ecc", "critical"),
        ("a07", 2, "row-remap", "critical"),
        ("a07", 2, "ecc", "info"),
        ("train-02", 5, "temperature", "warning"),
        ("train-02", 5, "thermal-slowdown", "warning"),
        ("train-02", 5, "slow-clock", "warning"),
        ("l02", 0, "xid", "info"),
        ("h02", 3, "xid", "info"),
        *((name, None, "stopped-reporting", "warning") for name in ("v04", "h01", "h02")),
    }
    victim = planted[stories.VICTIM].slurm_id
    assert [each["id"] for each in only(findings, node="a07", check="xid")["holders"]] == [victim]
    assert [row["id"] for row in tables("ledger")["faults"]] == [victim]
    hot = pod_name(planted[stories.HEATED], 1)
    assert only(only(findings, check="slow-clock")["holders"])["id"] == f"{hot.namespace}/{hot.pod}"


def test_the_bad_node_and_no_other(tables):
    for window, failures in (("7d", 6), ("30d", 7)):
        nodes = tables(f"reliability --since {window}")["nodes"]
        assert [(r["node"], r["failures"]) for r in nodes if r["suspect"]] == [("a09", failures)]
    lost_hours = only(tables("ledger")["faults"])["lost_hours"]
    assert only(nodes, node="a07")["lost_hours"] == pytest.approx(lost_hours)


def test_an_exporter_outage_is_unmeasured_and_never_idle(tables, planted):
    job = planted[stories.UNMEASURED].slurm_id
    assert only(tables(f"job {job}")["job"])["util_pct"] is None
    # For eleven hours, two nodes of eight cards each.
    window = f"--since {NOW - 84 * 3600} --until {NOW - 70 * 3600}"
    large = only(tables(f"ledger --by pool {window}")["ledger"], key="large")
    assert large["unmeasured_hours"] == pytest.approx(16 * 11, rel=0.08)


def test_the_ledger_has_the_whole_month_at_the_configured_prices(tables):
    rows = tables("ledger --by pool --since 30d")["ledger"]
    assert sum(row["capacity_hours"] for row in rows) == pytest.approx(216 * 30 * 24)
    large = only(rows, key="large")
    assert large["unavailable_hours"] == pytest.approx(48 * 9)
    assert large["cost"] == pytest.approx(2.60 * large["held_hours"])


def test_each_workloads_own_advice_is_that_of_the_list(tables):
    same = ("target", "slowdown", "saved_gpu_hours", "saved_cost", "change")
    for row in tables("rightsize")["advice"][:8]:
        own = tables(f"rightsize {row['id']}")["advice"]
        listed = pytest.approx({name: row[name] for name in same})
        assert listed in [{name: each[name] for name in same} for each in own]
        assert row["change"] in [each["change"] for each in tables(f"job {row['id']}")["advice"]]


def test_a_saturated_a_quiet_and_an_abandoned_server(tables):
    advice = {row["id"]: row["action"] for row in tables("rightsize")["advice"]}
    rows = tables("inference")["servers"]
    assert {row["id"].split("/")[2]: (row["status"], advice[row["id"]]) for row in rows} == {
        "chat-llm": ("saturated", "autoscaler"),
        "guardrail": ("oversized", "fewer replicas"),
        "chat-llm-staging": ("no requests", "scale to zero"),
    }


def test_rightsize(tables):
    report = tables("rightsize")

    def advice(name):
        return [row for row in report["advice"] if row["owner"] == OWNERS[name]]

    assert "1g.10gb" in only(advice("climate/lstm-forecast"))["target"]
    assert "fewer GPUs" in only(advice("climate/ensemble-train"))["action"]
    assert only(advice("chemistry/dft-relax"))["target"] == "no GPU"
    assert only(report["advice"], id="search/Deployment/embedder")["saved_cost"] > 0
    assert (
        "reserves" in only(report["not_advised"], owner=OWNERS["physics/jax-inference"])["reason"]
    )
    measured = only(advice("genomics/motif-scan"), current="a100")
    assert measured["slowdown"] == pytest.approx(4.1 / 3, rel=0.08)


def test_mig_plan(tables):
    plan = tables("mig-plan --cluster campus --time-limit 120")["plan"]
    a100 = only(row for row in plan if "A100" in row["model"])
    assert a100["partitioned"] > a100["partitioned_now"] == 8


def test_backtest(tables, planted):
    slow, never = (planted[each].slurm_id for each in (stories.SLOW_STARTER, stories.NEVER_STARTER))
    report = tables("backtest cancel-zero-gpu-jobs --set sliding_cancel_minutes=60,120 --since 36h")
    stopped = {
        (row["setting"][-3:], row["id"]) for row in report["actions"] if row["action"] == "stop"
    }
    assert {("=60", slow), ("=60", never), ("120", never)} <= stopped
    assert ("120", slow) not in stopped
    assert slow in {row["id"] for row in report["worked_later"]}


def test_impact(tables):
    rule = only(tables("impact low-gpu-efficiency")["rules"])
    # Ten of the twelve gain 38 points.
    assert rule["effect_low_pct"] < -38 * 10 / 12 < rule["effect_high_pct"] < 0
