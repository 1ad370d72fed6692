"""A budget's pace: the mean over the time that is known, which also stands for the missing time."""

from collections.abc import Sequence

from msgspec import Struct

from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window, joined


class Spending(Struct):
    """Of one budget in one cluster."""

    amounts: dict[float, float]  # By the start of a piece of the period.
    gaps: list[Window]  # In these, some of it or all may be missing.
    beyond_input: list[Window]

    def collected_seconds(self, window: Window) -> float:
        lacking = joined([*self.gaps, *self.beyond_input], window)
        return window.seconds - sum(each.seconds for each in lacking)

    def known_seconds(self, window: Window) -> float:
        return window.seconds - sum(each.seconds for each in joined(self.gaps, window))


class Trend(Struct, frozen=True):
    per_second: float
    so_far: float  # What was spent, and what probably was in the missing time.
    known_seconds: float  # The time that the pace rests on.


def trend_of(
    clusters: Sequence[Spending], pieces: Sequence[Window], elapsed_seconds: float
) -> Trend | None:
    """None unless an hour of every cluster is known. `pieces` may cover less than has elapsed."""
    unread_seconds = max(0, elapsed_seconds - sum(piece.seconds for piece in pieces))
    trends = []
    for each in clusters:
        gaps = joined(each.gaps)
        seen = {piece: each.amounts.get(piece.start, 0) for piece in pieces}
        whole = {piece for piece in pieces if not joined(gaps, piece)}
        if (seconds := sum(piece.seconds for piece in whole)) < SECONDS_PER_HOUR:
            return None
        pace = sum(seen[piece] for piece in pieces if piece in whole) / seconds
        so_far = pace * unread_seconds + sum(
            amount if piece in whole else max(amount, pace * piece.seconds)
            for piece, amount in seen.items()
        )
        trends.append(Trend(pace, so_far, seconds))
    return Trend(
        sum(each.per_second for each in trends),
        sum(each.so_far for each in trends),
        min(each.known_seconds for each in trends),
    )
