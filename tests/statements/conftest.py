"""A small cluster from May to July 2026, whose bills are worked out by hand."""

import shutil

import pytest
from msgspec.structs import replace

from gputally.store.store import Store
from gputally.store.upkeep import copy
from tests.collect.world import HOUR, T0, World, job, node

MAY, JUNE, JULY, AUGUST = -672, 72, 792, 1536  # Their first hours, after T0.
PRICES = "prices: {a100: 2, h100: 4}\n"
BIO = {"group": "bio", "owner": "cat"}
SUSPENDED_SECONDS = {"4": 6 * HOUR}


class Site(World):
    """May: physics has 20 h at 2 and 12 h at 4, or 88. bio has 23 h at 2, or 46."""

    def __init__(self, name="alpha"):
        runs = [
            job(1, 0, 10, indexes=(0, 1), util=25),
            job(2, 0, 12, "n2", model="h100", util=100, owner="bob"),
            job(3, 20, 25, state="NODE_FAIL", **BIO),
            job(4, 30, 40, util=0, **BIO),
            job(5, JUNE - 8, JUNE + 10, indexes=(1,), **BIO),
            job(6, JUNE + 20, JUNE + 24, util=50),
        ]
        runs = [replace(run, cluster=name) for run in runs]
        nodes = [node("n1"), node("n2", model="h100")]
        super().__init__(runs, nodes=nodes, now=T0 + (AUGUST + 1) * HOUR, name=name)

    def _so_far(self):
        for run in super()._so_far():
            stood = SUSPENDED_SECONDS.get(run.id, 0) * bool(run.ended_at)
            yield replace(run, elapsed_seconds=run.elapsed_seconds - stood) if stood else run

    def into(self, location, since=MAY, **options):
        self.collect(location, since=T0 + since * HOUR, **options)
        return location

    def report_late(self, location, *runs):
        """Accounting now has these too, or has them otherwise. All that they held is read again."""
        self.runs = [*(each for each in self.runs if each.id not in {r.id for r in runs}), *runs]
        self.collect(location, since=min(run.started_at for run in runs))


@pytest.fixture(scope="package")
def collected(tmp_path_factory):
    return Site().into(str(tmp_path_factory.mktemp("statements") / "store.db"))


@pytest.fixture
def store(collected, tmp_path):
    return str(shutil.copy(collected, tmp_path / "own.db"))


@pytest.fixture
def either_store(collected, store_location):
    source = Store.for_reading(collected)
    copy(source, store_location)
    source.database.close()
    return store_location


@pytest.fixture
def bill(ask):
    def run(location, month, *more, config=PRICES, **options):
        month = f"2026-{month:02}"
        return ask(
            "statement", "--month", month, "--store", location, *more, config=config, **options
        )

    return run


def lines(outcome, *names, kind=None):
    names = names or ("group", "owner", "kind", "held_hours", "rate", "cost")
    rows = (row for row in outcome.rows("lines") if kind in (None, row["kind"]))
    return [tuple(row[name] for name in names) for row in rows]


def corrections(outcome):
    return lines(outcome, "corrects", "group", "held_hours", "rate", "cost", kind="correction")
