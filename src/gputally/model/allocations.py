"""When a run held its hardware, and what labels call it."""

from itertools import pairwise

from msgspec import Struct

from gputally.model.dating import in_stretch
from gputally.model.readings import Holder
from gputally.model.runs import Phase, Run, Sharing
from gputally.model.scheduler import SAME_MOMENT_SECONDS
from gputally.model.window import Window

# An exporter serves values up to this old, which at a run's start are the last holder's.
SETTLING_SECONDS = 30.0
_EXCLUSIVE = (Sharing.NONE, Sharing.MIG)


class Allocation(Struct, frozen=True, eq=False, gc=False):
    """The time of one run that is being measured."""

    run: Run
    start: float
    end: float
    settled_at: float  # A card's samples are this run's from here on.
    shares: bool = False  # Others may be on its devices at the same time.

    def overlap_seconds(self, start: float, end: float) -> float:
        return min(end, self.end) - max(start, self.start)

    def stretches(self) -> list["Allocation"]:
        """Cut wherever its run's facts changed. Each piece has the run as it was then."""
        if not self.run.earlier:
            return [self]
        changes = (min(max(each.until, self.start), self.end) for each in self.run.earlier)
        return [
            Allocation(
                in_stretch(self.run, number), start, end, max(start, self.settled_at), self.shares
            )
            for number, (start, end) in enumerate(pairwise([self.start, *changes, self.end]))
            if start < end
        ]


def allocation_of(run: Run, now: float, window: Window | None = None) -> Allocation | None:
    """None if it held nothing in the window, or nobody knows when."""
    end = run.last_seen(now) if run.phase is Phase.HOLDING else run.ended_at
    start = run.started_at
    if start is None and end is not None and run.elapsed_seconds is not None:
        start = end - run.elapsed_seconds
    if end is None and start is not None and run.elapsed_seconds is not None:
        end = start + run.elapsed_seconds
    if run.phase is Phase.WAITING or start is None or end is None:
        return None
    settled_at = start + min(SETTLING_SECONDS, (end - start) / 4)
    if window:
        start, end = max(start, window.start), min(end, window.end)
    if run.phase is Phase.HOLDING and end == now:
        end += 0.001  # A scrape made just now is still its own.
    if start >= end:
        return None
    return Allocation(run, start, end, max(start, settled_at), shares_devices(run))


def suspended_seconds(run: Run, now: float) -> float:
    """A suspended job keeps its GPUs, while its elapsed time stands still."""
    held = allocation_of(run, now)
    if held is None or run.elapsed_seconds is None or run.is_pod:
        return 0
    seconds = held.end - held.start - run.elapsed_seconds
    # Accounting counts in whole seconds, and a list's own time may be rough.
    is_told = (
        seconds > 2 if run.ended_at else run.state == "SUSPENDED" and seconds > SAME_MOMENT_SECONDS
    )
    return seconds if is_told else 0


def shares_devices(run: Run) -> bool:
    return any(grant.sharing not in _EXCLUSIVE for grant in run.grants)


def label_keys(run: Run) -> set[str]:
    """The Holder.ids that may mean it."""
    return {run.id, run.raw_id, pod_of(run) or run.sluid or run.id}


def names(holder: Holder, run: Run) -> bool:
    if holder.pod is None or holder.id not in (run.id, pod_of(run)):
        return holder.job in (run.id, run.raw_id, run.sluid or run.id)
    same_container = None in (holder.container, run.container) or holder.container == run.container
    return same_container and holder.pod_uid in (None, run.raw_id)


def pod_of(run: Run) -> str:
    """What a series without a namespace label calls it. Empty for a job."""
    return run.id.partition("/")[2]


def is_cut(run: Run, window: Window | None) -> bool:
    if window is None:
        return False
    return (run.started_at or 0) < window.start or (run.ended_at or window.end) > window.end
