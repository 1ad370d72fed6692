import csv
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gputally.sources.telemetry.exporters.dcgm import EXPORTER as DCGM
from tests.labs.support import require

DEPLOY = Path(__file__).parents[2] / "deploy"
SERVICES = sorted(DEPLOY.glob("systemd/*.service"))


def test_systemd_finds_no_fault_and_little_exposure(tmp_path):
    require("systemd-analyze")
    for unit in DEPLOY.glob("systemd/*"):
        text = unit.read_text().replace("/opt/gputally/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", *tmp_path.iterdir()]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    rate = ["systemd-analyze", "security", "--offline=yes", "--threshold=20"]  # 2.0 out of 10.
    done = subprocess.run([*rate, *tmp_path.glob("*.service")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_cron_runs_what_the_units_run():
    crontab = (DEPLOY / "slurm/crontab").read_text()
    for unit in SERVICES:
        for line in unit.read_text().splitlines():
            key, _, value = line.partition("=")
            if key in ("Environment", "ExecStart"):
                assert value.removeprefix("/opt/gputally/bin/") in crontab


@pytest.mark.parametrize("unit", SERVICES, ids=lambda unit: unit.stem)
def test_a_wrong_config_stops_each_unit_and_names_the_key(unit, ask):
    (command,) = [line for line in unit.read_text().splitlines() if line.startswith("ExecStart=")]
    config = (DEPLOY / "slurm/config.yaml").read_text() + "promethues: x\n"
    outcome = ask(*shlex.split(command)[1:], config=config)
    assert outcome.status == 2
    assert "promethues" in outcome.stderr


def test_every_recommended_counter_is_one_that_is_read():
    lines = (DEPLOY / "prometheus/dcgm-counters.csv").read_text().splitlines()
    rows = csv.reader((each for each in lines if each[:1] not in "#"), skipinitialspace=True)
    names = [name for name, kind, _help in rows if kind != "label"]
    assert len(names) > 30
    assert set(names) <= set(DCGM.metrics)


def test_promtool_takes_the_scrape_config(tmp_path):
    require("promtool")
    shutil.copytree(DEPLOY / "prometheus", tmp_path, dirs_exist_ok=True)
    (tmp_path / "gputally.token").write_text("gt_example")
    subprocess.run(["promtool", "check", "config", tmp_path / "prometheus.yml"], check=True)
