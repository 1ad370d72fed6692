"""Which workload and which of its replicas a model server's series are of."""

import re
from collections.abc import Sequence

import polars as pl

from gputally.dataset.facts import Facts
from gputally.model.facts import run_number
from gputally.model.serving import ADDRESS, COUNTERS, DECODE, JOB, POD, PREFILL, RAY_CLUSTER
from gputally.model.window import Window

RUN_COLUMNS = tuple("cluster id raw_id workload owner group name kind labels".split())
_LEADER_WORKER = r"leaderworkerset\.sigs\.k8s\.io"
_CLOCK_SLACK_SECONDS = 120
# A run that is first scraped this soon has done all that its counters show in the meantime.
_STARTING_SECONDS = 1800


def with_holders(rows: pl.DataFrame, facts: Facts) -> pl.DataFrame:
    """Hourly facts with `holder` as a replica may be called, and as it was `written`."""
    kind, holder = pl.col("kind"), pl.col("holder")
    is_no_run = (kind == POD) & ~holder.is_in(facts.requests["id"].implode())
    return rows.with_columns(
        written=holder,
        holder=pl.when(kind == ADDRESS)
        .then(holder.str.replace(r":\d+$", "").str.strip_chars("[]"))
        .when(is_no_run)
        .then(holder.str.replace(r"-head-\w{5}$", "-head"))
        .otherwise(holder),
    )


def replica_runs(facts: Facts, window: Window, holders: pl.Series) -> pl.DataFrame:
    """The window's runs, with `server` and `replica` as numbers, and `since` and `until`."""
    labels, start = pl.col("labels"), pl.col("started_at")
    pod = pl.col("id").str.extract("/(.+)")

    def label(key: str) -> pl.Expr:
        return labels.str.extract(f",{key}=([^,]*),")

    # The pods of a LeaderWorkerSet are NAME-GROUP, the leader, and NAME-GROUP-WORKER.
    leader = pl.coalesce(
        pl.concat_str(
            label(f"{_LEADER_WORKER}/name"), label(f"{_LEADER_WORKER}/group-index"), separator="-"
        ),
        pl.when(pl.col("kind") == "LeaderWorkerSet").then(
            pl.col("name") + pod.str.strip_prefix(pl.col("name")).str.extract(r"^(-\d+)")
        ),
    )
    # A Ray cluster whose head exports, and holds no GPU, is one replica.
    head = pl.col("group") + "/" + label(re.escape(RAY_CLUSTER)) + "-head"
    head = pl.when(head.is_in(holders.unique().implode())).then(head)
    roles = f"({PREFILL}|{DECODE})"
    role = pl.coalesce(
        labels.str.extract(f",[^,=]*(?:role|component)[^,=]*=(?:[^,]*-)?{roles},"),
        pl.coalesce(pod, "name").str.to_lowercase().str.extract(f"(?:^|[^a-z]|vllm){roles}"),
    )
    runs = facts.requests.select(
        *("run", *RUN_COLUMNS, "started_at", "container"),
        pod=pod,
        named_role=role,
        replica_name=pl.coalesce(pl.col("group") + "/" + leader, head, "id"),
        since=start.fill_null(window.start).clip(window.start),
        until=pl.coalesce("ended_at", start + pl.col("elapsed_seconds"), window.end).clip(
            upper_bound=window.end
        ),
        is_running=pl.col("ended_at").is_null() | (pl.col("ended_at") > window.end),
    )
    place = pl.int_range(pl.len(), dtype=pl.UInt32)
    return runs.with_columns(place=place).with_columns(
        server=pl.col("place").min().over("cluster", "workload"),
        replica=pl.col("place").min().over("cluster", "workload", "replica_name"),
    )


def with_replicas(rows: pl.DataFrame, runs: pl.DataFrame, facts: Facts) -> pl.DataFrame:
    """Hourly facts with `server` and `replica`. Both are null where no run, or several, match."""
    names = _names(runs, facts if (rows["kind"] == ADDRESS).any() else None)
    label, own = pl.col("cluster").str.to_lowercase(), pl.col("run_cluster").str.to_lowercase()
    clusters = names.select(own.drop_nulls().unique()).to_series().implode()
    # A label that is no cluster's name says nothing, unless the run's own name is a label too.
    in_use = rows.select(pl.col("cluster").drop_nulls().unique().str.to_lowercase()).to_series()
    is_foreign = (label != own) & (label.is_in(clusters) | own.is_in(in_use.implode()))
    rows = rows.with_row_index("fact")
    found = (
        rows.lazy()
        .select("fact", "cluster", "kind", "holder", "first_at", "last_at")
        .join(names.lazy(), on=["kind", "holder"])
        .filter(
            ~is_foreign.fill_null(False),
            pl.col("last_at") > pl.col("since") - _CLOCK_SLACK_SECONDS,
            pl.col("first_at") < pl.col("until") + _CLOCK_SLACK_SECONDS,
        )
        .select("fact", "server", "replica")
        .unique("fact", keep="none")
        .collect()
    )
    return rows.join(found, on="fact", how="left")


def with_openings(rows: pl.DataFrame, runs: pl.DataFrame, window: Window) -> pl.DataFrame:
    """Adds what a run did before its first scrape, if all of that lies in the window.

    Long after a run began, only its replica's first scrape counts: a later series may repeat one
    that was counted under other labels.
    """
    opened = rows.filter(pl.col("opened_at").is_not_null(), pl.col("replica").is_not_null())
    scraped = rows.group_by("replica").agg(scraped_at=pl.col("first_at").min())
    is_first = (pl.col("opened_at") <= pl.col("scraped_at") + _CLOCK_SLACK_SECONDS) & (
        pl.col("started_at").min().over("replica") >= window.start
    )
    age = pl.col("opened_at") - pl.col("started_at")
    new = (
        opened.select("fact", "replica", "opened_at")
        .join(runs.select("replica", "started_at"), on="replica")
        .join(scraped, on="replica")
        .filter(
            pl.col("started_at") >= window.start, age > 0, (age <= _STARTING_SECONDS) | is_first
        )
    )
    is_new = pl.col("fact").is_in(new["fact"].implode())
    counters = (
        pl.when(is_new)
        .then(pl.col(name) + pl.col(f"{name}_opening").fill_null(0))
        .when(pl.col("first_at").min().over("holder") < pl.col("last_at").max().over("holder"))
        .then(name)
        for name in COUNTERS
    )
    return rows.with_columns(counters)


def _names(runs: pl.DataFrame, with_addresses: Facts | None) -> pl.DataFrame:
    """All that a series may call each replica."""
    is_pod = pl.col("container").is_not_null()

    def called(kind: str, columns: Sequence[str], among: pl.DataFrame) -> list[pl.DataFrame]:
        own = "server", "replica", "since", "until"
        return [
            among.select(*own, run_cluster="cluster", kind=pl.lit(kind), holder=column)
            for column in columns
        ]

    # A leader may hold no GPU, and is then no run.
    names = called(POD, ("id", "pod", "replica_name"), runs.filter(is_pod))
    names += called(JOB, ("id", "raw_id"), runs.filter(~is_pod))
    if with_addresses:
        known = [(run_number(run), run.address) for run in with_addresses.listed if run.address]
        addresses = pl.DataFrame(known, {"run": pl.Int64, "address": pl.String}, orient="row")
        names += called(ADDRESS, ["address"], runs.join(addresses, on="run"))
    return (
        pl.concat(names)
        .group_by("kind", "holder", "run_cluster", "server", "replica")
        .agg(pl.col("since").min(), pl.col("until").max())
    )
