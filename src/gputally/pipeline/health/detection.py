"""Readings in, episodes out. Nothing is judged here, and memory does not grow with the samples."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import polars as pl

from gputally.model.episodes import SCHEMAS, SERIES, EpisodeTables
from gputally.model.holdings import Holding
from gputally.model.readings import Device, Reading
from gputally.model.telemetry import Chunk
from gputally.model.units import SECONDS_PER_MINUTE
from gputally.pipeline.health import slow_clocks
from gputally.pipeline.health.detector import GAP_SECONDS, LAST, Shape
from gputally.pipeline.health.detectors import detectors
from gputally.pipeline.health.limits import Limits
from gputally.pipeline.health.merge import joined, joined_episodes, latest, merged
from gputally.pipeline.health.silences import VITAL
from gputally.pipeline.health.spans import (
    SLOT_SECONDS,
    ByReading,
    in_order,
    linked,
    named,
    subjects_of,
)

_COLUMNS = {
    table: [pl.col("period"), *(pl.col(name).cast(kind) for name, kind in schema.items())]
    for table, schema in SCHEMAS.items()
}
_start, _end = pl.col("start"), pl.col("end")


def detect(
    chunks: Iterable[Chunk],
    edges: Sequence[float],
    limits: Limits,
    state: pl.DataFrame | None = None,
    holdings: Callable[[], Iterable[Holding]] | None = None,
) -> list[EpisodeTables]:
    """The tables of each period between `edges`, from chunks that come oldest first.

    `state` is the series state before the first chunk, and samples before the first edge add to it.
    Slow clocks are sought only with `holdings`.
    """
    detection = _Detection(edges, limits, state, holdings)
    waiting = None
    for chunk in chunks:
        subjects = subjects_of(chunk)
        spans = named(chunk, subjects)
        detection.meet(subjects, spans, chunk)
        if waiting is not None:
            spans = in_order(pl.concat([waiting, spans]))
        # The slot in which the chunk ends waits for the rest of its samples.
        unfinished = pl.col("slot") >= chunk.window.end // SLOT_SECONDS
        more = chunk.window.end < edges[-1]
        waiting = rest if more and (rest := spans.filter(unfinished)).height else None
        spans = spans if waiting is None else spans.filter(~unfinished)
        detection.add(spans)
        del spans  # Or it would stay in memory beside the next chunk's.
    if waiting is not None:
        detection.add(waiting)
    return detection.finish()


class _Detection:
    def __init__(
        self,
        edges: Sequence[float],
        limits: Limits,
        state: pl.DataFrame | None,
        holdings: Callable[[], Iterable[Holding]] | None,
    ) -> None:
        self._jobs = holdings and cache(lambda: slow_clocks.jobs_on_cards(holdings()))
        self._edges = pl.Series(edges, dtype=pl.Float64)
        self._limits = limits
        self._detectors = detectors(limits).values()
        self._empty = EpisodeTables.empty()
        self._first_state = self._state = self._empty["series"] if state is None else state
        self._periods: list[EpisodeTables | None] = [None] * (len(edges) - 1)
        self._devices: dict[int, Device] = {}

    def meet(self, subjects: dict[int, Device], spans: pl.DataFrame, chunk: Chunk) -> None:
        """A card that sent nothing usable is still a card, and counts as not checked."""
        self._devices |= subjects
        if not (unread := subjects.keys() - set(spans["subject"].unique())):
            return
        rows = pl.DataFrame([(each, None) for each in unread], SCHEMAS["subjects"], orient="row")
        for period in range(len(self._periods)):
            if chunk.window.overlap_seconds(self._edges[period], self._edges[period + 1]):
                self._keep(period, {"subjects": rows}, whole=False)

    def add(self, spans: pl.DataFrame) -> None:
        if spans.is_empty():
            return
        period = self._edges.search_sorted(spans["start"], side="right").cast(pl.Int32) - 1
        spans = linked(spans.with_columns(period=period), self._state)
        plans = self._plans(ByReading(spans))
        plans["subjects"] = spans.lazy().group_by("period", "subject").agg(pl.col("last_at").max())
        found: dict[int, dict[str, pl.DataFrame]] = {}
        for name, frame in zip(plans, pl.collect_all(plans.values()), strict=True):
            frame = frame.select(_COLUMNS[name])
            for key, rows in frame.partition_by("period", as_dict=True, include_key=False).items():
                found.setdefault(key[0], {})[name] = rows
        for number, frames in sorted(found.items()):
            if "series" in frames:
                self._state = latest([self._state, frames["series"]])
            if number < 0:
                self._first_state = self._state
            elif number < len(self._periods):
                self._keep(number, frames, whole=True)

    def finish(self) -> list[EpisodeTables]:
        results, state = [], self._first_state
        for tables in (each or self._empty for each in self._periods):
            state = tables["series"] if tables["series"].height else state
            results.append(EpisodeTables(tables.frames | {"series": state}, tables.devices))
        return results

    def _keep(self, period: int, frames: dict[str, pl.DataFrame], *, whole: bool) -> None:
        devices = {each: self._devices[each] for each in frames["subjects"]["subject"].to_list()}
        new = EpisodeTables(self._empty.frames | frames, devices)
        if old := self._periods[period]:
            new = merged([old, new], self._limits, compact=True)
        new.frames["series"] = self._state if whole else (old or self._empty)["series"]
        self._periods[period] = new

    def _plans(self, spans: ByReading) -> dict[str, pl.LazyFrame]:
        """Each table's rows, with their `period`."""
        present = [each for each in self._detectors if spans.has(each.readings)]
        pieces = [
            spans.of(each.readings, each.beside)
            .with_columns(worst=each.measure)
            .filter(each.shows)
            .with_columns(detector=pl.lit(each.name), step=_end - _start, own=0.0, peers=0.0)
            for each in present
        ]
        shares = (each for each in present if each.shape is Shape.CONDITION or each.of_window)
        measured = [spans.of({reading for each in shares for reading in each.readings})]
        if self._jobs and spans.has([Reading.SM_CLOCK_MHZ]):
            steps = slow_clocks.beside_peers(spans, self._jobs(), self._devices).collect().lazy()
            pieces.append(slow_clocks.slow_steps(steps, self._limits))
            measured.append(steps)
        pieces = [each.select(_COLUMNS["episodes"]) for each in pieces]
        silent_seconds = self._limits.silent_minutes * SECONDS_PER_MINUTE
        labels = spans.of([Reading.HELD]).with_columns(
            end=pl.max_horizontal(_end, pl.col("last_at") + 1)
        )
        # A gauge's last value is never looked at again, and would be most of the state's size.
        gauges = [r for d in present if d.shape is Shape.CONDITION for r in d.readings]
        state = spans.of({reading for each in present for reading in each.readings}).with_columns(
            last=pl.when(~pl.col("reading").is_in(gauges)).then(LAST)
        )
        plans = {
            "reporting": _intervals(spans.of(VITAL), silent_seconds, ["period"]),
            "labels": _intervals(labels, GAP_SECONDS, ["period", "detail"]),
            "measured": pl.concat(each.select("period", *SERIES, "seconds") for each in measured)
            .group_by("period", *SERIES)
            .sum(),
            "series": state.filter(_differs(-1)),
        }
        if pieces and (found := pl.concat(pieces).collect()).height:
            plans["episodes"] = joined_episodes(found.lazy(), self._limits, ["period"])
        return plans


def _differs(shift: int) -> pl.Expr:
    """Whether a span is the first (1) or the last (-1) of its series in its period."""
    series, period = pl.col("series"), pl.col("period")
    return series.ne_missing(series.shift(shift)) | period.ne_missing(period.shift(shift))


def _intervals(spans: pl.LazyFrame, gap_seconds: float, by: list[str]) -> pl.LazyFrame:
    """First within each series, which needs no sorting and leaves few rows."""
    apart = _differs(1) | (_start - _end.shift() > gap_seconds)
    runs = spans.group_by(apart.cum_sum().set_sorted().alias("run")).agg(
        pl.col("subject", *by).first(), _start.min(), _end.max()
    )
    return joined(runs, gap_seconds, by)
