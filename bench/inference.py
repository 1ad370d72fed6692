"""`inference` beside `workloads`, over a week of simulated model servers in a store.

python -m bench.inference [--replicas 1000] [--folder PATH]

Samples come every 15 minutes, so that the store is filled quickly. Its hourly facts are as many.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import polars as pl

from bench.fleet import DAY, START, end_of
from bench.timing import GPUTALLY, compare, run_once, verdict
from gputally.collect.collector import Collector, Sources
from gputally.dataset.connect.telemetry import CleanedFeed
from gputally.model.fleet import Node, Snapshot, Stock
from gputally.model.remarks import Remarks
from gputally.model.runs import Grant, Phase, Run
from gputally.model.usage import Usage
from gputally.model.window import Window, steps
from gputally.sources.telemetry.feed import ExporterFeed
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.sources.telemetry.wire import Batch, side_by_side
from gputally.store.store import Store

NOW, STEP_SECONDS, CARDS_PER_NODE, REPLICAS_EACH = end_of(7), 900, 8, 4
SETTINGS = TelemetrySettings(stale_after=2 * STEP_SECONDS + 60)
_step = (pl.col("time") - START) / STEP_SECONDS
_wave = (_step / 15 + pl.col("series")).sin() + 1
OF_CARDS = {"DCGM_FI_DEV_GPU_UTIL": (45 * _wave).round(), "DCGM_FI_DEV_FB_USED": pl.lit(73_000.0)}
OF_SERVERS = {
    "vllm:request_success_total": 10 * _step,
    "vllm:prompt_tokens_total": 5000 * _step,
    "vllm:generation_tokens_total": 1000 * _step,
    "vllm:time_to_first_token_seconds_sum": 2 * _step,
    "vllm:time_to_first_token_seconds_count": 10 * _step,
    "vllm:kv_cache_usage_perc": _wave / 4,
    "vllm:num_requests_running": (9 * _wave).round(),
    "vllm:num_requests_waiting": _wave.floor(),
}


class Cluster(ExporterFeed):
    """Deployments whose pods each hold a card all week. It is its own scheduler and telemetry."""

    system, clusters = "kubernetes", ("cloud",)

    def __init__(self, replicas: int, remarks: Remarks) -> None:
        super().__init__(SETTINGS, remarks, NOW)
        self.runs = [self._pod(number) for number in range(replicas)]

    def snapshots(self, **options):
        stocks = (Stock(model="h100", total=CARDS_PER_NODE, allocated=CARDS_PER_NODE),)
        nodes = [Node(name=n, stocks=stocks) for n in sorted({run.nodes[0] for run in self.runs})]
        place = {"system": self.system, "cluster": self.clusters[0]}
        return [Snapshot(**place, taken_at=NOW, nodes=nodes, runs=self.runs)]

    def history(self, query):
        return self.runs

    def stored_usage(self, runs, *, thorough=False):
        return [Usage()] * len(runs)

    def _pod(self, number: int) -> Run:
        node, name = f"n{number // CARDS_PER_NODE}", f"llm{number // REPLICAS_EACH}"
        return Run(
            **{"system": self.system, "cluster": self.clusters[0], "scheduler": None},
            **{"id": f"ml/{name}-{number}", "raw_id": f"uid-{number}", "container": "main"},
            **{"workload": f"ml/Deployment/{name}", "kind": "Deployment", "name": name},
            **{"owner": "ml", "group": "ml", "phase": Phase.HOLDING, "state": "Running"},
            **{"started_at": START, "elapsed_seconds": NOW - START, "nodes": (node,), "gpus": 1},
            grants=(Grant(node=node, model="h100", gpus=1, cards=1),),
        )

    def _batch(self, metrics: dict[str, pl.Expr], window: Window) -> Batch:
        times = [t for t in range(START, NOW, STEP_SECONDS) if window.start <= t <= window.end]
        series = pl.DataFrame({"series": range(len(self.runs))}, {"series": pl.UInt32})
        rows = series.join(pl.DataFrame({"time": times}, {"time": pl.Float64}), how="cross")
        labels = [
            {"namespace": "ml", "pod": run.id[3:], "container": "main", "Hostname": run.nodes[0]}
            | {"gpu": str(number % CARDS_PER_NODE), "UUID": f"GPU-{number}"}
            for number, run in enumerate(self.runs)
        ]
        return side_by_side(
            Batch([{"__name__": name, **each} for each in labels], rows.with_columns(value=value))
            for name, value in metrics.items()
        )

    @cached_property
    def _whole(self) -> Batch:
        return self._batch(OF_CARDS, Window(START, NOW))

    def _server_batches(self, window: Window) -> Iterator[Batch]:
        return (self._batch(OF_SERVERS, day) for day in steps(window, DAY))


def fill(store: Path, replicas: int) -> None:
    remarks = Remarks()
    cluster = Cluster(replicas, remarks)
    telemetry = CleanedFeed(cluster, remarks, SETTINGS.stale_after)
    opened = Store.for_writing(str(store), simulated=True, zone="UTC")
    sources = Sources([cluster], telemetry, remarks, servers=cluster)
    Collector(opened, clock=lambda: NOW).run_once(sources, since=START)
    opened.database.close()
    assert not remarks.problems, remarks.problems


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="Keeps the store, and uses it again.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store = (options.folder or Path(scratch)) / f"servers-{options.replicas}.db"
        if not store.exists():
            fill(store, options.replicas)
        print(f"A week of {options.replicas:,} replicas, from the store")
        commands = {
            name: [GPUTALLY, name, "--store", store, "--since", "7d"]
            for name in ("workloads", "inference")
        }
        workloads, inference = compare(commands, rounds=options.rounds).values()
        answer = json.loads(run_once([*commands["inference"], "-o", "json"], None, None).stdout)
    counted = answer["tables"]["servers"]["total"]["output_tokens"]
    made = options.replicas * 1000 * 7 * DAY // STEP_SECONDS
    ratio = inference.seconds / workloads.seconds
    return verdict("times the time of workloads", ratio, at_most=2) & verdict(
        "tokens lost or counted twice", abs(counted - made), at_most=0
    )


if __name__ == "__main__":
    sys.exit(not main())
