"""The fact tables of one window, as reports see them. Each is made when it is first used."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import polars as pl
import polars.selectors as cs
from msgspec.structs import replace

from gputally.dataset.base import Dataset, FactQuery
from gputally.model.allocations import allocation_of
from gputally.model.dating import as_it_was, handovers
from gputally.model.facts import DEVICE_READINGS, HOURS_SCHEMA, run_number
from gputally.model.hangs import Hang
from gputally.model.holdings import Holding
from gputally.model.run_table import SUMMARY_COLUMNS
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.model.workload_table import runs_where
from gputally.pipeline.cluster_facts import Wanted
from gputally.pipeline.hourly_usage import DEVICE_SCHEMA
from gputally.pipeline.run_rows import run_rows, summary_frame
from gputally.pipeline.summaries import best_usage, note_disagreements
from gputally.pipeline.sums import with_quantities

ALL_TIME = Window(0, 1e12)
_PRICED_BY = ("cluster", "pool", "model", "spot", "since")


class Facts(ABC):
    def __init__(self, data: Dataset, query: FactQuery) -> None:
        self._data, self._query = data, query
        self.window = query.window  # A store may have to round it.

    @cached_property
    def listed(self) -> Sequence[Run]:
        """The runs that were asked about, or else all that held GPUs in the window."""
        if self._query.runs is not None:
            return self._query.runs
        nodes = set(self._query.nodes)
        return [
            run
            for run in self._history()
            if _held_gpus(run, self._data.now, self.window)
            and (not nodes or not nodes.isdisjoint(run.nodes))
        ]

    @cached_property
    def runs(self) -> pl.DataFrame:
        """A row for each run, with its figures over the window. `row` is for `runs_at`."""
        rows = run_rows(self.listed, self.summaries, self.usages, advice=self._query.advice)
        return rows.with_row_index("row")

    @property
    def requests(self) -> pl.DataFrame:
        """As `runs`, for what they asked for. No sample is read, so their figures mean nothing."""
        blank = [Usage()] * len(self.listed)
        return run_rows(self.listed, blank, blank, advice=False)

    def runs_at(self, rows: Sequence[int]) -> list[Run]:
        return [self.listed[row] for row in rows]

    def where(self, condition: pl.Expr) -> "Facts":
        """Ask first, and use only the result: the other runs are then not measured."""
        return self._data._facts(replace(self._query, runs=runs_where(self.listed, condition)))

    def waiting(self) -> list[Run]:
        """The runs that were submitted before the window's end, and have yet to start."""
        end = (self.window or ALL_TIME).end
        waiting = (run for run in self._history() if run.phase is Phase.WAITING)
        return [run for run in waiting if (run.submitted_at or 0) <= end]

    @cached_property
    def summaries(self) -> Sequence[Usage]:
        return self._data.stored_usage(self.listed, thorough=self._query.thorough)

    @cached_property
    def usages(self) -> list[Usage]:
        """For each listed run: its samples or its summary, whichever stands."""
        data, runs, summaries = self._data, self.listed, self.summaries
        if data.telemetry is None:
            return list(summaries)
        failures = len(data.remarks.problems)
        sampled = self._sampled()
        failed = self._failed or len(data.remarks.problems) > failures
        usages = [
            best_usage(run, stored, own, self.window, failed=failed) if own else stored
            for run, stored, own in zip(runs, summaries, sampled, strict=True)
        ]
        if self.window is None:
            note_disagreements(runs, usages, data.remarks)
        return usages

    @cached_property
    def hours(self) -> pl.DataFrame:
        """HOURS_SCHEMA: the ledger's amounts for each run and node."""
        frames = [self._on_nodes(each) for each in self._hours(self._price_edges)]
        if not any(map(len, frames)):
            return pl.DataFrame(schema=HOURS_SCHEMA)
        rows, unsampled = pl.concat(frames, how="diagonal"), pl.col("unsampled_seconds")
        used = unused = pl.lit(0.0)
        if rows["unsampled_seconds"].sum():
            rows = rows.join(self._summary_shares().unique("run"), on="run", how="left")
            used, unused = (pl.col(name).fill_null(0) for name in SUMMARY_COLUMNS[1:])
        rate = pl.col("per_hour") / SECONDS_PER_HOUR
        priced_by = (*_PRICED_BY, *self._data.prices.holder_terms)
        rows = self._with_holders(self._with_hung(rows))
        rows = (
            rows.join(self._prices(rows.select(priced_by)), priced_by, "left", nulls_equal=True)
            .with_columns(
                pl.col("used_seconds") + unsampled * used,
                pl.col("unused_seconds") + unsampled * unused,
                unmeasured_seconds=(unsampled * (1 - used - unused)).clip(0),
            )
            .with_columns(
                cost=rate * pl.col("held_seconds"),
                unused_cost=rate * pl.col("unused_seconds"),
                hung_cost=rate * pl.col("hung_seconds"),
            )
        )
        costs = cs.ends_with("cost")
        return (
            rows.group_by("run", "cluster", "node")
            .agg(
                cs.ends_with("_seconds").sum(),
                pl.when(costs.count() > 0).then(costs.sum()).name.keep(),
                pl.col("indicative").any(),
            )
            .select(*HOURS_SCHEMA)
        )

    @cached_property
    def devices(self) -> pl.DataFrame:
        """Cards and MIG instances on known nodes. A partitioned card counts as its instances."""
        empty = pl.DataFrame(schema={"cluster": pl.String} | DEVICE_SCHEMA)
        rows = pl.concat([empty, *self._devices()], how="diagonal_relaxed").drop_nulls("node")
        card, whole = pl.coalesce("uuid", "card"), pl.col("instance").is_null()
        rows = self._on_nodes(rows).filter(~whole | whole.all().over("cluster", card))
        rows = rows.sort("cluster", "node", "index", "instance").drop("device", "card")
        return with_quantities(rows, DEVICE_READINGS)

    @abstractmethod
    def holdings(self) -> list[Holding]: ...

    @cached_property
    def hangs(self) -> list[Hang]:
        """Those that overlap the window, oldest first. There may be some of other runs too."""
        window = self.window or ALL_TIME
        found = self._hangs() if self._query.sampled and self._data.telemetry else []
        found = [each for each in found if each.start < window.end and each.end > window.start]
        return sorted(found, key=lambda each: (each.start, each.identity))

    @property
    def _wanted(self) -> Wanted:
        query = self._query
        return Wanted(
            usage=True, hosts=query.hosts, finer=query.finer, series_window=query.series_window
        )

    @property
    def _price_edges(self) -> list[float]:
        """The window's ends, and the times between them at which a price may change."""
        window = self.window or ALL_TIME
        handed = (part.start for run in self._handed_over for part, _ in handovers(run, window))
        changes = {*self._data.prices.changes, *handed}
        inner = sorted(at for at in changes if window.start < at < window.end)
        return [window.start, *inner, window.end]

    @cached_property
    def _handed_over(self) -> list[Run]:
        """Where a price depends on the owner: the runs that may have had several."""
        if "owner" not in self._data.prices.holder_terms:
            return []
        changed = self.requests["changed_at"] > (self.window or ALL_TIME).start
        return self.runs_at(changed.arg_true().to_list())

    _failed = False  # The telemetry could not be read in full.

    @abstractmethod
    def _history(self) -> Sequence[Run]: ...

    @abstractmethod
    def _sampled(self) -> Sequence[Usage | None]:
        """For each listed run. None if it held nothing in the window, or nobody knows when."""

    @abstractmethod
    def _hours(self, edges: Sequence[float]) -> list[pl.DataFrame]:
        """Rows of ClusterFacts.hours, with `cluster`, and their period's start as `since`."""

    @abstractmethod
    def _devices(self) -> list[pl.DataFrame]:
        """Rows of DeviceSums, with their `cluster`."""

    @abstractmethod
    def _hangs(self) -> list[Hang]: ...

    def _with_hung(self, rows: pl.DataFrame) -> pl.DataFrame:
        """A run's hung time is shared among its rows as its used time is."""
        if not self.hangs:
            return rows.with_columns(hung_seconds=0.0)
        starts = rows["since"].unique().sort()
        periods = [Window(*pair) for pair in pairwise([*starts, (self.window or ALL_TIME).end])]
        hung = pl.DataFrame(
            [
                (each.run, own.start, each.used_seconds(own))
                for each in self.hangs
                for own in periods
            ],
            {"run": pl.Int64, "since": pl.Float64, "hung_seconds": pl.Float64},
            orient="row",
        )
        used = pl.col("used_seconds")
        share = (pl.col("hung_seconds") / used.sum().over("run", "since")).clip(0, 1)
        return rows.join(
            hung.group_by("run", "since").sum(), ["run", "since"], "left"
        ).with_columns(hung_seconds=(used * share).fill_nan(0).fill_null(0))

    def _summary_shares(self) -> pl.DataFrame:
        return summary_frame(self.listed, self.summaries)

    def _on_nodes(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(pl.col("node").is_in(self._query.nodes)) if self._query.nodes else rows

    def _with_holders(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds the QOS, owner and group, as far as prices depend on them."""
        if not (terms := self._data.prices.holder_terms):
            return rows
        rows = rows.join(self.requests.select("run", *terms).unique("run"), "run", "left")
        owners = [
            (run_number(run), since, as_it_was(run, since + 1e-3).owner)
            for since in rows["since"].unique()
            for run in self._handed_over
        ]
        dated = pl.DataFrame(owners, {"run": int, "since": float, "owner": str}, orient="row")
        return rows.update(dated, ["run", "since"]) if owners else rows

    def _prices(self, terms: pl.DataFrame) -> pl.DataFrame:
        terms, renamed = terms.unique(), self._data.settings.partition_renamings
        prices = []
        for row in terms.iter_rows(named=True):
            row["pool"] = renamed.get(row["pool"], row["pool"])
            prices.append(self._data.prices.of(at=row.pop("since"), **row))
        return terms.with_columns(
            per_hour=pl.Series([p and p.per_hour for p in prices], dtype=pl.Float64),
            indicative=pl.Series([p and p.indicative for p in prices], dtype=pl.Boolean),
        )


def _held_gpus(run: Run, now: float, window: Window | None) -> bool:
    if run.gpus == 0 or run.phase is Phase.WAITING or not (run.nodes or run.elapsed_seconds):
        return False
    # Saved accounting may not say when a job ran.
    return bool(allocation_of(run, now, window)) or not allocation_of(run, now)
