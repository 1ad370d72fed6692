"""One collection pass over a large cluster, against just fetching the same data.

    python -m bench.collect [--gpus 10240]

Slurm and Prometheus are real, and the GPUs simulated. Each round starts from the same store and
collects the next five minutes, as a collector that keeps up does.
"""

import argparse
import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.telemetry import CARDS_PER_NODE, METRICS, STEP, fetch, simulate

LATE = 65  # A collector makes its pass this long after each five minutes of the clock.
# So as not to wait for it, the clock is set. The samples are loaded ahead of time to match.
AT_TIME = (
    "import sys, time; now = float(sys.argv.pop(1)); time.time = lambda: now; "
    "from gputally.cli.main import main; main()"
)
SLURM = (
    "scontrol -a -d show node; scontrol -a -d show job; scontrol -a -o show partition; "
    "squeue -a -h -O JobID,UserName,State,NodeList,tres-alloc; sacctmgr -nP show event; "
    "sacct -a -X -D -n -P -S now-30minutes -E now -o JobIDRaw,JobID,User,Account,Partition,State,"
    "Submit,Start,End,NodeList,AllocTRES,ReqTRES,AdminComment,JobName"
)


def floor(url: str, start: int, end: int) -> None:
    """Slurm's replies unread, and one query for each metric, decoded."""
    subprocess.run(SLURM, shell=True, check=True, stdout=subprocess.DEVNULL)
    fetch(url, ((f"{name}[{end - start}s]", end) for name in METRICS))


def hold_every_card(lab, nodes: int) -> list[dict]:
    """Half of the nodes have one job, and half two."""
    lab.shell(
        f"as_user games bash -c 'for i in $(seq {nodes // 2}); do "
        "salloc -Q -I --no-shell -p scale -c8 --gres=gpu:8; done'\n"
        f"as_user mail bash -c 'for i in $(seq {2 * (nodes - nodes // 2)}); do "
        "salloc -Q -I --no-shell -p scale -c4 --gres=gpu:4; done'"
    )
    chance, jobs, taken = random.Random(1), [], {}
    for line in lab.shell("squeue -h -S i -o '%A %N %b'").splitlines():
        number, node, gres = line.split()
        first = taken.get(node, 0)
        taken[node] = first + int(gres.rpartition(":")[2])
        use = {"util": chance.choice([0, 10, 50, 80, 90]), "mib": chance.randrange(500, 80000)}
        jobs.append({"id": int(number), "node": node, "cards": range(first, taken[node])} | use)
    return jobs


def main() -> bool:
    from bench.timing import GPUTALLY, compare, run_once, verdict
    from tests.labs.prometheus import Prometheus
    from tests.labs.slurm import running_slurm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_240)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    nodes = options.gpus // CARDS_PER_NODE
    with running_slurm(nodes) as lab, Prometheus() as server, tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), hold_every_card(lab, nodes)
        hour = int(time.time()) // 3600 * 3600 + 7200
        before, until = hour + 1500 + LATE, hour + 1800 + LATE
        while len(lab.shell("sacct -a -X -n -s R -o JobID").split()) < len(jobs):
            time.sleep(1)
        times = {"start": hour - 600, "end": until + STEP - until % STEP}
        server.load(simulate([job | times for job in jobs]))

        def collect(now: int, store: str, *more: str) -> list[str]:
            words = ["collect", "--once", "--prometheus", server.url, "--store", store, *more]
            return [sys.executable, "-c", AT_TIME, str(now), *words]

        backfill = run_once(collect(before, "before.db", f"--since={hour}"), lab.env, folder)
        print(f"One pass over {options.gpus:,} GPUs, {len(jobs):,} jobs, {len(METRICS)} metrics")
        print(f"  the first 26 minutes took {backfill.seconds:.0f} s, {backfill.peak_mib:.0f} MiB")
        bare = f"from bench.collect import floor; floor({server.url!r}, {before - LATE}, {until})"
        afresh = ["sh", "-c", 'rm -f store.db* && cp before.db store.db && exec "$@"', "sh"]
        ours, fetching = compare(
            {
                "gputally collect --once": [*afresh, *collect(until, "store.db")],
                "just fetching the same data": [sys.executable, "-c", bare],
            },
            rounds=options.rounds,
            env=lab.env | {"PYTHONPATH": str(Path(__file__).parent.parent)},
            cwd=folder,
        ).values()
        ledger = [GPUTALLY, "ledger", "--store", "store.db", "-o", "json"]
        total = json.loads(run_once(ledger, lab.env, folder).stdout)["tables"]["ledger"]["total"]
        hours = (until - hour) / 3600
        used = sum(len(job["cards"]) * job["util"] / 100 for job in jobs) * hours
        with sqlite3.connect(folder / "store.db") as store:
            [(size,)] = store.execute("SELECT SUM(LENGTH(content)) FROM blocks")
        per_day = size / options.gpus * 86400 / (until - LATE - hour + 600)
        print(
            f"  buckets take {per_day / 1000:.0f} kB for each GPU and day, before they are packed"
        )
        return all(
            [
                verdict("times just fetching", ours.seconds / fetching.seconds, at_most=2),
                verdict("GiB of memory", ours.peak_mib / 1024, at_most=1),
                verdict(
                    "% that used hours are off",
                    abs(100 * total["used_hours"] / used - 100),
                    at_most=0.1,
                ),
                verdict("hours unmeasured", total["unmeasured_hours"], at_most=0.01),
            ]
        )


if __name__ == "__main__":
    sys.exit(not main())
