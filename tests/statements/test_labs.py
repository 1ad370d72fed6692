"""May is billed from start to end on each real scheduler, and checked against Slurm's sreport."""

import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from tests.collect.world import HOUR, T0
from tests.labs import kube as k8s
from tests.labs.slurm import running_slurm
from tests.reports import test_ledger_labs
from tests.statements.conftest import JUNE, MAY, corrections, lines

MONTHS = ("--since", str(T0 + MAY * HOUR), "--until", str(T0 + (JUNE + 24) * HOUR))


def at(hour):
    return T0 + hour * HOUR


def job(number, user, account, node, tres, start, end, **more):
    times = dict.fromkeys(("submit", "eligible", "start"), at(start)) | {"end": at(end)}
    return test_ledger_labs.job(number, user, node, tres, 0, 0, account=account, **more) | times


@pytest.fixture
def own_slurm():
    """Its accounting is replaced."""
    with running_slurm() as lab:
        yield lab


@pytest.fixture
def site(ask, bill, smtp):
    config = (
        f"prices: {{a100: 2.1, h100: 4, v100: 1}}\n{smtp.config}"
        "statements: {contacts: {physics: lee@example.org, ml: nina@example.org}}"
    )

    def collect(store, *more):
        assert ask("collect", "--once", *MONTHS, "--store", store, *more).status == 0

    return SimpleNamespace(collect=collect, bill=partial(bill, config=config))


def load(lab, jobs):
    """Job 103 was suspended for six hours. sreport lists only associations that sacctmgr made."""
    lab.load_history("".join(json.dumps(each | {"account": "none"}) + "\n" for each in jobs))
    statements = [
        f"update lab_job_table set account = '{each['account']}', id_assoc = (select id_assoc from "
        f"lab_assoc_table where user = '{each['user']}' and not deleted) "
        f"where id_job = {each['jobid']}"
        for each in jobs
    ]
    statements += [
        # sreport passes over a time in which the cluster had no size.
        f"update lab_event_table set time_start = {at(MAY)} where node_name = '' and not time_end",
        f"update lab_job_table set time_suspended = {6 * HOUR} where id_job = 103",
        "replace into lab_suspend_table (job_db_inx, id_assoc, time_start, time_end) "
        f"select job_db_inx, id_assoc, {at(2)}, {at(8)} from lab_job_table where id_job = 103",
    ]
    socket = f"--socket={lab.folder}/run/db.sock"
    lab.shell(f'mariadb --no-defaults {socket} slurm_acct_db -e "{";".join(statements)}"')


def sreport_hours(lab):
    """By user."""
    printed = lab.shell(
        "export TZ=UTC; sacctmgr -i roll 2026-05-01 2026-06-01 >&2\n"
        "sreport -nP -t seconds -T gres/gpu cluster UserUtilizationByAccount "
        "start=2026-05-01 end=2026-06-01 format=login,used"
    )
    return {user: int(used) / HOUR for user, used in (row.split("|") for row in printed.split())}


def test_slurm(own_slurm, postgres, site, smtp, monkeypatch):
    lab, gpus = own_slurm, test_ledger_labs.gpus
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    mig = "cpu=1,mem=1G,gres/gpu=1,gres/gpu:a100_3g.40gb=1"
    jobs = [
        job(101, "ann", "physics", "a01", gpus("a100", 2), MAY - 5, MAY + 10),
        job(102, "ann", "physics", "h01", gpus("h100", 4), JUNE - 3, JUNE + 6),
        job(103, "bob", "physics", "a02", gpus("a100", 1), 0, 10),
        job(104, "bob", "physics", "a03", gpus("a100", 2), 0, 4, state="NODE_FAIL"),
        job(105, "cat", "biology", "mig01", mig, 10, 17),
        job(106, "cat", "biology", "shard01", "cpu=1,mem=1G,gres/shard=2", 0, 4),
    ]
    lab.shell("sacctmgr -i add user ann bob account=physics")
    lab.shell("sacctmgr -i add user cat account=biology")
    load(lab, jobs)
    live = site.bill("none", 5)
    assert lines(live) == [
        ("biology", "cat", "usage", 3, 2.1, 6.3),  # Three sevenths of a card for seven hours.
        ("biology", "cat", "usage", 2, 1, 2),  # Two of a card's four shards.
        ("physics", "ann", "usage", 20, 2.1, 42),
        ("physics", "ann", "usage", 12, 4, 48),
        ("physics", "bob", "usage", 4, 2.1, 8.4),
        ("physics", "bob", "suspended", 6, 2.1, 12.6),
        ("physics", "bob", "node-failure", 8, 2.1, 16.8),
    ]
    billed = Counter()
    for owner, hours in lines(live, "owner", "held_hours"):
        billed[owner] += hours
    # Both cut a job at the month's ends, and count suspended and lost time. But to sreport a MIG
    # instance is a whole GPU, and a shard is none.
    assert sreport_hours(lab) == {"ann": billed["ann"], "bob": billed["bob"], "cat": 7}

    stores = ["store.db", postgres.database()]
    for store in stores:
        site.collect(store)
        may = site.bill(store, 5, "--close", "--send")
        assert (may.status, lines(may)) == (0, lines(live))
    assert smtp.recipients == ["lee@example.org"] * len(stores)

    load(lab, [*jobs, job(107, "ann", "physics", "h01", gpus("h100", 1), 30, 32)])
    for store in stores:
        site.collect(store)
        assert lines(site.bill(store, 5)) == lines(live)
        assert corrections(site.bill(store, 6)) == [("2026-05", "physics", 2, 4, 8)]


def test_kubernetes(postgres, kube, site, smtp):
    one, two = {k8s.GPU: 1}, {k8s.GPU: 2}
    kube.create(
        k8s.node("big"),
        k8s.pod("train", two, "big", started=at(0), ended=at(10)),
        k8s.pod("tune", one, "big", namespace="lab", started=at(JUNE - 4), ended=at(JUNE + 4)),
        k8s.pod(
            "lost",
            one,
            "big",
            started=at(20),
            ended=at(23),
            phase="Failed",
            status={"reason": "NodeLost"},
        ),
    )
    cluster, stores = ("--kubeconfig", kube.kubeconfig), ["store.db", postgres.database()]
    expected = [("lab", "usage", 4, 16), ("ml", "usage", 20, 80), ("ml", "node-failure", 3, 12)]
    assert lines(site.bill("none", 5, *cluster), "group", "kind", "held_hours", "cost") == expected
    for store in stores:
        site.collect(store, *cluster)
        # Nobody was watching in May, so a pod that has since been deleted would be missing.
        assert "may be missing from 2026-05-01" in site.bill(store, 5, "--close").stderr
        may = site.bill(store, 5, "--close", "--force", "--send")
        assert lines(may, "group", "kind", "held_hours", "cost") == expected
    assert smtp.recipients == ["nina@example.org"] * len(stores)
    assert "92.00 USD" in smtp.text()
