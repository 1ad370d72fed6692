import sys

import pytest
import yaml

from gputally.model.advice import NodeLayout
from gputally.model.cards import find_hardware, layouts_of
from gputally.model.fleet import Node
from gputally.sources.kubernetes.changes import layout_text
from tests.advice_text import WHOLE, job, node, sacct
from tests.labs import kube as lab
from tests.slurm_text import HOUR, NOW

START = NOW - 50 * HOUR


def crowd(count, **figures):
    """All submitted at once, and run four at a time."""
    return [
        job(n + 1, start=START + n // 4 * 10 * HOUR, waited=n // 4 * 10 * HOUR, **figures)
        for n in range(count)
    ]


def plan(ask, jobs, nodes=WHOLE, *options, **more):
    return ask("mig-plan", *options, saved=[sacct(*jobs), nodes], **more)


def test_a_queue_of_small_jobs_gets_slices(ask):
    big = job(99, name="big", start=START, hours=40, utils=[95], mems=[60])
    outcome = plan(ask, [*crowd(16), big])
    (row,), (effect,) = outcome.rows("plan"), outcome.rows("effect")
    # 17 jobs at once. One card stays whole, and 16 jobs slowed by a tenth need three of 7 x 1g.
    assert (row["cards"], row["partitioned"], row["gap_pct"], row["optimal"]) == (4, 3, 0, True)
    assert effect["demand_hours"] == pytest.approx(200)
    assert effect["served_now_hours"] == pytest.approx(4 * 10 + 30, rel=0.01)
    assert effect["served_hours"] == pytest.approx(200)
    assert row["freed_cards"] == pytest.approx(17 - 4, abs=0.1)
    assert effect["measured_wait_seconds"] == pytest.approx(4 * (10 + 20 + 30) * HOUR / 17)
    assert effect["wait_seconds"] == 0 < effect["wait_now_seconds"]
    config, lines = (each["change"] for each in outcome.rows("changes"))
    parts = yaml.safe_load(config)["mig-configs"]["gputally-n1"]
    assert sorted(index for part in parts for index in part["devices"]) == [0, 1, 2, 3]
    assert parts[-1] == {"devices": [3], "mig-enabled": False}
    small = sum(len(p["devices"]) * p.get("mig-devices", {}).get("1g.10gb", 0) for p in parts)
    assert "NodeName=n1 Gres=gpu:a100:1," in lines
    assert f"gpu:1g.10gb:{small}" in lines


@pytest.mark.parametrize(
    ("jobs", "reason"),
    [
        (crowd(3), "already serve"),
        (crowd(16, utils=[95], mems=[60]), "no measured job"),
        (crowd(16, mems=[78]), "no measured job"),
        (crowd(16, more={"AdminComment": ""}), "no measured job"),
        ([*crowd(16), job(99, name="wide", utils=[90] * 4)], "no layout"),
    ],
)
def test_partition_nothing_is_an_answer(ask, jobs, reason):
    outcome = plan(ask, jobs)
    (row,) = outcome.rows("plan")
    assert (row["partitioned"], row["freed_cards"], outcome.rows("changes")) == (0, 0, [])
    assert reason in row["reason"]


def test_unused_slices_are_made_whole_again(ask):
    nodes = WHOLE + node("m1", "gpu:a100_1g.10gb:14", "mig")
    outcome = plan(ask, crowd(16, utils=[95], mems=[60]), nodes)
    (row,) = outcome.rows("plan")
    assert (row["cards"], row["partitioned_now"], row["partitioned"]) == (6, 2, 0)
    assert row["freed_cards"] == 2
    assert "NodeName=m1 Gres=gpu:a100:2" in outcome.rows("changes")[1]["change"]


def test_the_queue_counts_as_demand(ask):
    waiting = {"State": "PENDING", "Start": "Unknown", "End": "Unknown", "ElapsedRaw": 0}
    waiting |= {"NodeList": "None assigned", "JobIDRaw": 7, "AdminComment": ""}
    outcome = plan(ask, [job(1, start=START), job("7_[1-20]", start=START, more=waiting)])
    assert outcome.rows("effect")[0]["jobs"] == 21
    assert outcome.rows("plan")[0]["partitioned"] >= 3


def test_cards_without_mig_and_empty_windows_get_a_message(ask):
    plain = plan(ask, crowd(2, model="l40s"), node("n1", "gpu:l40s:4", "gpu"), output="table")
    assert "Partition nothing" in plain.stdout
    assert "No job asked" in plan(ask, crowd(2), WHOLE, "--until", "2020-01-01").stderr
    assert "list of nodes" in ask("mig-plan", saved=[sacct(*crowd(2))]).stderr
    assert plan(ask, crowd(2), WHOLE, "--time-limit", "nan").status == 2


def test_a_plan_cut_short_says_so(ask):
    outcome = plan(ask, crowd(16), WHOLE, "--time-limit", "1e-9")
    assert not outcome.rows("plan")[0]["optimal"]
    assert "time allowed" in outcome.rows("plan")[0]["reason"]


def test_the_missing_extra_is_named(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    assert "gputally[plan]" in plan(ask, crowd(2)).stderr


def test_the_api_server_takes_the_label(kube):
    name = "gke-" + "x" * 49 + "-pool"  # Too long for a label's value.
    kube.create(lab.node(name))
    cards = [layouts_of(find_hardware("h100").card)[0]]
    text = layout_text([NodeLayout(node=Node(name=name), whole_model=None, cards=cards)])
    kube.kubectl(*text.splitlines()[-1].split()[1:])
    labels = kube.request("GET", f"/api/v1/nodes/{name}")["metadata"]["labels"]
    assert labels["nvidia.com/mig.config"].startswith("gputally-gke-")
