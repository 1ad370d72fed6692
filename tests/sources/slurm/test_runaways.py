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


def test_a_task_that_squeue_lists_by_its_array_id_runs_and_counts_once(ask):
    accounted = running(60).replace("JobID|", "JobID|JobIDRaw|").replace("\n7|", "\n7_0|8|")
    queue = "JOBID|USER|ST|START_TIME|TIME|NODELIST|TRES_ALLOC\n"
    queue += f"7_0|ann|R|{NOW - 10 * HOUR}|10:00:00|n1|gres/gpu=2\n"
    rows = ask("job", "7_0", saved=[accounted, queue]).rows("job")
    assert [(row["state"], row["gpu_hours"]) for row in rows] == [("RUNNING", 20)]


def test_a_job_that_has_just_ended_is_no_runaway(ask):
    done = ask("ledger", *WINDOW, saved=[running(60), node(), shown_job(7, state="COMPLETED")])
    assert not any("runawayjobs" in each for each in done.json["notes"])


def test_a_job_of_no_named_cluster_may_be_on_any(ask):
    queue = "CLUSTER: east\nJOBID|USER|ST\n7|ann|R\n\nCLUSTER: west\nJOBID|USER|ST\n8|bob|R\n"
    done = ask("job", "7", saved=[running(60), queue])
    assert not any("runawayjobs" in each for each in done.json["notes"])
