"""`setup` and its two guides, on the labs. Nothing is installed outside the test's own folder."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from tests import slurm_text
from tests.labs import kube as objects
from tests.labs.prometheus import Prometheus, card, series
from tests.labs.support import require
from tests.manual import ROOT
from tests.transcripts import replayed

PROGRAM = Path(sys.executable).with_name("gputally")
# The Slurm lab's physical cards.
FLEET = {"a01": 4, "a02": 4, "a03": 4, "h01": 8, "mig01": 2, "shard01": 2, "plain01": 2}
INSTALL = ("setup", "--install", "--root", "site", "-o", "json")


def follow(name, output_of, pytestconfig):
    page = ROOT / f"docs/guides/{name}.md"
    current = replayed(page.read_text(), output_of)
    if pytestconfig.getoption("--update-golden"):
        page.write_text(current)
    assert page.read_text() == current, f"{name}: see --update-golden"


def simulate(server, fleet, holders):
    """Cards whose samples began five minutes ago, and go on for longer than a test."""
    start, scraped = time.time() - 300, {"job": "dcgm", "instance": "gpu01:9400"}
    readings = {"GPU_UTIL": 50, "FB_USED": 1000, "FB_FREE": 80000}
    server.load([series("up", scraped, start, [1] * 60)])
    server.load(
        series(f"DCGM_FI_DEV_{name}", labels | scraped, start, [value] * 60)
        for node, count in fleet.items()
        for labels in (card(node, n, **holders.get((node, n), {})) for n in range(count))
        for name, value in readings.items()
    )


def statuses(outcome):
    return {Path(row["path"]).name: row["status"] for row in outcome.rows("files")}


def steps(outcome):
    return "\n".join(row["text"] for row in outcome.rows("steps"))


@pytest.mark.every_slurm
def test_the_slurm_guide(slurm, gputally, prometheus, tmp_path, pytestconfig):
    require("systemctl")
    env = slurm.env | {"COLUMNS": "80"}
    installed = {"GPUTALLY_CONFIG": str(tmp_path / "site/etc/gputally/config.yaml")}

    def output_of(line):
        words = shlex.split(line.replace("http://prometheus:9090", prometheus.url))[1:]
        if words[0] == "setup":
            return gputally(*words, "--root", "site", env=env).stdout
        job = slurm.start_job("games", "-w a01 --gres=gpu:1")
        try:
            simulate(prometheus, FLEET, {("a01", 0): {"hpc_job": job}})
            done = gputally(*words, env=env | installed)
            again = gputally(*INSTALL, env=env | installed)
        finally:
            slurm.end_job(job)
        assert (done.status, again.status) == (0, 0), done.stdout
        assert set(statuses(again).values()) == {"same"}
        assert "slurm.conf, set" not in steps(again)  # doctor shows that it is done.
        return done.stdout

    follow("set-up-slurm", output_of, pytestconfig)


def test_the_files_work_where_they_are_put(slurm, gputally, tmp_path):
    require("systemd-analyze", "promtool")
    slurm_path = tmp_path / "slurm 100%"
    slurm_path.mkdir()
    for name in ("scontrol", "squeue", "sacct", "sacctmgr"):
        (slurm_path / name).symlink_to(slurm.shell(f"command -v {name}").strip())
    env = slurm.env | {"GPUTALLY_SLURM_PATH": str(slurm_path)}
    assert gputally(*INSTALL, env=env, prefix=["sh", "-c", 'umask 077; exec "$@"', "-"]).status == 0
    etc = tmp_path / "site/etc"
    modes = {path.name: path.stat().st_mode & 0o777 for path in etc.rglob("*")}
    assert [modes[name] for name in ("gputally", "config.yaml", "job-mapping")] == [
        *(0o755, 0o644, 0o755)
    ]
    units = list(etc.glob("systemd/system/*"))
    assert len(units) == 6
    assert not any(each.is_symlink() or each.is_dir() for each in units)  # None is enabled.
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", *units]
    assert subprocess.run(verify, capture_output=True, text=True).stderr == ""
    (etc / "gputally/gputally.token").write_text("gt_example")
    subprocess.run(["promtool", "check", "config", etc / "gputally/prometheus.yml"], check=True)
    assert "gputally-epilog 0700 root" in (etc / "tmpfiles.d/gputally.conf").read_text()
    said = slurm.shell(f". {etc}/gputally/hooks.conf; command -v sacct; echo $GPUTALLY")
    assert said.splitlines() == [f"{slurm_path}/sacct", str(PROGRAM)]

    # The collector, with nothing but what its unit gives it.
    unit = (etc / "systemd/system/gputally-collect.service").read_text()
    for folder in ("/etc/gputally", "/var/lib/gputally"):
        unit = unit.replace(folder, f"{tmp_path}/site{folder}")
    lines = [line.split("=", 1) for line in unit.splitlines() if "=" in line]
    variables = dict(value.split("=", 1) for key, value in lines if key == "Environment")
    command = [*shlex.split(dict(lines)["ExecStart"]), "--once", "--since", "10m"]
    variables |= {"PATH": "/nowhere", "HOME": str(tmp_path)}
    subprocess.run(command, env=variables, check=True, capture_output=True)
    free = gputally("free", "--store", variables["GPUTALLY_STORE"], "-o", "json")
    assert {row["node"] for row in free.rows("nodes")} == set(FLEET)


def test_without_the_flag_they_are_only_shown(ask, tmp_path):
    shown = ask("setup", "--root", "site", saved=[slurm_text.node()], output=None)
    assert "==> site/etc/gputally/config.yaml <==\n# Written by `gputally setup`" in shown.stdout
    assert "Nothing was written. --install writes 9 files." in shown.stdout
    assert not (tmp_path / "site").exists()


def test_nothing_is_overwritten_and_nothing_acts(ask, tmp_path):
    own = tmp_path / "site/etc/gputally"
    own.mkdir(parents=True)
    (own / "hooks.conf").write_text("GPU_NAMES=0\n")
    (own / "job-mapping").symlink_to(tmp_path / "missing")
    done = ask(*INSTALL, saved=[slurm_text.node("g7")], output=None)
    assert [name for name, status in statuses(done).items() if status != "written"] == [
        *("job-mapping", "hooks.conf")
    ]
    assert (own / "hooks.conf").read_text() == "GPU_NAMES=0\n"
    assert not (tmp_path / "missing").exists()
    assert '["g7:9400"]' in (own / "prometheus.yml").read_text()
    assert ask("config", "check", own / "config.yaml").status == 0
    config = yaml.safe_load((own / "config.yaml").read_text())
    assert ("sender" in config, config["cancel-zero-gpu-jobs"]["enabled"]) == (False, False)
    # There is no systemctl on this PATH.
    crontab = (tmp_path / "site/etc/cron.d/gputally").read_text().splitlines()
    active = " ".join(line for line in crontab if not line.startswith("#"))
    assert ("gputally collect" in active, "alerts" in active) == (True, False)


def test_the_services_steps(ask, tmp_path, monkeypatch):
    """Their Python is out of the units' sight, though the program that links to it is not."""
    (tmp_path / "python").symlink_to("/root/.pyenv/bin/python3")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(shutil, "which", lambda name, **_: f"/usr/bin/{name}")
    left = steps(ask(*INSTALL, saved=[slurm_text.node()], output=None))
    assert "cannot see /root/.pyenv/bin/python3." in left
    # Without a token, the server would print an administrator's link into the journal.
    order = [left.index(f"{each} --admin") for each in ("admin", "prometheus")]
    assert max(order) < left.index("systemctl enable")


def test_a_secret_in_the_url_is_not_written(ask, tmp_path, exporter):
    url = exporter.base.replace("//", "//ann:s3cret@")
    done = ask(*INSTALL, "--prometheus", url, saved=[slurm_text.node()], output=None)
    assert "s3cret" not in done.stdout
    assert "GPUTALLY_PROMETHEUS in secrets.env" in steps(done)


def test_failures_name_their_remedy(ask, tmp_path):
    assert "No scheduler was found" in ask(*INSTALL, output=None).stderr
    (tmp_path / "site").mkdir()
    (tmp_path / "site/etc").write_text("")
    done = ask(*INSTALL, saved=[slurm_text.node()], output=None)
    assert (done.status, "Cannot write site/etc/gputally/config.yaml" in done.stderr) == (1, True)


def test_hooks_that_a_site_has_are_not_replaced(slurm, gputally):
    conf = Path(slurm.env["SLURM_CONF"])
    before = conf.read_text()
    try:
        conf.write_text(f"{before}Prolog=/bin/true\nPrivateData=jobs\n")
        slurm.shell("scontrol reconfigure")
        left = steps(gputally("setup", "--root", "site", "-o", "json", env=slurm.env))
    finally:
        conf.write_text(before)
        slurm.shell("scontrol reconfigure")
    assert "Call /etc/gputally/job-mapping from your Prolog, /bin/true." in left
    assert ("`Prolog=" in left, "`Epilog=" in left) == (False, True)
    assert "adminlevel=operator" in left


def test_the_kubernetes_guide(own_address, kube, gputally, tmp_path, pytestconfig):
    require("helm", path=objects.PROGRAMS)
    env = {"KUBECONFIG": str(kube.kubeconfig), "COLUMNS": "80", "HOME": str(tmp_path)}
    values = tmp_path / "gputally-lab.yaml"

    def output_of(line):
        done = gputally(*shlex.split(line)[1:], env=env)
        assert done.status == 0, done.stdout + done.stderr
        return done.stdout.replace(kube.url, "https://api.example.org")

    def helm(*words):
        path = {"PATH": f"{objects.PROGRAMS}:{os.defpath}"}
        return subprocess.check_output(["helm", *words], env=env | path, cwd=tmp_path, text=True)

    def installed_config():
        """By the printed command, which the API server checks and does not carry out."""
        left = steps(gputally("setup", "-o", "json", env=env))
        # Helm's --set would make a number of this tag, which the chart refuses.
        words = shlex.split(left.rpartition("`helm ")[2].strip("`").replace("=TAG", "=20260601"))
        words[2] = ROOT / words[2]
        release = yaml.safe_load(helm(*words, "--dry-run=server", "-o", "yaml"))
        made = {each["kind"]: each for each in yaml.safe_load_all(release["manifest"]) if each}
        assert "CronJob" not in made
        (tmp_path / "pod.yaml").write_text(made["ConfigMap"]["data"]["config.yaml"])
        assert gputally("config", "check", "pod.yaml").status == 0
        return yaml.safe_load(made["ConfigMap"]["data"]["config.yaml"])

    with Prometheus(host=own_address) as server:
        try:
            train = objects.pod("train", {objects.GPU: 1}, "n1", started=time.time() - 280)
            kube.create(objects.node("n1"), train)
            kube.expose("monitoring/prometheus", server, {"operated-prometheus": "true"})
            held = {"namespace": "ml", "pod": "train", "container": "main"}
            simulate(server, {"n1": 8}, {("n1", 0): held})
            follow("set-up-kubernetes", output_of, pytestconfig)
            assert "prometheus" not in installed_config()
            assert "prometheus" not in yaml.safe_load(output_of("gputally config init"))

            values.unlink()
            proxied = f"{kube.url}/api/v1/namespaces/monitoring/services/prometheus:9090/proxy"
            output_of(f"gputally setup --install --prometheus {proxied}")
            assert installed_config()["prometheus"] == "http://prometheus.monitoring.svc:9090"
        finally:
            kube.clear()  # Before the address goes.
