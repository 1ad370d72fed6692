from typing import ClassVar

import polars as pl

from gputally.model.units import Amount, Percent
from gputally.rules import columns, frame
from gputally.rules.columns import column
from gputally.rules.policies._per_gpu import TooMuchPerGpu
from gputally.rules.rule import Conditions

_SHAPE = (columns.CORES, columns.GPUS, column("Cores-per-GPU", "cpus_per_gpu", columns.trimmed))
_FIGURES = (
    columns.HOURS,
    column("CPU-Eff", "cpu_pct", lambda pct: columns.hours_text(round(pct, 1)), "%"),
    *_SHAPE,
    columns.number("Cores-per-GPU-Target", "_target", columns.count),
)


class TooManyCoresPerGpu(TooMuchPerGpu, frozen=True, kw_only=True):
    """Jobs that took more than their GPUs' share of a node's CPUs."""

    TITLE: ClassVar = "Too Many CPU-Cores Per GPU"
    SUBJECT: ClassVar = "Consider Using Fewer CPU-Cores per GPU"
    SAW: ClassVar = (
        "<NUM-JOBS> of your jobs on <CLUSTER> asked for well over <TARGET> CPUs for each GPU:"
    )
    COST: ClassVar = "{gpu_hours:,.1f} GPU-hours in which other GPUs may have had no CPUs left"
    CHANGE: ClassVar = (
        "Ask for fewer CPUs (in Slurm, --cpus-per-gpu). CPU-Eff shows how much of them the job "
        "used. Once a node's CPUs are taken, nobody can use the rest of its GPUs."
    )
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_FIGURES)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_SHAPE, columns.HOURS)
    TABLE_COLUMNS: ClassVar = (columns.JOB_ID, columns.USER, columns.PARTITION, *_FIGURES)

    cores_per_gpu_limit: Amount  # A job must have more CPUs than this for each GPU.
    cores_per_gpu_target: Amount  # What the mail asks for.
    cpu_eff_threshold: Percent = 100  # The most CPU efficiency.

    def conditions(self) -> Conditions:
        return [
            self.long_enough(),
            frame.HAS_GPUS,
            frame.CPUS_PER_GPU.above("cores_per_gpu_limit", self.cores_per_gpu_limit),
            frame.CPU_TENTHS_PCT.at_most("cpu_eff_threshold", self.cpu_eff_threshold),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {
            "cpus_per_gpu": frame.CPUS_PER_GPU.value,
            "cpu_pct": pl.col("cpu_pct"),
            "_target": pl.lit(self.cores_per_gpu_target),
        }

    def placeholders(self) -> dict[str, object]:
        return super().placeholders() | {"TARGET": self.cores_per_gpu_target}


RULE = TooManyCoresPerGpu
