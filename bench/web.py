"""The pages of a large simulated cluster, with its collector running, against /healthz.

    python -m bench.web [--gpus 10240] [--store PATH]

The store has 30 days of runs, lines and buckets, the older days copied from the last. The
collector, another process, adds five minutes a minute.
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

from bench.buckets import fill_buckets
from bench.ledger import copy_back, simulated_day
from bench.timing import GPUTALLY, verdict
from gputally.store.store import Store
from tests.collect.world import DAY, HOUR, T0, World
from tests.labs.prometheus import card

QUICK = ["", "free", "workloads", "nodes", "ledger", "status"]
QUICK += ["workloads?sort=-util_pct&page=3", "workloads?search=u42", "free?page=2"]
SLOW = ["health", "alerts", "metrics"]
NEW = {
    "a node not seen before": "nodes?node={node}",
    "a job not seen before": "job?id={id}",
    "a card not seen before": "card?card={node}/0",
}
PARTS = {part: f"{part}?id={{id}}&part=1" for part in ("faults", "advice", "why")}
READERS, TARGET_MS, BEAT = 20, 300, 150


def running_world(gpus: int) -> World:
    """The simulated day, after which every job that it cut short starts again."""
    world = simulated_day(gpus)
    for run in [run for run in world.runs if run.ended_at >= T0 + DAY]:
        again = dict.fromkeys(("id", "raw_id", "workload"), str(len(world.runs)))
        times = {"submitted_at": T0 + DAY, "started_at": T0 + DAY, "ended_at": T0 + 2 * DAY}
        world.runs.append(replace(run, **again, **times))
    return world


def collect_more(world: World, store: str, seconds: int) -> None:
    """One pass, that much later, with samples of every card for the time between."""
    running = (run for run in world.runs if run.ended_at > T0 + DAY)
    holders = {(run.nodes[0], index): run for run in running for index in run.grants[0].indexes}
    times = range(max(T0 + DAY, int(world.now) - 600), int(world.now) + seconds + 1, BEAT)
    world.series = []
    for node in world.nodes:
        own = [holders.get((node.name, index)) for index in range(node.stocks[0].total)]
        node.stocks = (replace(node.stocks[0], allocated=len(list(filter(None, own)))),)
        for index, run in enumerate(own):
            labels = card(node.name, index, **({"hpc_job": run.id} if run else {}))
            values = {"GPU_UTIL": int(run.summary) if run else 0, "FB_USED": 9000 * bool(run)}
            for name, value in (values | {"POWER_USAGE": 300, "GPU_TEMP": 60}).items():
                samples = [(at, value) for at in times]
                world.series.append(({"__name__": f"DCGM_FI_DEV_{name}", **labels}, samples))
    world.now += seconds
    world.collect(store, since=None, simulated=True)


def keep_collecting(gpus: int, store: str, ready) -> None:
    world = running_world(gpus)
    if Path(store).exists():
        world.now = Store.for_reading(store).clusters()[0].state.reached_at
    else:
        world.collect(store, simulated=True)
        copy_back(Path(store))
        collect_more(world, store, HOUR // 2)
        fill_buckets(Path(store), world.runs)
    ready.send([(run.id, run.nodes[0]) for run in world.runs if run.ended_at > T0 + DAY])
    while True:
        time.sleep(60)
        collect_more(world, store, 300)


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


def first_views(client: httpx.Client, paths: list[str], began: float) -> None:
    for path in paths:
        milliseconds(client, path)
        print(f"  /{path:<43} {time.monotonic() - began:8.1f}", flush=True)


def one_reader(client: httpx.Client, views: dict[str, list[str]]) -> float:
    """Each name's paths, in turn with the others'. Returns the highest p95."""
    times: dict[str, list[float]] = {name: [] for name in ("/healthz", *views)}
    for paths in zip(*views.values(), strict=True):
        for own, path in zip(times.values(), ("healthz", *paths), strict=True):
            own.append(milliseconds(client, path))
    floor = statistics.median(times["/healthz"])
    for name, own in times.items():
        middle = statistics.median(own)
        print(f"  {name:<44} {middle:8.1f} {p95(own):8.1f} {middle / floor:7.0f}", flush=True)
    return max(map(p95, times.values()))


def measure(url: str, jobs: list[tuple[str, str]], rounds: int) -> bool:
    client, began = httpx.Client(base_url=url, timeout=3600, trust_env=False), time.monotonic()
    # Every job is on a node of its own and is used once, so nothing of its pages is kept.
    places = list({node: id for id, node in jobs}.items())
    random.Random(1).shuffle(places)

    def fresh(templates: dict[str, str], count: int) -> dict[str, list[str]]:
        own = [places.pop() for _ in range(count)]
        return {
            name: [path.format(node=node, id=id) for node, id in own]
            for name, path in templates.items()
        }

    def views(front: list[str]) -> dict[str, list[str]]:
        return {f"/{path}": [path] * rounds for path in front} | fresh(NEW, rounds)

    print("Ready after so many seconds from the start")
    first_views(client, QUICK, began)
    print("One reader: the median and p95 in ms, and the median over /healthz's")
    print("While the server makes a week's health and alerts")
    busy = one_reader(client, views(QUICK))
    first_views(client, SLOW, began)
    print("Once it has them")
    settled = one_reader(client, views(QUICK + SLOW))
    print("The parts that load after a job's page")
    one_reader(client, fresh(PARTS, 3))
    unseen = [path for paths in fresh(NEW, rounds // 2).values() for path in paths]
    together, errors = crowd(url, QUICK + SLOW + unseen, rounds // 2)
    print(f"{READERS} readers at once: {len(together)} pages, p95 {p95(together):.0f} ms")
    return all(
        [
            verdict("ms at p95, the slowest page", settled, at_most=TARGET_MS),
            verdict("the same, while slow reports are made", busy, at_most=TARGET_MS),
            verdict(f"errors under {READERS} readers", errors, at_most=0),
        ]
    )


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=10_240)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--store", help="keep the store here (5 GB), or use the one that is here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        store, (ours, theirs) = options.store or f"{folder}/store.db", multiprocessing.Pipe()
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
        print(f"The server's memory peaked at {int(peak) / 1024:.0f} MiB, without its workers")
        return met and collector.is_alive()


if __name__ == "__main__":
    sys.exit(not main())
