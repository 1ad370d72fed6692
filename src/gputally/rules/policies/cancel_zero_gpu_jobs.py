"""Running jobs whose GPUs sit idle: their owners are warned, and then they are stopped."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, ClassVar

import polars as pl
from msgspec import Meta, Struct

from gputally.model.actions import MEANS_OF, Means
from gputally.model.idle import MIN_COVERAGE_FOR_A_MEAN_PCT, MIN_COVERAGE_TO_STOP_PCT
from gputally.model.observations import GpuObservation
from gputally.model.runs import Run
from gputally.model.units import (
    SECONDS_PER_HOUR,
    SECONDS_PER_MINUTE,
    Amount,
    Hours,
    Minutes,
    Percent,
    Seconds,
)
from gputally.rules import frame
from gputally.rules.conditions import Condition, Quantity
from gputally.rules.rule import Conditions, Fraction, Rule

SAFE_ENTRY = """\
# Warns the owners of jobs whose GPUs all sit idle. With --enforce it then stops those jobs.
# Run it every few minutes, with `prometheus` set. See docs/reference/enforcement.md.
cancel-zero-gpu-jobs:
  enabled: false
  sliding_warning_minutes: 60
  sliding_cancel_minutes: 120
  all_gpus_idle: true      # One working GPU spares a job.
  max_stops_per_pass: 5
  # stop_namespaces: [ml]  # On Kubernetes nothing is stopped outside these.
"""

_Length = Annotated[float, Meta(gt=0, le=525_600, extra={"unit": "minutes"})]
_Coverage = Annotated[
    float, Meta(ge=MIN_COVERAGE_FOR_A_MEAN_PCT, le=100, extra={"unit": "percent"})
]
_Count = Annotated[int, Meta(ge=0)]


class Schedule(Struct, frozen=True):
    """After how much idle time each step is due."""

    sliding: bool  # Or else the time counts from the job's start.
    warn_seconds: float
    stop_seconds: float
    remind_seconds: float | None = None

    @property
    def grace_seconds(self) -> float:
        return self.stop_seconds - self.warn_seconds

    def later_by(self, seconds: float) -> "Schedule":
        warn, stop, remind = self.warn_seconds, self.stop_seconds, self.remind_seconds
        return Schedule(self.sliding, warn + seconds, stop + seconds, remind and remind + seconds)


class CancelZeroGpuJobs(Rule, frozen=True, kw_only=True):
    """Running jobs whose GPUs sit idle. The owner is warned, and with --enforce the job is stopped.

    [Enforcement](enforcement.md) explains the two windows and every safeguard.
    """

    TITLE: ClassVar = "Jobs with Idle GPUs"
    SUBJECT: ClassVar = "Jobs with 0% GPU Utilization"
    JUDGED_BY_ENGINE: ClassVar = False
    CHANGE: ClassVar = "End work that is no longer needed, and ask only for GPUs that it will use."
    OF_HANGS: ClassVar[bool] = False  # It goes by hangs, which must be read beside the samples.
    # The words of its notices. `SAW_JOB` is for channels other than the owner's mail.
    SAW_JOB: ClassVar[str] = "{idle_gpus:.4g} of the {gpus} of {id} sat idle."
    WASTED: ClassVar[str] = "unused"
    BLANK: ClassVar[str] = "read 0%"
    JOB_COLUMNS: ClassVar[str] = "JobID Partition GPUs GPUs-Unused Idle-Since GPU-Hours-Unused"
    WARNING_TEXT: ClassVar[str | None] = None  # A file beside this one. None: as `email_file` says.
    STOPPED_TEXT: ClassVar[str] = "cancel_zero_gpu_jobs_stopped.txt"
    MAIL_COLUMNS: ClassVar = ()
    LOG_COLUMNS: ClassVar = ()

    cancel_minutes: _Length | None = None  # Fixed window: stop a job idle this long from its start.
    first_warning_minutes: _Length | None = None  # Unset: half of `cancel_minutes`.
    second_warning_minutes: _Length | None = None  # A reminder.
    unlimited: bool = True  # False spares a job whose time limit is under `cancel_minutes`.
    sliding_warning_minutes: _Length | None = None  # Sliding window: warn after this long idle.
    sliding_cancel_minutes: _Length | None = None  # Sliding window: stop after this long idle.
    sampling_period_minutes: _Length = 15  # How often the rule is run.

    util_thres: Percent = 0  # A GPU is idle at or below this mean.
    gpu_frac_threshold: Fraction = 1  # A job offends if a smaller share of its GPUs works.
    all_gpus_idle: bool = False  # A job offends only if none of its GPUs works.
    max_interactive_hours: Hours | None = None  # Spare interactive jobs with up to this limit,
    max_interactive_gpus: Amount | None = None  # if they have up to this many GPUs.
    max_quiet_minutes: Minutes = 0  # The most quiet time that an owner may declare.
    include_serving: bool = False  # Also look at Deployments and other servers.

    do_not_cancel: bool = False  # Say what would be stopped, and stop nothing.
    stop_namespaces: tuple[str, ...] = ()  # Where workloads may be stopped. `*` is a wildcard.
    evict_namespaces: tuple[str, ...] = ()  # Those of them where bare pods may be evicted.
    max_stops_per_pass: _Count = 5  # The rest wait for the next pass.
    fleet_guard_jobs: _Count = 4  # Do nothing while this many jobs, and 90% of all, read zero.
    min_coverage_pct: _Coverage = MIN_COVERAGE_TO_STOP_PCT  # Of each window, on each GPU.
    max_sample_age_seconds: Seconds | None = None  # Unset: two scrapes and 10 seconds.

    warnings_to_admin: bool = False  # Copy the warnings to `admin_emails` too.
    email_file_first_warning: str | None = None  # A template.
    email_file_second_warning: str | None = None  # A template.
    email_file_cancel: str | None = None  # A template.
    email_file_sliding_warning: str | None = None  # A template.
    email_file_sliding_cancel: str | None = None  # A template.
    jobid_cache_path: str | None = None  # No effect: the audit log holds the state.
    warning_frac: Amount | None = None  # No effect: every job is read in every pass.
    fraction_of_period: Amount | None = None  # No effect: every job is read in every pass.

    def __post_init__(self) -> None:
        Rule.__post_init__(self)
        if self.second_warning_minutes and not self.first_warning_minutes:
            raise ValueError("second_warning_minutes needs first_warning_minutes. Add it")
        if not self.schedules():
            raise ValueError(
                "it has no window. Set cancel_minutes, or sliding_warning_minutes and "
                "sliding_cancel_minutes"
            )
        for each in self.schedules():
            if (
                not each.warn_seconds
                <= (each.remind_seconds or each.warn_seconds)
                <= each.stop_seconds
            ):
                raise ValueError(
                    "its warnings must come in order, and before it cancels. Mend them"
                )

    def schedules(self) -> list[Schedule]:
        found = []
        if stop := self.cancel_minutes:
            warn, remind = self.first_warning_minutes or stop / 2, self.second_warning_minutes
            found.append(
                Schedule(False, _seconds(warn), _seconds(stop), remind and _seconds(remind))
            )
        if self.sliding_warning_minutes and self.sliding_cancel_minutes:
            warn, stop = self.sliding_warning_minutes, self.sliding_cancel_minutes
            found.append(Schedule(True, _seconds(warn), _seconds(stop)))
        return found

    def schedules_for(self, runs: Sequence[Run]) -> list[Schedule]:
        """No warning comes within the quiet time that is granted, and the grace stays as long."""
        declared = max(run.quiet.seconds if run.quiet else 0 for run in runs)
        quiet = min(declared, _seconds(self.max_quiet_minutes))
        return [each.later_by(max(0, quiet - each.warn_seconds)) for each in self.schedules()]

    def least_age_seconds(self) -> float:
        """No younger job is warned, whatever the windows say."""
        return 0

    def stopper(self) -> "CancelZeroGpuJobs":
        return self

    def is_wasted(self, gpu: GpuObservation, *, newest: bool) -> bool:
        return max(gpu.util_pct, (newest and gpu.newest_pct) or 0) <= self.util_thres

    def is_blank(self, gpu: GpuObservation) -> bool:
        """As a broken exporter would show it."""
        return not gpu.util_pct

    def conditions(self) -> Conditions:
        """Which runs are looked at. What then follows is in `rules.stopping`."""
        running = pl.col("state").str.to_uppercase() == "RUNNING"
        return [
            Quantity(pl.col("state"), "its state is not known")
            .called("state")
            .testing("is_running", "is", "running", running),
            frame.HAS_GPUS,
            None
            if self.include_serving
            else frame.PURPOSE.testing("include_serving", "not in", ["serving"], ~frame.SERVES),
            self._beyond_interactive_limits(),
        ]

    def is_broken_by(self, idle_gpus: int, gpus: int) -> bool:
        enough = idle_gpus == gpus or not self.all_gpus_idle
        return enough and (gpus - idle_gpus) / gpus < self.gpu_frac_threshold

    def fixed_applies(self, run: Run) -> bool:
        limit = run.limit_seconds
        return self.unlimited or limit is None or limit >= _seconds(self.cancel_minutes or 0)

    def spared_because(self, run: Run) -> str | None:
        """Why a job that breaks the rule is warned and left running."""
        means = MEANS_OF.get(run.kind)
        if means is None:
            return f"gputally cannot stop a {run.kind}"
        if means is not Means.CANCEL and not _lists(self.stop_namespaces, run.group):
            return "its namespace is not in stop_namespaces"
        if means is Means.EVICT and not _lists(self.evict_namespaces, run.group):
            return "it is a bare pod, and its namespace is not in evict_namespaces"
        return "do_not_cancel is set" if self.do_not_cancel else None

    def _beyond_interactive_limits(self) -> Condition | None:
        hours, gpus = self.max_interactive_hours, self.max_interactive_gpus
        if hours is None or gpus is None:
            return None
        short = (pl.col("limit_seconds") <= hours * SECONDS_PER_HOUR).fill_null(False)
        within = (frame.PURPOSE.value == "interactive") & (pl.col("gpus") <= gpus) & short
        limits = f"interactive within {hours:g} h and {gpus:g} GPUs"
        return frame.PURPOSE.testing("max_interactive_hours", "is not", limits, ~within)


def _seconds(minutes: float) -> float:
    return minutes * SECONDS_PER_MINUTE


def _lists(patterns: tuple[str, ...], namespace: str | None) -> bool:
    return any(fnmatchcase(namespace or "", pattern) for pattern in patterns)


RULE = CancelZeroGpuJobs
