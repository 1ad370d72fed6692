"""The too-powerful alert from a store of 100,000 jobs, against Job Defense Shield on slurmdbd.

python -m bench.stored_alert [--jobs 100000]
"""

import argparse
import json
import sys

from bench.peer import SHIELD, long_history
from bench.timing import GPUTALLY, compare, run_once, verdict

FLAGS = ["--config-file", "config.yaml", "--gpu-model-too-powerful"]
ALERTS = [GPUTALLY, "alerts", "gpu-model-too-powerful", "--config", "config.yaml"]


def findings(output: bytes) -> list[dict[str, object]]:
    """Without what comes from a job's account and name, which a live alert does not ask for."""
    rows = json.loads(output)["tables"]["findings"]["rows"]
    unasked = ("group", "name", "purpose")
    return [{key: row[key] for key in row if key not in unasked} for row in rows]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with long_history(options.jobs) as (lab, folder):
        print(f"The too-powerful alert from the store, {options.jobs:,} jobs")
        # The simulated clusters have accounting and no controller, so collection ends "in part".
        collect = f"{GPUTALLY} collect --once --cluster all --since 8d --store store.db 2>log"
        filled = run_once(["sh", "-c", f"{collect} || [ $? = 3 ]"], lab.env, folder)
        size_mib = (folder / "store.db").stat().st_size / 2**20
        print(f"  collected in {filled.seconds:.0f} s with {filled.peak_mib:.0f} MiB of memory")
        print(f"  the store takes {size_mib:.0f} MiB")
        peer, ours, _ = compare(
            {
                "Job Defense Shield 1.3.4": [SHIELD, *FLAGS],
                "gputally alerts --store": [*ALERTS, "--store", "store.db"],
                "importing Polars, and nothing else": [sys.executable, "-c", "import polars"],
            },
            rounds=options.rounds,
            env=lab.env | {"SLURM_TIME_FORMAT": "%s"},
            cwd=folder,
        ).values()
        stored = run_once([*ALERTS, "--store", "store.db", "-o", "json"], lab.env, folder).stdout
        window = [f"--{name}={at}" for name, at in json.loads(stored)["window"].items()]
        live, stored = (
            findings(run_once([*ALERTS, *window, *store, "-o", "json"], lab.env, folder).stdout)
            for store in ([], ["--store", "store.db"])
        )
        print(f"  {len(stored)} findings from the store, {len(live)} from sacct")
        differing = {json.dumps(row) for row in live} ^ {json.dumps(row) for row in stored}
        return all(
            [
                verdict("times faster than the peer", peer.seconds / ours.seconds, at_least=20),
                verdict("findings that differ from sacct's", len(differing), at_most=0),
                bool(live),
            ]
        )


if __name__ == "__main__":
    sys.exit(not main())
