"""`ledger` over 30 days of a large cluster, against the same command on an empty store.

    python -m bench.ledger [--gpus 10240]

The last day of a simulated cluster goes through the collector. The days before it are copies of
its runs and lines, written straight into the store. Jobs are measured by their summaries.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from bench.timing import GPUTALLY, compare, verdict
from gputally.store.lines import AMOUNT_COLUMNS
from gputally.store.store import Store
from tests.collect.world import DAY, HOUR, T0, World, job, node

DAYS, OWNERS, CARDS_PER_NODE = 30, 500, 8
MODELS = ("a100", "h100", "h100", "h200")


def simulated_day(gpus: int, owners: int = OWNERS, groups: int = 60) -> World:
    """Jobs of 1 to 8 cards with a median length of two hours, a third of which have queued."""
    chance, world = random.Random(1), World(nodes=[], now=T0 + DAY)
    for number in range(gpus // CARDS_PER_NODE):
        name, model = f"n{number:04}", MODELS[number % len(MODELS)]
        world.nodes.append(node(name, CARDS_PER_NODE, model, pools=(model,), cpus=64))
        size = chance.choice([1, 1, 2, 4, 8])
        for first in range(0, CARDS_PER_NODE, size):
            at, cards = 0.0, tuple(range(first, first + size))
            while at < 23.9:
                end = min(24.0, at + 0.05 + 2 * chance.lognormvariate(0, 1))
                who = chance.randrange(owners)
                more = {"owner": f"u{who}", "group": f"g{who % groups}", "pools": (model,)}
                util = chance.randrange(101)
                run = job(len(world.runs), at, end, name, cards, model=model, util=util, **more)
                run.submitted_at -= chance.choice([0, 0, HOUR])
                world.runs.append(run)
                at = end + chance.random() / 2
    return world


def copy_back(file: Path, first: int = 1, last: int = DAYS, totals_until: int = 0) -> None:
    """To those days back. Under the default retention, lines of this age are still by the hour.

    Other days, as far back as `totals_until`, get only what a sum over whole days reads.
    """
    oldest = max(last, totals_until)
    store = Store.for_writing(str(file), simulated=True)
    database, [cluster] = store.database, store.clusters()
    amounts, runs = ", ".join(AMOUNT_COLUMNS), database.value("SELECT COUNT(*) FROM runs")
    last_run = database.value("SELECT MAX(id) FROM runs")
    with database.writing():
        for days in range(1, oldest + 1):
            is_whole = first <= days <= last
            back, more = days * DAY, days * runs
            name = f"raw_id || '-{days}'"
            start = f"CAST(json_extract(document, '$.started_at') - {back} AS INTEGER)"
            renamed = f"{name} || '/@' || {start}, {name}, {name}, {name}, pools"
            times = (
                f"'$.{field}', json_extract(document, '$.{field}') - {back}"
                for field in ("submitted_at", "started_at", "ended_at")
            )
            ids = (f"'$.{field}', {name}" for field in ("id", "raw_id", "workload"))
            own_row = f"'$.summary', CAST(id + {more} AS TEXT)"
            copy = f"json_set(document, {', '.join([*times, *ids, own_row])})"
            row = f"CASE run_id WHEN 0 THEN 0 ELSE run_id + {more} END"
            for table, columns, last_day in (
                (
                    "runs",
                    f"id + {more}, cluster_id, {renamed}, since - {back}, until - {back}, {copy}",
                    "until",
                ),
                (
                    "lines",
                    f"cluster_id, day - {back}, hour - {back}, {row}, key_id, {amounts}",
                    "day",
                ),
                ("hour_totals", f"cluster_id, hour - {back}, key_id, {amounts}", "hour"),
                ("day_totals", f"cluster_id, day - {back}, key_id, {amounts}", "day"),
                (
                    "demand",
                    f"cluster_id, since - {back}, model, until - {back}, capacity, held, waiting",
                    "since",
                ),
            ):
                ended = f"until > {T0} AND until <= {T0 + DAY}"
                own = ended if table == "runs" else f"{last_day} >= {T0}"
                scope = f"cluster_id = {cluster.id} AND {own}"
                if is_whole or table in ("day_totals", "demand"):
                    database.run(f"INSERT INTO {table} SELECT {columns} FROM {table} WHERE {scope}")
            for table, rest in (("usages", "document"), ("interrupted", "cluster_id")) * is_whole:
                copied = f"SELECT run_id + {more}, {rest} FROM {table} WHERE run_id <= {last_run}"
                database.run(f"INSERT INTO {table} {copied}")
        cluster.state.first_at = T0 - oldest * DAY
        store.save_state(cluster)
    database.close()


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_240)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, world = Path(name), simulated_day(options.gpus)
        world.collect(str(folder / "full.db"), simulated=True)
        one_day = (folder / "full.db").stat().st_size
        copy_back(folder / "full.db")
        # A last pass at an odd time, so that neither end of the window is on the hour.
        world.collect(str(folder / "full.db"), at=24.4, since=None, simulated=True)
        empty = World(nodes=[], now=world.now)
        empty.collect(str(folder / "empty.db"), since=T0 - DAYS * DAY, simulated=True)
        print(f"The ledger of {options.gpus:,} GPUs, with {len(world.runs):,} jobs a day")
        print(f"  runs and lines take {one_day / options.gpus / 1000:.1f} kB for each GPU and day")
        ledger = [GPUTALLY, "ledger", "--since", f"{DAYS}d", "-o", "json", "--store"]
        full, nothing, *_ = compare(
            {
                "30 days": [*ledger, "full.db"],
                "30 days, from an empty store": [*ledger, "empty.db"],
                "30 days by owner": [*ledger, "full.db", "--by", "owner"],
                "30 days by group and day": [*ledger, "full.db", "--by", "group", "--every", "day"],
                "12 hours, whose first is cut and drawn anew": [
                    *ledger,
                    "full.db",
                    "--since",
                    "12h",
                ],
            },
            rounds=options.rounds,
            env={"TZ": "UTC", "HOME": name},
            cwd=folder,
        ).values()
    total = json.loads(full.stdout)["tables"]["ledger"]["total"]
    held = DAYS * sum(run.gpus * (run.ended_at - run.started_at) for run in world.runs) / HOUR
    capacity = options.gpus * (DAYS * 24 + 0.4)
    wrong = abs(total["held_hours"] - held) + abs(total["capacity_hours"] - capacity)
    return all(
        [
            verdict("times the empty store", full.seconds / nothing.seconds, at_most=3),
            verdict("hours that differ from a plain sum", wrong, at_most=0.01),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
