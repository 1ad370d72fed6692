"""Each job's slots, oldest first, into hangs.

A verdict rests only on what came before it, and on no more than CONTEXT_SECONDS of that besides the
hangs already found. So it is the same however the time is cut into passes.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from gputally.model.allocations import Allocation, shares_devices
from gputally.model.figures import devices_held
from gputally.model.hangs import LEAST_SECONDS, Hang, StoppedCard
from gputally.model.holdings import Holding
from gputally.model.hostlist import natural_key
from gputally.model.identity import identity
from gputally.model.purpose import SERVER_NAME, Purpose, purpose_of
from gputally.model.runs import Run, Sharing
from gputally.pipeline.buckets import BUCKET_SECONDS
from gputally.pipeline.hangs.slots import Slots
from gputally.pipeline.hangs.spins import IS_LOW_AND_STEADY, SPINNING_PCT

# Power must fall to this share of the working level. Less will do where memory is seen to be still.
_FALL, _FALL_WITH_MEMORY = 0.6, 0.8
_LOOK_BACK_SECONDS = 7200  # For the working level.
_LEAST_WORK_SECONDS = 600
_LEAST_MEASURED_SECONDS = LEAST_SECONDS / 2
_LONGEST_GAP_SECONDS = 1500  # A longer one could hide a round of work.
_LONGEST_DOUBT_SECONDS = 3600  # A stall that is too thinly measured by then is looked at anew.
_TWO_SCRAPES_SECONDS = 120  # One sample cannot show that an exporter is alive.
_DRIFT = 1.25  # A card draws a little less as it cools.
_STOPPED_PCT, _WORKED_PCT = 5, 20
CONTEXT_SECONDS = _LOOK_BACK_SECONDS + _LONGEST_DOUBT_SECONDS + 2 * BUCKET_SECONDS

JobKey = tuple[str | None, str]


def job_key(run: Run) -> JobKey:
    """Runs with the same one may wait for each other: a workload's pods, but not an array."""
    return run.cluster, run.id if run.kind == "array" else run.workload


def has_peers(run: Run) -> bool:
    return run.is_pod or (run.kind != "array" and run.id != run.workload)


def could_hang(run: Run) -> bool:
    return has_whole_cards(run) and not is_server(run)


def is_server(run: Run) -> bool:
    """The cards of one that spans several can spin until a request comes."""
    is_named_so = re.search(SERVER_NAME, (run.name or "").lower())
    return purpose_of(run) is Purpose.SERVING or bool(is_named_so)


def has_whole_cards(run: Run) -> bool:
    """Otherwise the power is not its own."""
    return not (shares_devices(run) or any(each.sharing is Sharing.MIG for each in run.grants))


class _Slot(NamedTuple):
    """Five minutes of all the cards of a job."""

    number: int
    start: float
    end: float
    seconds: float
    places: int  # The runs' nodes whose exporters were alive, and gave both readings.
    watts: float  # Of the card that drew most.
    busy: float
    is_stalled: bool  # Every card that was read spun or stood still, and some card spun.
    spinning: list[int]
    has_memory: bool  # Each card's memory activity was read.

    @property
    def least_working_watts(self) -> float:
        return self.watts / (_FALL_WITH_MEMORY if self.has_memory else _FALL)


class _Found(Struct):
    hang: Hang  # Of the whole job, so without an identity or spans.
    slots: list[_Slot]  # Those that are new.
    end: float


def find_hangs(
    allocations: Iterable[Allocation],
    holdings_of: Callable[[Allocation], list[Holding]],
    slots: Slots,
    known: Sequence[Hang] = (),
    since: float = 0,
) -> list[Hang]:
    """All that those runs had. What `known` says of the time before `since` stands."""
    jobs: defaultdict[JobKey, dict[Allocation, list[Holding]]] = defaultdict(dict)
    for each in allocations:
        if each.run.gpus != 0 and each.run.role != "init" and not is_server(each.run):
            jobs[job_key(each.run)][each] = _own_cards(each, holdings_of(each))
    earlier = [cut for each in known if (cut := _before(each, since))]
    if (rows := slots.rows()) is None:
        return earlier
    places: dict[tuple[Allocation, str | None], int] = {}
    cards = [
        (slots.holdings[each], number, places.setdefault((own, each.node), len(places)))
        for number, job in enumerate(jobs.values())
        for own, holdings in job.items()
        for each in holdings
        if each in slots.holdings
    ]
    whose = pl.DataFrame(cards, dict.fromkeys(("card", "job", "place"), int), orient="row")
    by_job = rows.join(whose, on="card").partition_by("job", as_dict=True)
    found = {(each.identity, each.start): each for each in earlier}
    for number, job in enumerate(jobs.values()):
        if (number,) in by_job:
            history = _JobHistory(job, by_job[number,], list(slots.holdings))
            found |= {(each.identity, each.start): each for each in history.hangs(earlier, since)}
    return list(found.values())


def _own_cards(allocation: Allocation, holdings: list[Holding]) -> list[Holding]:
    """All of them or none: a card that is not seen may be the one that works."""
    whole = [each for each in holdings if not each.has_company and each.device.instance is None]
    is_all = has_whole_cards(allocation.run) and len(whole) == devices_held(allocation.run)
    return whole if is_all else []


def _before(hang: Hang, since: float) -> Hang | None:
    spans = [each for each in hang.spans if each[0] < since]
    found_later = any(since <= start < hang.found_at for start, _, _ in hang.spans)
    if found_later or not spans:
        return None
    is_over = hang.over_at is not None and hang.over_at < since
    return replace(hang, spans=spans, over_at=hang.over_at if is_over else None)


class _JobHistory:
    def __init__(
        self, job: Mapping[Allocation, list[Holding]], rows: pl.DataFrame, cards: list[Holding]
    ) -> None:
        self._job, self._rows, self._cards = job, rows, cards
        places = [own for own, held in job.items() for _ in {each.node for each in held} or [0]]
        self._starts = sorted(each.start for each in places)
        self._ends = sorted(each.end for each in places)
        self._slots = _slots_of(rows)

    def hangs(self, earlier: Sequence[Hang], since: float) -> Iterator[Hang]:
        runs = {identity(own.run): own for own in self._job}
        earlier = [each for each in earlier if each.identity in runs]
        known = {each.start: _Found(each, [], each.end) for each in sorted(earlier, key=_end)}
        parts = {(each.identity, each.start): each.spans for each in earlier}
        for found in self._follow([known[start] for start in sorted(known)], since):
            added = self._spans(found.slots)
            for name, own in runs.items():
                if spans := parts.get((name, found.hang.start), []) + added.get(own, []):
                    yield replace(found.hang, cluster=own.run.cluster, identity=name, spans=spans)

    def _follow(self, found: list[_Found], since: float) -> list[_Found]:
        stall: list[_Slot] = []
        level = 0.0
        for slot in self._slots:
            last = found[-1] if found else None
            if last and slot.start < min(since, last.hang.over_at or last.end - 1):
                continue
            is_measured = slot.places >= self._places_during(slot)
            # Work that is seen is work. But the cards that are not seen may be spinning.
            if not is_measured and slot.busy <= _STOPPED_PCT:
                continue
            if last and last.hang.over_at is None:
                is_after_gap = is_measured and slot.start - last.end > _LONGEST_GAP_SECONDS
                if self._looks_like(last.hang, slot) and not is_after_gap:
                    if is_measured and slot.start >= since:
                        last.slots.append(slot)
                        last.end = slot.end
                    continue
                last.hang = replace(last.hang, over_at=slot.start)
            if not slot.is_stalled:
                stall = []
            elif is_measured:
                if not (stall and _goes_on(stall, slot, level)):
                    stall, level = [], self._working_watts(slot, found)
                stall += [slot] if level else []
                is_due = slot.start >= since and stall and _long_enough_at(stall) <= slot.end
                if is_due and (self._resumes(found, stall[0]) or self._had_worked(stall)):
                    found.append(_Found(self._hang(stall, level), stall, slot.end))
                    stall = []
        return found

    def _looks_like(self, hang: Hang, slot: _Slot) -> bool:
        is_low = slot.is_stalled and slot.watts <= _DRIFT * hang.hung_watts
        return is_low and self._has_same_runs(hang, slot)

    def _has_same_runs(self, hang: Hang, slot: _Slot) -> bool:
        """A requeued job, or a Job's next pod, does not inherit the hang of the one before."""
        runs = (self._cards[card].allocation.run for card in slot.spinning)
        return any((run.started_at or 0) <= hang.start for run in runs)

    def _resumes(self, found: Sequence[_Found], slot: _Slot) -> bool:
        """One stray sample or a gap can end a hang that is older than the look back."""
        if not found:
            return False
        hang = found[-1].hang
        is_recent = slot.start - (hang.over_at or found[-1].end) <= _LONGEST_GAP_SECONDS
        return is_recent and self._has_same_runs(hang, slot)

    def _had_worked(self, stall: list[_Slot]) -> bool:
        """A card that spins must itself have drawn more. The job's power also falls when its heavy
        part finishes, and leaves one that was light from its start."""
        slot, watts = pl.col("slot"), pl.col("watts")
        now = watts.filter(slot.is_in([each.number for each in stall])).mean()
        worked = slot.is_in([each.number for each in self._lately(stall[0])])
        worked &= (pl.col("busy") >= _WORKED_PCT) & (watts >= _DRIFT * now)
        cards = self._rows.filter(pl.col("card").is_in(stall[-1].spinning)).group_by("card")
        seconds = cards.agg(pl.col("seconds").filter(worked).sum())["seconds"]
        return (seconds >= _LEAST_WORK_SECONDS).any()

    def _places_during(self, slot: _Slot) -> int:
        return bisect_left(self._starts, slot.end) - bisect_right(self._ends, slot.start)

    def _lately(self, slot: _Slot) -> list[_Slot]:
        first = slot.number - _LOOK_BACK_SECONDS // BUCKET_SECONDS
        low, high = (
            bisect_left(self._slots, at, key=lambda each: each.number)
            for at in (first, slot.number)
        )
        return self._slots[low:high]

    def _working_watts(self, slot: _Slot, found: Sequence[_Found]) -> float:
        """The level from which it fell. 0 if it had none, or stalled for longer than it worked."""
        lately, least = self._lately(slot), slot.least_working_watts
        working = [each for each in lately if each.watts >= least and each.busy >= _WORKED_PCT]
        stalled = sum(
            each.seconds
            for each in lately
            if each.is_stalled and not any(f.hang.start <= each.start < f.end for f in found)
        )
        if sum(each.seconds for each in working) >= max(_LEAST_WORK_SECONDS, stalled):
            return median(each.watts for each in working)
        if self._resumes(found, slot):
            return found[-1].hang.working_watts * (found[-1].hang.working_watts >= least)
        return 0

    def _hang(self, stall: list[_Slot], level: float) -> Hang:
        slot, busy = pl.col("slot"), pl.col("busy")
        during = self._rows.filter(slot.is_in([each.number for each in stall]))
        before = self._rows.filter(slot.is_in([each.number for each in self._lately(stall[0])]))
        worked = set(before.filter(busy >= _WORKED_PCT)["card"])
        newest = dict(during.filter(slot == stall[-1].number).select("card", "busy").iter_rows())
        stopped = [
            StoppedCard(
                node=held.node or held.device.node,
                index=held.device.index,
                uuid=held.device.uuid,
                silent=newest.get(card) is None,
            )
            for card in worked - set(stall[-1].spinning)
            if (held := self._cards[card]).allocation.end > stall[-1].start
        ]
        signals = set(during["signals"].explode()) - {""}
        return Hang(
            identity="",
            start=stall[0].start,
            found_at=_long_enough_at(stall),
            working_watts=round(level, 1),
            hung_watts=round(fmean(each.watts for each in stall), 1),
            rests_on=("utilisation", "power", *sorted(signals, key=str.lower)),
            stopped=tuple(sorted(stopped, key=lambda each: natural_key(each.name))),
            spans=[],
        )

    def _spans(self, slots: list[_Slot]) -> dict[Allocation, list[tuple[float, float, float]]]:
        by_number = {each.number: each for each in slots}
        rows = self._rows.filter(pl.col("slot").is_in(list(by_number)))
        used = pl.when(pl.col("busy") >= SPINNING_PCT).then(pl.col("busy") * pl.col("seconds"))
        sums: defaultdict[Allocation, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for card, number, work in rows.select("card", "slot", used.fill_null(0)).iter_rows():
            sums[self._cards[card].allocation][number] += work / 100
        return {
            run: [(by_number[n].start, by_number[n].end, round(own[n], 6)) for n in sorted(own)]
            for run, own in sums.items()
        }


def _end(hang: Hang) -> float:
    return hang.end


def _slots_of(rows: pl.DataFrame) -> list[_Slot]:
    busy, watts, start = pl.col("busy"), pl.col("watts"), pl.col("start")
    spins = busy >= SPINNING_PCT
    is_still = ~pl.col("is_active") & IS_LOW_AND_STEADY.fill_null(True)
    is_still &= (spins | (busy <= _STOPPED_PCT)).fill_null(True)
    # A card that has fallen off the bus sends nothing, while its node's other cards still do.
    is_read = pl.col("is_alive").any() & (busy.is_null() | watts.is_not_null()).all()
    slots = (
        rows.with_columns(is_read=(is_read & busy.is_not_null().any()).over("slot", "place"))
        .group_by("slot")
        .agg(
            start.min(),
            pl.col("end").max(),
            pl.col("seconds").median(),
            pl.col("place").filter("is_read").n_unique(),
            watts.max(),
            busy.max(),
            is_stalled=is_still.all() & spins.any(),
            spinning=pl.col("card").filter(spins),
            has_memory=pl.col("signals").list.contains("memory").all(),
        )
    )
    return list(map(_Slot._make, slots.drop_nulls().sort("slot").iter_rows()))


def _goes_on(stall: list[_Slot], slot: _Slot, level: float) -> bool:
    first = stall[0]
    return (
        slot.start - stall[-1].end <= _LONGEST_GAP_SECONDS
        and slot.end - first.start <= _LONGEST_DOUBT_SECONDS
        and first.watts / _DRIFT <= slot.watts <= _DRIFT * first.watts
        and slot.least_working_watts <= level
        and not set(first.spinning).isdisjoint(slot.spinning)
    )


def _long_enough_at(stall: list[_Slot]) -> float:
    """A pass need not wait for the newest slot to fill, so this may lie inside it."""
    newest = stall[-1]
    lacking = _LEAST_MEASURED_SECONDS - sum(each.seconds for each in stall[:-1])
    if lacking > newest.seconds:
        return math.inf
    is_seen_at = (
        newest.end - newest.seconds + min(newest.seconds, max(lacking, _TWO_SCRAPES_SECONDS))
    )
    return max(stall[0].start + LEAST_SECONDS, min(is_seen_at, newest.end))
