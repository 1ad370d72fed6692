"""rightsize and backtest on a store of 100,000 simulated jobs, against one run of alerts.

python -m bench.advice [--jobs 100000] [--keep FOLDER]
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from bench.peer import long_history
from bench.timing import GPUTALLY, compare, run_once, verdict

RULE = "gpu-model-too-powerful"
VALUES = "gpu_util_threshold=10,15,20,25,30"


def fill(folder: Path, jobs: int) -> None:
    with long_history(jobs) as (lab, work):
        # The simulated clusters have accounting and no controller, so collection ends "in part".
        collect = f"{GPUTALLY} collect --once --cluster all --since 8d --store store.db 2>log"
        run_once(["sh", "-c", f"{collect} || [ $? = 3 ]"], lab.env, work)
        shutil.copytree(work, folder, dirs_exist_ok=True)


def measure(folder: Path, rounds: int) -> bool:
    def command(*words: str) -> list[str]:
        return [GPUTALLY, *words, "--config", "config.yaml", "--store", "store.db"]

    def rows(table: str, *words: str) -> list[dict[str, object]]:
        output = run_once(command(*words, "-o", "json"), None, folder).stdout
        return json.loads(output)["tables"][table]["rows"]

    every, one, rightsize, backtest = compare(
        {
            "alerts, the config's 13 entries": command("alerts"),
            f"alerts {RULE}": command("alerts", RULE),
            "rightsize": command("rightsize"),
            "backtest, 5 values, 7 daily passes": command("backtest", RULE, "--set", VALUES),
        },
        rounds=rounds,
        cwd=folder,
    ).values()
    advised = rows("advice", "rightsize")
    mailed = [row["people_mailed"] for row in rows("results", "backtest", RULE, "--set", VALUES)]
    print(f"  {len(advised):,} workloads are advised; the values would mail {mailed} people")
    for name, timing in (("rightsize", rightsize), ("backtest", backtest)):
        print(f"  {f'{name} over alerts of one rule':<44} {timing.seconds / one.seconds:8.2f}")
    return all(
        [
            verdict("rightsize over alerts", rightsize.seconds / every.seconds, at_most=2),
            verdict("backtest over alerts", backtest.seconds / every.seconds, at_most=5),
            advised,
            any(mailed),
        ]
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="Leave the store here, or use the one that is.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        if not (folder / "store.db").exists():
            fill(folder, options.jobs)
        print("Advice from the store")
        return measure(folder, options.rounds)


if __name__ == "__main__":
    sys.exit(not main())
