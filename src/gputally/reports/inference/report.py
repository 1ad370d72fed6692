"""What does each model server deliver, what does a token cost, and does it have enough replicas?"""

import math
from typing import TYPE_CHECKING

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.idle import FULL_COVERAGE_PCT
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.serving import PREFILL, known_sum
from gputally.model.units import SECONDS_PER_HOUR, counted
from gputally.reports.inference import sizing
from gputally.reports.inference.servers import DELIVERED, HOW_TO_READ, Servers, servers_of
from gputally.reports.workloads.hours import explain_costs, known_window

if TYPE_CHECKING:
    from gputally.reports.inference.request import InferenceRequest

_BRIEF_ROWS = 30
_MOST_STEPS = 336
_EDGES = ("from", "until")
_TOKENS = pl.col("input_tokens") + pl.col("output_tokens")
_DIVISORS = {
    "cost_per_million_tokens": _TOKENS,
    "cost_per_million_output_tokens": pl.col("output_tokens"),
}
_WHO = [Column(name, shown=False) for name in ("cluster", "group", "owner")]


def inference_report(data: Dataset, request: "InferenceRequest") -> Report:
    window = known_window(data)
    servers = servers_of(data, window)
    rows: list[Row] = []
    unmatched: list[Row] = []
    load: list[Row] = []
    total = None
    if servers:
        table = _priced(servers).sort("cost", "id", descending=[True, False], nulls_last=True)
        for name, wanted in (("group", request.group), ("owner", request.owner)):
            table = table.filter(pl.col(name).is_in(wanted)) if wanted else table
        rows = [row | {"basis": sizing.basis(row)} for row in table.to_dicts()]
        total = _total(table) if rows else None
        unmatched = [] if request.group or request.owner else servers.unmatched.to_dicts()
        load = _load_rows(servers, rows) if request.timeline and rows else []
        _explain(data, table)
    if not data.schedulers:  # Without one, a pod or an address is all that a server is known as.
        rows, unmatched = unmatched, []
    if servers is None:
        data.remarks.note(HOW_TO_READ)
    tables = [
        Table(
            name="servers",
            title="Model servers",
            columns=_columns(data, rows),
            rows=rows,
            total=total,
        ).shortened(_BRIEF_ROWS),
        Table(
            name="load",
            title="Load and replicas over time",
            columns=[
                *(Column("id"), *_WHO),
                Column("load_series", Kind.SERIES, "Load, in replicas", parts=_EDGES),
                Column("replicas_series", Kind.SERIES, "Replicas", parts=_EDGES),
                *(Column(edge, Kind.TIME, shown=False) for edge in _EDGES),
                Column("basis", Kind.PROSE, shown=False),
            ],
            rows=load,
        ).shortened(_BRIEF_ROWS),
        Table(
            name="unmatched",
            title="Servers that match no GPU workload",
            columns=[Column("id"), *_work_columns(shown=True), *_gauge_columns()],
            rows=unmatched,
        ).shortened(_BRIEF_ROWS // 3),
    ]
    for each in tables:
        each.rows = [{c.name: row.get(c.name) for c in each.columns} for row in each.rows]
    headline = _headline(rows, total, data.prices.currency, any_seen=servers is not None)
    return data.report("inference", "Model servers", tables, window=window, headline=headline)


def _per_million(cost: pl.Expr, tokens: pl.Expr) -> pl.Expr:
    return pl.when(tokens > 0).then((cost / tokens * 1e6).round(9))


def _priced(servers: Servers) -> pl.DataFrame:
    """A prefill server's cost is also shared out among its model's decode servers, by input."""
    peers, prompts = ("cluster", "group", "model"), pl.col("input_tokens")
    prefill = pl.when(pl.col("role") == PREFILL).then("cost").sum().over(peers)
    share = pl.when(prefill > 0).then(prefill * prompts / prompts.sum().over(peers))
    return servers.table.join(servers.costs, on="server", how="left").with_columns(
        **{name: _per_million(pl.col("cost"), tokens) for name, tokens in _DIVISORS.items()},
        cost_per_million_tokens_with_prefill=_per_million(pl.col("cost") + share, _TOKENS),
    )


def _total(table: pl.DataFrame) -> Row:
    """A cost per token is of the servers that have one, and of their prefill servers."""
    names = ("replicas", "held_hours", "cost", *DELIVERED)
    total = table.select(*map(known_sum, names)).row(0, named=True)
    for name, tokens in _DIVISORS.items():
        is_counted = tokens.is_not_null() | (pl.col("role") == PREFILL)
        both = table.filter(pl.col("cost").is_not_null(), is_counted)
        total[name] = both.select(_per_million(pl.col("cost").sum(), tokens.sum())).item()
    return total


def _load_rows(servers: Servers, rows: list[Row]) -> list[Row]:
    """A step is an hour, or in a long window the busiest of several."""
    hours = servers.hours.group_by("server", "start").agg(
        load=pl.when(pl.col("load").null_count() == 0).then(pl.col("load").sum().round(3)),
        replicas=pl.col("replicas").sum(),
    )
    first, last = hours.select(pl.col("start").min(), last=pl.col("start").max()).row(0)
    count = round((last - first) / SECONDS_PER_HOUR) + 1
    seconds = math.ceil(count / _MOST_STEPS) * SECONDS_PER_HOUR
    steps = math.ceil(count * SECONDS_PER_HOUR / seconds)
    step = ((pl.col("start") - first) // seconds).cast(pl.Int64)
    series = (
        hours.select(pl.col("server").unique())
        .join(pl.DataFrame({"step": range(steps)}), how="cross")
        .join(hours.group_by("server", step=step).max(), on=["server", "step"], how="left")
        .sort("step")
        .group_by("server")
        .agg(load_series="load", replicas_series="replicas")
    )
    by_server = {each["server"]: each for each in series.to_dicts()}
    edges = {"from": first, "until": first + steps * seconds}
    return [row | by_server[row["server"]] | edges for row in rows]


def _columns(data: Dataset, rows: list[Row]) -> list[Column]:
    currency = data.prices.currency
    patchy = any((row.get("coverage_pct") or 100) < FULL_COVERAGE_PCT for row in rows)
    return [
        Column("cluster", shown=len({row.get("cluster") for row in rows}) > 1, spare=6),
        Column("id"),
        *_WHO[1:],
        *_work_columns(shown=not data.schedulers),
        Column("role", optional=True, spare=5),
        Column("held_hours", Kind.DECIMAL, shown=False),
        Column("cost", Kind.DECIMAL, f"Cost, {currency}", optional=True, spare=2),
        Column("cost_per_million_tokens", Kind.MONEY, "Per M tokens", optional=True),
        Column(
            "cost_per_million_output_tokens", Kind.MONEY, "Per M output", optional=True, spare=4
        ),
        Column(
            "cost_per_million_tokens_with_prefill",
            Kind.MONEY,
            "With prefill",
            optional=True,
            spare=1,
        ),
        *_gauge_columns(),
        Column("hours_without_request", Kind.DECIMAL, "Quiet hours", optional=True, spare=5),
        Column("idle_seconds", Kind.SECONDS, shown=False),
        Column("coverage_pct", Kind.PERCENT, "Covered", shown=patchy, spare=1),
        Column("replicas", Kind.COUNT, optional=True),
        Column("replicas_needed", Kind.COUNT, "Needed", optional=True),
        Column("status", optional=True),
        Column("basis", Kind.PROSE, shown=False),
    ]


def _work_columns(*, shown: bool) -> list[Column]:
    """`shown` where the tokens are all that there is to say."""
    return [
        Column("engine", spare=8),
        Column("model", optional=True, spare=9),
        Column("requests", Kind.COUNT, optional=True, spare=6),
        Column("input_tokens", Kind.COUNT, shown=shown),
        Column("output_tokens", Kind.COUNT, spare=0 if shown else 7),
    ]


def _gauge_columns() -> list[Column]:
    return [
        Column("cache_pct_peak", Kind.PERCENT, "Cache peak", optional=True, spare=3),
        Column("waiting_peak", Kind.DECIMAL, "Queue peak", optional=True, spare=3),
        Column("first_token_mean_seconds", Kind.DECIMAL, "First token, s", optional=True, spare=7),
        Column("cache_pct_mean", Kind.PERCENT, shown=False),
        *(
            Column(n, Kind.DECIMAL, shown=False)
            for n in ("waiting_mean", "running_mean", "running_peak")
        ),
    ]


def _explain(data: Dataset, table: pl.DataFrame) -> None:
    note = data.remarks.note
    explain_costs(data, table)
    if patchy := len(table.filter(pl.col("coverage_pct") < FULL_COVERAGE_PCT)):
        note(
            f"The metrics of {counted(patchy, 'server')} cover only part of the time that was paid "
            "for, so tokens may be missing, and their cost too high."
        )
    if (table["role"] == PREFILL).any():
        note("A prefill server's tokens are counted once, at its model's decode servers.")
    if (table["status"] != sizing.FITTING).any():
        note("`gputally rightsize ID` says what a count rests on, and gives the patch.")


def _headline(rows: list[Row], total: Row | None, currency: str, *, any_seen: bool) -> str:
    if not rows:
        return "No server matches." if any_seen else "No model server's metrics are in this window."
    said = counted(len(rows), "model server")
    if total and total["cost"] is not None:
        said += f" cost {total['cost']:,.2f} {currency}"
        if (each := total["cost_per_million_tokens"]) is not None:
            said += f", or {each:,.2f} for a million tokens"
    statuses = [row.get("status") for row in rows]
    parts = [
        f"{count:,} {words[count > 1]}"
        for status, words in (
            (sizing.SATURATED, ("needs more replicas", "need more replicas")),
            (sizing.OVERSIZED, ("could do with fewer",) * 2),
            (sizing.UNUSED, ("had no request for days",) * 2),
        )
        if (count := statuses.count(status))
    ]
    return f"{said}. {'; '.join(parts)}." if parts else f"{said}."
