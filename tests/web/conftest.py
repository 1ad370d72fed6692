"""A store of three days on both schedulers, served to an administrator."""

from math import inf

import pytest

from gputally.cli.main import run
from tests.golden.fleet import at
from tests.labs.web import alone_in, serving
from tests.simulated_site import CONFIG, KUBERNETES, SLURM, Node, Run, Site

RULES = """\
violation-logs-path: logs
idle-interactive-job: {idle_minutes: 1h}
gpu-model-too-powerful: {gpu_util_threshold: 20, gpu_mem_usage_max: 10, gpu_hours_threshold: 1}
zero-util-gpu-hours: {gpu_hours_threshold_user: 1, gpu_hours_threshold_admin: 1}
unused-model-server: {idle_days: 2}
critical-gpu-health: {tell_owners: true}
"""


def three_days():
    """Cards cost 2.00 an hour on a1 and a2, and 3.00 on k1 and k2."""
    a1, k1 = Node("a1", SLURM, "gpu", "a100", 4), Node("k1", KUBERNETES, "serve", "h100", 3)
    # Both fail in the sixth hour. The exporter of a2 is never heard of again.
    a2 = Node("a2", SLURM, "old", "a100", 1, gaps=[(at(7), inf)])
    k2 = Node("k2", KUBERNETES, "train", "h100", 1)
    a2.devices[0].xid = k2.devices[0].xid = at(5), 48
    k1.gaps = [(0, at(6))]
    ml = {"owner": "dan", "group": "ml"}

    def until_hour_12(device, time):
        return 80 if time < at(12) else 0

    def one_request(device, time):
        return 3 if time == at(70) else 0

    runs = [
        Run("101", a1.devices[:2], at(0), inf, until_hour_12, title="bash"),
        Run("102", a1.devices[2:3], at(1), at(9), 10, owner="bob", title="fold-proteins"),
        Run("103", a1.devices[3:], at(60), inf, 0, title="young"),
        Run("chat-7d9-x", k1.devices[:1], at(0), inf, 0, parent="Deployment/chat", **ml),
        Run("rare-5c4-y", k1.devices[1:2], at(0), inf, one_request, parent="Deployment/rare", **ml),
        Run("tune", k1.devices[2:], at(2), inf, 15, **ml),
    ]
    return Site([a1, a2, k1, k2], runs, at(0), at(72), step_seconds=150, detailed=True)


@pytest.fixture(scope="session")
def three_days_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three-days")
    (folder / "config.yaml").write_text(CONFIG)
    words = [*three_days().save(folder), "--config", str(folder / "config.yaml")]
    words += ["--since", str(at(0)), "--until", str(at(72)), "--store", str(folder / "store.db")]
    with alone_in(folder):
        assert run(["collect", "--once", *words]) == 0
    return folder / "store.db"


@pytest.fixture(scope="module")
def fleet(three_days_store, tmp_path_factory):
    """Its client follows redirects, as a browser does."""
    folder, config = tmp_path_factory.mktemp("served"), CONFIG + RULES + "serve: {refresh: 1h}"
    with alone_in(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGNAME", "ann")
        patch.chdir(folder)
        patch.setattr("gputally.web.server.FRONT_REPORTS", [])
        with serving(folder, config, store=str(three_days_store)) as client:
            client.follow_redirects = True
            client.get("/", params={"token": client.server.authenticator.one_off})
            yield client
