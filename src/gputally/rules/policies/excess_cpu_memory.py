from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from gputally.model.units import SECONDS_PER_HOUR, Amount
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, column, hundredths
from gputally.rules.frame import of_owner, rounded
from gputally.rules.policies._time_limit import RATIO_COLUMNS
from gputally.rules.rule import Conditions, Positive, ShortListRule

_GB_PER_TB = 1000
_ASKED, _USED = pl.col("host_mem_gib"), pl.col("host_mem_used_gib")
# By way of TB-hours, as Job Defense Shield takes it: the last bit decides how 3/8 is rounded.
_ALL_HOURS = pl.col("elapsed_seconds") / SECONDS_PER_HOUR
_JOB_RATIO = (_USED * _ALL_HOURS / _GB_PER_TB) / (_ASKED * _ALL_HOURS / _GB_PER_TB)


class ExcessCpuMemory(ShortListRule, frozen=True, kw_only=True):
    """Owners whose jobs asked for far more host memory than they used."""

    TITLE: ClassVar = "Users Allocating Excess CPU Memory"
    SUBJECT: ClassVar = "Jobs Requesting Too Much CPU Memory"
    SAW: ClassVar = (
        "your jobs on <CLUSTER> used <PERCENT> of the host memory that they asked for, on average. "
        "These are <CASE>:"
    )
    COST: ClassVar = "{unused_tb_hours:,.0f} TB-hours of memory that nobody else could use"
    CHANGE: ClassVar = (
        "Ask for the most that such a job has used, and a fifth more (in Slurm, --mem or "
        "--mem-per-cpu). Smaller requests also start sooner."
    )
    RANK_BY: ClassVar = "unused_tb_hours"
    MAIL_COLUMNS: ClassVar = (
        *(columns.JOB_ID, column("Memory-Used", "host_mem_used_gib", round, " GB")),
        column("Memory-Allocated", "host_mem_gib", round, " GB"),
        column("Percent-Used", "host_mem_ratio", columns.percent, "%"),
        *(columns.CORES, columns.EXACT_HOURS),
    )
    LOG_COLUMNS: ClassVar = (
        column("Mem-Hrs-Unused", "unused_tb_hours", round),
        column("Ratio", "overall_ratio", hundredths),
    )
    PER_OWNER: ClassVar = ("log",)
    TABLE_COLUMNS: ClassVar = (
        *(columns.PLACE, columns.USER, column("Unused\n(TB-Hrs)", "unused_tb_hours", round)),
        *(column("Used\n(TB-Hrs)", "used_tb_hours", round), *RATIO_COLUMNS),
        *(column("Proportion", "proportion", hundredths), column("CPU-Hrs", "cpu_hours", round)),
        column("Jobs", "jobs"),
    )

    tb_hours_threshold: Amount  # An owner needs more than this many unused TB-hours.
    ratio_threshold: Amount  # The most for memory used over memory asked for, all jobs together.
    mean_ratio_threshold: Amount  # The most for the mean of each job's used over asked for.
    median_ratio_threshold: Amount  # The same for the median.
    cores_per_node: Positive | None = None  # How many CPUs a node has.
    cores_fraction: Amount | None = None  # Jobs with more than this share of them are left out.
    mem_per_node: Positive | None = None  # GB. Jobs within their CPUs' share of it are left out.
    combine_partitions: bool = True  # No effect: an owner's partitions are always combined.

    def conditions(self) -> Conditions:
        cores, fraction, memory = self.cores_per_node, self.cores_fraction, self.mem_per_node
        per_node = frame.CPUS.made(lambda cpus: cpus / frame.NODE_COUNT.value).called(
            "number of CPUs per node"
        )
        per_core = frame.MEM_ALLOCATED.made(lambda gib: gib / frame.CPUS.value).called(
            "host memory per CPU", "GiB"
        )
        return [
            self.long_enough(),
            frame.NOT_OUT_OF_MEMORY,
            per_node.at_most("cores_fraction", cores * fraction) if cores and fraction else None,
            frame.MEM_RATIO.known("memory_was_measured"),
            per_core.above("mem_per_node", memory / cores) if cores and memory else None,
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {
            "host_mem_gib": frame.MEM_ALLOCATED.value,
            "host_mem_used_gib": frame.MEM_USED.value,
            "host_mem_ratio": frame.MEM_RATIO.value,
            "_unused": (frame.MEM_ALLOCATED.value - frame.MEM_USED.value) * frame.HOURS,
        }

    def owner_values(self) -> dict[str, pl.Expr]:
        return {
            "unused_tb_hours": frame.hours_of(_ASKED - _USED) / _GB_PER_TB,
            "used_tb_hours": frame.hours_of(_USED) / _GB_PER_TB,
            "cpu_hours": frame.hours_of(pl.col("cpus")),
            "overall_ratio": frame.hours_of(_USED) / frame.hours_of(_ASKED),
            "mean_ratio": pl.col("host_mem_ratio").mean(),
            "median_ratio": frame.median(_JOB_RATIO),
        }

    def among_others(self, owners: pl.DataFrame, started: pl.LazyFrame) -> pl.DataFrame:
        asked = pl.col("unused_tb_hours") + pl.col("used_tb_hours")
        ratios = pl.col("overall_ratio", "mean_ratio", "median_ratio")
        return owners.with_columns(rounded(ratios, 2), proportion=asked / asked.sum())

    def owner_conditions(self) -> Conditions:
        unused = of_owner("unused_tb_hours").made(rounded).called("unused host memory", "TB-hours")
        return [
            self.among_top(),
            unused.above("tb_hours_threshold", self.tb_hours_threshold),
            of_owner("overall_ratio").at_most("ratio_threshold", self.ratio_threshold),
            of_owner("mean_ratio").at_most("mean_ratio_threshold", self.mean_ratio_threshold),
            of_owner("median_ratio").at_most("median_ratio_threshold", self.median_ratio_threshold),
        ]

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        unused, memory = round(totals["unused_tb_hours"]), self.mem_per_node
        return {
            "CASE": self.which_jobs(findings),
            "PERCENT": f"{columns.percent(totals['mean_ratio'])}%",
            "UNUSED": unused,
            "NUM-WASTED-NODES": memory and round(unused / (24 * days) / (memory / _GB_PER_TB)),
        }


RULE = ExcessCpuMemory
