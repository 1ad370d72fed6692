"""A month's statement for a large cluster, against the plain ledger of that month.

    python -m bench.statement [--gpus 10240] [--groups 500]

The store is built as in bench.ledger. Each group has four owners, and one job in 200 is lost to
a node's failure. The month is timed open, open after closed ones that it must check for
corrections, and closed.
"""

import argparse
import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

from bench.ledger import copy_back, simulated_day
from bench.timing import GPUTALLY, compare, verdict
from tests.collect.world import HOUR

PRICES = {"a100": Decimal("1.45"), "h100": Decimal("2.61"), "h200": Decimal("3.333")}
APRIL_DAYS_BACK, JANUARY_DAYS_BACK = (29, 58), 148


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_240)
    parser.add_argument("--groups", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="A folder in which the store is kept for reuse.")
    options = parser.parse_args()
    world = simulated_day(options.gpus, 4 * options.groups, options.groups)
    for run in world.runs[::200]:
        run.state = "NODE_FAIL"
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        if not (store := folder / "store.db").exists():
            world.collect(str(store), simulated=True)
            copy_back(store, *APRIL_DAYS_BACK, JANUARY_DAYS_BACK)
        (folder / "site.yaml").write_text(f"prices: {json.dumps(PRICES, default=float)}")
        (folder / "dearer.yaml").write_text("price-overrides: [{per-hour: 4}]")
        jobs = 30 * len(world.runs)
        print(f"April of {options.gpus:,} GPUs, {options.groups} groups and {jobs:,} jobs")
        met, total = _measure(folder, options.rounds)
    seconds = dict.fromkeys(PRICES, 0)
    for run in world.runs:
        seconds[run.grants[0].model] += 30 * run.gpus * (run.ended_at - run.started_at)
    exact = sum(PRICES[model] * own for model, own in seconds.items()) / HOUR
    return verdict("cents off a plain sum", float(100 * abs(total - exact)), at_most=0.5) and met


def _measure(folder: Path, rounds: int) -> tuple[bool, Decimal]:
    env, met = {"TZ": "UTC", "HOME": str(folder)}, []
    common = ["--store", "store.db", "--config", "site.yaml"]
    ledger = [GPUTALLY, "ledger", "--since", "2026-04-01", "--until", "2026-05-01", *common]
    statement = [GPUTALLY, "statement", *common, "--month"]
    _reopen(folder / "store.db")
    for case, closed in (
        ("open", []),
        ("after one closed month", ["2026-03"]),
        ("after three closed months", ["2026-01", "2026-02"]),
        ("closed", ["2026-04"]),
    ):
        for month in closed:
            close = [*statement, month, "--close"]
            subprocess.run(close, env=env, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        april = [*statement, "2026-04"]
        commands = {
            "the plain ledger": ledger,
            f"the statement, {case}": april,
            "the same as JSON, with FOCUS": [*april, "-o", "json"],
        }
        if closed == ["2026-03"]:  # It is then two months' work, for which there is no target.
            commands["the same with all of March to correct"] = [*april, "--config", "dearer.yaml"]
        plain, as_table, as_json, *_ = compare(
            commands, rounds=rounds, env=env, cwd=folder
        ).values()
        met.append(verdict("times the ledger", as_table.seconds / plain.seconds, at_most=2))
        met.append(verdict("times the ledger, as JSON", as_json.seconds / plain.seconds, at_most=2))
    lines = json.loads(as_json.stdout, parse_float=Decimal)["tables"]["lines"]["rows"]
    return all(met), sum(line["cost"] for line in lines)


def _reopen(file: Path) -> None:
    """A kept store has the months that the last run closed."""
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("DELETE FROM statements")


if __name__ == "__main__":
    sys.exit(not main())
