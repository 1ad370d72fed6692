"""The ledger's lines. Every amount adds up over time and over keys, so any total is a sum."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

from gputally.model.calendar import Calendar
from gputally.model.prices import Price
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window, joined

NONE = "(none)"  # A pod has no priority class, or a run lacks a label. None is "not known".


class Amounts(NamedTuple):
    """Seconds of physical cards, unless the name says otherwise."""

    unavailable: float = 0.0
    free: float = 0.0
    stranded: float = 0.0
    assumed: float = 0.0  # The capacity that is taken from a later look at the nodes.
    idle_joules: float = 0.0  # Drawn by cards that nobody held.

    held: float = 0.0
    joules: float = 0.0

    # From samples. `blocking` is the unused time in which others waited for that kind of GPU, and
    # `blocked_jobs` is the same, times the number of their jobs.
    borrowed: float = 0.0
    used: float = 0.0
    unused: float = 0.0
    blocking: float = 0.0
    blocked_jobs: float = 0.0

    # Held time without samples, and what it would add to those two if it were all unused.
    unsampled: float = 0.0
    unsampled_blocking: float = 0.0
    unsampled_blocked_jobs: float = 0.0

    # The part of the unsampled time that a run's stored summary covers.
    summary_used: float = 0.0
    summary_unused: float = 0.0
    summary_blocking: float = 0.0
    summary_blocked_jobs: float = 0.0

    # The part of `used` that was hung. No stored line has it, since a hang is found later.
    hung: float = 0.0

    @property
    def all_used(self) -> float:
        return self.used + self.summary_used

    @property
    def all_unused(self) -> float:
        return self.unused + self.summary_unused

    @property
    def unmeasured(self) -> float:
        return self.unsampled - self.summary_used - self.summary_unused


def added(amounts: Iterable[Amounts]) -> Amounts:
    return Amounts(*map(sum, zip(*amounts, strict=True)))


class SummaryShares(Struct, frozen=True, gc=False):
    """The parts of a run's held time that its stored summary shows as used and as unused."""

    used: float = 0.0
    unused: float = 0.0

    def fill(self, amounts: Amounts) -> Amounts:
        """A summary can come days after the line was computed, or come again."""
        return amounts._replace(
            summary_used=amounts.unsampled * self.used,
            summary_unused=amounts.unsampled * self.unused,
            summary_blocking=amounts.unsampled_blocking * self.unused,
            summary_blocked_jobs=amounts.unsampled_blocked_jobs * self.unused,
        )


class Key(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True, cache_hash=True):
    """What a line is grouped and priced by. Hours that nobody held have no group or owner."""

    cluster: str | None = None
    pool: str | None = None
    model: str | None = None
    spot: bool | None = None
    group: str | None = None
    owner: str | None = None
    # With these a reader who has other owner keys finds the labels that the hours had.
    owner_keys: tuple[str, ...] | None = None  # None where no labels were kept.
    stretch: int = 0  # Of its run: see dating.py.
    qos: str | None = None
    has_qos: bool = False  # Store formats 1 and 2 have it only in the run.
    shared: bool = False  # Parts of cards were held. Store formats 1 and 2 do not say.
    # Never stored, and filled only where a Detail asks for them.
    node: str | None = None
    labels: tuple[str | None, ...] = ()  # The values of Detail.labels.


class Detail(Struct, frozen=True, kw_only=True):
    """What lines must be told apart by, beyond their stored key. Each costs a store more work."""

    workload: bool = False
    run: bool = False  # Lines have `run` and `workload`.
    qos: bool = False
    node: bool = False
    labels: tuple[str, ...] = ()


class Line(Struct, gc=False):
    start: float  # Of its period.
    key: Key
    amounts: Amounts
    workload: str | None = None
    run: str | None = None  # See `identity`.


class PricedLine(Line, gc=False):
    price: Price | None = None
    # Its share of the free and stranded cost. None unless the site spreads those.
    spread_cost: float | None = None

    @property
    def cost(self) -> float | None:
        """Of its held hours."""
        return self.price.per_hour * self.amounts.held / SECONDS_PER_HOUR if self.price else None


class Demand(Struct, gc=False):
    """One model of one cluster over an hour, or over the part of it in the window."""

    cluster: str | None
    model: str | None
    start: float
    end: float
    capacity: float  # Seconds of physical cards, as are the next two.
    held: float
    waiting: float


class Loss(Struct, kw_only=True, gc=False):
    """A run that ended on a card with a critical finding. All of its hours count, at its end."""

    run: str
    id: str
    workload: str
    key: Key
    node: str | None
    index: int | None
    check: str
    detail: str
    state: str | None
    ended_at: float
    seconds: float


class LedgerEntries(Struct):
    lines: list[Line] = []
    demand: list[Demand] = []
    losses: list[Loss] = []

    def extend(self, other: "LedgerEntries") -> None:
        self.lines += other.lines
        self.demand += other.demand
        self.losses += other.losses


class Account(Struct, kw_only=True):
    """The ledger entries of all clusters over one window. Each line starts at one of the edges."""

    entries: LedgerEntries
    window: Window
    edges: list[float]
    calendar: Calendar
    without_nodes: set[str | None]  # Clusters whose capacity is not known.
    has_readings: bool  # Otherwise nothing is known of faults.
    asked: Window  # `window` is this, cut to what is known and rounded.
    # For every cluster: the times of `asked` whose runs are missing, all of them or some.
    gaps: dict[str | None, list[Window]]
    hides_runs: bool  # A scheduler did not answer, or does not show the reader everybody's.
    # The days before and after a file's runs. They may have been quiet, or not been saved.
    beyond_input: dict[str | None, list[Window]] = {}
    assumptions: list[str] = []  # About saved input. A closed statement keeps them.

    def uncollected(self, cluster: str | None) -> list[Window]:
        return joined([*self.gaps.get(cluster, ()), *self.beyond_input.get(cluster, ())])

    @property
    def is_partial(self) -> bool:
        return self.is_partial_in(self.asked)

    def is_partial_in(self, window: Window, clusters: Collection[str | None] = ()) -> bool:
        """Of those clusters, or else of all."""
        gaps = (gap for name in clusters or self.gaps for gap in self.uncollected(name))
        return self.hides_runs or any(window.overlap_seconds(gap.start, gap.end) for gap in gaps)
