"""A chunk's spans under the names of their series, each with the sample before it."""

from collections.abc import Collection, Sequence

import polars as pl

from gputally.model.episodes import SERIES, subject_number
from gputally.model.readings import Device, DeviceKind, Reading
from gputally.model.telemetry import Chunk
from gputally.pipeline.health.detector import LAST

# Readings are compared only within such a step of the clock. Detection never cuts one in two, so
# its results do not depend on where chunks end.
SLOT_SECONDS = 300
READING = pl.Enum([each.value for each in Reading])


def subjects_of(chunk: Chunk) -> dict[int, Device]:
    cards = (d for d in chunk.devices if d.instance is None and d.hardware is not DeviceKind.HOST)
    return {subject_number(each.key): each for each in cards}


def named(chunk: Chunk, subjects: Collection[int]) -> pl.DataFrame:
    """The rows of each `series` lie together, oldest first. HELD has its holder as `detail`."""
    series_keys = chunk.series_keys
    numbers = {each: subject_number(each.card_key) for each in {c.device for c in series_keys}}
    names = pl.DataFrame(
        {
            "subject": [numbers[each.device] for each in series_keys],
            "instance": [each.device.instance for each in series_keys],
            "reading": [each.reading for each in series_keys],
            "detail": [
                each.detail
                if not each.holder
                else each.holder.id
                if each.reading == "held"
                else None
                for each in series_keys
            ],
        },
        schema={
            "subject": pl.Int64,
            "instance": pl.String,
            "reading": READING,
            "detail": pl.String,
        },
    )
    wanted = pl.col("subject").is_in(list(subjects)) & pl.col("detail").is_not_null()
    names = names.with_columns(series=pl.when(wanted).then(pl.struct(pl.all()).hash()))
    spans = (
        names[chunk.spans["series_key"]].hstack(chunk.spans.drop("series_key")).drop_nulls("series")
    )
    # Two series are one where only a label of the device differs, such as its driver.
    twice = names["series"].drop_nulls().is_duplicated().any()
    spans = spans.with_columns(slot=(pl.col("start") // SLOT_SECONDS).cast(pl.Int64))
    return in_order(spans) if twice else spans


def in_order(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.sort("reading", "series", "start")


def linked(spans: pl.DataFrame, state: pl.DataFrame) -> pl.DataFrame:
    """Adds `before`, `before_at`, `quiet` and `rise`, from the series state for a first sample."""
    first = pl.col("series").ne_missing(pl.col("series").shift())
    carried = (
        spans.select(*SERIES, "series")
        .filter(first)
        .join(state.cast({"reading": READING}), on=list(SERIES), how="left", maintain_order="left")
    )

    def previous(column: str) -> pl.Expr:
        known = pl.lit(carried[column]).gather(first.cum_sum() - 1)
        return pl.when(first).then(known).otherwise(pl.col(column).shift())

    return spans.with_columns(
        before=previous("last"),
        before_at=previous("last_at"),
        quiet=pl.col("start") - previous("end"),
    ).with_columns(rise=(LAST - pl.col("before")).clip(0))


class ByReading:
    def __init__(self, spans: pl.DataFrame) -> None:
        """Slices share their memory with the whole, where `partition_by` would copy it."""
        self._empty = spans.clear()
        runs = spans["reading"].rle().struct.unnest()
        if runs["value"].is_duplicated().any():
            spans = spans.sort("reading", maintain_order=True)
            runs = spans["reading"].rle().struct.unnest()
        runs = runs.with_columns(first=pl.col("len").cum_sum() - pl.col("len"))
        self._parts = {reading: spans.slice(first, count) for count, reading, first in runs.rows()}

    def has(self, readings: Sequence[Reading]) -> bool:
        return any(each in self._parts for each in readings)

    def of(self, readings: Collection[Reading], beside: Sequence[Reading] = ()) -> pl.LazyFrame:
        """Each reading in `beside` is a column: the same card's value nearest in time, or null."""
        parts = [self._parts[each] for each in readings if each in self._parts]
        frame = pl.concat(parts or [self._empty]).lazy()
        for reading in beside:
            if reading not in self._parts:
                frame = frame.with_columns(pl.lit(None, pl.Float64).alias(reading))
                continue
            others = self._parts[reading].lazy().sort("start", "instance")
            frame = frame.sort("start").join_asof(
                others.select("subject", "slot", "start", LAST.alias(reading)),
                on="start",
                by=["subject", "slot"],
                strategy="nearest",
                check_sortedness=False,
            )
        return frame
