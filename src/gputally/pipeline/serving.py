"""Model servers' samples in, facts out: each token once, however the samples arrive."""

import polars as pl

from gputally.model.serving import (
    COUNTERS,
    DESCRIPTION,
    FACT_SCHEMA,
    GAUGES,
    HOLDER,
    ServerSamples,
    known_sum,
)
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window

SLOT_SECONDS = 300
# For each series, the first and the last sample that are counted already. All between them are too.
COUNTED_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys(("key", "endpoint", "last_copy"), pl.Int64()),
    **dict.fromkeys(("first_at", "first", "last_at", "last"), pl.Float64()),
}
NOTHING_COUNTED = pl.DataFrame(schema=COUNTED_SCHEMA)
_USUAL_GAP_SECONDS = 330  # A longer silence is unmeasured, unless the series is always that sparse.
_OUT_OF_ORDER_SECONDS = 10  # Two scrapers' samples that are this close may be dated the wrong way.
_MOST_IN_FIRST_SCRAPE = 1_000_000  # A counter that appears with more was not being kept before.
_LATE_SERIES_SECONDS = 120  # Saved queries that were made one after another differ by less.

_time, _value = pl.col("time"), pl.col("value")
_continues = (pl.col("key") == pl.col("key").shift()).fill_null(False)
_is_counter = pl.col("quantity").is_in(COUNTERS)


def count(
    samples: ServerSamples, window: Window, counted: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The five-minute facts that these samples add, and `counted` with them.

    They must adjoin those counted before. Growth belongs to the sample that shows it.
    """
    series = samples.series.drop_nulls("key").unique("key")
    new = _uncounted(_merged(samples), series, window, counted)
    if new.is_empty():
        return pl.DataFrame(schema=FACT_SCHEMA), counted
    touched = pl.col("key").is_in(new["key"].unique().implode())
    ends = (
        counted.filter(touched).select(
            "key", time=f"{end}_at", value=end, copy="last_copy", end=pl.lit(end)
        )
        for end in ("first", "last")
    )
    rows = pl.concat([*ends, new], how="diagonal").sort("key", "time", maintain_order=True)
    rows = _without_lagging(rows, series.filter(_is_counter)["key"])
    spans = rows.group_by("key").agg(
        first_at=_time.first(),
        first=_value.first(),
        last_at=_time.last(),
        last=_value.last(),
        last_copy=pl.col("copy").last(),
        usual_gap=pl.when(pl.len() > 4).then(_time.diff().median()),
    )
    spans = spans.join(series, on="key")
    counted = pl.concat([counted.filter(~touched), spans.select(*COUNTED_SCHEMA)])
    since = counted.group_by("endpoint").agg(scraped_since=pl.col("first_at").min())
    spans = spans.join(since, on="endpoint").select(
        "key",
        longest_gap=(1.5 * pl.col("usual_gap").fill_null(0)).clip(
            _USUAL_GAP_SECONDS, 1.5 * SECONDS_PER_HOUR
        ),
        # A counter that appears while its server is being scraped has grown from zero.
        is_late=(pl.col("first_at") > pl.col("scraped_since") + _LATE_SERIES_SECONDS)
        & (pl.col("first") <= _MOST_IN_FIRST_SCRAPE),
    )
    slots = _slots(rows.join(spans, on="key", maintain_order="left"))
    return _by_holder(slots.join(series, on="key")), counted


def combined(rows: pl.DataFrame, seconds: float) -> pl.DataFrame:
    """Facts as a row for each holder and period of that length. Parts of a period add up."""
    sums = [name for name in FACT_SCHEMA if name.endswith(("_opening", "_sum", "_count"))]
    peaks = [f"{name}_peak" for name in GAUGES]
    rows = rows.group_by(*HOLDER, pl.col("start") // seconds * seconds).agg(
        pl.col(*DESCRIPTION, "first_at").min(),
        pl.col("last_at", "opened_at", "most_running", *peaks).max(),
        *map(known_sum, ("seconds", *COUNTERS, *sums)),
    )
    return (_with_peaks(rows) if seconds == SLOT_SECONDS else rows).select(*FACT_SCHEMA)


def _merged(samples: ServerSamples) -> pl.DataFrame:
    """One value for each key and time."""
    names = samples.series.select("key", "copy", is_counter=_is_counter)
    rows = names[samples.frame["series"]].hstack(samples.frame.select("time", "value"))
    if names["key"].drop_nulls().is_unique().all():
        return rows.drop("is_counter")
    of_copy = pl.when(pl.col("is_counter").first()).then(_value.sum()).otherwise(_value.max())
    rows = rows.group_by("key", "copy", "time").agg(value=of_copy)
    return rows.group_by("key", "time").agg(pl.col("copy").min(), _value.max())


def _uncounted(
    rows: pl.DataFrame, series: pl.DataFrame, window: Window, counted: pl.DataFrame
) -> pl.DataFrame:
    """Those in the window, and each counter's last before it, from which it grew."""
    counters = pl.col("key").is_in(series.filter(_is_counter)["key"].implode())
    before = rows.filter(_time <= window.start, counters).filter(_time == _time.max().over("key"))
    rows = pl.concat([before, rows.filter(_time > window.start, _time <= window.end)])
    return (
        rows.join(counted.select("key", "first_at", "last_at"), on="key", how="left")
        .filter(~_time.is_between("first_at", "last_at").fill_null(False))
        .select("key", "copy", "time", "value")
    )


def _without_lagging(rows: pl.DataFrame, counters: pl.Series) -> pl.DataFrame:
    """One scraper's value may be older than another's last, by its clock or through a collector.

    That is no restart, which would count all that the counter has ever held again.
    """
    gap, copy = _time.diff(), pl.col("copy")
    is_near = (gap <= _USUAL_GAP_SECONDS) & (_value > _value.shift() / 2)
    lags = (
        (_continues & (_value.diff() < 0) & (copy != copy.shift()))
        & ((gap < _OUT_OF_ORDER_SECONDS) | is_near)
        & pl.col("key").is_in(counters.implode())
    )
    while len(kept := rows.filter(~lags.fill_null(False))) < len(rows):
        rows = kept
    return rows


def _slots(rows: pl.DataFrame) -> pl.DataFrame:
    """For each series and five minutes. `end` marks the two samples that were counted before."""
    end, late = pl.col("end"), pl.col("is_late")
    is_new, is_pair = end.is_null(), _continues & end.ne_missing("last")
    # A counter that fell has restarted.
    growth = pl.when(_value.diff() < 0).then(_value).otherwise(_value.diff())
    opens = is_new & ~_continues
    gap = _time.diff()
    return (
        rows.with_columns(
            start=((_time / SLOT_SECONDS).ceil() - 1) * SLOT_SECONDS,
            growth=pl.when(is_pair).then(growth).when(opens & late).then(_value).otherwise(0.0),
            # When an earlier sample takes the first one's place, that opening is taken back.
            opening=pl.when(opens & ~late).then(_value).when(~is_new & is_pair).then(-_value),
            seconds=pl.when(is_pair & (gap <= pl.col("longest_gap"))).then(gap).otherwise(0.0),
            value=pl.when(is_new).then(_value),
            adds=is_new | is_pair,
        )
        .filter("adds")
        .group_by("key", "start")
        .agg(
            pl.col("growth", "seconds").sum(),
            known_sum("opening"),
            first_at=(_time - pl.col("seconds")).min(),
            last_at=_time.max(),
            mean=_value.mean(),
            most=_value.max(),
            count=_value.count().cast(pl.Float64),
        )
    )


def _by_holder(slots: pl.DataFrame) -> pl.DataFrame:
    """Engines' counters and queues add up. The fullest cache is the one that limits them."""

    def of(quantity: str, column: str) -> pl.Expr:
        return pl.when(pl.col("quantity") == quantity).then(column)

    sums = {name: of(name, "growth") for name in COUNTERS}
    sums |= {f"{name}_opening": of(name, "opening") for name in COUNTERS}
    sums |= {name: of(name, "mean") for name in ("running", "waiting")}
    highest = {f"{name}_count": of(name, "count") for name in GAUGES} | {
        "cache_pct": of("cache_pct", "mean").clip(0, 100),
        "seconds": pl.col("seconds") * pl.col("shows_work"),
        "opened_at": pl.when(_is_counter & (pl.col("opening") > 0)).then("first_at"),
        "most_running": of("running", "most"),
    }
    rows = (
        slots.with_columns(**sums, **highest)
        .group_by(*HOLDER, "start")
        .agg(
            pl.col(*DESCRIPTION, "first_at").min(),
            pl.col("last_at", *highest).max(),
            *map(known_sum, sums),
        )
        .with_columns(**{f"{name}_sum": pl.col(name) * pl.col(f"{name}_count") for name in GAUGES})
    )
    return _with_peaks(rows).select(*FACT_SCHEMA)


def _with_peaks(slots: pl.DataFrame) -> pl.DataFrame:
    means = {f"{name}_peak": pl.col(f"{name}_sum") / pl.col(f"{name}_count") for name in GAUGES}
    return slots.with_columns(**means)
