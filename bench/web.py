"""The pages of a large simulated cluster, with its collector running, against /healthz.

    python -m bench.web [--gpus 10240]

The store is bench.ledger's: 30 days of runs and lines, the older days copied from the last. Only
the last half hour has readings. The collector, another process, adds five minutes a minute.
"""

import argparse
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
from msgspec.structs import replace

from bench.ledger import copy_back, simulated_day
from bench.timing import GPUTALLY, verdict
from tests.collect.world import DAY, HOUR, T0, World
from tests.labs.prometheus import card

FRONT = ["", "free", "workloads", "nodes", "ledger", "health", "alerts", "status"]
FRONT += ["workloads?sort=-util_pct&page=3", "workloads?search=u42", "free?page=2", "metrics"]
READERS, TARGET_MS, BEAT = 20, 300, 150


def fill(gpus: int, store: str) -> World:
    world = simulated_day(gpus)
    running = [run for run in world.runs if run.ended_at >= T0 + DAY]
    world.collect(store, simulated=True)
    copy_back(Path(store))
    held: dict[str, int] = {}
    for run in running:
        again = dict.fromkeys(("id", "raw_id", "workload"), str(len(world.runs)))
        times = {"submitted_at": T0 + DAY, "started_at": T0 + DAY, "ended_at": T0 + 2 * DAY}
        world.runs.append(run := replace(run, **again, **times))
        held[run.nodes[0]] = held.get(run.nodes[0], 0) + round(run.gpus)
        values = {"GPU_UTIL": int(run.summary), "FB_USED": 9000, "POWER_USAGE": 300, "GPU_TEMP": 60}
        for index in run.grants[0].indexes:
            labels = card(run.nodes[0], index, hpc_job=run.id)
            for name, value in values.items():
                samples = [(at, value) for at in range(T0 + DAY, T0 + DAY + HOUR, BEAT)]
                world.series.append(({"__name__": f"DCGM_FI_DEV_{name}", **labels}, samples))
    for node in world.nodes:
        node.stocks = (replace(node.stocks[0], allocated=held.get(node.name, 0)),)
    world.collect(store, at=24.5, since=None, simulated=True)
    return world


def keep_collecting(gpus: int, store: str, ready) -> None:
    world = fill(gpus, store)
    ready.send([(run.id, run.nodes[0]) for run in world.runs if run.ended_at > T0 + DAY])
    while True:
        time.sleep(60)
        world.collect(store, at=(world.now - T0 + 300) / HOUR, since=None, simulated=True)


def milliseconds(client: httpx.Client, path: str) -> float:
    began = time.perf_counter()
    client.get(f"/{path}").raise_for_status()
    return 1000 * (time.perf_counter() - began)


def p95(times: list[float]) -> float:
    return statistics.quantiles(times, n=20, method="inclusive")[-1]


def crowd(url: str, paths: list[str], each: int) -> tuple[list[float], int]:
    def read(seed: int) -> list[float | None]:
        times: list[float | None] = []
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
            for path in random.Random(seed).choices(paths, k=each):
                try:
                    times.append(milliseconds(client, path))
                except httpx.HTTPError:
                    times.append(None)
        return times

    with ThreadPoolExecutor(READERS) as pool:
        times = [one for own in pool.map(read, range(READERS)) for one in own]
    return [one for one in times if one is not None], times.count(None)


def measure(url: str, jobs: list[tuple[str, str]], rounds: int) -> bool:
    client = httpx.Client(base_url=url, timeout=1800, trust_env=False)
    print("The first view after the start, in ms")
    for path in FRONT:
        print(f"  /{path:<43} {milliseconds(client, path):8.0f}", flush=True)
    times: dict[str, list[float]] = {path: [] for path in ("healthz", *FRONT)}
    for _ in range(rounds):
        for path, own in times.items():
            own.append(milliseconds(client, path))
    # Each of these is new to the server, so nothing of it is kept.
    fresh = {
        "a node not seen before": "nodes?node={node}",
        "a job not seen before": "job?id={id}",
        "a card not seen before": "card?card={node}/0",
    }
    picked = random.Random(1).sample(list({node: id for id, node in jobs}.items()), rounds)
    for name, path in fresh.items():
        times[name] = [milliseconds(client, path.format(node=node, id=id)) for node, id in picked]
    floor = statistics.median(times["healthz"])
    print(f"One reader, {rounds} times each: median and p95 in ms, and the median over /healthz's")
    for name, own in times.items():
        middle = statistics.median(own)
        label = name if name in fresh else f"/{name}"
        print(f"  {label:<44} {middle:8.1f} {p95(own):8.1f} {middle / floor:7.0f}", flush=True)
    unseen = [f"nodes?node={node}" for _, node in jobs[:: len(jobs) // 3]]
    together, errors = crowd(url, FRONT + unseen, rounds // 2)
    print(f"{READERS} readers at once: {len(together)} pages, p95 {p95(together):.0f} ms")
    front, drilled = (max(p95(times[name]) for name in names) for names in (FRONT, fresh))
    return all(
        [
            verdict("ms at p95, the slowest front page", front, at_most=TARGET_MS),
            verdict("ms at p95, the slowest page not seen before", drilled, at_most=TARGET_MS),
            verdict(f"errors under {READERS} readers", errors, at_most=0),
        ]
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_240)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        store, (ours, theirs) = f"{folder}/store.db", multiprocessing.Pipe()
        collector = multiprocessing.get_context("spawn").Process(
            target=keep_collecting, args=(options.gpus, store, theirs), daemon=True
        )
        collector.start()
        theirs.close()
        stack.callback(collector.kill)
        jobs = ours.recv()
        print(f"{options.gpus:,} GPUs and {len(jobs):,} running jobs", flush=True)
        command = [GPUTALLY, "serve", "--store", store, "--port", "0"]
        environment = {"HOME": folder, "TZ": "UTC"}
        server = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        stack.callback(server.kill)
        url = re.search(r"http://\S+(?=/)", server.stderr.readline())[0]
        met = measure(url, jobs, options.rounds)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]
        print(f"The server's memory peaked at {int(peak) / 1024:.0f} MiB")
        return met and collector.is_alive()


if __name__ == "__main__":
    sys.exit(not main())
