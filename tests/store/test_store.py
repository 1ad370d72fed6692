"""Formats, copies, leases, and what is refused."""

import gzip
import os
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

import gputally.store.migrations
from gputally.model.errors import UsageError
from gputally.store import database, upkeep
from gputally.store import store as store_module
from gputally.store.leases import LeaseLostError, Leases
from gputally.store.lines import AMOUNT_COLUMNS
from gputally.store.store import FORMATS, Store
from tests.collect.world import HOUR, T0, World, node, stored
from tests.slurm_text import NOW, row, sacct
from tests.store.fixtures import make

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def filled(tmp_path):
    """The store that is kept of the newest format."""
    return unpacked(FORMATS[-1], tmp_path)


def unpacked(version, folder):
    file = folder / f"format-{version}.db"
    file.write_bytes(gzip.decompress((FIXTURES / f"{file.name}.gz").read_bytes()))
    return str(file)


def test_the_formats_are_alembics_revisions():
    scripts = ScriptDirectory(str(Path(gputally.store.migrations.__file__).parent))
    assert tuple(each.revision for each in scripts.walk_revisions())[::-1] == FORMATS


def test_the_schema_has_the_ledgers_amounts_and_a_copy_has_every_table(tmp_path):
    made = Store.for_writing(str(tmp_path / "store.db")).database
    assert [row[1] for row in made.rows("PRAGMA table_info(lines)")][5:] == AMOUNT_COLUMNS
    assert made.tables() == {*upkeep.TABLES, "alembic_version"}


@pytest.mark.parametrize("version", FORMATS)
def test_a_store_of_every_format_is_read_and_collected_into(ask, version, tmp_path):
    file = unpacked(version, tmp_path)
    Store.for_writing(file, simulated=True).database.close()
    # One card for 60 hours at 25%, and one for 2 hours with a summary of 50% that failed on XID 79.
    names = ("capacity", "held", "used", "unused", "lost")
    assert stored(file).hours(*names) == pytest.approx([8 * 72, 62, 16, 46, 2])
    assert stored(file, 59.5, 72).hours("held", "used") == pytest.approx([2.5, 1.125])
    job = ask("job", "1", "--store", file)
    assert (job.rows("job")[0]["util_pct"], job.json["simulated"]) == (25, True)
    assert ask("free", "--store", file).total("nodes")["free"] == 7  # Not the card that failed.
    world = make.world()
    world.collect(file, at=73, since=None, simulated=True)
    assert stored(file).hours("capacity", "held") == pytest.approx([8 * 73, 62])


@pytest.mark.parametrize("version", FORMATS[2:])
def test_a_kept_closed_month_and_a_servers_tokens_are_read(ask, version, tmp_path):
    file = unpacked(version, tmp_path)
    # 62 hours at the 2 USD of that time, whatever the price is now.
    month = ask("statement", "--month", "2026-05", "--store", file, config="prices: {a100: 9}")
    assert (month.total("lines")["cost"], month.rows("period")[0]["closed_by"]) == (124, "ann")
    [server] = ask("inference", "--store", file).rows("servers")
    assert server["output_tokens"] == 71_990  # Its counter's last value.


def test_a_newer_store_is_refused_untouched(ask, store_location):
    made = Store.for_writing(store_location).database
    made.run("UPDATE alembic_version SET version_num = '99'")
    made.close()
    before = made.path and made.path.read_bytes()
    for command in (["ledger"], ["store", "status"], ["collect", "--once", "--scrape", "auto"]):
        done = ask(*command, "--store", store_location)
        assert done.status == 1
        assert "format 99, from a newer release" in done.stderr
    assert (made.path and made.path.read_bytes()) == before
    assert made.rows("SELECT * FROM clusters") == []


def test_a_move_there_and_a_backup_back_keep_everything(ask, filled, postgres, tmp_path):
    url, copy = postgres.database(), str(tmp_path / "backup.db")
    assert ask("store", "move", url, "--store", filled).status == 0
    assert ask("store", "backup", copy, "--store", url).status == 0
    with closing(sqlite3.connect(filled)) as one, closing(sqlite3.connect(copy)) as other:
        for table in set(upkeep.TABLES) - {"clusters"}:
            rows = [sorted(each.execute(f"SELECT * FROM {table}")) for each in (one, other)]
            assert rows[0] == rows[1], table
    assert stored(url, by="workload").total == pytest.approx(stored(filled, by="workload").total)
    make.world().collect(url, at=73, since=None, simulated=True)
    assert stored(url).hours("capacity") == [8 * 73]
    for taken, words in ((url, "holds data already"), (copy, "never overwritten")):
        again = ask("store", "move", taken, "--store", filled)
        assert (again.status, words in again.stderr) == (2, True)


def test_a_store_is_not_moved_from_under_a_collector(ask, filled, tmp_path):
    store = Store.for_writing(filled, simulated=True)
    assert Leases(store, 60).take(store.clusters()[0]) is None
    assert "Stop that first" in ask("store", "move", tmp_path / "new.db", "--store", filled).stderr
    assert ask("store", "backup", tmp_path / "new.db", "--store", filled).status == 0


def test_a_collector_that_has_lost_its_lease_writes_nothing(store_location):
    store = Store.for_writing(store_location)
    cluster, other = store.cluster("slurm", "alpha"), store.cluster("slurm", "beta")
    first, second = Leases(store, 60), Leases(store, 60)
    assert first.take(cluster) is None
    assert second.take(cluster).startswith("process")
    assert second.take(other) is None
    store.database.run("UPDATE clusters SET lease_until = ?", (time.time() - 1,))
    assert second.take(cluster) is None
    with pytest.raises(LeaseLostError), first.writing(cluster):
        pytest.fail("it was let in")


def test_a_backfill_beside_a_collector_says_that_it_did_nothing(store_location):
    site = World(nodes=[node("n1", 1)])
    [first] = site.collect(store_location, at=1)
    with closing((store := Store.for_writing(store_location)).database):
        assert Leases(store, 60).take(store.clusters()[0]) is None
        [regular], [backfill] = (site.collect(store_location, since=at) for at in (None, T0))
    assert [each.status for each in (first, regular, backfill)] == ["ok", "standby", "standby"]
    assert ["Nothing was filled" in each.detail for each in (regular, backfill)] == [False, True]


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (None, 2, "does not exist"),
        (b"", 1, "is empty"),
        (b"not a store at all" * 100, 1, "not a database"),
        ("CREATE TABLE recipes (name)", 1, "another program's tables"),
    ],
)
def test_what_is_no_store_is_named(ask, tmp_path, content, status, words):
    file = tmp_path / "store.db"
    if isinstance(content, bytes):
        file.write_bytes(content)
    elif content:
        with closing(sqlite3.connect(file)) as connection:
            connection.execute(content)
    done = ask("ledger", "--store", file)
    assert (done.status, words in done.stderr) == (status, True), done.stderr
    assert file.exists() == (content is not None)


def test_damaged_buckets_are_a_problem_and_not_a_reading(ask, filled):
    with closing(sqlite3.connect(filled)) as connection, connection:
        for table in ("blocks", "usage_blocks"):
            connection.execute(f"UPDATE {table} SET content = substr(content, 1, 500)")
    done = ask("job", "1", "--store", filled)
    assert (done.status, done.rows("job")[0]["util_pct"]) == (3, None)
    assert "are damaged" in done.stderr


def test_a_password_stays_out_of_messages(ask, postgres):
    server = postgres.database().rpartition("/")[0]
    urls = (server.replace("lab@", "lab:hunter2@"), server.replace("lab@", "lab:hunter2%zz@"))
    for url in (*(f"{each}/absent" for each in urls), f"{server}/absent?password=hunter2"):
        done = ask("ledger", "--store", url)
        assert done.status == 1
        assert "hunter2" not in done.stderr


def test_a_missing_extra_is_named(ask, monkeypatch, postgres):
    url = postgres.database()
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "gputally[postgres]" in ask("ledger", "--store", url).stderr


def test_on_a_network_file_system_one_host_writes_without_a_shared_log(tmp_path, monkeypatch):
    for module in (database, store_module):
        monkeypatch.setattr(module, "is_networked", lambda path: True)
    file = str(tmp_path / "store.db")
    assert Store.for_writing(file).database.value("PRAGMA journal_mode") == "delete"
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    with pytest.raises(UsageError, match="only one host may write it"):
        Store.for_writing(file)


def test_a_user_who_cannot_write_the_store_can_read_it(gputally, filled):
    if os.geteuid():
        pytest.skip("only root can become another user")
    from tests.labs.slurm import SlurmLab

    prefix = ["/usr/bin/env", "PATH=/usr/bin", *SlurmLab.as_user("nobody")]
    window = ("--since", str(T0), "--until", str(T0 + 72 * HOUR), "--scheduler", "none")
    done = gputally("ledger", "--store", filled, *window, "-o", "json", prefix=prefix)
    assert done.total("ledger")["held_hours"] == 62


def test_the_file_alone_is_whole_once_the_collector_has_ended(gputally, tmp_path):
    (tmp_path / "jobs.txt").write_text(sacct(row(1, seconds=30 * HOUR)))
    gputally("collect", "--once", "--from", "jobs.txt", "--store", "store.db")
    assert [each.name for each in tmp_path.glob("store.db*")] == ["store.db"]
    window = ("--since", str(NOW - 48 * HOUR), "--until", str(NOW))
    done = gputally("ledger", "--store", "store.db", *window, "-o", "json")
    assert done.total("ledger")["held_hours"] == 30


def test_a_cluster_that_is_not_in_the_store_is_named(ask, filled):
    done = ask("ledger", "--store", filled, "--cluster", "beta")
    assert (done.status, "It has: alpha (slurm)" in done.stderr) == (2, True)


def test_a_window_before_the_first_collection_is_empty_and_says_so(filled):
    ledger = stored(filled, -48, -24)
    assert ledger.rows["ledger"] == []
    assert "Nothing was collected in this window" in ledger.notes
