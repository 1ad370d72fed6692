"""The stop that `hung-job` may ask for: that of idle jobs, with "hung" in the place of "idle"."""

from typing import ClassVar

from gputally.model.observations import GpuObservation
from gputally.model.units import SECONDS_PER_MINUTE
from gputally.rules.policies.cancel_zero_gpu_jobs import CancelZeroGpuJobs


class StopHungJobs(CancelZeroGpuJobs, frozen=True, kw_only=True):
    TITLE: ClassVar = "Hung Jobs"
    SUBJECT: ClassVar = "Your job has probably hung"
    CHANGE: ClassVar = "If the job's log no longer advances, restart it from its last checkpoint."
    OF_HANGS: ClassVar = True
    SAW_JOB: ClassVar = "{id} has probably hung."
    WASTED: ClassVar = "held for nothing"
    BLANK: ClassVar = "look hung"
    JOB_COLUMNS: ClassVar = "JobID Partition GPUs Hung-Since GPU-Hours-Held"
    WARNING_TEXT: ClassVar = "hung_job_warning.txt"
    STOPPED_TEXT: ClassVar = "hung_job_stopped.txt"

    least_age_minutes: float = 0  # The rule's `min_run_time`.

    def least_age_seconds(self) -> float:
        return self.least_age_minutes * SECONDS_PER_MINUTE

    def is_wasted(self, gpu: GpuObservation, *, newest: bool) -> bool:
        return gpu.hung

    def is_blank(self, gpu: GpuObservation) -> bool:
        return gpu.hung
