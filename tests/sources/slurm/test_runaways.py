"""Accounting shows a job running that the controller has long forgotten."""

import pytest

from tests.slurm_text import HOUR, NOW, node, shown_job

HEADER = "JobID|User|State|Start|End|ElapsedRaw|TimelimitRaw|NodeList|AllocTRES\n"
WINDOW = ("--since", str(NOW - 9 * HOUR), "--until", str(NOW - HOUR))


def running(limit_minutes):
    return f"{HEADER}7|ann|RUNNING|{NOW - 10 * HOUR}|Unknown|36000|{limit_minutes}|n1|gres/gpu=2\n"


@pytest.mark.parametrize(
    ("limit_minutes", "queue", "held"),
    [(60, [node(), shown_job(8)], 0), (570, [node(), shown_job(8)], 16), (60, [node()], 16)],
    ids=["runaway", "just past its limit", "the queue is not known"],
)
def test_a_runaway_is_not_billed(ask, limit_minutes, queue, held):
    done = ask("ledger", *WINDOW, saved=[running(limit_minutes), *queue])
    assert done.total("ledger")["held_hours"] == held
    assert any("runawayjobs" in each for each in done.json["notes"]) is (held == 0)


def test_a_job_that_the_controller_lets_overrun_is_no_runaway(ask):
    (row,) = ask("job", "7", saved=[running(60), node(), shown_job(7)]).rows("job")
    assert row["state"] == "RUNNING"


def test_a_runaway_has_no_known_hours(ask):
    saved = [running(60), node(), shown_job(8)]
    (row,) = ask("job", "7", saved=saved).rows("job")
    assert (row["state"], row["gpu_hours"]) == ("RUNAWAY", None)
    assert ask("workloads", *WINDOW, saved=saved).rows("workloads") == []
    assert ask("alerts", saved=saved).rows("findings") == []
