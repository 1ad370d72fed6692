from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from gputally.model.units import Hours
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, number
from gputally.rules.rule import Conditions, Count, Rule

# Of a shared card, only the run's share is counted.
_IDLE_GPUS = frame.IDLE_GPUS.value * (pl.col("gpus") / pl.col("devices"))
_IDLE_HOURS = frame.of_owner("idle_gpu_hours")
_UNUSED = number("GPUs-Unused", "idle_gpus", columns.count)
_HOURS = number("GPU-Hours-At-0%", "idle_gpu_hours", columns.tenths)


class ZeroUtilGpuHours(Rule, frozen=True, kw_only=True):
    """Jobs that held a GPU from start to end and never used it."""

    ABOUT_IDLE_GPUS: ClassVar = True
    TITLE: ClassVar = "GPU-hours at 0% Utilization"
    SUBJECT: ClassVar = TITLE
    SAW: ClassVar = "<NUM-JOBS> of your jobs on <CLUSTER> held GPUs that did no work at all:"
    COST: ClassVar = "{idle_gpu_hours:,.1f} GPU-hours at 0%"
    CHANGE: ClassVar = (
        "Check that the program was built for GPUs and finds them: a missing library often means "
        "a silent fall back to the CPU. If it uses only some of its GPUs, ask for that many."
    )
    RANK_BY: ClassVar = "idle_gpu_hours"
    MAIL_COLUMNS: ClassVar = (
        *(columns.JOB_ID, columns.GPUS, _UNUSED),
        *(columns.fixed("GPU-Unused-Util", "0%"), _HOURS),
    )
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, columns.GPUS, _UNUSED, _HOURS)
    TABLE_COLUMNS: ClassVar = (
        *(columns.PLACE, columns.USER, number("GPU-Hours-At-0%", "idle_gpu_hours")),
        *(columns.JOBS, columns.JOB_IDS),
    )

    gpu_hours_threshold_user: Hours  # An owner with at least this many idle GPU-hours is mailed.
    gpu_hours_threshold_admin: Hours  # One with at least this many is listed for the operators.
    max_num_jobid_admin: Count = 4

    def conditions(self) -> Conditions:
        idle = frame.IDLE_GPUS.above("idle_gpus", 0)
        return [self.long_enough(), frame.HAS_GPUS, idle, self.well_measured()]

    def values(self) -> dict[str, pl.Expr]:
        return {"idle_gpus": _IDLE_GPUS, "idle_gpu_hours": _IDLE_GPUS * frame.HOURS}

    def owner_values(self) -> dict[str, pl.Expr]:
        return {"idle_gpu_hours": frame.hours_of(pl.col("idle_gpus"))}

    def owner_conditions(self) -> Conditions:
        return [_IDLE_HOURS.at_least("gpu_hours_threshold_admin", self.gpu_hours_threshold_admin)]

    def notice_conditions(self) -> Conditions:
        return [_IDLE_HOURS.at_least("gpu_hours_threshold_user", self.gpu_hours_threshold_user)]

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        return {"GPU-HOURS": round(totals["idle_gpu_hours"])}


RULE = ZeroUtilGpuHours
