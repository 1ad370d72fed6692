import sqlite3
import sys
from contextlib import closing

import pytest

from gputally.cli import demo_site
from gputally.demo.fleet import simulate
from gputally.store.store import Store


def real_store(path):
    Store.for_writing(str(path)).database.close()


def other_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE recipes (name)")


def notes(path):
    path.write_text("These are my notes, and not a database at all.\n" * 20)


@pytest.mark.parametrize(
    ("make", "words"),
    [(real_store, "holds real data"), (other_database, "another program"), (notes, "mine.db")],
)
def test_it_never_writes_over_what_is_not_simulated(ask, tmp_path, make, words):
    make(tmp_path / "mine.db")
    before = (tmp_path / "mine.db").read_bytes()
    outcome = ask("demo", "--no-serve", "--store", "mine.db", output=None)
    assert outcome.status in (1, 2)
    assert words in outcome.stderr
    assert (tmp_path / "mine.db").read_bytes() == before
    assert not (tmp_path / "mine.db.d").exists()


def test_it_leaves_anothers_folder_alone(ask, tmp_path):
    config = tmp_path / "new.db.d/config.yaml"
    config.parent.mkdir()
    config.write_text("days: 3\n")
    outcome = ask("demo", "--no-serve", "--store", "new.db", output=None)
    assert (outcome.status, config.read_text()) == (2, "days: 3\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--store postgresql:///gputally", "is a file"),
        ("--store .", "is not a file"),
        ("--port 80", "opens no port"),
    ],
)
def test_wrong_usage(ask, arguments, words):
    outcome = ask("demo", "--no-serve", *arguments.split(), output=None)
    assert outcome.status == 2
    assert words in outcome.stderr


def test_without_the_server_extra_it_says_so_at_once(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    outcome = ask("demo", output=None)
    assert outcome.status == 2
    assert "gputally[server]" in outcome.stderr
    assert "--no-serve" in outcome.stderr
    assert "Simulating" not in outcome.stderr


def test_an_earlier_simulated_site_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(demo_site.Collector, "run_once", lambda *_, **__: [])
    path = tmp_path / "demo.db"
    demo_site.build_site(simulate(1_700_000_000), path)
    with closing((old := Store.for_writing(str(path), simulated=True)).database):
        old.cluster("slurm", "old")
    config = demo_site.build_site(simulate(1_750_239_000), path)
    with closing((new := Store.for_reading(str(path))).database):
        assert (new.simulated, new.clusters()) == (True, [])
    assert [file.name[:4] for file in config.parent.glob("logs/audit/*")] == ["2025"]
