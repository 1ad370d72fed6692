"""Which runs were suspended, or ended by a node's failure: a statement must not read all runs."""

from collections.abc import Callable, Sequence

from gputally.model.runs import Run
from gputally.model.window import Window
from gputally.store.database import listed
from gputally.store.runs import Runs, row_of
from gputally.store.store import Cluster, Store


def list_interrupted(
    store: Store, cluster: Cluster, runs: Sequence[Run], is_one: Callable[[Run], bool]
) -> None:
    """For runs that have just been saved."""
    if runs:
        store.database.run(f"DELETE FROM interrupted WHERE run_id IN ({listed(map(row_of, runs))})")
        store.database.insert("interrupted", ((row_of(r), cluster.id) for r in runs if is_one(r)))


def perhaps_interrupted(store: Store, cluster: Cluster, window: Window) -> list[Run]:
    """All the runs of the window, where a collector has yet to list them."""
    if not cluster.state.lists_interrupted:
        return Runs(store, cluster).overlapping(window)
    rows = store.database.rows(
        # CROSS makes SQLite begin with the short list.
        "SELECT id FROM interrupted CROSS JOIN runs "
        "WHERE id = run_id AND interrupted.cluster_id = ? AND until >= ? AND since <= ?",
        (cluster.id, window.start, window.end),
    )
    return Runs(store, cluster).at([row for (row,) in rows])
