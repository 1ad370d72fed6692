from typing import ClassVar

import polars as pl

from gputally.model.units import Amount, Gib, Percent
from gputally.rules import columns, frame
from gputally.rules.columns import column
from gputally.rules.policies._gpu_hours import EnoughGpuHours
from gputally.rules.rule import Conditions

_GPU_MEM = frame.GPU_MEM_GIB.made(lambda gib: frame.rounded(gib, 1))
_HOST_MEM_PER_GPU = frame.MEM_USED.made(lambda gib: gib / frame.GPUS.value).called(
    "used host memory per GPU", "GiB"
)
_CPU_PCT = frame.CPU_PCT.made(lambda pct: frame.rounded(pct, 1))
_FIGURES = (
    column("GPU-Util", "util_pct", lambda pct: round(pct, None if pct > 0.5 else 1), "%"),
    column("GPU-Mem-Used-Max", "mem_peak_gib", round, " GB"),
    column("CPU-Mem-Used/GPU ", "host_mem_per_gpu_gib", round, " GB"),
    columns.HOURS,
)


class GpuModelTooPowerful(EnoughGpuHours, frozen=True, kw_only=True):
    """Jobs that did real work, but so little that a smaller GPU would have done."""

    ABOUT_IDLE_GPUS: ClassVar = True
    TITLE: ClassVar = "GPU Model Too Powerful"
    SUBJECT: ClassVar = "Jobs with GPU Model Too Powerful"
    COST: ClassVar = "{gpu_hours:,.1f} GPU-hours on larger GPUs than the work needed"
    CHANGE: ClassVar = "Ask for a smaller GPU, or a slice of one: `gputally rightsize` says which."
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, columns.CORES, columns.GPUS, *_FIGURES)
    MAIL_INDENT: ClassVar = 3
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_FIGURES)

    gpu_util_threshold: Percent  # The most mean utilisation. A job at 0 is left to other rules.
    gpu_mem_usage_max: Gib | None = None  # The most peak memory on any one GPU.
    num_gpus: Amount | None = None  # The most GPUs.
    num_cores_per_gpu: Amount | None = None  # The most CPUs for each GPU.
    cpu_mem_usage_per_gpu: Gib | None = None  # The most host memory used for each GPU.
    cpu_util_threshold: Percent | None = None  # The most CPU efficiency.
    gpu_util_target: Percent = 50  # Only for the mail.
    num_cores_threshold: Amount | None = None  # Old key: the most CPUs, of jobs on one GPU.
    gpu_mem_threshold: Gib | None = None  # Old key: GPU memory below this, of jobs on one GPU.
    cpu_mem_threshold: Gib | None = None  # Old key: host memory below this, of jobs on one GPU.

    def conditions(self) -> Conditions:
        old_keys = (self.num_cores_threshold, self.gpu_mem_threshold, self.cpu_mem_threshold)
        one_gpu = 1 if any(key is not None for key in old_keys) else None
        cpu = _CPU_PCT.value
        return [
            frame.MINUTES.above("min_run_time", self.min_run_time),
            frame.HAS_GPUS,
            frame.NOT_OUT_OF_MEMORY,
            frame.GPUS.at_most("num_gpus", one_gpu if self.num_gpus is None else self.num_gpus),
            frame.CPUS_PER_GPU.at_most("num_cores_per_gpu", self.num_cores_per_gpu),
            frame.CPUS.at_most("num_cores_threshold", self.num_cores_threshold),
            frame.UTIL_PCT.above("gpu_was_used", 0),
            frame.UTIL_PCT.at_most("gpu_util_threshold", self.gpu_util_threshold),
            self.well_measured(),
            _GPU_MEM.at_most("gpu_mem_usage_max", self.gpu_mem_usage_max),
            _GPU_MEM.below("gpu_mem_threshold", self.gpu_mem_threshold),
            _HOST_MEM_PER_GPU.at_most("cpu_mem_usage_per_gpu", self.cpu_mem_usage_per_gpu),
            _HOST_MEM_PER_GPU.below("cpu_mem_threshold", self.cpu_mem_threshold),
            # A job whose CPUs read idle, or beyond full, has another problem than its GPU.
            _CPU_PCT.testing(
                "cpu_was_used",
                "is",
                "above 0 and at most 100, or unmeasured",
                cpu.is_null() | ((cpu > 0) & ((cpu <= 100) | frame.IS_POD)),
            ),
            _CPU_PCT.at_most("cpu_util_threshold", self.cpu_util_threshold),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {"mem_peak_gib": _GPU_MEM.value, "host_mem_per_gpu_gib": _HOST_MEM_PER_GPU.value}

    def placeholders(self) -> dict[str, object]:
        listed = {"PARTITIONS": ",".join(self.partitions)}
        return (listed if self.partitions and "*" not in self.partitions else {}) | {
            "TARGET": self.gpu_util_target,
            "GPU-UTIL": self.gpu_util_threshold,
            "CORES-PER-GPU": _first(self.num_cores_per_gpu, self.num_cores_threshold),
            "GPU-MEM": _first(self.gpu_mem_usage_max, self.gpu_mem_threshold),
            "CPU-MEM": _first(self.cpu_mem_usage_per_gpu, self.cpu_mem_threshold),
            "NUM-GPUS": self.num_gpus,
        }


def _first(setting: float | None, older_setting: float | None) -> float | None:
    return older_setting if setting is None else setting


RULE = GpuModelTooPowerful
