"""Old buckets become hourly and then daily ones. Lines are only ever summed, so no total moves."""

from functools import partial

from gputally.analysis.ledger.draw import Facts
from gputally.analysis.ledger.sweep import Sweep, cut_buckets
from gputally.collect.keeper import Keeper
from gputally.collect.settings import CollectSettings
from gputally.model.telemetry import Chunk
from gputally.model.units import SECONDS_PER_DAY
from gputally.store.blocks import DAILY, FINE, HOURLY, LOOSE
from gputally.store.lines import Lines

_SETTLED_SECONDS = 900  # After this an hour is unlikely to be written again.
_NO_CLOCK_SECONDS = 1e12  # A local day is not a step of UTC's clock.


def thin(keeper: Keeper, settings: CollectSettings) -> None:
    """Ages count from the latest collection, so a store that is left alone keeps what it has."""
    state, calendar = keeper.state, keeper.store.calendar
    if state.reached_at is None:
        return
    hourly_before, daily_before = (
        calendar.around(
            max(SECONDS_PER_DAY, state.reached_at - days * SECONDS_PER_DAY), "day"
        ).start
        for days in (settings.keep_five_minutes, settings.keep_hours)
    )
    # Set first, so that readers round their windows before any bucket is coarse.
    state.hourly_before = max(state.hourly_before, hourly_before)
    state.daily_before = max(state.daily_before, daily_before)
    lines = Lines(keeper.store, keeper.cluster)
    while (hour := lines.oldest_hour()) is not None and hour < state.daily_before:
        with keeper.writing():
            lines.merge_day(calendar.around(hour, "day"))
    if state.has_buckets:
        _coarsen(keeper, DAILY, (LOOSE, FINE, HOURLY), state.daily_before)
        _coarsen(keeper, HOURLY, (LOOSE, FINE), state.hourly_before)
        _pack(keeper, calendar.around(state.reached_at - _SETTLED_SECONDS, "hour").start)


def _coarsen(keeper: Keeper, grain: int, finer: tuple[int, ...], before: float) -> None:
    blocks = keeper.blocks
    while (since := blocks.oldest(finer, before)) is not None:
        day = keeper.store.calendar.around(since, "day")
        seconds = _NO_CLOCK_SECONDS if grain == DAILY else grain
        coarser = partial(_cut_at_runs, keeper.facts(day), seconds)
        for shelves in blocks.batches(day):
            with keeper.writing():
                blocks.repack(day, grain, shelves, coarser)


def _cut_at_runs(facts: Facts, seconds: float, chunk: Chunk) -> Chunk:
    claims = Sweep(facts.stays(), facts.now, facts.surroundings).claims(chunk)
    return cut_buckets(chunk, claims, seconds)


def _pack(keeper: Keeper, before: float) -> None:
    blocks = keeper.blocks
    while (since := blocks.oldest((LOOSE,), before)) is not None:
        hour = keeper.store.calendar.around(since, "hour")
        with keeper.writing():
            for shelves in blocks.batches(hour):
                blocks.repack(hour, FINE, shelves)
