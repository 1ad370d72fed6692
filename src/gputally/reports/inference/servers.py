"""Each model server's hours and sums. `inference`, `rightsize` and the rule all read these."""

from functools import cached_property

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.facts import HOURS
from gputally.model.idle import MIN_COVERAGE_TO_JUDGE_PCT
from gputally.model.purpose import Purpose, purpose_of
from gputally.model.serving import COUNTERS, GAUGES, PAUSE_SCHEMA, PREFILL, known_sum
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window
from gputally.reports.inference import sizing
from gputally.reports.inference.replicas import (
    RUN_COLUMNS,
    replica_runs,
    with_holders,
    with_openings,
    with_replicas,
)
from gputally.rules.history import RunsAt

DELIVERED = ("requests", "input_tokens", "output_tokens")
HOW_TO_READ = (
    "Have Prometheus scrape each server's /metrics with its pod or job as a label, or name one "
    "with --scrape. SGLang needs --enable-metrics, and llama.cpp --metrics."
)
_PEAKS = [f"{name}_peak" for name in GAUGES]
_SUMS = [f"{name}_{part}" for name in GAUGES for part in ("sum", "count")]
_FEW_RUNS = 50
_WHOLE = "whole"  # The role of a replica that is not only for prefill.


def servers_of(data: Dataset, window: Window | None) -> "Servers | None":
    """None where no model server's metrics are known, which costs next to nothing."""
    window, known = window or Window(0, data.now), data.once(_by_window)
    if window not in known:
        rows = data.server_hours(window)
        known[window] = None if rows is None else Servers(data, window, rows)
    return known[window]


def servers_among(
    data: Dataset, window: Window | None, rows: pl.Series, runs_at: RunsAt
) -> "Servers | None":
    """As `servers_of`, but a question about a few batch jobs does not read every server."""
    if data.telemetry is None and data.collected is None:
        return None
    if len(rows) <= _FEW_RUNS and window not in data.once(_by_window):
        runs = runs_at(rows.to_list())
        if Purpose.SERVING not in map(purpose_of, runs) and not (
            runs and data.may_serve(runs, window or Window(0, data.now))
        ):
            return None
    return servers_of(data, window)


def _by_window(data: Dataset) -> "dict[Window, Servers | None]":
    return {}


class Servers:
    def __init__(self, data: Dataset, window: Window, rows: pl.DataFrame) -> None:
        self.window = window
        self._facts = data.facts(
            window, None if data.schedulers else [], sampled=False, columns=RUN_COLUMNS
        )
        rows = with_holders(rows, self._facts)
        runs = replica_runs(self._facts, window, rows["holder"])
        rows = with_openings(with_replicas(rows, runs, self._facts), runs, window)
        self._rows = rows.filter(pl.col("server").is_not_null())
        self._strays = rows.filter(pl.col("server").is_null())
        self._runs = runs.filter(pl.col("server").is_in(self._rows["server"].unique().implode()))

    @cached_property
    def table(self) -> pl.DataFrame:
        """A row for each serving workload, without its cost."""
        runs = self._runs.sort("since", "place")
        names = runs.group_by("server").agg(
            pl.col("cluster", "group", "owner", "kind", "name").last(),
            pl.col("is_running").any(),
            id=pl.col("workload").last(),
        )
        spans = runs.group_by("server", "replica").agg(pl.col("since").min(), pl.col("until").max())
        held = spans.group_by("server").agg(
            replica_seconds=(pl.col("until") - pl.col("since")).sum()
        )
        described = self._replicas.group_by("server").agg(
            pl.col("engine").min(),
            _all_of("model"),
            role=pl.when((pl.col("role") == PREFILL).all())
            .then(pl.lit(PREFILL))
            .when((pl.col("role") == PREFILL).any())
            .then(pl.lit("prefill and decode")),
        )
        hours = self.hours
        sums = hours.group_by("server").agg(
            *_sums(),
            pl.col(*_PEAKS, "fullest_cache_pct").max(),
            pl.col("replica_seconds_measured").sum(),
        )
        for part in (
            held,
            described,
            sums,
            _quiet_time(hours),
            sizing.sized(hours, self._counts()),
        ):
            names = names.join(part, on="server", how="left")
        coverage = 100 * pl.col("replica_seconds_measured") / pl.col("replica_seconds")
        return names.with_columns(
            *_means(), status=sizing.status(), coverage_pct=coverage.fill_nan(None).clip(0, 100)
        )

    @cached_property
    def hours(self) -> pl.DataFrame:
        """By server, role and clock hour, from its first sample on. Gauges are a replica's."""
        # Of a replica's pods one may export, or several, of which each repeats the gauges.
        measured = self._rows.group_by("replica", "start").agg(
            *map(known_sum, COUNTERS), pl.col("seconds", "most_running", *_PEAKS, *_SUMS).max()
        )
        held, seconds = pl.col("until") - pl.col("since"), pl.col("seconds").fill_null(0)
        signs = pl.col(*DELIVERED, "running_peak", "waiting_peak")
        rows = (
            self._held()
            .join(measured, on=["replica", "start"], how="full", coalesce=True)
            .join(self._replicas.select("replica", "server", "role"), on="replica")
            .with_columns(
                held=held.fill_null(0),
                seconds=pl.min_horizontal(seconds, held.fill_null(0)),
                is_active=pl.any_horizontal(signs > 0).fill_null(False),
            )
            # The decode side counts the same requests and prompts again.
            .with_columns(pl.when(pl.col("role") == _WHOLE).then(pl.col(COUNTERS)))
        )
        hours = rows.group_by("server", "role", "start").agg(
            *map(known_sum, COUNTERS),
            pl.col("held", *_SUMS).sum(),
            pl.col(_PEAKS).mean(),
            pl.col("most_running").max(),
            pl.col("is_active").any(),
            fullest_cache_pct=pl.col("cache_pct_peak").max(),
            longest_queue=pl.col("waiting_peak").max(),
            replica_seconds_measured=seconds.sum(),
            held_seconds=pl.col("until").max() - pl.col("since").min(),
        )
        share = (pl.col("replica_seconds_measured") / pl.col("held")).fill_nan(0)
        hours = hours.with_columns(
            replicas=(pl.col("held") / pl.col("held_seconds")).fill_nan(None).round().clip(1),
            measured_seconds=share * pl.col("held_seconds"),
            is_covered=100 * share >= MIN_COVERAGE_TO_JUDGE_PCT,
        )
        return sizing.with_needs(hours)

    @property
    def pauses(self) -> pl.DataFrame:
        """PAUSE_SCHEMA, for each run of a server."""
        servers = self.table.select("server", "idle_seconds")
        runs = self._runs.join(servers, on="server").with_columns(server="workload")
        return runs.select(*PAUSE_SCHEMA).unique(["cluster", "id"])

    @cached_property
    def costs(self) -> pl.DataFrame:
        """By server: the ledger's hours and cost."""
        runs = self._runs.select("run", "server").unique("run")
        is_serving = pl.col("workload").is_in(self._runs["workload"].unique().implode())
        hours = self._facts.where(is_serving).hours.join(runs, on="run")
        return hours.group_by("server").agg(
            *HOURS, pl.col("held_seconds").sum(), pl.col("indicative").any()
        )

    @cached_property
    def unmatched(self) -> pl.DataFrame:
        """A row for each pod, job or address that has such metrics, and is no known GPU run."""
        # A store keeps a series under each cluster that it may be of.
        names = ["kind", "written", "start"]
        rows = self._strays.join(self._rows, on=names, how="anti").unique([*names, "first_at"])
        sums = rows.group_by(id="written").agg(
            pl.col("engine").min(), _all_of("model"), *_sums(), pl.col(_PEAKS).max()
        )
        return sums.with_columns(_means()).sort("id")

    @cached_property
    def _replicas(self) -> pl.DataFrame:
        """A role counts only where a peer of the same model counts the tokens."""
        told = self._rows.group_by("replica").agg(
            pl.col("engine", "model", "role").min(),
            *map(known_sum, ("requests", "output_tokens", "received_tokens")),
        )
        replicas = (
            self._runs.group_by("replica")
            .agg(pl.col("server", "cluster", "group", "named_role").min())
            .join(told, on="replica", how="left")
            .with_columns(peers=pl.col("model").fill_null(pl.col("model").min().over("server")))
        )
        peers, role = ("cluster", "group", "peers"), pl.coalesce("role", "named_role")
        # An unlabelled prefill server gives one token for each request, and hands on its cache.
        hands_on = pl.col("output_tokens").is_between(1, pl.col("requests")) & (
            pl.col("received_tokens").sum().over(peers) > pl.col("received_tokens").fill_null(0)
        )
        replicas = replicas.with_columns(is_prefill=pl.coalesce(role == PREFILL, hands_on, False))
        has_peer = (~pl.col("is_prefill") & pl.col("engine").is_not_null()).any().over(peers)
        return replicas.with_columns(
            role=pl.when("is_prefill", has_peer).then(pl.lit(PREFILL)).otherwise(pl.lit(_WHOLE))
        )

    def _held(self) -> pl.DataFrame:
        """By replica and hour: from when to when it held GPUs."""
        first = self._rows.group_by("server").agg(first_at=pl.col("first_at").min())
        since, until, start = pl.col("since"), pl.col("until"), pl.col("start")
        return (
            self._runs.lazy()
            .join(first.lazy(), on="server")
            .select("replica", until, since.clip(pl.col("first_at")))
            .filter(since < until)
            .with_columns(
                start=pl.int_ranges(
                    (since // SECONDS_PER_HOUR * SECONDS_PER_HOUR).cast(pl.Int64),
                    until.ceil().cast(pl.Int64),
                    SECONDS_PER_HOUR,
                )
            )
            .explode("start")
            .with_columns(start.cast(pl.Float64))
            .with_columns(since.clip(start), until.clip(upper_bound=start + SECONDS_PER_HOUR))
            .group_by("replica", "start")
            .agg(since.min(), until.max())
            .collect()
        )

    def _counts(self) -> pl.DataFrame:
        """By server and role: the replicas at the window's end, or when it last had any."""
        runs, until = (
            self._runs.join(self._replicas.select("replica", "role"), on="replica"),
            pl.col("until"),
        )
        has_ended = ~pl.col("is_running").any().over("server")
        last = until >= until.max().over("server") - 60
        runs = runs.filter(pl.col("is_running") | (has_ended & last))
        return runs.group_by("server", "role").agg(replicas=pl.col("replica").n_unique())


def _quiet_time(hours: pl.DataFrame) -> pl.DataFrame:
    """By server: the measured time without a request, in all and since the last one."""
    quiet = pl.col("quiet_seconds")
    by_hour = hours.group_by("server", "start").agg(
        pl.col("is_active").any(),
        pl.col("is_covered").all(),
        pl.col("measured_seconds").min(),
        pl.col("held_seconds").max(),
    )
    by_hour = by_hour.with_columns(
        quiet_seconds=pl.when("is_covered").then(~pl.col("is_active") * pl.col("measured_seconds")),
        is_since=pl.col("start")
        > pl.when("is_active").then("start").max().over("server").fill_null(-1),
    )
    idle, since = (
        quiet.filter("is_since").sum(),
        pl.col("held_seconds").filter("is_since").sum(),
    )
    is_current = (
        pl.col("start").filter("is_covered").max() >= pl.col("start").max() - SECONDS_PER_HOUR
    )
    return by_hour.group_by("server").agg(
        hours_without_request=pl.when(quiet.count() > 0).then(quiet.sum() / SECONDS_PER_HOUR),
        idle_seconds=pl.when(is_current, 100 * idle >= MIN_COVERAGE_TO_JUDGE_PCT * since).then(
            idle
        ),
    )


def _all_of(name: str) -> pl.Expr:
    names = pl.col(name).drop_nulls().unique().str.join(",").str.split(",")
    return names.list.unique().list.sort().list.join(",").replace("", None)


def _sums() -> list[pl.Expr]:
    return [*map(known_sum, COUNTERS), pl.col(_SUMS).sum()]


def _means() -> list[pl.Expr]:
    """Over rows with `_sums`."""
    pairs = {f"{name}_mean": (f"{name}_sum", f"{name}_count") for name in GAUGES}
    pairs["first_token_mean_seconds"] = "first_token_seconds", "first_tokens"
    return [
        *(
            pl.when(pl.col(count) > 0).then(pl.col(total) / pl.col(count)).round(6).alias(name)
            for name, (total, count) in pairs.items()
        ),
        pl.col(DELIVERED).round().cast(pl.Int64, strict=False),
        pl.col(_PEAKS).round(6),
    ]
