from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from gputally.model.units import Hours
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, column, number, tenths
from gputally.rules.frame import of_owner
from gputally.rules.rule import Conditions, Cutoff, Fraction, Positive, ShortListRule

_ONE_CPU_PCT = frame.rounded(100 / pl.col("cpus"), 1)
_CPUS_USED = frame.CPU_TENTHS_PCT.made(lambda pct: (pct / _ONE_CPU_PCT).round(9)).called(
    "number of busy CPUs"
)
_JOB = (
    *(columns.JOB_ID, columns.PARTITION, number("CPU-Cores", "cpus", columns.count)),
    column("CPU-Util", "cpu_pct", tenths, "%"),
)


class SerialAllocatingMultiple(ShortListRule, frozen=True, kw_only=True):
    """Jobs that asked for several CPUs and kept just one of them busy."""

    TITLE: ClassVar = "Serial Jobs Allocating Multiple CPU-Cores"
    SUBJECT: ClassVar = TITLE
    SAW: ClassVar = (
        "<NUM-JOBS> of your jobs on <CLUSTER> asked for several CPUs, but did the work of one. "
        "These are <CASE>:"
    )
    COST: ClassVar = "{wasted_cpu_hours:,.0f} CPU-hours on CPUs that had nothing to do"
    CHANGE: ClassVar = (
        "If the program can use threads, tell it how many (OMP_NUM_THREADS is the usual way). "
        "If not, ask for one CPU: the job will run as fast, and start sooner."
    )
    RANK_BY: ClassVar = "wasted_cpu_hours"
    JOB_ORDER: ClassVar = ("id", "row")
    MAIL_COLUMNS: ClassVar = (
        *_JOB,
        column("100%/CPU-Cores", "cpus", lambda cpus: tenths(100 / cpus), "%"),
        columns.EXACT_HOURS,
    )
    LOG_COLUMNS: ClassVar = (*_JOB, columns.EXACT_HOURS)
    TABLE_COLUMNS: ClassVar = (
        *(columns.PLACE, columns.USER, number("CPU-Hours-Wasted", "wasted_cpu_hours")),
        *(column("AvgCores", "mean_cpus", columns.trimmed), columns.JOBS, columns.JOB_IDS),
    )

    cpu_hours_threshold: Hours  # An owner needs more than this many wasted CPU-hours.
    lower_ratio: Fraction = 0.85  # A job must keep at least this much of one CPU busy.
    num_top_users: Cutoff = 5
    ignore_job_arrays: bool = False  # Leave out the tasks of arrays.
    cores_per_node: Positive | None = None  # Only for the mail.

    def conditions(self) -> Conditions:
        single = ~pl.col("id").str.contains("_", literal=True)
        return [
            self.long_enough(),
            frame.NODE_COUNT.at_most("one_node", 1),
            frame.CPUS.above("several_cpus", 1),
            frame.ID.testing("ignore_job_arrays", "is not", "an array's task", single)
            if self.ignore_job_arrays
            else None,
            frame.CPU_TENTHS_PCT.above("cpu_was_used", 0),
            _CPUS_USED.at_least("lower_ratio", self.lower_ratio),
            _CPUS_USED.at_most("one_cpu_used", 1),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {"cpu_pct": pl.col("cpu_pct")}

    def owner_values(self) -> dict[str, pl.Expr]:
        cpus = pl.col("cpus")
        return {"wasted_cpu_hours": frame.hours_of(cpus - 1), "mean_cpus": cpus.mean()}

    def owner_conditions(self) -> Conditions:
        wasted = of_owner("wasted_cpu_hours").called("sum of wasted CPU-hours")
        return [self.among_top(), wasted.above("cpu_hours_threshold", self.cpu_hours_threshold)]

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        hours, cores = round(totals["wasted_cpu_hours"]), self.cores_per_node
        return {
            "CASE": self.which_jobs(findings),
            "CPU-HOURS": hours,
            "NUM-NODES": cores and round(hours / cores / (24 * days)),
        }


RULE = SerialAllocatingMultiple
