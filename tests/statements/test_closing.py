"""Closed months, and their corrections."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace

from gputally.actions import billing
from gputally.dispatch.config import read_config
from gputally.sources.journal import actor
from gputally.store.store import Store
from tests.collect.world import HOUR, T0, job
from tests.statements.conftest import AUGUST, BIO, JULY, JUNE, MAY, PRICES, Site, corrections, lines

DEARER = "prices: {a100: 2, h100: 5}\n"
LATE = job(20, 50, 53, **BIO)


def closings(ask):
    rows = ask("audit", "statement").rows("actions")
    return sorted((row["status"], row["detail"][:7]) for row in rows)


def test_a_closed_month_never_changes_and_is_corrected_once(bill, ask, either_store):
    store, before = either_store, bill(either_store, 5)
    may = bill(store, 5, "--close")
    assert (may.status, may.rows("lines")) == (0, before.rows("lines"))
    assert may.rows("period")[0]["closed_by"] == actor()
    assert corrections(bill(store, 6)) == []

    Site().report_late(store, LATE)
    assert bill(store, 5, config=DEARER + "currency: EUR").stdout == may.stdout
    assert bill(store, 5, "--close", config=DEARER).json["tables"] == may.json["tables"]
    june = bill(store, 6, "--close", config=DEARER)
    assert corrections(june) == [
        ("2026-05", "bio", 3, 2, 6),
        ("2026-05", "physics", -12, 4, -48),
        ("2026-05", "physics", 12, 5, 60),
    ]
    assert june.total("lines")["cost"] == 28 + 6 + 12
    assert corrections(bill(store, 7, config=DEARER)) == []
    # Back at the old price, June's correction is itself taken back.
    assert [each[-1] for each in corrections(bill(store, 7))] == [-60, 48]
    assert closings(ask) == [("done", "2026-05"), ("done", "2026-06")]


def test_months_closed_out_of_order_bill_a_difference_once(bill, store):
    assert bill(store, 5, "--close").status == 0
    Site().report_late(store, LATE, job(21, JULY + 1, JULY + 2))
    assert corrections(bill(store, 7, "--close")) == []  # It waits in June, which is open.
    assert corrections(bill(store, 8)) == []
    assert corrections(bill(store, 6, "--close")) == [("2026-05", "bio", 3, 2, 6)]
    assert corrections(bill(store, 8)) == []
    Site().report_late(store, job(22, 60, 61, indexes=(3,)))
    assert corrections(bill(store, 8)) == [("2026-05", "physics", 1, 2, 2)]
    assert corrections(bill(store, 8, config=PRICES + "statements: {correction-months: 2}")) == []


def test_a_group_that_vanishes_gets_back_just_what_it_paid(bill, store):
    site, config = Site(), "prices: {a100: 0.333, h100: 0.777}"
    paid = bill(store, 5, "--close", config=config).rows("totals")
    moved = [replace(run, group="genes") for run in site.runs if run.group == "bio"]
    site.report_late(store, *moved)
    june = bill(store, 6, config=config)
    assert [(each["group"], each["cost"]) for each in paid] == [("bio", 7.66), ("physics", 15.98)]
    assert corrections(june) == [
        ("2026-05", "bio", -23, 0.333, -7.66),
        ("2026-05", "genes", 23, 0.333, 7.66),
    ]


def test_a_run_that_is_lost_after_the_closing_changes_only_a_credit(bill, store):
    crediting = PRICES + "statements: {credit: node-failure}"
    bill(store, 5, "--close", config=crediting)
    site = Site()
    site.report_late(store, replace(site.runs[4], state="NODE_FAIL"))
    assert corrections(bill(store, 6, config=crediting)) == [("2026-05", "bio", 0, 2, -16)]


def test_a_correction_is_undone_with_the_setting_that_caused_it(bill, store):
    bill(store, 5, "--close")
    june = bill(store, 6, "--close", config=PRICES + "statements: {credit: suspended}")
    assert corrections(june) == [("2026-05", "bio", 0, 2, -12)]
    assert corrections(bill(store, 7)) == [("2026-05", "bio", 0, 2, 12)]


def test_a_late_summary_is_no_correction(bill, store):
    bill(store, 5, "--close")
    site = Site()
    site.report_late(store, replace(site.runs[4], summary="10"))
    assert corrections(bill(store, 6)) == []


def test_a_month_in_another_currency_is_not_corrected(bill, store):
    bill(store, 5, "--close")
    euros = DEARER + "currency: EUR"
    june = bill(store, 6, config=euros)
    assert (corrections(june), june.rows("period")[0]["doubts"]) == ([], None)
    Site().report_late(store, LATE)
    refused = bill(store, 6, "--close", config=euros)
    assert refused.status == 2
    assert "closed in USD, so it is not corrected here, though its hours" in refused.stderr


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("prices: {a100: 2}", "47.40 USD rests on public clouds' list prices, for h100"),
        ("prices: {a100: 2}\nlist-prices: false", "12.0 GPU-hours have no price"),
    ],
)
def test_it_is_closed_without_prices_only_if_forced(bill, ask, store, config, said):
    refused = bill(store, 5, "--close", config=config)
    assert (refused.status, said in refused.stderr, "--force" in refused.stderr) == (2, True, True)
    assert (bill(store, 5).rows("period")[0]["status"], closings(ask)) == ("open", [])
    assert bill(store, 5, "--close", "--force", config=config).status == 0
    assert said in bill(store, 5).rows("period")[0]["doubts"]
    june = bill(store, 6, "--close")  # With prices now, so it needs no force.
    assert sum(each[-1] or 0 for each in corrections(june)) == pytest.approx(
        134 - bill(store, 5).total("lines")["cost"]
    )


def test_a_month_with_a_gap_is_closed_only_if_forced_and_made_up_for_later(bill):
    site = Site()
    site.into("s.db", since=24, at=JUNE + 1)
    assert bill("s.db", 5).rows("period")[0]["collected_pct"] == pytest.approx(100 * 2 / 31)
    refused = bill("s.db", 5, "--close")
    assert "missing from 2026-05-01 00:00 to 2026-05-30 00:00" in refused.stderr
    assert bill("s.db", 5, "--close", "--force").total("lines")["cost"] == 2 * (1 + 10 + 8)
    site.into("s.db", since=-1)
    assert sum(each[-1] for each in corrections(bill("s.db", 6))) == 134 - 38
    assert "Nothing of 2026-04" in bill("s.db", 4, "--close", "--force").stderr


def test_a_month_that_has_not_ended_is_refused(bill, store, monkeypatch):
    monkeypatch.setattr("time.time", lambda: T0 + (AUGUST + 1) * HOUR)
    refused = bill(store, 8, "--close")
    assert (refused.status, refused.stderr.split("\n")[1:-2]) == (2, ["- 2026-08 has not ended."])


def test_what_cannot_be_closed_says_why(bill, ask, store):
    assert "all groups" in bill(store, 5, "--close", "--group", "bio").stderr
    assert "only goes with --close" in bill(store, 5, "--force").stderr
    assert "in a store" in bill("none", 5, "--close").stderr
    assert closings(ask) == []


def test_two_who_close_at_once_store_one_statement(ask, either_store, tmp_path, monkeypatch):
    both_have_read, check = threading.Barrier(2), billing._check_closing
    monkeypatch.setattr(billing, "_check_closing", lambda *a: (check(*a), both_have_read.wait(60)))

    def close(name, prices):
        (tmp_path / name).write_text(prices)
        config = read_config(name, {"store": either_store})
        act = partial(billing.bill, month="2026-05", close=True, by=name)
        tables = billing.with_dataset(config, act).tables
        return next(table.rows[0] for table in tables if table.name == "period")

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(close, ("ann", "bob"), (PRICES, DEARER))
    assert one == other
    assert one["cost"] == {"ann": 134, "bob": 146}[one["closed_by"]]
    assert closings(ask) == [("done", "2026-05"), ("failed", "2026-05")]


def test_closed_months_survive_backup_move_and_retention(bill, ask, store, postgres):
    may, moved = bill(store, 5, "--close").stdout, postgres.database()
    assert ask("store", "move", moved, "--store", store).status == 0
    Site().collect(moved, since=None, keep_five_minutes=1, keep_hours=1)
    assert ask("store", "backup", "backup.db", "--store", moved).status == 0
    for each in (moved, "backup.db"):
        assert bill(each, 5, config=DEARER).stdout == may
        assert corrections(bill(each, 6)) == []


def test_the_default_store_is_read_however_old(ask, store, tmp_path):
    ask("store", "backup", ".local/share/gputally/store.db", "--store", store)
    command = ("statement", "--month", "2026-05", "--config", "site.yaml")
    (tmp_path / "site.yaml").write_text(PRICES + "scheduler: slurm")
    assert ask(*command, "--close").status == 0
    assert ask(*command).rows("period")[0]["status"] == "closed"


def test_several_clusters_are_closed_together(bill, ask, store):
    beta = Site("beta")
    beta.into(store, since=MAY, at=JUNE - 24)
    assert "the whole store" in bill(store, 5, "--close", "--cluster", "alpha").stderr
    assert "beta may be missing from 2026-05-31" in bill(store, 5, "--close").stderr
    assert bill(store, 5).rows("period")[0]["collected_pct"] == pytest.approx(100 * 61 / 62)
    retired = PRICES + "statements: {retired-clusters: beta}"
    assert bill(store, 5, "--close", config=retired).total("lines")["cost"] == 134 + 118
    assert bill(store, 5, "--cluster", "beta").total("lines")["cost"] == 118
    assert ask("store", "repair", "--merge", "beta=gamma", "--apply", "--store", store).status == 0
    assert corrections(bill(store, 6)) == corrections(bill(store, 6, "--cluster", "alpha")) == []
    assert set(lines(bill(store, 5, "--cluster", "gamma"), "cluster")) == {("beta",)}


def test_hours_that_the_collector_has_yet_to_work_out_keep_it_open(bill, store):
    writer = Store.for_writing(store)
    with closing(writer.database):
        [cluster] = writer.clusters()
        cluster.state.stale = [cluster.collected]
        writer.save_state(cluster)
    assert "still working" in bill(store, 5, "--close").stderr
