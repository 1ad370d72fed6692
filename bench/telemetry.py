"""Every job's figures from a real Prometheus, against just fetching the samples.

    python -m bench.telemetry [--gpus 512] [--hours 24]

The GPUs are simulated, with those of dcgm-exporter's default metrics that the figures rest on.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import httpx
import msgspec

STEP = 30
CARDS_PER_NODE = 8
METRICS = [
    *(f"DCGM_FI_DEV_{name}" for name in ("GPU_UTIL", "FB_USED", "FB_FREE", "FB_RESERVED")),
    *(f"DCGM_FI_DEV_{name}" for name in ("MEM_COPY_UTIL", "ENC_UTIL", "DEC_UTIL", "POWER_USAGE")),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
    *(f"DCGM_FI_PROF_{name}_ACTIVE" for name in ("GR_ENGINE", "PIPE_TENSOR", "DRAM")),
]


class Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    values: list[tuple[float, float]]


class Data(msgspec.Struct):
    result: list[Series]


class Answer(msgspec.Struct):
    data: Data


def fetch(url, queries):
    decoder = msgspec.json.Decoder(Answer, strict=False)
    count = 0
    with httpx.Client(
        headers={"Accept-Encoding": "identity"}, timeout=300, trust_env=False
    ) as http:
        for query, at in queries:
            body = http.get(f"{url}/api/v1/query", params={"query": query, "time": at}).content
            count += sum(len(each.values) for each in decoder.decode(body).data.result)
    print(count)


def floor(url, jobs):
    """One query for each metric and hour."""
    start, end = min(job["start"] for job in jobs), max(job["end"] for job in jobs)
    hours = range(start + 3599, end + 3599, 3600)
    fetch(url, ((f"{name}[3599s]", at) for at in hours for name in METRICS))


def per_job(url, jobs):
    """One query for each metric and job. It only fetches and decodes, too."""
    selectors = ((f'{{hpc_job="{j["id"]}"}}[{j["end"] - j["start"]}s]', j["end"]) for j in jobs)
    fetch(url, ((name + selector, at) for selector, at in selectors for name in METRICS))


def make_jobs(gpus, start, end):
    """Each node is split among jobs of 1 to 8 cards, whose median length is an hour."""
    chance, jobs = random.Random(1), []
    for node in range(gpus // CARDS_PER_NODE):
        size = chance.choice([1, 1, 1, 2, 4, 8])
        for first in range(0, CARDS_PER_NODE, size):
            at = start
            while at < end:
                steps = max(10, round(chance.lognormvariate(0, 1) * 3600 / STEP))
                until = end if at + STEP * (steps + 10) > end else at + STEP * steps
                place = {"node": f"n{node:03}", "cards": list(range(first, first + size))}
                use = {
                    "util": chance.choice([0, 10, 50, 80, 90]),
                    "mib": chance.randrange(500, 80000),
                }
                jobs.append({"id": len(jobs) + 1, "start": at, "end": until} | place | use)
                at = until
    return jobs


def simulate(jobs):
    from tests.labs.prometheus import card

    chance = random.Random(2)
    for job in jobs:
        times = range(job["start"], job["end"], STEP)
        for index in job["cards"]:
            target = {"instance": f"{job['node']}:9400", "job": "dcgm", "hpc_job": str(job["id"])}
            labels = card(job["node"], index, **target)
            util = [job["util"] and job["util"] + chance.randint(-5, 5) for _ in times]
            job.setdefault("means", []).append((util[1] + sum(util[1:])) / len(util))
            columns = [
                util,
                *([mib] * len(util) for mib in (job["mib"], 81000 - job["mib"], 920)),
                [value // 3 for value in util],
                *([0] * len(util) for _ in range(2)),
                [round(60 + 3 * value + chance.random(), 3) for value in util],
                [(at - 1_700_000_000) * 200_000 for at in times],
                *([round(value / scale, 6) for value in util] for scale in (103, 290, 370)),
            ]
            for name, values in zip(METRICS, columns, strict=True):
                yield {"__name__": name, **labels}, list(zip(times, values, strict=True))


def as_sacct(jobs):
    def stamp(at):
        return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S")

    return "JobID|JobIDRaw|User|State|Start|End|ElapsedRaw|NodeList|AllocTRES\n" + "".join(
        f"{job['id']}|{job['id']}|u{job['id'] % 50}|COMPLETED|{stamp(job['start'])}|"
        f"{stamp(job['end'])}|{job['end'] - job['start']}|{job['node']}|"
        f"cpu=8,gres/gpu={len(job['cards'])},mem=64G,node=1\n"
        for job in jobs
    )


def check(output, jobs):
    rows = {row["id"]: row for row in json.loads(output)["tables"]["workloads"]["rows"]}
    assert len(rows) == len(jobs), f"{len(rows)} rows for {len(jobs)} jobs"
    for job in jobs:
        row, mean = rows[str(job["id"])], sum(job["means"]) / len(job["means"])
        assert abs(row["util_pct"] - mean) < 0.01, (row, mean)
        assert abs(row["mem_peak_gib"] - job["mib"] / 1024) < 0.01, (row, job)


def main():
    from bench.timing import GPUTALLY, compare, verdict
    from tests.labs.prometheus import Prometheus

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=512)
    parser.add_argument("--hours", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    end = int(time.time()) // 3600 * 3600 - 3600
    start = end - 3600 * options.hours
    jobs = make_jobs(options.gpus, start, end)
    with Prometheus() as server, tempfile.TemporaryDirectory() as folder:
        server.load(simulate(jobs))
        Path(folder, "jobs.json").write_text(json.dumps(jobs))
        Path(folder, "sacct.txt").write_text(as_sacct(jobs))
        samples = options.gpus * len(METRICS) * (end - start) // STEP
        print(f"{options.gpus} GPUs, {options.hours} h, {len(jobs):,} jobs, {samples:,} samples")
        ours = [GPUTALLY, "workloads", "--from", f"{folder}/sacct.txt", "--prometheus", server.url]
        ours += ["-o", "json", "--until", str(end), "--since"]
        peer = [sys.executable, "-m", "bench.telemetry", "--"]
        commands = {
            "gputally workloads": [*ours, str(start)],
            "the same, for a quarter of the window": [*ours, str(end - (end - start) // 4)],
            "fetching and decoding the same samples": [*peer, "floor", server.url, folder],
            "queries per job": [*peer, "per_job", server.url, folder],
        }
        env = {"TZ": "UTC", "HOME": folder, "PATH": "/usr/bin:/bin"}
        whole, part, least, each = compare(commands, rounds=options.rounds, env=env).values()
    check(whole.stdout, jobs)
    assert int(least.stdout) == samples, least.stdout
    met = [
        verdict("time over the floor's", whole.seconds / least.seconds, at_most=1.5),
        verdict("times faster than queries per job", each.seconds / whole.seconds, at_least=4),
        verdict("peak MiB", whole.peak_mib, at_most=1024),
        verdict("memory over a quarter window's", whole.peak_mib / part.peak_mib, at_most=1.25),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:  # One of the peers, in a process of its own.
        way, address, place = sys.argv[2:]
        {"floor": floor, "per_job": per_job}[way](
            address, json.loads(Path(place, "jobs.json").read_text())
        )
    else:
        sys.exit(main())
