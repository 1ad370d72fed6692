"""Jobs that did real work, but so little that a smaller GPU would have done."""

from typing import Annotated, ClassVar

import polars as pl
from msgspec import Meta

from gputally.model.units import Amount, Gib, Hours, Percent
from gputally.rules import frame
from gputally.rules.conditions import Condition, Quantity
from gputally.rules.rule import Finding, NoticeColumn, Rule, hours_text

# Rounded before they are compared, as Job Defense Shield does, so that the same jobs are found.
_GPU_MEM = Quantity(frame.rounded(frame.GPU_MEM_GIB.value, 1), frame.GPU_MEM_GIB.if_unknown)
_HOST_MEM_PER_GPU = Quantity(
    frame.rounded(frame.HOST_MEM_GIB.value) / frame.GPUS.value, frame.HOST_MEM_GIB.if_unknown
)
_CPU_PCT = Quantity(frame.rounded(frame.CPU_PCT.value, 1), frame.CPU_PCT.if_unknown)


def _whole(name: str, finding: Finding) -> str:
    return "" if finding[name] is None else str(round(finding[name]))


_ID = NoticeColumn("JobID", lambda job: job["id"])
_FIGURES = (
    NoticeColumn(
        "GPU-Util",
        lambda job: str(round(job["util_pct"], None if job["util_pct"] > 0.5 else 1)),
        "%",
    ),
    NoticeColumn("GPU-Mem-Used-Max", lambda job: _whole("mem_peak_gib", job), " GB"),
    NoticeColumn("CPU-Mem-Used/GPU ", lambda job: _whole("host_mem_per_gpu_gib", job), " GB"),
    NoticeColumn("Hours", lambda job: hours_text(job["hours"])),
)


class GpuModelTooPowerful(Rule, frozen=True, kw_only=True):
    TITLE: ClassVar = "GPU Model Too Powerful"
    SUBJECT: ClassVar = "Jobs with GPU Model Too Powerful"
    MAIL_COLUMNS: ClassVar = (
        _ID,
        NoticeColumn("Cores", lambda job: f"{job['cpus']:g}" if job["cpus"] else "", numeric=True),
        NoticeColumn("GPUs", lambda job: f"{job['gpus']:.4g}", numeric=True),
        *_FIGURES,
    )
    LOG_COLUMNS: ClassVar = (
        _ID,
        NoticeColumn("Partition", lambda job: job["pool"] or ""),
        *_FIGURES,
    )

    gpu_util_threshold: Percent
    gpu_mem_usage_max: Gib | None = None
    num_gpus: Amount | None = None
    num_cores_per_gpu: Amount | None = None
    cpu_mem_usage_per_gpu: Gib | None = None
    cpu_util_threshold: Percent | None = None
    gpu_hours_threshold: Hours = 0
    gpu_util_target: Percent = 50
    max_num_jobid_admin: Annotated[int, Meta(ge=1)] = 3
    # From before Job Defense Shield 1.2, with their meaning then: jobs on one GPU only.
    num_cores_threshold: Amount | None = None
    gpu_mem_threshold: Gib | None = None
    cpu_mem_threshold: Gib | None = None

    def conditions(self) -> list[Condition | None]:
        old_keys = (self.num_cores_threshold, self.gpu_mem_threshold, self.cpu_mem_threshold)
        one_gpu = 1 if any(key is not None for key in old_keys) else None
        cpu = _CPU_PCT.value
        return [
            frame.MINUTES.above("min_run_time", self.min_run_time),
            frame.GPUS.above("has_gpus", 0),
            frame.STATE.testing(
                "not_out_of_memory", "is not", "out of memory", ~pl.col("out_of_memory")
            ),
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
                cpu.is_null() | ((cpu > 0) & (cpu <= 100)),
            ),
            _CPU_PCT.at_most("cpu_util_threshold", self.cpu_util_threshold),
        ]

    def owner_conditions(self) -> list[Condition]:
        return [frame.SUMMED_GPU_HOURS.at_least("gpu_hours_threshold", self.gpu_hours_threshold)]

    def values(self) -> dict[str, pl.Expr]:
        return {"mem_peak_gib": _GPU_MEM.value, "host_mem_per_gpu_gib": _HOST_MEM_PER_GPU.value}

    def placeholders(self) -> dict[str, object]:
        return {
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
