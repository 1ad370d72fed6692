"""What excessive-time-gpu and excessive-time-cpu share."""

from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from gputally.model.units import SECONDS_PER_HOUR, Amount, Hours, clock_text
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, column, hundredths, number
from gputally.rules.conditions import Quantity
from gputally.rules.frame import of_owner
from gputally.rules.rule import Columns, Conditions, Cutoff, ShortListRule

_LIMIT = Quantity(pl.col("limit_seconds"), "its time limit is not known").called(
    "time limit", "seconds"
)
RATIO_COLUMNS = tuple(
    column(f"Ratio\n{name.title()}", f"{name}_ratio", hundredths)
    for name in ("overall", "mean", "median")
)


def layouts(unit: str) -> tuple[Columns, Columns, Columns]:
    """The mail, the log and the operators' table."""
    mail = (
        *(columns.JOB_ID, column("Time-Used", "elapsed_seconds", clock_text)),
        column("Time-Allocated", "limit_seconds", clock_text),
        column("Percent-Used", "time_ratio", columns.percent, "%"),
        number("CPU-Cores", "cpus", columns.count),
    )
    table = (
        *(columns.USER, column(f"{unit}-Hours\n(Unused)", "unused_hours", round)),
        *(column(f"{unit}-Hours\n(Used)", "used_hours", round), *RATIO_COLUMNS),
        *(column(f"{unit}-Rank", "used_rank"), column("Jobs", "jobs")),
    )
    return mail, (number(f"{unit}-Hours-Unused", "unused_hours"), columns.JOBS), table


class ExcessiveTime(ShortListRule, frozen=True, kw_only=True):
    UNIT: ClassVar[str]
    JOBS_ONLY: ClassVar = True
    SAW: ClassVar = (
        "your completed <MODE-UPPER> jobs on <CLUSTER> ran for <AVERAGE>% of their time limits, on "
        "average. These are <CASE>:"
    )
    CHANGE: ClassVar = (
        "Set --time to the longest run that you expect, and a fifth more. The scheduler fits "
        "short jobs into gaps, so yours will start sooner."
    )
    RANK_BY: ClassVar = "unused_hours"
    PER_OWNER: ClassVar = ("log",)

    absolute_thres_hours: Hours  # An owner needs more than this many hours asked for and not used.
    overall_ratio_threshold: Amount  # Hours used over hours asked for must be below this.
    mean_ratio_threshold: Amount = 1.0  # The most for the mean of each job's used over asked for.
    median_ratio_threshold: Amount = 1.0  # The same for the median.
    num_top_users: Cutoff = 10

    def conditions(self) -> Conditions:
        return [
            self.long_enough(),
            frame.STATE.testing("completed", "is", "COMPLETED", pl.col("state") == "COMPLETED"),
            _LIMIT.testing("has_time_limit", ">", 0, _LIMIT.value.fill_null(0) > 0),
            frame.HAS_GPUS if self.UNIT == "GPU" else frame.CPUS.above("has_cpus", 0),
        ]

    def values(self) -> dict[str, pl.Expr]:
        units = pl.col("gpus" if self.UNIT == "GPU" else "cpus")
        elapsed = pl.col("elapsed_seconds")
        unused = units * (_LIMIT.value - elapsed) * (pl.col("seconds") / elapsed)
        return {"_units": units, "_unused": unused, "time_ratio": elapsed / _LIMIT.value}

    def owner_values(self) -> dict[str, pl.Expr]:
        used, unused = frame.hours_of(pl.col("_units")), pl.col("_unused").sum() / SECONDS_PER_HOUR
        return {
            "used_hours": used,
            "unused_hours": unused,
            "overall_ratio": used / (used + unused),
            "mean_ratio": pl.col("time_ratio").mean(),
            "median_ratio": frame.median(pl.col("time_ratio")),
        }

    def among_others(self, owners: pl.DataFrame, started: pl.LazyFrame) -> pl.DataFrame:
        return owners.with_columns(used_rank=pl.col("used_hours").rank("min", descending=True))

    def owner_conditions(self) -> Conditions:
        return [
            self.among_top(),
            of_owner("unused_hours").above("absolute_thres_hours", self.absolute_thres_hours),
            of_owner("overall_ratio").below(
                "overall_ratio_threshold", self.overall_ratio_threshold
            ),
            of_owner("mean_ratio").below("mean_ratio_threshold", self.mean_ratio_threshold),
            of_owner("median_ratio").below("median_ratio_threshold", self.median_ratio_threshold),
        ]

    def placeholders(self) -> dict[str, object]:
        return {"MODE-UPPER": self.UNIT}

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        return {
            "CASE": self.which_jobs(findings),
            "AVERAGE": columns.percent(totals["mean_ratio"]),
            "NUM-JOBS-DISPLAY": min(len(findings), self.num_jobs_display),
            "UNUSED-HOURS": round(totals["unused_hours"]),
        }
