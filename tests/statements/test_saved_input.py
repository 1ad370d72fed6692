"""A file does not say what it covers. Time that nothing vouches for is not collected."""

import json
import time

import pytest

from tests.collect.world import DAY, T0
from tests.slurm_text import HOUR, row, sacct

JUNE_1 = T0 + 3 * DAY
PRICES = "price-overrides: [{per-hour: 2}]\n"


def jobs(*days):
    """One for eight hours on each of those days of June, from 09:00. Day 0 is 31 May."""
    starts = [JUNE_1 + (day - 1) * DAY + 9 * HOUR for day in days]
    return sacct(
        *(
            row(100 + day, seconds=8 * HOUR, columns={"Start": at, "End": at + 8 * HOUR})
            for day, at in zip(days, starts, strict=True)
        )
    )


@pytest.fixture
def collect(ask):
    def run(saved, since=None, until=None):
        window = ["--since", since, "--until", until] if since else []
        done = ask("collect", "--once", "--store", "s.db", *window, saved=[saved])
        assert done.status == 0, done.stderr

    return run


@pytest.fixture
def june(ask):
    def run(*more, saved=()):
        source = [] if saved else ["--store", "s.db"]
        return ask("statement", "--month", "2026-06", *source, *more, saved=saved, config=PRICES)

    return run


def collected_days(done):
    return round(done.rows("period")[0]["collected_pct"] / 100 * 30, 6)


def test_a_file_counts_for_the_days_from_its_first_run_to_its_last(ask, june):
    def ledger(saved, *more):
        return ask("ledger", "--period", "2026-06", *more, saved=[saved], config=PRICES)

    said = "The saved input has runs from 2026-06-10 09:00 to 2026-06-10 17:00."
    budget = {"name": "b", "hours": 99, "every": "month", "until": "2026-07-01"}
    budgets = ask("budgets", saved=[jobs(10)], config=f"budgets: [{json.dumps(budget)}]")
    for done in (june(saved=[jobs(10)]), ledger(jobs(10)), budgets):
        assert [note for note in done.json["notes"] if note.startswith(said) and "assumed" in note]
    assert [collected_days(june(saved=[each])) for each in (jobs(10), jobs(1, 30))] == [1, 30]
    assert collected_days(june(saved=[jobs(0, 31)])) == 30  # Nothing ran in June.
    assert [ledger(e).rows("ledger")[0]["partial"] for e in (jobs(10), jobs(1, 30))] == [
        True,
        False,
    ]
    [latest], [may] = budgets.rows("budgets"), budgets.rows("earlier")
    assert (latest["spent"], latest["collected_pct"]) == (8, pytest.approx(100 / 30))
    assert (may["spent"], may["collected_pct"]) == (None, 0)
    # One day of May is no ground for saying that June cost more.
    assert ledger(jobs(0, 1, 30), "--compare").total("changes")["change_cost"] is None
    assert ledger(jobs(-30, 1, 30), "--compare").total("changes")["change_cost"] == 16


def test_a_store_takes_a_stated_window_on_trust_and_says_so_for_good(collect, june):
    collect(jobs(10), "2026-06-01", "2026-07-01")
    closed = june("--close")
    assert (closed.status, collected_days(closed)) == (0, 30)
    assert june().json["notes"][0] == (
        "Runs on della come from saved input, which is assumed to be complete. "
        "It has runs from 2026-06-10 09:00 to 2026-06-10 17:00."
    )


def test_a_record_that_could_not_be_read_is_told_of(ask, june):
    window = "--since", "2026-06-01", "--until", "2026-07-01"
    assert (
        ask("collect", "--once", "--store", "s.db", *window, saved=[jobs(9) + "7|7\n"]).status == 3
    )
    assert june().json["notes"][0].endswith("Part of the latest file could not be read.")


def test_a_week_between_two_files_is_missing_until_its_file_comes(collect, june):
    collect(jobs(2), "2026-06-01", "2026-06-10")
    collect(jobs(20), "2026-06-17", "2026-07-01")
    assert collected_days(june()) == 23
    assert "missing from 2026-06-10 00:00 to 2026-06-17 00:00" in " ".join(
        june("--close").stderr.split()
    )
    collect(jobs(12), "2026-06-10", "2026-06-17")
    closed = june("--close")
    assert (closed.status, collected_days(closed), closed.total("lines")["cost"]) == (0, 30, 48)


def test_the_time_after_a_file_is_not_collected(collect, june, monkeypatch):
    ahead, clock = time.time() - (JUNE_1 + 32 * DAY), time.time
    monkeypatch.setattr(time, "time", lambda: clock() - ahead)  # A pass goes on until now.
    collect(jobs(0, 20))
    assert (collected_days(june()), june("--close").status) == (20, 2)
    collect(jobs(21, 30))
    closed = june("--close")
    assert (closed.status, collected_days(closed), closed.total("lines")["cost"]) == (0, 30, 48)
