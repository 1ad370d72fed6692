"""The six reports of who used what. They have no settings and send no mail."""

from collections.abc import Callable

import polars as pl
from msgspec import Struct

from gputally.model.runs import Phase
from gputally.model.units import SECONDS_PER_DAY
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, NoticeColumn, column, count, number
from gputally.rules.frame import hours_of, rounded
from gputally.rules.history import History

TOP = 10
LONG_WAIT_DAYS = 3
_STATE_CODES = {
    **{"BOOT_FAIL": "BF", "CANCELLED": "CLD", "COMPLETED": "COM", "DEADLINE": "DL", "FAILED": "F"},
    **{"NODE_FAIL": "NF", "OUT_OF_MEMORY": "OOM", "PENDING": "PD", "PREEMPTED": "PR"},
    **{"RUNNING": "R", "REQUEUED": "RQ", "RESIZING": "RS", "REVOKED": "RV", "SUSPENDED": "S"},
    **{"TIMEOUT": "TO", "Succeeded": "COM", "Failed": "F", "Running": "R"},
}
_CODE = pl.col("state").replace(_STATE_CODES)
_WAITING = pl.col("phase") == Phase.WAITING.value
_RAN = ~_WAITING & (pl.col("elapsed_seconds") > 0)
_WHOSE = (columns.JOB_ID, columns.USER, columns.CLUSTER)


class Overview(Struct, frozen=True):
    title: str
    rows: Callable[[History, float], pl.DataFrame]  # Of the history, at that time.
    columns: tuple[NoticeColumn, ...]
    parted_by: str | None = None  # A line is drawn where this column changes.


def _usage(*keys: str, within: int) -> Callable[[History, float], pl.DataFrame]:
    """Hours by `keys`, each with its share among the rows that agree on the first `within`."""

    def rows(history: History, now: float) -> pl.DataFrame:
        sums = (
            history.frame.lazy()
            .filter(_RAN)
            .group_by(keys)
            .agg(
                users=pl.col("owner").n_unique(),
                exact=hours_of(pl.col("cpus")),
                cpu=rounded(hours_of(pl.col("cpus"))),
                gpu=rounded(hours_of(pl.col("gpus"))),
            )
            .collect()
        )
        shares = {}
        for name in ("cpu", "gpu"):
            total = pl.col(name).sum().over(keys[:within]) if within else pl.col(name).sum()
            shares[f"{name}_pct"] = pl.when(total > 0).then(100 * pl.col(name) / total)
        order = [*keys[: within or 1], "exact", keys[-1]]
        sums = sums.with_columns(**shares).with_columns(last=pl.col(keys[-1]))
        return sums.sort([*order[:-1], "last"], descending=[key == "exact" for key in order])

    return rows


def _share(heading: str, key: str, if_none: str) -> NoticeColumn:
    def text(row: Finding) -> str:
        pct = row[f"{key}_pct"]
        return f"{row[key]:.0f}" + (if_none if pct is None else f" ({round(pct)}%)")

    return NoticeColumn(heading, text)


def _longest_queued(history: History, now: float) -> pl.DataFrame:
    days = {
        f"{name}_days": rounded((now - pl.col(f"{name}_at")) / SECONDS_PER_DAY)
        for name in ("submitted", "eligible")
    }
    waiting = history.frame.filter(_WAITING, ~pl.col("id").str.contains("_")).with_columns(**days)
    return _largest(waiting.filter(pl.col("submitted_days") >= LONG_WAIT_DAYS), "submitted_days")


def _largest(runs: pl.DataFrame, key: str) -> pl.DataFrame:
    """Each owner's first run with the most of `key`; the top ones of those."""
    largest = runs.filter(pl.col(key) == pl.col(key).max().over("owner"))
    firsts = largest.unique("owner", keep="first")
    return firsts.sort(key, "owner", descending=[True, False]).head(TOP)


def _most(key: str, efficiency: pl.Expr) -> Callable[[History, float], pl.DataFrame]:
    def rows(history: History, now: float) -> pl.DataFrame:
        sizes = history.frame.lazy().filter(_RAN, pl.col(key) > 0).select("row", "owner", key)
        largest = history.at(_largest(sizes.collect(), key)["row"])
        return history.with_figures(largest).with_columns(efficiency=efficiency, code=_CODE)

    return rows


def _most_columns(first: NoticeColumn, last: NoticeColumn, unit: str) -> tuple[NoticeColumn, ...]:
    return (
        *(*_WHOSE, first, columns.NODES, last, column("State", "code"), columns.PARTITION),
        column("Hours", "hours", lambda hours: round(hours, 1 if hours < 2 else None)),
        column(f"{unit}-Eff", "efficiency", lambda pct: round(round(pct, 1)), "%"),
    )


_COUNTED = {"COM": "COM", "CLD": "CLD", "F": "F", "RUN": "R", "OOM": "OOM", "TO": "TO"}


def _jobs_overview(history: History, now: float) -> pl.DataFrame:
    return (
        history.frame.lazy()
        .filter(_RAN)
        .with_columns(code=_CODE)
        .group_by("cluster", "owner")
        .agg(
            jobs=pl.len(),
            CPU=(pl.col("gpus") == 0).sum(),
            GPU=(pl.col("gpus") > 0).sum(),
            **{name: (pl.col("code") == code).sum() for name, code in _COUNTED.items()},
            cpu=hours_of(pl.col("cpus")),
            gpu=hours_of(pl.col("gpus")),
            pools=pl.col("pool").drop_nulls().unique().sort().str.join(","),
        )
        .sort("jobs", "owner", "cluster", descending=[True, False, False])
        .head(TOP)
        .collect()
    )


_SHARES = (
    number("Users", "users"),
    *(_share("CPU-Hours", "cpu", " (--)"), _share("GPU-Hours", "gpu", " (--)")),
)
_ACCOUNT = (column("cluster", "cluster"), column("partition", "pool"), column("account", "group"))

OVERVIEWS: dict[str, tuple[Overview, ...]] = {
    "usage-overview": (
        Overview(
            "Usage Overview by Cluster", _usage("cluster", within=0), (columns.CLUSTER, *_SHARES)
        ),
        Overview(
            "Usage Overview by Cluster and Partition",
            _usage("cluster", "pool", within=1),
            (columns.CLUSTER, columns.PARTITION, *_SHARES),
            parted_by="cluster",
        ),
    ),
    "usage-by-slurm-account": (
        Overview(
            "Usage by Slurm Account",
            _usage("cluster", "pool", "group", within=2),
            (
                *(*_ACCOUNT, number("users", "users")),
                *(_share("cpu-hours", "cpu", ""), _share("gpu-hours", "gpu", "")),
            ),
        ),
        Overview(
            "Usage by Slurm Account",
            _usage("cluster", "pool", "group", "owner", within=3),
            (
                *_ACCOUNT,
                column("user", "owner"),
                number("cpu-hours", "cpu"),
                number("gpu-hours", "gpu"),
            ),
        ),
    ),
    "longest-queued": (
        Overview(
            f"Longest Queue Times (1 job per user, ignoring job arrays, {LONG_WAIT_DAYS}+ days)",
            _longest_queued,
            (
                *(*_WHOSE, column("Nodes", "node_count", count), column("QOS", "qos")),
                *(columns.PARTITION, column("Submit\n(Days)", "submitted_days", round)),
                column("Eligible\n(Days)", "eligible_days", round),
            ),
        ),
    ),
    "jobs-overview": (
        Overview(
            "Users with the Most Jobs",
            _jobs_overview,
            (
                *(columns.USER, columns.CLUSTER, columns.JOBS),
                *(number(name, name) for name in ("CPU", "GPU", *_COUNTED)),
                *(
                    number("CPU-Hrs", "cpu"),
                    number("GPU-Hrs", "gpu"),
                    column("Partitions", "pools"),
                ),
            ),
        ),
    ),
    "most-cores": (
        Overview(
            "Jobs with the Most CPU-Cores (1 Job per User)",
            _most("cpus", frame.SOUND_CPU_PCT.value),
            _most_columns(columns.CORES, columns.GPUS, "CPU"),
        ),
    ),
    "most-gpus": (
        Overview(
            "Jobs with the Most GPUs (1 Job per User)",
            _most("gpus", pl.when(frame.UTIL_PCT.value.is_not_null()).then("util_rounded_pct")),
            _most_columns(columns.GPUS, columns.CORES, "GPU"),
        ),
    ),
}
