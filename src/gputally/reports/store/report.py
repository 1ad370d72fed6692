"""The tables of `store status`, `store backup` and `store move`."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from gputally.dataset.base import Dataset
from gputally.dataset.open import store_location
from gputally.model.errors import UsageError
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.units import BYTES_PER_MIB, counted
from gputally.store.database import shown
from gputally.store.doubles import Double, doubles
from gputally.store.leases import collector_of
from gputally.store.store import Cluster, Store
from gputally.store.upkeep import copy, counts

_STALE_SECONDS = 1800
COLLECTED_COLUMNS = [
    Column("cluster"),
    Column("scheduler"),
    Column("status", Kind.STATUS),
    Column("first_at", Kind.TIME, "From"),
    Column("reached_at", Kind.TIME, "To"),
]
_CLUSTER_COLUMNS = [
    *COLLECTED_COLUMNS,
    Column("age_seconds", Kind.SECONDS),
    Column("collector", optional=True),
    Column("pass_seconds", Kind.SECONDS, "Last pass", shown=False),
    Column("runs", Kind.COUNT),
    Column("devices", Kind.COUNT),
    Column("bucket_bytes", Kind.COUNT, shown=False),
    Column("hourly_before", Kind.TIME, optional=True),
    Column("daily_before", Kind.TIME, optional=True),
    Column("unread_seconds", Kind.SECONDS, "Telemetry to read again", optional=True),
    Column("detail", Kind.PROSE, optional=True),
]
_STORE_COLUMNS = [
    Column("place"),
    Column("database"),
    Column("format"),
    Column("time_zone"),
    Column("size_mib", Kind.DECIMAL, "MiB"),
]


def status_report(data: Dataset) -> Report:
    with opened(data) as store, store.database.reading():
        database, found = store.database, doubles(store)
        chosen = set(data.settings.cluster) - {"all"}
        named = [each for each in store.clusters() if each.name in chosen]
        # A config may name a cluster that has yet to be collected. The others are then the news.
        clusters = [_cluster_row(store, each, found) for each in named or store.clusters()]
        about = {
            "place": store.place,
            "database": "postgresql" if database.is_postgres else "sqlite",
            "format": store.format(),
            "time_zone": store.facts.get("zone"),
            "size_mib": database.size_bytes() / BYTES_PER_MIB,
        }
    for each in (each for each in found if not each.sure):
        data.remarks.note(each.advice)
    tables = [
        Table(
            name="clusters",
            title="Clusters",
            columns=_CLUSTER_COLUMNS,
            rows=clusters,
            if_empty="Nothing has been collected. Run `gputally collect`.",
        ),
        Table(name="store", title="Store", columns=_STORE_COLUMNS, rows=[about]),
    ]
    return data.report("store", "The store", tables, as_of=time.time())


def backup_report(data: Dataset, destination: str) -> Report:
    with opened(data) as store:
        return _copied(data, store, destination, "To use it, name it with --store.")


def move_report(data: Dataset, destination: str) -> Report:
    advice = "Set `store` to it and start the collectors. The old store is left as it was."
    with opened(data) as store:
        for cluster in store.clusters():
            if collector := collector_of(store.database, cluster):
                raise UsageError(
                    f"{cluster.label} is being collected by {collector}. Stop that first, so that "
                    "nothing is left behind; it will go on from where it stopped."
                )
        return _copied(data, store, destination, advice)


@contextmanager
def opened(data: Dataset) -> Iterator[Store]:
    if (location := store_location(data.config)) is None:
        raise UsageError("--store is none. Name a store.")
    store = Store.for_reading(location)
    with closing(store.database):
        data.simulated = store.simulated
        yield store


def _copied(data: Dataset, store: Store, destination: str, advice: str) -> Report:
    rows = copy(store, destination, data.progress)
    table = Table(
        name="tables",
        title="Tables",
        columns=[Column("table"), Column("rows", Kind.COUNT)],
        rows=[{"table": name, "rows": count} for name, count in rows.items()],
        shown=False,
    )
    what = f"{counted(rows['clusters'], 'cluster')} and {counted(rows['runs'], 'run')}"
    headline = f"Copied {what} from {store.place} to {shown(destination)}. {advice}"
    return data.report("store", "The store", [table], headline=headline)


def _cluster_row(store: Store, cluster: Cluster, found: list[Double]) -> Row:
    state = cluster.state
    age = None if state.reached_at is None else max(0.0, time.time() - state.reached_at)
    troubles = [f"{each.source}: {each.message}" for each in state.problems]
    troubles += [each.advice for each in found if each.sure and each.source.id == cluster.id]
    if age is None or age > _STALE_SECONDS:
        troubles.append("It is not being kept up to date. Run `gputally collect`.")
    return {
        "cluster": cluster.label,
        "scheduler": cluster.system,
        "status": "warning" if troubles else "ok",
        "first_at": state.first_at,
        "reached_at": state.reached_at,
        "age_seconds": age,
        "collector": collector_of(store.database, cluster),
        "pass_seconds": state.pass_seconds,
        **counts(store, cluster),
        **{
            name: at if (at := getattr(state, name)) > (state.first_at or at) else None
            for name in ("hourly_before", "daily_before")
        },
        "unread_seconds": sum(each.seconds for each in state.unread) or None,
        "detail": " ".join(troubles) or None,
    }
