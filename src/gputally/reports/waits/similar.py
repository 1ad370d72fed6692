"""Finds the past requests that were most like one: in size, and in the queue that they joined."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

from gputally.model.waits import percentile
from gputally.reports.waits.history import Outcome, Wait

FEWEST_WAITS = 20
_NEIGHBOURS = 40
_MOST_CANDIDATES = 4000  # The latest ones.
_MOST_TIMES_LARGER = 8  # A request is not judged by ones that were all far smaller.
_RECENT_STARTS = 5
_RECENT_ENDS = 200
_BASE_CARDS = 2  # Added to a queue's length, since even the first in it waits for a job to end.
_MOST_LATENCY_SECONDS = 60


class Shape(NamedTuple):
    cards: float | None
    cpus: float | None
    mem_gib: float | None
    limit_seconds: float | None


class Observed(NamedTuple):
    seconds: float
    unfinished: bool  # It had not started by then, so its wait was at least that long.


class _Level:
    """A sum over the spans that are open just before a moment."""

    def __init__(self, spans: Iterable[tuple[float, float, float]]) -> None:
        steps = sorted(s for a, b, amount in spans if a < b for s in ((a, amount), (b, -amount)))
        self._times = [at for at, _ in steps]
        self._sums = [0.0, *accumulate(amount for _, amount in steps)]
        self._peaks = list(accumulate(self._sums, max))

    def before(self, at: float) -> float:
        return max(0.0, self._sums[bisect_left(self._times, at)])

    def below_peak(self, at: float) -> float:
        step = bisect_left(self._times, at)
        return self._peaks[step] - self._sums[step]


class PastQueue:
    """The waits for one kind of GPU. Nothing after the moment that is asked about is used."""

    def __init__(self, waits: Sequence[Wait]) -> None:
        started = [wait for wait in waits if wait.outcome is Outcome.STARTED]
        self._held = _Level((w.until, w.run.ended_at or math.inf, w.cards or 1) for w in started)
        self._ends = sorted(wait.run.ended_at for wait in started if wait.run.ended_at)
        # Those at their owner's limit tell nothing of the hardware, and are in nobody's way.
        self._starts = sorted((w for w in started if not w.run.at_limit), key=lambda w: w.until)
        self._waits = sorted((w for w in waits if not w.run.at_limit), key=lambda w: w.since)
        self._waiting = _Level((w.since, w.left_queue_at, _cards(w)) for w in self._waits)
        self._usual = [
            _median(own) for own in zip(*map(_shape, self._waits[:FEWEST_WAITS]), strict=True)
        ]
        self._aheads = list(self._cards_ahead())
        self._ahead_of = dict(zip((w.run.key for w in self._waits), self._aheads, strict=True))
        self._points: list[tuple[float, ...]] = [()] * len(self._waits)

    def cards_ahead_of(self, wait: Wait) -> float | None:
        """When it joined."""
        return self._ahead_of.get(wait.run.key)

    def cards_waiting(self, now: float, *, since_before: float) -> float:
        earlier = (wait for wait in self._waits if wait.since < since_before)
        return sum(_cards(wait) for wait in earlier if wait.left_queue_at >= now)

    def limit_used(self, now: float) -> float:
        """The share of their time limits that jobs have lately run for. 1 if it is not known."""
        runs = (wait.run for wait in self._latest_starts(now, _RECENT_ENDS))
        ended = [run for run in runs if run.limit_seconds and (run.ended_at or now) < now]
        used = sum(run.elapsed_seconds or 0 for run in ended)
        return min(1, used / sum(run.limit_seconds or 0 for run in ended)) if used else 1

    def similar(self, shape: Shape, ahead: float, now: float, *, blocked: bool) -> list[Observed]:
        """Each wait is scaled to the length of this request's queue. Empty if there are too few."""
        at_once = self._latency_seconds(now) if blocked else -1
        length = (shape.cards or 1) + ahead + _BASE_CARDS
        found, started, largest = [], 0, 0.0
        for place in self._nearest_first(shape, ahead, now):
            wait = self._waits[place]
            if (seconds := min(wait.until, now) - wait.since) <= at_once:
                continue
            if blocked and seconds <= _MOST_LATENCY_SECONDS and not self._saw_an_end(wait, now):
                continue
            unfinished = wait.outcome is not Outcome.STARTED or wait.until >= now
            its_length = (wait.cards or 1) + self._aheads[place] + _BASE_CARDS
            found.append(Observed(seconds * length / its_length, unfinished))
            if not unfinished:
                started, largest = started + 1, max(largest, wait.cards or 1)
            if started == _NEIGHBOURS:
                break
        enough = started >= FEWEST_WAITS and (shape.cards or 1) <= _MOST_TIMES_LARGER * largest
        return found if enough else []

    def _nearest_first(self, shape: Shape, ahead: float, now: float) -> list[int]:
        """Of two that are as near, the later comes first."""
        known = bisect_left(self._waits, now, key=lambda wait: wait.since)
        places = range(max(0, known - _MOST_CANDIDATES), known)[::-1]
        if not places:
            return []
        points = self._points
        for place in [place for place in places if not points[place]]:
            wait = self._waits[place]
            points[place] = self._point(_shape(wait), self._aheads[place], wait.since)
        here = repeat(self._point(shape, ahead, now))
        distances = list(map(math.dist, map(points.__getitem__, places), here))
        return [places[n] for n in sorted(range(len(places)), key=distances.__getitem__)]

    def _point(self, shape: Shape, ahead: float, at: float) -> tuple[float, ...]:
        """On log scales, weighted by how much each tells of the wait."""
        amounts = (own or usual or 1 for own, usual in zip(shape, self._usual, strict=True))
        cards, cpus, mem_gib, limit_seconds = amounts
        lacking = cards + ahead - self._held.below_peak(at)
        recent = _median(wait.seconds for wait in self._latest_starts(at, _RECENT_STARTS))
        return (
            math.copysign(math.log1p(abs(lacking)), lacking),
            math.log(cards),
            0.7 * math.log1p(ahead),
            0.7 * math.log(cpus),
            0.3 * math.log(limit_seconds),
            0.3 * math.log1p(recent or 0),
            0.2 * math.log(mem_gib),
        )

    def _latest_starts(self, at: float, count: int) -> list[Wait]:
        begun = bisect_left(self._starts, at, key=lambda wait: wait.until)
        return self._starts[max(0, begun - count) : begun]

    def _latency_seconds(self, now: float) -> float:
        """A wait this short was for the scheduler to look, and not for hardware."""
        waits = sorted(wait.seconds for wait in self._latest_starts(now, _MOST_CANDIDATES))
        quickest = percentile(waits, 10) or 0
        seconds = 2 + 5 * quickest
        return seconds if seconds <= _MOST_LATENCY_SECONDS else 0  # Or else every job has queued.

    def _saw_an_end(self, wait: Wait, now: float) -> bool:
        """Without one it got no hardware by waiting: the scheduler just took a while to look."""
        first = bisect_left(self._ends, wait.since)
        return first < len(self._ends) and self._ends[first] <= min(wait.until, now)

    def _cards_ahead(self) -> Iterator[float]:
        """The tasks of an array arrive in one second, and each is behind those before it."""
        together, last = 0.0, None
        for wait in self._waits:
            together = together if wait.since == last else 0.0
            yield self._waiting.before(wait.since) + together
            together, last = together + _cards(wait), wait.since


def quantile(waits: Sequence[Observed], share: float) -> float:
    """Kaplan and Meier's, in which an unfinished wait counts as at least so long."""
    ordered, left = sorted(waits), 1.0
    for place, (seconds, unfinished) in enumerate(ordered):
        left *= 1 - (not unfinished) / (len(ordered) - place)
        if 1 - left >= share - 1e-9:
            return seconds
    return ordered[-1].seconds


def _shape(wait: Wait) -> Shape:
    return Shape(wait.cards, wait.run.cpus, wait.run.host_mem_gib, wait.run.limit_seconds)


def _cards(wait: Wait) -> float:
    return (wait.cards or 1) * wait.run.copies


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
