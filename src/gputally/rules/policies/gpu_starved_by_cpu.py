from typing import ClassVar

import polars as pl

from gputally.model.units import Amount, Percent
from gputally.rules import columns, frame
from gputally.rules.policies._gpu_hours import EnoughGpuHours
from gputally.rules.rule import Conditions

_FIGURES = (
    *(columns.GPUS, columns.CORES, columns.GPU_UTIL),
    *(columns.column("CPU-Eff", "cpu_pct", round, "%"), columns.HOURS),
)


class GpuStarvedByCpu(EnoughGpuHours, frozen=True, kw_only=True):
    """Jobs whose few CPUs were flat out while their GPUs waited."""

    TITLE: ClassVar = "GPUs Starved by Their CPUs"
    SUBJECT: ClassVar = "Your GPUs may be waiting for CPUs"
    SAW: ClassVar = (
        "<NUM-JOBS> of your jobs on <CLUSTER> kept their CPUs at least <CPU-UTIL>% busy, but their "
        "GPUs at most <GPU-UTIL>%. The CPUs probably cannot feed the GPUs fast enough."
    )
    COST: ClassVar = "{waiting_gpu_hours:,.1f} GPU-hours spent waiting"
    CHANGE: ClassVar = (
        "Try twice the CPUs, and as many data loading workers. If the job is no faster, prepare "
        "the data beforehand, or ask for a smaller GPU."
    )
    RANK_BY: ClassVar = "waiting_gpu_hours"
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_FIGURES)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_FIGURES)

    cpu_util_threshold: Percent = 90  # The least CPU efficiency.
    gpu_util_threshold: Percent = 40  # The most mean GPU utilisation, which must be above 0.
    num_cores_per_gpu: Amount | None = None  # The most CPUs for each GPU.

    def conditions(self) -> Conditions:
        return [
            self.long_enough(),
            frame.HAS_GPUS,
            frame.CPUS_PER_GPU.at_most("num_cores_per_gpu", self.num_cores_per_gpu),
            frame.UTIL_PCT.above("gpu_was_used", 0),
            frame.UTIL_PCT.at_most("gpu_util_threshold", self.gpu_util_threshold),
            self.well_measured(),
            frame.CPU_TENTHS_PCT.at_least("cpu_util_threshold", self.cpu_util_threshold),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {"cpu_pct": pl.col("cpu_pct")}

    def owner_values(self) -> dict[str, pl.Expr]:
        waiting = pl.col("gpus") * (1 - pl.col("util_pct") / 100)
        return {"waiting_gpu_hours": frame.hours_of(waiting)}

    def placeholders(self) -> dict[str, object]:
        return {"CPU-UTIL": self.cpu_util_threshold, "GPU-UTIL": self.gpu_util_threshold}


RULE = GpuStarvedByCpu
