"""All alerts on saved sacct text of 100,000 simulated jobs, and of ten times as many.

The larger history is ten copies of the smaller, each with its own ids, owners and nodes. So a rule
that ranks nobody must find exactly ten times as much. python -m bench.scale [--jobs 100000]
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from bench.parity import FLAGS
from bench.timing import GPUTALLY, Timing, compare, verdict
from gputally.rules import RULE_NAMES
from gputally.rules.rule import TopOwnersRule, rule_type
from tests.labs.history.make_jobs import generate

TIMES = 10
DRIFT = 1.2  # Of the machine's speed, between two runs.
NOW = 1_798_000_000
FIELDS = (
    "JobID|JobIDRaw|Cluster|User|Account|Partition|QOS|State|Submit|Eligible|Start|End|ElapsedRaw|"
    "TimelimitRaw|NodeList|ReqTRES|AllocTRES|AdminComment|JobName"
)
RANKING = tuple(name for name in RULE_NAMES if issubclass(rule_type(name), TopOwnersRule))


def line(job: dict, copy: int) -> str:
    own = {name: f"{copy + 1}{job[name]}" for name in ("jobid", "jobidraw")}
    own["user"] = f"{job['user']}c{copy}"
    own["nodelist"] = f"r{copy}{job['nodelist']}" if job["start"] else job["nodelist"]
    values = map((job | own).get, FIELDS.lower().split("|"))
    return "|".join("Unknown" if value is None else str(value) for value in values) + "\n"


def write(folder: Path, count: int) -> None:
    jobs = list(generate(count, now=NOW))
    shutil.copy(Path(__file__).with_name("shield.yaml"), folder / "config.yaml")
    for copies in (1, TIMES):
        with (folder / f"{copies}.txt").open("w") as file:
            file.write(FIELDS + "\n")
            file.writelines(line(job, copy) for copy in range(copies) for job in jobs)


def unranked_findings(timing: Timing) -> Counter[str]:
    rows = json.loads(timing.stdout)["tables"]["findings"]["rows"]
    return Counter(row["rule"] for row in rows if not row["rule"].startswith(RANKING))


def grows_in_step(folder: Path, count: int, words: list[str]) -> tuple[bool, Timing, Timing]:
    # The history has damaged summaries, so the reports end "in part".
    in_part = ["/bin/sh", "-c", '"$@" 2>log || [ $? = 3 ]', "sh", GPUTALLY, *words]
    small, large = compare(
        {f"{words[0]}, {n * count:,} jobs": [*in_part, "--from", f"{n}.txt"] for n in (1, TIMES)},
        rounds=1,
        env={"PATH": str(folder), "HOME": str(folder)},
        cwd=folder,
    ).values()
    time = verdict("times the time", large.seconds / small.seconds, at_most=TIMES * DRIFT)
    memory = verdict("times the memory", large.peak_mib / small.peak_mib, at_most=TIMES)
    return time and memory, small, large


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    count = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(folder, count)
        print(f"All alerts from saved text, {count:,} jobs and {TIMES} times as many", flush=True)
        tables, _, _ = grows_in_step(folder, count, ["shield", *FLAGS])
        as_json = ["alerts", "--config", "config.yaml", "-o", "json"]
        alerts, small, large = grows_in_step(folder, count, as_json)
    few, many = unranked_findings(small), unranked_findings(large)
    print(f"  {few.total():,} and {many.total():,} findings of {len(few)} rules that rank nobody")
    off = sum(many[rule] != TIMES * few[rule] for rule in few | many)
    return all([tables, alerts, verdict("rules not at ten times", off, at_most=0), few])


if __name__ == "__main__":
    sys.exit(not main())
