from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from gputally.model.units import Amount, Gib
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, column
from gputally.rules.policies._per_gpu import TooMuchPerGpu
from gputally.rules.rule import Conditions

_HEADROOM = 1.2
_LEAST_ADVISED_GIB = 8
_PER_GPU = frame.MEM_ALLOCATED.made(lambda gib: gib / frame.GPUS.value).called(
    "host memory per GPU", "GiB"
)
_EACH = column("CPU-Mem-per-GPU", "host_mem_per_gpu_gib", columns.trimmed, " GB")
_USE = (
    columns.HOURS,
    column("Mem-Eff", "host_mem_ratio", columns.percent, "%"),
    column("CPU-Mem", "host_mem_gib", round, " GB"),
)
_SHARE = (columns.GPUS, _EACH, column("CPU-Mem-per-GPU-Limit", "_target", columns.count, " GB"))


class TooMuchCpuMemPerGpu(TooMuchPerGpu, frozen=True, kw_only=True):
    """Jobs that took more than their GPUs' share of a node's memory, and did not use it."""

    TITLE: ClassVar = "Too Much CPU Memory Per GPU"
    SUBJECT: ClassVar = "Consider Allocating Less CPU Memory per GPU"
    SAW: ClassVar = (
        "<NUM-JOBS> of your jobs on <CLUSTER> asked for more than <TARGET> GB of host memory for "
        "each GPU, and left some of it unused. Going by job <JOBID>, <MEM-PER-GPU> GB would do."
    )
    COST: ClassVar = "{gpu_hours:,.1f} GPU-hours in which other GPUs may have had no memory left"
    CHANGE: ClassVar = (
        "Ask for the memory that the job uses, and a fifth more (in Slurm, --mem-per-gpu). Once a "
        "node's memory is taken, nobody can use the rest of its GPUs."
    )
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_USE, *_SHARE)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, columns.GPUS, _EACH, columns.HOURS)
    TABLE_COLUMNS: ClassVar = (columns.JOB_ID, columns.USER, *_USE, columns.PARTITION, *_SHARE)
    TABLE_ORDER: ClassVar = ("owner", "row")

    cpu_mem_per_gpu_limit: Gib  # A job must have more host memory than this for each GPU.
    cpu_mem_per_gpu_target: Gib  # What the mail asks for.
    mem_eff_thres: Amount = 1.0  # It must use less than this fraction of its memory.
    cpu_mem_per_node: Gib | None = None  # Only for the mail.

    def conditions(self) -> Conditions:
        return [
            self.long_enough(),
            frame.HAS_GPUS,
            frame.NOT_OUT_OF_MEMORY,
            _PER_GPU.above("cpu_mem_per_gpu_limit", self.cpu_mem_per_gpu_limit),
            frame.MEM_RATIO.below("mem_eff_thres", self.mem_eff_thres),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {
            "host_mem_gib": frame.MEM_ALLOCATED.value,
            "host_mem_per_gpu_gib": _PER_GPU.value,
            "host_mem_ratio": frame.MEM_RATIO.value,
            "_target": pl.lit(self.cpu_mem_per_gpu_target),
        }

    def placeholders(self) -> dict[str, object]:
        own = {"TARGET": self.cpu_mem_per_gpu_target, "MEMORY": self.cpu_mem_per_node}
        return super().placeholders() | own

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        job = findings[0]
        used = columns.percent(job["host_mem_ratio"]) / 100 * job["host_mem_per_gpu_gib"]
        return {"JOBID": job["id"], "MEM-PER-GPU": max(_LEAST_ADVISED_GIB, round(_HEADROOM * used))}


RULE = TooMuchCpuMemPerGpu
