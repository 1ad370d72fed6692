"""A hang: a run's cards read busy, and do nothing. docs/reference/hung-jobs.md has the method."""

from msgspec import Struct

from gputally.model.window import Window

# A checkpoint on one rank looks the same as a hang, and only its end tells them apart.
LEAST_SECONDS = 1800
FRESH_SECONDS = 900  # Older readings do not tell of now.
# What the rules know of a run's hang. `hung_minutes` is 0 without one, and null where in doubt.
HANG_SCHEMA: dict[str, type] = {
    **dict.fromkeys("hung_since hung_minutes hung_hours working_watts hung_watts".split(), float),
    **dict.fromkeys("rests_on stopped_card fault hang_doubt".split(), str),
}


class StoppedCard(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One that had worked, and did not spin with the others."""

    node: str | None
    index: int | None
    uuid: str | None = None
    silent: bool = False  # It sent no readings. Otherwise it read 0%.

    @property
    def name(self) -> str:
        return f"{self.node or '?'}/{'?' if self.index is None else self.index}"


class Hang(Struct, kw_only=True, omit_defaults=True):
    """One run's part of it. The pods of a workload hang together, and differ only in `spans`."""

    cluster: str | None = None
    identity: str  # Of the run.
    start: float
    found_at: float  # When it had lasted long enough to count.
    over_at: float | None = None  # When the cards did something else, or a long gap ended.
    working_watts: float  # Of the busiest card: before it, and in it.
    hung_watts: float
    rests_on: tuple[str, ...]  # The readings that there were.
    stopped: tuple[StoppedCard, ...] = ()
    # Each measured five minutes of it: their start, their end, and the card-seconds that read busy.
    spans: list[tuple[float, float, float]]

    @property
    def run(self) -> int:
        from gputally.model.facts import number_of  # The stored ledger does without Polars.

        return number_of(self.cluster, self.identity)

    @property
    def end(self) -> float:
        """Up to when it was seen."""
        return self.spans[-1][1]

    def seen_until(self, instant: float) -> float:
        return max((min(e, instant) for s, e, _ in self.spans if s < instant), default=self.start)

    def holds_at(self, instant: float) -> bool:
        """As it would have been judged then."""
        is_over = self.over_at is not None and self.over_at < instant
        is_fresh = instant - self.seen_until(instant) <= FRESH_SECONDS
        return self.found_at <= instant and is_fresh and not is_over

    def used_seconds(self, window: Window) -> float:
        """Of physical cards. A card that stopped is unused, so this is a part of the used time."""
        return sum(
            seconds * window.overlap_seconds(start, end) / (end - start)
            for start, end, seconds in self.spans
        )
