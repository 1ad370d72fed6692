"""Estimates of a start, from histories whose right answer is plain."""

import pytest

from gputally.model.runs import Grant, Phase, Run
from gputally.reports.waits.estimate import Estimator, StartRequest, waiting_request
from gputally.reports.waits.history import waits_of
from gputally.reports.waits.similar import Observed, quantile

HOUR = 3600
NOW = 1000 * HOUR


def run(hour, wait, *, cards=1, pool="gpu", limit=60, **more):
    """It runs for a minute. Without a `wait`, it still waits."""
    start = None if wait is None else hour * HOUR + wait
    return Run(
        **dict.fromkeys(("id", "raw_id", "workload"), f"{hour}"),
        **{"system": "slurm", "cluster": None, "scheduler": "slurm", "kind": "job"},
        phase=Phase.ENDED if start else Phase.WAITING,
        pools=(pool,),
        submitted_at=hour * HOUR,
        started_at=start,
        ended_at=start and start + 60,
        elapsed_seconds=60 if start else 0,
        limit_seconds=limit,
        gpus=cards,
        grants=(Grant(model="a100", gpus=cards, cards=cards),),
        **more,
    )


def alike(count, wait, first=1, **more):
    return [run(hour, wait, **more) for hour in range(first, first + count)]


def seconds(runs, request=None, **fields):
    request = request or StartRequest(pools=("gpu",), **fields)
    found = Estimator(waits_of(runs, NOW)).estimate(request, NOW)
    return tuple(at and at - NOW for at in (found.expected_start_at, found.start_by_at))


def test_the_median_and_the_bound():
    runs = [run(n, 10 * n) for n in range(1, 41)]
    assert seconds(runs) == (200, 380)


def test_requests_are_judged_by_their_like():
    runs = alike(40, 100) + alike(40, 900, 41, cards=4) + alike(40, 5, 81, pool="other")
    assert (seconds(runs), seconds(runs, cards=4)) == ((100, 100), (900, 900))


def test_a_longer_queue_means_a_longer_wait():
    runs = [*alike(40, 300), run(999.99, None, copies=9)]
    assert seconds(runs)[0] == 300 * (1 + 9 + 2) / (1 + 2)
    assert seconds(runs, waiting_request(runs[-1], NOW))[0] == 300  # It is first in the queue.


def test_own_limits_teach_nothing():
    assert seconds(alike(20, 100) + alike(40, 3000, 21, at_limit=True)) == (100, 100)


def test_what_does_not_fit_is_not_like_what_started_at_once():
    runs = alike(20, 500) + alike(60, 1, 21)
    assert (seconds(runs)[0], seconds(runs, blocked=True)[0]) == (1, 500)


def test_nor_is_it_like_what_waited_only_for_the_schedulers_next_cycle():
    cycles = [run(20 + n, n) for n in range(1, 61)]
    assert seconds(alike(20, 500) + cycles, blocked=True)[0] == 500
    # Each of these is sent in 50 s after the one before it started, and starts as that one ends.
    in_turn = [each for n in range(20) for each in (run(n, 1), run(n + 51 / HOUR, 10))]
    assert seconds(in_turn, blocked=True)[0] == 10


@pytest.mark.parametrize(
    ("runs", "fields"),
    [
        ([], {}),
        (alike(19, 100), {}),
        (alike(40, 100, 1001), {}),  # They have yet to happen.
        (alike(40, 100), {"model": "h100"}),
        (alike(40, 100), {"cards": 16}),
        (alike(40, 0), {"blocked": True}),
    ],
)
def test_not_enough_history(runs, fields):
    assert seconds(runs, **fields) == (None, None)


def test_the_schedulers_plan_counts_as_far_as_limits_are_used():
    plan = {"planned_start_at": NOW + 10_000}
    assert seconds([], **plan) == (10_000, None)
    assert seconds(alike(40, 100), **plan) == (10_000, 10_000)
    assert seconds(alike(40, 100, limit=6000), **plan)[0] == 100  # Jobs use a hundredth.
    assert seconds(alike(40, 100), planned_start_at=NOW - 5) == (100, 100)


def test_a_job_that_has_outwaited_the_others():
    assert seconds(alike(40, 100), waited_seconds=8000) == (2000, 8000)


def test_unfinished_waits_count_as_at_least_so_long():
    """Of five, one starts at 1. Two drop out, so the start at 4 stands for half of the rest."""
    waits = [Observed(n, n in (2, 3)) for n in range(1, 6)]
    assert [quantile(waits, share) for share in (0.2, 0.3, 0.6, 0.7)] == [1, 4, 4, 5]
