"""The commands that Health prints, copied from the page and run on the labs."""

import html
import os
import re
import subprocess
import time

import pytest

from tests.labs import kube as objects
from tests.labs.prometheus import card, series
from tests.labs.support import wait_until
from tests.labs.web import CONFIG, as_user

SERVE = CONFIG.replace("refresh: 1h", "refresh: 1")


def fall_off_the_bus(prometheus, node):
    """A simulated card, whose samples go on for longer than the test."""
    start, labels = time.time() - 600, card(node, 2)
    prometheus.load(
        [
            series("DCGM_FI_DEV_GPU_UTIL", labels, start, [50] * 60),
            series("DCGM_FI_DEV_XID_ERRORS", labels, start, [0] * 15 + [79] * 45),
        ]
    )


def commands_on(site):
    page = site.get("/health?since=1h", headers=as_user("root")).text
    section = page.partition('id="commands"')[2].partition("</section>")[0]
    cells = re.findall(r"<td.*?</td>", section, re.DOTALL)
    return [html.unescape(re.sub("<button.*?</button>|<[^>]+>", "", each)) for each in cells]


def free_on(site, node):
    answer = site.get(f"/api/v1/free?nodelist={node}", headers=as_user("root")).json()
    return answer["tables"]["nodes"]["total"]["free"]


def is_closed(site, node):
    return (commands_on(site), free_on(site, node)) == ([], 0)


@pytest.mark.every_slurm
@pytest.mark.parametrize("named", [{}, {"cluster": "lab"}], ids=["local", "by name"])
def test_the_drain_command_drains(slurm, prometheus, serve, monkeypatch, named):
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, value)
    fall_off_the_bus(prometheus, "a02")
    site = serve(SERVE, prometheus=prometheus.url, **named)
    [command] = commands_on(site)
    assert ("--clusters=lab" in command, free_on(site, "a02") > 0) == (bool(named), True)
    slurm.shell(command)
    try:
        shown = slurm.shell("sinfo -h -N -n a02 -p gpu -o '%T|%E'").strip()
        assert shown == "drained|gputally: xid 79 on gpu 2"
        wait_until(lambda: is_closed(site, "a02"), "the pages to show it")
    finally:
        slurm.shell("scontrol update NodeName=a02 State=RESUME")
        wait_until(lambda: slurm.shell("sinfo -h -n a02 -p gpu -o %T") == "idle\n", "a02 to answer")


@pytest.mark.parametrize("context", ["lab", "other"])
def test_the_cordon_command_cordons(kube, prometheus, serve, tmp_path, context):
    """The current context is `lab`. The other is named on the server's command line."""
    kube.create(objects.node("k1"), objects.node("k2"))
    other = kube.write_config(tmp_path / "other", name="other")
    files = f"{kube.kubeconfig}:{other}"
    fall_off_the_bus(prometheus, "k1")
    named = {"cluster": context} if context == "other" else {}
    site = serve(SERVE, prometheus=prometheus.url, kubeconfig=files, **named)
    [command] = commands_on(site)
    assert ("--context=other" in command) == bool(named)
    env = {"PATH": f"{objects.PROGRAMS}:{os.defpath}", "KUBECONFIG": files, "HOME": str(tmp_path)}
    subprocess.run(command, shell=True, env=env, check=True)
    nodes = kube.request("GET", "/api/v1/nodes")["items"]
    assert [each["spec"].get("unschedulable") for each in nodes] == [True, None]
    wait_until(lambda: is_closed(site, "k1"), "the pages to show it")
