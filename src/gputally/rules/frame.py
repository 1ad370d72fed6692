"""The frame that rules judge: a row to a run, whatever the scheduler. Null is unknown."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import polars as pl

from gputally.analysis.figures import figures_of
from gputally.model.runs import Run
from gputally.model.units import SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from gputally.model.usage import Usage
from gputally.rules.conditions import Quantity

_TEXT, _NUMBER, _FLAG = pl.String(), pl.Float64(), pl.Boolean()

_RUN_FIELDS = {
    **dict.fromkeys(("cluster", "id", "owner", "qos", "state"), _TEXT),
    **dict.fromkeys(("started_at", "ended_at", "elapsed_seconds", "cpus", "gpus"), _NUMBER),
    "out_of_memory": _FLAG,
}
_FIGURE_FIELDS = {
    **dict.fromkeys(("devices", "util_devices", "mem_devices", "util_pct", "coverage"), _NUMBER),
    **dict.fromkeys(
        ("mem_peak_gib", "cpu_pct", "host_mem_peak_gib", "host_mem_total_gib"), _NUMBER
    ),
    "whole_card": _FLAG,
}
# Costly to get, so they are added only for runs that no other condition has ruled out.
USAGE_COLUMNS = frozenset({*_FIGURE_FIELDS, "missing"})


def _column(items: Sequence[Any], get: Callable[[Any], Any], kind: pl.DataType) -> pl.Series:
    return pl.Series(list(map(get, items)), dtype=kind, strict=False)


def run_frame(
    runs: Sequence[Run], renamed_pools: Mapping[str, str], counted_from: float | None
) -> pl.DataFrame:
    """Time before `counted_from` is left out of the hours, and never out of a ratio."""
    frame = pl.DataFrame(
        {name: _column(runs, attrgetter(name), kind) for name, kind in _RUN_FIELDS.items()}
    )
    before = (pl.lit(counted_from or 0) - pl.col("started_at")).clip(0).fill_null(0)
    return frame.with_row_index("row").with_columns(
        phase=_column(runs, lambda run: run.phase.value, _TEXT),
        pool=_column(runs, lambda run: run.pools[0] if run.pools else None, _TEXT).replace(
            dict(renamed_pools)
        ),
        nodes=_column(runs, lambda run: ",".join(run.nodes) or None, _TEXT),
        seconds=(pl.col("elapsed_seconds") - before).clip(0),
    )


def usage_frame(runs: Sequence[Run], usages: Sequence[Usage]) -> pl.DataFrame:
    figures = list(map(figures_of, runs, usages))
    columns = {
        name: _column(figures, attrgetter(name), kind) for name, kind in _FIGURE_FIELDS.items()
    }
    return pl.DataFrame(columns).with_columns(missing=_column(usages, attrgetter("missing"), _TEXT))


def _own(figure: str, measured: str) -> pl.Expr:
    """A figure counts only if it is of all the run's GPUs, and of nobody else's work."""
    return pl.when(pl.col(measured) == pl.col("devices"), ~pl.col("whole_card")).then(figure)


def rounded(value: pl.Expr, decimals: int = 0) -> pl.Expr:
    return value.round(decimals, mode="half_to_even")


CLUSTER = Quantity(pl.col("cluster"), "its cluster is not known (name it with --cluster)")
POOL = Quantity(pl.col("pool"), "its partition is not known")
QOS = Quantity(pl.col("qos"), "its QOS is not known")
OWNER = Quantity(pl.col("owner"), "its owner is not known")
NODES = Quantity(pl.col("nodes"), "its nodes are not known")
STATE = Quantity(pl.col("state"), "it is still running, and include_running_jobs is off")
MINUTES = Quantity(pl.col("seconds") / SECONDS_PER_MINUTE, "its run time is not known")
GPUS = Quantity(pl.col("gpus"), "the number of its GPUs is not recorded")
CPUS = Quantity(pl.col("cpus"), "the number of its CPUs is not known")
CPUS_PER_GPU = Quantity(pl.col("cpus") / pl.col("gpus"), "its CPUs per GPU are not known")
HOURS = pl.col("seconds") / SECONDS_PER_HOUR
GPU_HOURS = pl.col("gpus") * pl.col("seconds") / SECONDS_PER_HOUR
# Summed in seconds, which are exact, so that a sum equal to a threshold meets it.
SUMMED_GPU_HOURS = Quantity(
    (pl.col("gpus") * pl.col("seconds")).sum().round(6) / SECONDS_PER_HOUR,
    "its hours are not known",
)

UTIL_PCT = Quantity(
    _own("util_pct", "util_devices"), "utilisation was not measured on each of its GPUs"
)
GPU_MEM_GIB = Quantity(
    _own("mem_peak_gib", "mem_devices"), "memory was not measured on each of its GPUs"
)
COVERAGE_PCT = Quantity(100 * pl.col("coverage"), "too little of its run was measured")
CPU_PCT = Quantity(pl.col("cpu_pct"), "its CPU use was not measured")
HOST_MEM_GIB = Quantity(
    pl.when(~(pl.col("host_mem_peak_gib") > pl.col("host_mem_total_gib")).fill_null(False)).then(
        "host_mem_peak_gib"
    ),
    "its host memory was not measured, or reads above its allocation",
)
