"""How many replicas a server needs. Every gauge here is simulated."""

import csv
from collections import defaultdict
from itertools import pairwise

import pytest

from tests.simulated_servers import CONFIG, Servers
from tests.simulated_site import HOUR, T0


def during(hours, busy, otherwise):
    return lambda at: busy if T0 + hours[0] * HOUR < at <= T0 + hours[1] * HOUR else otherwise


def answers(ask, site, folder):
    rows = ask("inference", *site.save(folder), *site.window, config=CONFIG).rows("servers")
    return {row["id"].rpartition("/")[2]: row for row in rows}


def without(site, name, gauge):
    site.series = [
        (labels, samples)
        for labels, samples in site.series
        if not (labels["pod"].startswith(name) and gauge in labels["__name__"])
    ]


def test_cache_batch_and_queue_decide(ask, tmp_path):
    site = Servers(hours=100, step=300 * 4)
    loads = {
        "quiet": {"cache": 0.01},
        "some": {"cache": 0.35},  # At 6 replicas: 35% * (8/6)² = 62%. At 5: 90%.
        "large-batch": {"running": 27},  # At 6: 27 * (8/6)² = 48.
        "enough": {"cache": 0.69},
        "full": {"cache": 0.875},  # 87.5% * 8 / 10 = 70%.
        "queued": {"cache": 0.5, "running": 20, "waiting": 10},  # Half as much again is asked.
        "flooded": {"cache": 0.99, "running": 20, "waiting": 900},
        "one-spike": {"cache": during((50, 51), 0.99, 0.01)},
        "daily-peak": {"cache": lambda at: 0.875 if at % (24 * HOUR) // HOUR == 9 else 0.01},
        "slots-free": {"running": 1},
        "slots-taken": {"running": 4},
        "one-slot": {"running": 1, "waiting": 0.5},
        "no-gauges": {},
    }
    for name, load in loads.items():
        site.deployment(name, 8, **load)
    for number in range(8):
        site.vllm(site.pod(f"uneven-{number}", "Deployment/uneven"), cache=0.01 if number else 0.9)
        # Six of the eight went three days ago, or three hours ago.
        for name, hours in (("shrunk", 28), ("shrinking", 97)):
            ended = T0 + hours * HOUR if number > 1 else None
            pod = site.pod(f"{name}-{number}", f"Deployment/{name}", ended=ended)
            site.vllm(pod, cache=0.01)
    for name in ("slots", "one-slot", "no-gauges"):
        without(site, name, "cache")
    without(site, "no-gauges", "num_requests")
    found = answers(ask, site, tmp_path)
    assert {name: (row["replicas_needed"], row["status"]) for name, row in found.items()} == {
        "quiet": (4, "oversized"),
        "some": (6, "oversized"),
        "large-batch": (6, "oversized"),
        "enough": (8, "ok"),
        "full": (10, "saturated"),
        "queued": (12, "saturated"),
        "flooded": (16, "saturated"),
        "one-spike": (8, "ok"),
        "daily-peak": (10, "saturated"),
        "slots-free": (4, "oversized"),
        "slots-taken": (8, "ok"),
        "one-slot": (8, "ok"),
        "no-gauges": (None, None),
        "uneven": (8, "ok"),
        "shrunk": (2, "ok"),
        "shrinking": (4, "ok"),
    }
    assert found["uneven"]["basis"].endswith("That is a mean: one had 90% of its cache in use.")
    assert found["shrinking"]["basis"].endswith("It had more replicas then.")
    assert found["quiet"]["basis"] == (
        "At the busiest in 4d 4h measured, a replica had 1% of its cache in use, 1 request "
        "running, 0 waiting. At most half go at a time."
    )
    assert "no cache gauge" in found["slots-free"]["basis"]


def curves(real):
    """For each set-up: (offered, served, running, waiting) a second, at rising loads.

    The file has rates and latencies. The gauges follow from them by Little's law.
    """
    runs = defaultdict(list)
    with (real / "vllm-load/master_results.csv").open() as file:
        for row in csv.DictReader(file):
            runs[row["config"]].append(row)
    for name, rows in runs.items():
        rows.sort(key=lambda row: float(row["rps"]))
        unqueued, points = min(float(row["ttft_mean_ms"]) for row in rows), []
        for row in rows:
            served, first = float(row["request_throughput"]), float(row["ttft_p50_ms"])
            running = served * (float(row["e2el_p50_ms"]) - first + unqueued) / 1000
            waiting = served * (float(row["ttft_mean_ms"]) - unqueued) / 1000
            points.append((float(row["rps"]), served, running, waiting))
        between = [tuple(map(lambda *two: sum(two) / 2, *pair)) for pair in pairwise(points[:4])]
        yield name.lower(), sorted(points + between)


# How full the cache is at the largest batch. The batch may be limited before the cache is.
@pytest.mark.parametrize("fullest", [1, 0.3, None])
def test_no_advised_count_saturates_a_measured_server(real, ask, tmp_path, fullest):
    site, replicas, loads = Servers(hours=0.25, step=300), 8, {}
    for config, points in curves(real):
        capacity, batch = (max(each[n] for each in points) for n in (1, 2))
        for number, (offered, _, running, waiting) in enumerate(points):
            name = f"{config}-{number}"
            loads[name] = offered, capacity
            cache = fullest and fullest * running / batch
            site.deployment(name, replicas, cache=cache, running=running, waiting=waiting)
    found = answers(ask, site, tmp_path)
    fewer = 0
    for name, (offered, capacity) in loads.items():
        needed = found[name]["replicas_needed"]
        assert needed >= replicas / 2, name
        if needed < replicas:
            fewer += 1
            assert offered * replicas / needed < 0.9 * capacity, name
        if offered >= 2 * capacity:
            assert found[name]["status"] == "saturated", name
    assert len(loads) == 200
    assert fewer >= (15 if fullest else 1)  # Or never advising any would pass.
