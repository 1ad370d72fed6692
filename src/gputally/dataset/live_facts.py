"""Facts straight from the schedulers and from telemetry, in one pass over the samples."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import polars as pl
from msgspec.structs import replace

from gputally.dataset.base import Dataset, FactQuery
from gputally.dataset.facts import ALL_TIME, Facts
from gputally.dataset.hangs_live import live_hangs
from gputally.dataset.live_clusters import LiveCluster, compute_live, every_cluster
from gputally.model.allocations import allocation_of
from gputally.model.facts import is_one_of, run_number
from gputally.model.hangs import Hang
from gputally.model.holdings import Holding
from gputally.model.runs import Run
from gputally.model.shifts import Shift
from gputally.model.telemetry import Query
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.pipeline.cluster_facts import ClusterFacts, Wanted, covering, query_for, widened
from gputally.pipeline.run_usage import RunUsage
from gputally.pipeline.sums import combined


class LiveFacts(Facts):
    def __init__(self, data: Dataset, query: FactQuery) -> None:
        super().__init__(data, query)
        # The whole fleet is read anyway where no runs are named, so its devices cost little more.
        self._with_devices = query.runs is None and query.hours

    def holdings(self) -> list[Holding]:
        computed, nodes = self._compute(Wanted()), self._query.nodes
        return [
            each
            for facts in computed
            for each in facts.attribution.during(self.window or ALL_TIME)
            if not nodes or not set(nodes).isdisjoint(each.allocation.run.nodes)
        ]

    def shifts(self) -> list[Shift]:
        computed = self._compute(Wanted())
        return [each for facts in computed for each in facts.inputs.shifts.found.values()]

    def _history(self) -> Sequence[Run]:
        return [run for cluster in self._clusters for run in cluster.runs]

    def _sampled(self) -> list[Usage | None]:
        found = {}
        for facts in self._computed:
            gpus, hosts = (
                combined([each.rows().drop("period")], ("run", "device"))
                for each in (facts.runs.gpus, facts.runs.hosts)
            )
            usage = RunUsage(gpus, hosts, facts.runs.series.by_key() if facts.runs.series else {})
            for number, whole in facts.inputs.allocations.items():
                if measured := allocation_of(whole.run, facts.inputs.now, self.window):
                    found[number] = usage.of(number, measured, facts.attribution.of(whole))
        return [found.get(run_number(run)) for run in self.listed]

    def _hours(self, edges: Sequence[float]) -> list[pl.DataFrame]:
        listed = is_one_of(self.listed)
        since = pl.lit(pl.Series(edges, dtype=pl.Float64)).gather("period")
        return [
            facts.hours()
            .filter(listed)
            .with_columns(cluster=pl.lit(facts.inputs.cluster, pl.String), since=since)
            .drop("period")
            for facts in self._computed
        ]

    def _hangs(self) -> list[Hang]:
        computed = self._computed if self._query.hours else self._compute(Wanted(spins=True))
        return live_hangs(self._data, self._clusters, computed, self.window or ALL_TIME)

    def _devices(self) -> list[pl.DataFrame]:
        if not self._with_devices:
            self._with_devices = True
            self.__dict__.pop("_computed", None)
        return [
            combined([facts.devices.sums.rows().drop("period")], ["device"]).with_columns(
                cluster=pl.lit(facts.inputs.cluster, pl.String)
            )
            for facts in self._computed
        ]

    @cached_property
    def _clusters(self) -> list[LiveCluster]:
        data, runs = self._data, self._query.runs
        if runs is None:
            return every_cluster(data, self.window, self._query.owners)
        by_cluster: defaultdict[tuple[str, str | None], list[Run]] = defaultdict(list)
        for run in runs:
            by_cluster[run.system, run.cluster].append(run)
        return [LiveCluster.of_runs(data, own) for own in by_cluster.values()]

    @cached_property
    def _computed(self) -> list[ClusterFacts]:
        failures = len(self._data.remarks.problems)
        hours = self._query.hours
        computed = self._compute(
            replace(self._wanted, hours=hours, spins=hours, devices=self._with_devices)
        )
        self._failed = len(self._data.remarks.problems) > failures
        return computed

    def _compute(self, wanted: Wanted) -> list[ClusterFacts]:
        data, window, clusters = self._data, self.window, self._clusters
        nodes, readings = self._query.nodes, wanted.readings
        lives = [each for run in self.listed if (each := allocation_of(run, data.now, window))]
        windows: list[Window] | None = covering(lives)
        query = query_for([each.run for each in lives], readings)
        if wanted.devices:
            known = {(each.system, each.name) for each in clusters}
            snapshots = [] if self._query.runs is None else data.snapshots(required=False)
            idle = [each for each in snapshots if (each.system, each.cluster) not in known]
            clusters = [*clusters, *(LiveCluster.of_snapshot(data, each) for each in idle)]
            windows, query = [window] if window else None, Query(readings=readings, nodes=nodes)
        elif self._query.runs is None:
            query = Query(readings=readings, nodes=nodes)
        if windows and (wanted.hours or wanted.devices):
            windows = covering(
                Window(w.start, min(w.end, data.now + 1)) for w in map(widened, windows)
            )
        windows = windows if self._query.sampled else []
        whole = window or ALL_TIME
        edges = self._price_edges if wanted.hours else [whole.start, whole.end]
        return compute_live(data, clusters, edges, wanted, query, windows)
