"""From runs to what each workload needs. One that ran in several shapes has a Need for each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl
from msgspec import Struct

from gputally.model.advice import AdviceSettings
from gputally.model.units import SECONDS_PER_HOUR, SECONDS_PER_MINUTE, duration_text
from gputally.model.window import Window

SHAPE = ("cluster", "family", "model", "untyped_pool", "sharing", "gpus", "nodes")
ASKED_AT = pl.coalesce("queued_at", "started_at")
MIN_WAITS = 3
_NEEDS_AT_ONCE = 10_000  # A large fleet has some 200,000 in a week.


class Need(Struct, gc=False):
    """GPU figures are those of its busiest GPU. Counts are for each node."""

    cluster: str | None
    family: str
    model: str | None
    untyped_pool: str | None
    sharing: str
    gpus: float | None  # Of a whole run.
    nodes: float
    row: int  # That of its latest run.
    system: str
    owner: str | None
    group: str | None
    qos: str | None
    id: str
    purpose: str | None
    name: str | None
    container: str | None
    pool: str | None
    cards: float | None
    cpus: float | None
    host_mem_gib: float | None
    limit_seconds: float | None
    runs: int
    asked_at: float | None  # When its newest run joined the queue.
    all_ended: bool
    hours: float  # Its runs' time in the window.
    longest_seconds: float
    doubt: str | None  # Why it gets no advice.
    util_pct: float
    util_peak_pct: float | None
    power_watts: float | None
    mem_util_pct: float | None
    fullness: float | None  # Of the GPU's memory at the peak, 0 to 1.
    mem_total_gib: float | None
    working: float  # GPUs that did anything, or may have, in any run.
    cpus_used: float | None
    host_mem_peak_gib: float | None
    finished: int  # These three describe log(seconds) of the runs that ran to their end.
    log_seconds: float | None
    log_variance: float | None
    mem_peak_gib: float  # Over every shape of the workload.

    @property
    def shape(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in SHAPE)


def with_untyped_pool(table: pl.DataFrame) -> pl.DataFrame:
    """GPUs without a type are told apart by their pool."""
    return table.with_columns(untyped_pool=pl.when(pl.col("model").is_null()).then("pool"))


def needs_in_batches(
    table: pl.DataFrame, window: Window | None, settings: AdviceSettings
) -> Iterator[list[Need]]:
    """`table` is measured rows of GpuRuns. A workload's shapes are in one batch."""
    seconds, start = pl.col("seconds"), pl.col("started_at")
    inside = seconds
    if window:
        overlap = (start + seconds).clip(upper_bound=window.end) - start.clip(window.start)
        inside = overlap.clip(0).fill_null(seconds)
    sound = pl.col("doubt").is_null()
    weight = pl.col("weight")
    means = ("util_pct", "power_watts", "mem_util_pct")
    log_seconds = pl.when("finished").then(seconds.log())
    runs = (
        with_untyped_pool(table)
        .lazy()
        .filter(~pl.col("waiting"))
        .sort("started_at", "id", "row")
        .with_columns(inside=inside, weight=pl.when(sound).then(inside * pl.col("coverage")))
        .with_columns(
            *((pl.col(name) * weight).alias(f"{name}_sum") for name in means),
            *(pl.when(pl.col(name) >= 0).then(weight).alias(f"{name}_weight") for name in means),
            cpus_used_seconds=pl.when(pl.col("cpus_used") >= 0).then("inside"),
            host_mem_seconds=pl.when("host_mem_measured").then("inside"),
            fullness=pl.col("mem_peak_gib") / pl.col("mem_total_gib"),
            log_seconds=log_seconds,
        )
    )
    latest = "row system owner group qos workload purpose name container pool cards cpus"
    shapes = runs.group_by(SHAPE).agg(
        pl.col(*latest.split(), "host_mem_gib", "limit_seconds").last(),
        pl.col("^.*_(sum|weight)$", "weight", "inside").sum(),
        pl.col("cpus_used_seconds", "host_mem_seconds").sum(),
        pl.col("util_peak_pct", "fullness", "mem_total_gib", "mem_peak_gib", "working").max(),
        pl.col("cpus_used", "host_mem_seen_gib", "out_of_memory").max(),
        runs=pl.len(),
        asked_at=ASKED_AT.max(),
        all_ended=pl.col("ended").all(),
        longest_seconds=seconds.max(),
        doubt=pl.col("doubt").drop_nulls().last(),
        finished=pl.col("log_seconds").count(),
        log_seconds=pl.col("log_seconds").mean(),
        log_variance=pl.col("log_seconds").var(),
    )
    enough = pl.col("inside") * settings.min_coverage_pct / 100 * (1 - 1e-9)
    family = ("cluster", "family")
    needs = shapes.with_columns(
        *(
            pl.when(pl.col(f"{name}_weight") >= weight / 2, weight > 0)
            .then(pl.col(f"{name}_sum") / pl.col(f"{name}_weight"))
            .alias(name)
            for name in means
        ),
        id="workload",
        hours=pl.col("inside") / SECONDS_PER_HOUR,
        doubt=_doubt(enough, settings),
        mem_peak_gib=pl.col("mem_peak_gib").max().over(family),
        cpus_used=pl.when(pl.col("cpus_used_seconds") >= enough).then("cpus_used"),
        # A run that was killed for memory needed more than any peak shows.
        host_mem_peak_gib=pl.when(
            pl.col("host_mem_seconds") >= enough,
            ~pl.col("out_of_memory").any().over(family),
        ).then(pl.col("host_mem_seen_gib").max().over(family)),
    )
    frame = needs.select(Need.__struct_fields__).sort("row").collect()
    batch = pl.col("family").hash() % (frame.height // _NEEDS_AT_ONCE + 1)
    for _, part in frame.group_by(batch.alias("batch")):
        yield [Need(*row) for row in part.iter_rows()]


def by_family(needs: Iterable[Need]) -> dict[tuple[str | None, str], list[Need]]:
    families = defaultdict(list)
    for need in needs:
        families[need.cluster, need.family].append(need)
    return families


def _doubt(enough: pl.Expr, settings: AdviceSettings) -> pl.Expr:
    least_seconds = settings.min_measured * SECONDS_PER_MINUTE
    thin = f"less than {settings.min_coverage_pct:g}% of its GPU time was measured"
    brief = f"less than {duration_text(least_seconds)} of it was measured"
    weight = pl.col("weight")
    return (
        pl.when(weight == 0)
        .then(pl.coalesce("doubt", pl.lit(thin)))
        .when(weight < enough)
        .then(pl.lit(thin))
        .when(weight < least_seconds)
        .then(pl.lit(brief))
        .when(pl.col("cards").is_null() | pl.col("gpus").is_null())
        .then(pl.lit("what part of a card it holds is not known"))
    )


Waits = dict[tuple[str | None, str | None, str | None, str], float]


def usual_waits(table: pl.DataFrame) -> Waits:
    """The median, by cluster, model, pool (for untyped GPUs only) and way of sharing."""
    wait = pl.col("wait_seconds")
    medians = (
        with_untyped_pool(table)
        .group_by("cluster", "model", "untyped_pool", "sharing")
        .agg(wait=wait.median(), count=wait.count())
        .filter(pl.col("count") >= MIN_WAITS)
    )
    return {row[:4]: row[4] for row in medians.iter_rows()}
