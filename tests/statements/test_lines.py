"""An open month's lines."""

import gzip
import sqlite3
from contextlib import closing
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gputally
from gputally.model.money import cost_of, minor_unit
from gputally.model.statement import Item, StatementLine
from gputally.reports.statement.lines import round_costs
from tests.collect.world import HOUR, T0, job, readings
from tests.promises.surface import STORE as FORMAT_1
from tests.slurm_text import row, sacct
from tests.statements.conftest import BIO, JUNE, PRICES, Site, lines

MAY_LINES = [
    ("bio", "cat", "usage", 12, 2, 24),  # Four hours of job 4, and job 5 until midnight.
    ("bio", "cat", "suspended", 6, 2, 12),
    ("bio", "cat", "node-failure", 5, 2, 10),
    ("physics", "ann", "usage", 20, 2, 40),
    ("physics", "bob", "usage", 12, 4, 48),
]
SHARED = "held_hours used_hours unused_hours unmeasured_hours cost unused_cost".split()


def test_a_month_by_hand_agrees_with_the_ledger(bill, ask, either_store):
    may = bill(either_store, 5)
    assert lines(may) == MAY_LINES
    assert [may.total("lines")[name] for name in SHARED] == [55, 17, 25, 13, 134, 50]
    window = ("--since", "2026-05-01", "--until", "2026-06-01", "--store", either_store)
    ledger = ask("ledger", "--by", "group", *window, config=PRICES)
    assert {each["group"]: [each[name] for name in SHARED] for each in may.rows("totals")} == {
        each["key"]: pytest.approx([each[name] for name in SHARED])
        for each in ledger.rows("ledger")
    }
    [period] = may.rows("period")
    assert (period["collected_pct"], period["closed_at"], period["doubts"]) == (100, None, None)
    assert (period["since"], period["until"]) == ("2026-05-01T00:00:00Z", "2026-06-01T00:00:00Z")


def test_one_group_has_the_lines_that_it_has_among_all(bill, store, tmp_path):
    bio = bill(store, 5, "--group", "bio")
    assert (lines(bio), bio.total("lines")["cost"]) == (MAY_LINES[:3], 46)
    page = bill(store, 5, "--group", "bio", output="html").stdout
    assert ("Statement for 2026-05: bio" in page, ">46.00<" in page) == (True, True)
    assert "physics" not in page
    result = gputally.statement(month="2026-05", group="bio", store=store, config="config.yaml")
    assert result["lines"]["cost"].to_list() == [24, 12, 10]


def test_the_month_is_the_last_one_by_default(ask, store):
    assert ask("statement", "--store", store).rows("period")[0]["month"] == "2026-07"
    under_way = ask("statement", "--month", "this-month", "--store", store)
    assert under_way.rows("period")[0]["month"] == "2026-08"


def test_a_new_price_within_the_month_gives_a_line_for_each_rate(bill, store):
    config = PRICES + "price-overrides: [{model: a100, from: 2026-05-30T11:00, per-hour: 3}]"
    assert lines(bill(store, 5, "--group", "bio", config=config), "kind", "held_hours", "rate") == [
        *(("usage", 2, 2), ("usage", 10, 3)),  # Job 4 ran for two fifths of each of its halves.
        *(("suspended", 3, 2), ("suspended", 3, 3)),
        ("node-failure", 5, 2),
    ]


def test_a_site_may_credit_suspended_time_and_lost_runs(bill, store):
    one = bill(store, 5, config=PRICES + "statements: {credit: node-failure}")
    assert lines(one, kind="credit") == [("bio", "cat", "credit", 0, 2, -10)]
    both = bill(store, 5, config=PRICES + "statements: {credit: [node-failure, suspended]}")
    assert (both.total("lines")["cost"], both.total("lines")["held_hours"]) == (134 - 22, 55)


def test_a_run_that_ended_on_a_broken_card_was_lost(bill):
    site, lost = Site(), job(7, 50, 53, "n2", model="h100", state="FAILED")
    [(labels, samples)] = readings(lost, 90)
    errors = [(at, 79 * (at > lost.ended_at - 200)) for at, _ in samples]
    site.runs.append(lost)
    site.series = [(labels, samples), (labels | {"__name__": "DCGM_FI_DEV_XID_ERRORS"}, errors)]
    site.into("s.db", since=48, at=56)
    assert lines(bill("s.db", 5)) == [("physics", "ann", "node-failure", 3, 4, 12)]


def test_a_store_from_before_statements_gives_the_same_lines(bill, store):
    with closing(sqlite3.connect(store)) as database, database:
        for table in ("interrupted", "statements", "statement_mails"):
            database.execute(f"ALTER TABLE {table} RENAME TO new_{table}")
        database.execute("UPDATE clusters SET state = json_remove(state, '$.lists_interrupted')")
    assert lines(bill(store, 5)) == MAY_LINES
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("DELETE FROM new_interrupted")
        database.execute("ALTER TABLE new_interrupted RENAME TO interrupted")
    Site().collect(store, since=None)
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("SELECT COUNT(*) FROM interrupted").fetchone() == (2,)
    assert lines(bill(store, 5)) == MAY_LINES


def test_a_store_of_format_1_is_read_as_it_is_and_migrated_to_be_closed(ask, tmp_path):
    (tmp_path / "old.db").write_bytes(gzip.decompress(FORMAT_1.read_bytes()))
    window = ("--store", "old.db", "--since", "2026-05-01", "--until", "2026-06-01")
    held = ask("ledger", *window).total("ledger")["held_hours"]
    command = ("statement", "--month", "2026-05", "--store", "old.db")
    assert ask(*command).total("lines")["held_hours"] == pytest.approx(held)
    assert ask(*command, "--close", "--force").total("lines")["held_hours"] == pytest.approx(held)


def test_saved_accounting_gives_a_statement_too(ask):
    times = {"Start": T0, "End": T0 + 10 * HOUR}
    saved = sacct(
        row(1, gpus=2, seconds=4 * HOUR, columns=times),
        row(2, "bob", gpus=1, seconds=10 * HOUR, columns=times | {"State": "NODE_FAIL"}),
    )
    config = "price-overrides: [{per-hour: 0.5}]"
    assert lines(ask("statement", "--month", "2026-05", saved=[saved], config=config)) == [
        ("(unknown)", "ann", "usage", 8, 0.5, 4),
        ("(unknown)", "ann", "suspended", 12, 0.5, 6),
        ("(unknown)", "bob", "node-failure", 10, 0.5, 5),
    ]


def test_what_has_no_price_of_the_sites_own_is_named(bill, store):
    listed = bill(store, 5, config="prices: {a100: 2}")
    assert lines(listed, "rate", "cost", "prices")[-1] == (3.95, 47.4, "indicative")
    assert [listed.rows("period")[0][f"indicative_{n}"] for n in ("hours", "cost")] == [12, 47.4]
    unpriced = bill(store, 5, config="prices: {a100: 2}\ncurrency: EUR")
    assert lines(unpriced, "rate", "cost", "prices")[-1] == (None, None, "none")
    assert (unpriced.rows("period")[0]["unpriced_hours"], unpriced.total("lines")["cost"]) == (
        12,
        86,
    )
    assert "12.0 GPU-hours have no price and no cost: h100." in unpriced.json["notes"]


def test_spread_cost_has_lines_of_its_own_and_the_whole_fleet_is_billed(bill, store):
    may = bill(store, 5, config=PRICES + "spread-costs: [free, stranded]")
    assert may.total("lines")["cost"] == 744 * 4 * (2 + 4)
    assert lines(may, "owner", "cost", kind="spread")[-1] == ("bob", 744 * 4 * 4 - 48)


def test_the_three_changes_that_would_save_most(bill):
    site = Site()
    site.runs += [
        job(7, 40, 60, "n2", model="h100", util=80, owner="dan"),
        job(8, 40, 50, "n2", (1,), model="h100", util=2, owner="eve"),
        job(9, 40, 41, indexes=(2,), util=10, owner="fay"),
        job(10, 40, 60, "n2", (2,), model="h100", **BIO),  # Unmeasured is not unused.
    ]
    site.into("s.db", since=-1, at=JUNE)
    rows = bill("s.db", 5).rows("changes")
    assert [(r["group"], r["owner"], r["saved_cost"], r["change"].split()[0]) for r in rows] == [
        ("bio", "cat", 8, "Give"),
        ("physics", "eve", 39.2, "Give"),
        ("physics", "ann", 30, "Ask"),
        ("physics", "dan", 16, "Look"),
    ]


def test_a_month_ends_at_midnight_in_the_stores_time_zone(bill):
    Site().into("s.db", since=JUNE - 24, at=JUNE + 24, zone="Europe/Berlin")
    may = bill("s.db", 5)
    assert may.rows("period")[0]["until"] == "2026-05-31T22:00:00Z"
    assert lines(may, "held_hours") == [(6,)]


@pytest.mark.parametrize("month", ["2026-13", "May", "2026-5", "0000-01", "2026-05-01", "2999-01"])
def test_a_wrong_month_is_named(ask, store, month):
    outcome = ask("statement", "--month", month, "--store", store)
    assert (outcome.status, outcome.stderr.split()[1]) == (2, "--month:")


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(-9_000, 10**7), st.integers(0, 9_999))),
    st.sampled_from(["USD", "JPY", "KWD"]),
)
def test_the_total_is_rounded_once_and_nothing_is_a_cent_off(drawn, currency):
    own, unit = [], minor_unit(currency)
    for number, (group, seconds, mills) in enumerate(drawn):
        item = Item("2026-05", group=group, owner=str(number), rate=mills / 1000)
        own.append(StatementLine(item, seconds, exact_cost=cost_of(seconds, item.rate)))
    round_costs(own, unit)
    exact = [Fraction(seconds * mills, 3_600_000) for _, seconds, mills in drawn]
    errors = [Fraction(line.cost) - each for line, each in zip(own, exact, strict=True)]
    assert all(line.cost % unit == 0 for line in own)
    assert abs(sum(errors)) <= Fraction(unit) / 2
    of_groups = [sum(e for e, d in zip(errors, drawn, strict=True) if d[0] == g) for g in "abc"]
    assert all(abs(each) < Fraction(unit) for each in (*errors, *of_groups))


def test_thirds_of_a_cent_add_up_to_half_a_cent_which_goes_up():
    items = [Item("2026-05", owner=name, rate=1) for name in "abc"]
    own = [StatementLine(item, 30, exact_cost=cost_of(30, 1)) for item in items]  # 0.008333…
    round_costs(own, Decimal(".01"))
    assert sum(line.cost for line in own) == Decimal(".03")
