"""Facts from a store: sums of its tables, with the pipeline run only for what they lack."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import polars as pl
from msgspec.structs import replace

from gputally.dataset.base import FactQuery
from gputally.dataset.facts import ALL_TIME, Facts
from gputally.dataset.hangs_stored import stored_hangs
from gputally.dataset.run_rows import RunRows
from gputally.dataset.stored_cluster import StoredCluster
from gputally.dataset.stored_history import stored_history
from gputally.model.hangs import Hang
from gputally.model.holdings import Holding
from gputally.model.run_table import SUMMARY_COLUMNS
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import RunQuery
from gputally.model.usage import Usage
from gputally.model.window import Window, joined
from gputally.pipeline.cluster_facts import Wanted

if TYPE_CHECKING:
    from gputally.dataset.stored import StoredDataset

_RUNS_AT_A_GO = 30_000
_OWN_NEEDS = (*SUMMARY_COLUMNS, *"gpus phase nodes elapsed_seconds started_at ended_at".split())


class StoredFacts(Facts):
    def __init__(self, data: "StoredDataset", query: FactQuery) -> None:
        super().__init__(data, query)
        self._stored = data
        self.window = query.window and data.rounded_window(query.window)
        self._waiting: Callable[[], list[Run]] = list
        self._narrowed = query.runs is not None or bool(query.nodes)

    @cached_property
    def runs(self) -> pl.DataFrame:
        """The digests have each ended run's figures. Only those that the window cuts differ."""
        if self._ready is None:
            return super().runs
        table, window = self._ready.table.with_row_index("row"), self.window or ALL_TIME
        cut = (pl.col("started_at") < window.start) | (pl.col("ended_at") > window.end)
        stale = (pl.col("devices").is_null() | cut.fill_null(False)) & bool(self._data.telemetry)
        parts = [table]
        if self._data.telemetry and not self._narrowed:
            self._prepare(self._wanted)
        for rows in table.filter(stale).select("row").iter_slices(_RUNS_AT_A_GO):
            query = replace(self._query, runs=self.runs_at(rows["row"].to_list()))
            parts.append(
                StoredFacts(self._stored, query).runs.with_columns(rows).select(table.columns)
            )
        # A large fleet's table is large, so it is copied once, and the old one is let go.
        both = pl.concat(parts, rechunk=False)
        places = both.select("row").with_row_index("place").unique("row", keep="last").sort("row")
        table = both[places["place"]]
        self._ready = self._ready._replace(table=table.drop("row"))
        return table

    @property
    def requests(self) -> pl.DataFrame:
        return self._ready.table if self._ready else super().requests

    def runs_at(self, rows: Sequence[int]) -> list[Run]:
        return self._ready.runs_at(rows) if self._ready else super().runs_at(rows)

    def where(self, condition: pl.Expr) -> Facts:
        if self._ready is None:
            return super().where(condition)
        self._ready, self._narrowed = self._ready.filtered(condition), True
        return self

    def waiting(self) -> list[Run]:
        return super().waiting() if self._ready is None else self._waiting()

    def holdings(self) -> list[Holding]:
        window, nodes = self.window or self._stored.collected, set(self._query.nodes)
        return [each for own, _ in self._by_cluster() for each in own.holdings(window, nodes)]

    @cached_property
    def _ready(self) -> RunRows | None:
        """The runs that held GPUs in the window, where no Run has to be built for them."""
        query, window = self._query, self.window or self._stored.collected
        if query.runs is not None or query.nodes:
            return None
        terms = self._data.prices.holder_terms
        columns = query.columns and (*query.columns, *_OWN_NEEDS, *terms, "changed_at")
        ready = stored_history(
            self._stored, RunQuery(window=window), with_advice=query.advice, columns=columns
        )
        if ready is None:
            return None
        waiting = (ready.table["phase"] == Phase.WAITING.value).arg_true().to_list()
        self._waiting = partial(ready.runs_at, waiting)
        # A run of saved input that had not ended is known only up to the file's time.
        ended = pl.coalesce("ended_at", pl.col("started_at") + pl.col("elapsed_seconds"))
        held = (
            pl.col("gpus").ne_missing(0)
            & (pl.col("phase") != Phase.WAITING.value)
            & (pl.col("nodes").is_not_null() | (pl.col("elapsed_seconds") > 0))
            & ((pl.col("started_at") < window.end) & (ended > window.start)).fill_null(True)
        )
        return ready.filtered(held)

    def _history(self) -> Sequence[Run]:
        nodes = self._query.nodes
        readers = self._stored.readers
        runs = [run for each in readers for run in each.runs.overlapping(self.window, nodes=nodes)]
        self._data.on_read(runs, False)
        return runs

    def _summary_shares(self) -> pl.DataFrame:
        return (
            super()._summary_shares()
            if self._ready is None
            else self._ready.table.select(SUMMARY_COLUMNS)
        )

    def _sampled(self) -> list[Usage | None]:
        found: dict[int, Usage | None] = {}
        with self._data.remarks.tolerating("store"):
            for reader, runs in self._by_cluster(self.listed):
                sampled = reader.sampled(runs or (), self.window, self._wanted)
                found |= zip(map(id, runs or ()), sampled, strict=True)
        return [found.get(id(run)) for run in self.listed]

    def _hours(self, edges: Sequence[float]) -> list[pl.DataFrame]:
        frames, nodes = [], self._query.nodes
        edges = [edges[0], *map(self._stored.rounded_up, edges[1:-1]), edges[-1]]
        for reader, runs in self._by_cluster(self._query.runs):
            # As in the ledger, a window is cut to what was collected. A whole run is not.
            known = reader.cluster.collected if self.window or runs is None else ALL_TIME
            for since, until in pairwise(edges):
                for part in joined([Window(since, until)], known):
                    if span := part if runs is None else reader.span_of(runs, part):
                        [rows], _ = reader.sums(["hours"], span, Wanted(hours=True), runs, nodes)
                        frames.append(_named(rows, reader).with_columns(since=float(since)))
        return frames

    def _hangs(self) -> list[Hang]:
        found: list[Hang] = []
        for reader, runs in self._by_cluster(self._query.runs):
            span = (self.window or ALL_TIME) if runs is None else reader.span_of(runs, self.window)
            nodes = {node for run in runs or () for node in run.nodes} or self._query.nodes
            with self._data.remarks.tolerating("store"):
                found += stored_hangs(reader, span, nodes) if span else []
        return found

    def _devices(self) -> list[pl.DataFrame]:
        frames, wanted = [], Wanted(devices=True)
        if not self._narrowed:
            self._prepare(wanted)
        for reader, _ in self._by_cluster():
            for part in joined([self.window or ALL_TIME], reader.cluster.collected):
                with self._data.remarks.tolerating("store"):
                    [rows], _ = reader.sums(["devices"], part, wanted, None, self._query.nodes)
                    frames.append(_named(rows, reader))
        return frames

    def _prepare(self, wanted: Wanted) -> None:
        """Hours are asked for next, and cost little more in the same pass."""
        with self._data.remarks.tolerating("store"):
            for reader in self._stored.readers:
                reader.prepare(self.window or ALL_TIME, replace(wanted, hours=self._query.hours))

    def _by_cluster(
        self, runs: Sequence[Run] | None = None
    ) -> Iterator[tuple[StoredCluster, list[Run] | None]]:
        for reader in self._stored.readers:
            place = reader.cluster.system, reader.cluster.name
            if runs is None:
                yield reader, None
            elif own := [run for run in runs if (run.system, run.cluster) == place]:
                yield reader, own


def _named(rows: pl.DataFrame, reader: StoredCluster) -> pl.DataFrame:
    return rows.with_columns(cluster=pl.lit(reader.cluster.name, pl.String))
