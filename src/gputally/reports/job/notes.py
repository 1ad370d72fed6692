"""What `job` says about its figures: why one is missing, partial or in doubt."""

from collections.abc import Iterator

from gputally.dataset.base import Dataset
from gputally.dataset.connect.telemetry import NO_TELEMETRY
from gputally.model.allocations import suspended_seconds
from gputally.model.figures import Figures
from gputally.model.idle import FULL_COVERAGE_PCT, is_idle
from gputally.model.readings import Reading
from gputally.model.runs import Run
from gputally.model.scheduler import SAME_MOMENT_SECONDS
from gputally.model.units import counted, duration_text
from gputally.model.usage import Evidence, GpuUse, Usage


def explain(data: Dataset, run: Run, usage: Usage, figures: Figures, *, several: bool) -> None:
    """The words fit any of several runs, so that a note is given once."""
    subject = "some runs" if several else "this job"
    if run.gpus == 0:
        data.remarks.note(f"{subject.capitalize()} had no GPU.")
    elif usage.missing and figures.util_pct is None:
        lacking = "GPU utilisation" if figures.mem_peak_gib is not None else "GPU figures"
        data.remarks.note(f"No {lacking} for {subject}: {usage.missing}.")
        data.remarks.note(usage.remedy or "")
    elif figures.util_pct is None and not usage.gpus and not data.telemetry:
        data.remarks.note(f"No GPU figures for {subject}. {NO_TELEMETRY}")
    elif figures.util_pct is None:
        data.remarks.note(
            f"No GPU utilisation was recorded for {subject}. That is usual on MIG "
            "instances; otherwise check the exporter with `gputally doctor`."
        )
    elif figures.util_devices < figures.devices:
        some = f"{figures.util_devices} of job {run.id}'s {counted(figures.devices, 'GPU')}"
        data.remarks.note(
            f"Utilisation was recorded for {'only some GPUs of some runs' if several else some}. "
            "The mean is theirs alone."
        )
    elif (figures.coverage or 0) < FULL_COVERAGE_PCT / 100:
        data.remarks.note(
            f"Samples cover only part of {subject}. The rest counts as unknown, not idle."
        )
    if run.gpus and (paused := suspended_seconds(run, data.now)) > SAME_MOMENT_SECONDS:
        data.remarks.note(
            f"{subject.capitalize()} kept {'their' if several else 'its'} GPUs while suspended"
            f"{'' if several else f' for {duration_text(paused)}'}. The hours held count that "
            "time, and the elapsed time does not."
        )
    if shares := sum(grant.shares or 0 for grant in run.grants):
        data.remarks.note(
            "Some runs hold part of a card."
            if several
            else f"Job {run.id} holds part of a card: {counted(shares, 'share')}."
        )
    if not several and (unused := _never_used(usage)):
        data.remarks.note(
            f"{unused} of this job's {figures.devices} GPUs did nothing while others worked. Check "
            "that the program is told of every GPU, or ask for fewer."
        )
    for gpu in usage.gpus:
        for note in _caveats(gpu):
            data.remarks.note(note)


def _never_used(usage: Usage) -> int:
    """Only beside a GPU that worked, and only where the cards are surely the job's own."""
    sure = [gpu for gpu in usage.gpus if not (gpu.assumed or gpu.whole_card)]
    if not any(gpu.util_pct for gpu in sure):
        return 0
    return sum(is_idle(gpu, min_coverage_pct=FULL_COVERAGE_PCT) for gpu in sure)


def _caveats(gpu: GpuUse) -> Iterator[str]:
    if gpu.whole_card or gpu.mem_whole_card:
        which = ["utilisation"] * gpu.whole_card + ["memory"] * gpu.mem_whole_card
        yield (
            f"On a shared card, the {' and '.join(which)} shown is the whole card's: the exporter "
            "does not tell its holders apart."
        )
    if gpu.assumed and gpu.evidence is Evidence.INDEX:
        yield (
            "Which cards these are is assumed: no label names the job, "
            "and the scheduler may number the cards differently."
        )
    elif gpu.assumed:
        yield "Which cards these are is assumed, since no other holder is known on the node."
    if gpu.signal not in (None, Reading.UTIL_PCT):
        yield f"Utilisation is taken from {gpu.signal}: the usual signal was missing or read zero."
