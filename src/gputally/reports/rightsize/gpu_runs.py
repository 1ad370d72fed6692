"""A window's GPU runs as the rows that advice rests on, measured when they are needed."""

import polars as pl
import polars.selectors as cs

from gputally.dataset.base import Dataset
from gputally.dataset.run_rows import RunRows, unmeasured_rows
from gputally.model.allocations import is_cut
from gputally.model.run_table import ELIGIBLE_AT, WAIT_SECONDS, run_table, usage_frame
from gputally.model.runs import Phase, Sharing
from gputally.model.usage import rests_on_summary
from gputally.model.window import Window
from gputally.pipeline.advice_table import FAMILY_OF_NAME, STORED_COLUMNS, stored_columns

_FINISHED = ("COMPLETED", "Succeeded")
_AS_THEY_ARE = (
    "cluster owner group id purpose name container cpus started_at limit_seconds out_of_memory "
    "qos coverage mem_total_gib"
).split()
_OWN_MARKS = cs.by_name("row", "unmeasured", "on_summary", require_all=False)
_SAMPLED_NODES = 16  # For each kind of GPU, where reading a run takes queries.
_SURELY_MEASURED_SECONDS = 600


class GpuRuns:
    def __init__(self, data: Dataset, window: Window | None, rows: RunRows) -> None:
        """`rows` are those for advice."""
        self._data, self._window = data, window
        self.runs_at = rows.runs_at
        due, began = pl.col("devices").is_null(), pl.col("started_at")
        if window and data.telemetry:  # Ready figures are of a run's whole life.
            due |= (began < window.start) | (began + pl.col("elapsed_seconds") > window.end)
        due = due.fill_null(False) & (pl.col("phase") != Phase.WAITING.value)
        table = (
            rows.table.lazy().with_row_index("row").with_columns(unmeasured=due, on_summary=False)
        )
        self.table = _advice_rows(table).collect()
        # When each owner last sent in a job of each name without a GPU.
        self.without_gpus = (
            rows.table.lazy()
            .filter(pl.col("gpus") == 0)
            .group_by("cluster", "owner", "name")
            .agg(at=pl.coalesce(ELIGIBLE_AT, "started_at").max())
            .select("cluster", "at", family=FAMILY_OF_NAME)
            .collect()
        )

    def measured(self, part: pl.DataFrame) -> pl.DataFrame:
        """Some rows of the table, with figures, in any order."""
        return self._read(part, pl.col("unmeasured"), samples=False)

    def checked(self, part: pl.DataFrame, wanted: pl.Expr) -> pl.DataFrame:
        """Measured rows. Of those `wanted`, the samples are read where only a summary was."""
        return self._read(part, pl.col("on_summary") & wanted, samples=True)

    def _read(self, part: pl.DataFrame, due: pl.Expr, *, samples: bool) -> pl.DataFrame:
        rows = part.filter(due)["row"]
        if rows.is_empty():
            return part
        data, runs = self._data, self.runs_at(rows.to_list())
        usages = data.measure(runs, window=self._window, samples=samples)
        parts = run_table(runs), usage_frame(runs, usages), stored_columns(runs, usages)
        table = pl.concat(parts, how="horizontal")
        uncut = pl.Series(not is_cut(run, self._window) for run in runs)
        on_summary = pl.Series(map(rests_on_summary, usages)) & uncut & bool(data.telemetry)
        table = table.with_columns(row=rows, unmeasured=False, on_summary=on_summary)
        read = _advice_rows(table.lazy()).collect().select(part.columns)
        return pl.concat([part.filter(~due), read])

    def showing_hardware(self, system: str, cluster: str | None) -> pl.LazyFrame:
        """A cluster's started runs, with figures for enough of them to tell each kind of GPU.

        Which are measured for that does not depend on whose advice is asked for.
        """
        here = pl.col("cluster").eq_missing(cluster) & (pl.col("system") == system)
        table, kind = self.table.filter(here, ~pl.col("waiting")), ("model", "pool", "sharing")
        unknown = pl.col("unmeasured") | pl.col("mem_total_gib").is_null()
        likeliest = (pl.col("seconds") >= _SURELY_MEASURED_SECONDS, "ended", "started_at", "id")
        sample = (
            table.filter(unknown.all().over(kind), "unmeasured")
            .sort(likeliest, descending=True, nulls_last=True)
            .unique([*kind, "node_names"], keep="first", maintain_order=True)
        )
        if self._data.telemetry:
            sample = sample.filter(pl.int_range(pl.len()).over(kind) < _SAMPLED_NODES)
        return pl.concat([table.lazy(), self.measured(sample).lazy()])


def ready_hardware(data: Dataset, cluster: str | None, window: Window | None) -> pl.LazyFrame:
    """As `GpuRuns.showing_hardware`, from only the runs whose figures are at hand."""
    ready = data.ready_rows(cluster, window) if window else None
    return _advice_rows(
        unmeasured_rows([], for_advice=True).table.lazy() if ready is None else ready
    )


def _advice_rows(table: pl.LazyFrame) -> pl.LazyFrame:
    """From the run table and pipeline/advice_table.py. GPU figures are the busiest GPU's."""
    own = {name: pl.col(stored) for stored, name in STORED_COLUMNS.items()}
    devices = pl.col("devices")
    shared = pl.col("whole_card") | pl.col("mem_whole_card")
    doubt = (
        pl.when(shared)
        .then(pl.lit("it shares its card, and its own use of it is not known"))
        .when(pl.col("util_devices") < devices.clip(1))
        .then(pl.coalesce("missing", pl.lit("utilisation was not measured on each of its GPUs")))
        .when(pl.col("mem_devices") < devices)
        .then(pl.lit("memory was not measured on each of its GPUs"))
    )
    derived = {
        "pool": pl.col("pool").str.split_exact(",", 0).struct[0],
        "sharing": own["sharing"].fill_null(Sharing.NONE.value),
        "cards": pl.when(own["sharing"].is_null()).then(own["gpus"]).otherwise("cards"),
        "node_names": pl.col("nodes"),
        "nodes": pl.col("node_count").fill_null(1).clip(1),
        "queued_at": ELIGIBLE_AT,
        "wait_seconds": WAIT_SECONDS,
        "seconds": pl.col("elapsed_seconds"),
        "waiting": pl.col("phase") == Phase.WAITING.value,
        "ended": pl.col("phase") == Phase.ENDED.value,
        "finished": pl.col("state").is_in(_FINISHED).fill_null(False),
        "doubt": doubt,
        "util_pct": pl.col("util_high_pct"),
        "util_peak_pct": pl.when(doubt.is_null()).then(own["util_peak_pct"]),
        "mem_peak_gib": pl.when(~shared).then("mem_peak_gib"),
        "cpus_used": pl.when(pl.col("cpu_pct").is_not_null()).then(own["cpus_used"]),
    }
    return table.select(*_AS_THEY_ARE, _OWN_MARKS, **own | derived).filter("wants_gpus")
