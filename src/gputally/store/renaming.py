"""A cluster under another name, or out of the store. Call these inside a transaction."""

from collections.abc import Callable
from typing import TypeVar

import polars as pl
from msgspec.structs import replace

from gputally.model.facts import run_number
from gputally.model.ledger import Key, Loss
from gputally.store.blocks import packed, unpacking
from gputally.store.lines import Lines
from gputally.store.runs import Runs
from gputally.store.store import Cluster, Store, encode
from gputally.store.upkeep import TABLES

T = TypeVar("T")


def rename(store: Store, cluster: Cluster, name: str) -> None:
    """Every figure stays as it is. Runs' numbers change, since the name is part of them."""
    database, runs, numbers = store.database, Runs(store, cluster), dict[int, int]()
    for some in runs.batches():
        renamed = [replace(run, cluster=name) for run in some]
        numbers.update(zip(map(run_number, some), map(run_number, renamed), strict=True))
        runs.rewrite(renamed)
    if snapshot := runs.snapshot():
        listed = snapshot.runs and [replace(run, cluster=name) for run in snapshot.runs]
        runs.save_snapshot(replace(snapshot, cluster=name, runs=listed))
    _rewrite(store, cluster, "line_keys", "id", Key, lambda key: replace(key, cluster=name))
    _rewrite(store, cluster, "losses", "identity", Loss, lambda loss: _in_cluster(loss, name))
    for table in ("holdings", "shifts"):
        database.run_each(
            f"UPDATE {table} SET run = ? WHERE run = ? AND cluster_id = ?",
            [(new, old, cluster.id) for old, new in numbers.items()],
        )
    _renumber_facts(store, cluster, numbers)
    database.run("DELETE FROM digests WHERE cluster_id = ?", (cluster.id,))
    database.run("UPDATE clusters SET name = ? WHERE id = ?", (name, cluster.id))
    cluster.name = name


def copy_losses(store: Store, source: Cluster, target: Cluster) -> None:
    if source.collected:
        losses = Lines(store, source).losses(source.collected)
        Lines(store, target).add_losses(_in_cluster(each, target.name) for each in losses)


def delete(store: Store, cluster: Cluster) -> None:
    own = (cluster.id,)
    store.database.run(
        "DELETE FROM usages WHERE run_id IN (SELECT id FROM runs WHERE cluster_id = ?)", own
    )
    for table in set(TABLES) - {"facts", "clusters", "usages", "statements", "statement_mails"}:
        store.database.run(f"DELETE FROM {table} WHERE cluster_id = ?", own)
    store.database.run("DELETE FROM clusters WHERE id = ?", own)


def _in_cluster(loss: Loss, name: str | None) -> Loss:
    return replace(loss, key=replace(loss.key, cluster=name))


def _rewrite(
    store: Store, cluster: Cluster, table: str, key: str, kind: type[T], change: Callable[[T], T]
) -> None:
    rows = store.database.rows(
        f"SELECT {key}, document FROM {table} WHERE cluster_id = ?", (cluster.id,)
    )
    store.database.run_each(
        f"UPDATE {table} SET document = ? WHERE cluster_id = ? AND {key} = ?",
        [(encode(change(store.decode(text, kind))), cluster.id, own) for own, text in rows],
    )


def _renumber_facts(store: Store, cluster: Cluster, numbers: dict[int, int]) -> None:
    database, keys = store.database, ("cluster_id", "since", "until", "kind", "shard")
    one = " AND ".join(f"{each} = ?" for each in keys)
    listing = f"SELECT {', '.join(keys)} FROM usage_blocks WHERE cluster_id = ?"
    for place in database.rows(f"{listing} AND kind <> 'devices'", (cluster.id,)):
        content = database.value(f"SELECT content FROM usage_blocks WHERE {one}", place)
        with unpacking(store):
            rows = pl.read_ipc(bytes(content))
        runs = pl.Series("run", [numbers.get(each, each) for each in rows["run"]], pl.Int64)
        content = packed(rows.with_columns(runs))
        database.run(f"UPDATE usage_blocks SET content = ? WHERE {one}", (content, *place))
