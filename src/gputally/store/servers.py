"""Model servers' facts, as Arrow blocks: a day of hourly rows, or an hour of five-minute ones.

The five-minute rows serve an hour that is still growing, or that a window cuts.
"""

import polars as pl

from gputally.model.serving import FACT_SCHEMA
from gputally.model.window import Window
from gputally.store.blocks import packed, unpacking
from gputally.store.store import Cluster, Store

HOURS, SLOTS, COUNTED = "hours", "slots", "counted"
_OWN = "FROM server_blocks WHERE cluster_id = ? AND kind = ?"


class ServerBlocks:
    def __init__(self, store: Store, cluster: Cluster) -> None:
        self._store, self._database, self._cluster = store, store.database, cluster

    def facts(self, kind: str, window: Window) -> pl.DataFrame:
        """The whole of each block that overlaps the window."""
        return pl.concat([pl.DataFrame(schema=FACT_SCHEMA), *self.read(kind, window)], rechunk=True)

    def read(self, kind: str, window: Window) -> list[pl.DataFrame]:
        found = self._database.rows(
            f"SELECT content {_OWN} AND since < ? AND until > ?",
            (self._cluster.id, kind, window.end, window.start),
        )
        with unpacking(self._store):
            return [pl.read_ipc(bytes(content)) for (content,) in found]

    def put(self, kind: str, period: Window, rows: pl.DataFrame) -> None:
        place = self._cluster.id, kind, period.start
        self._database.run(f"DELETE {_OWN} AND since = ?", place)
        self._database.insert("server_blocks", [(*place, period.end, packed(rows))])

    def forget_slots(self, before: float) -> None:
        self._database.run(f"DELETE {_OWN} AND since < ?", (self._cluster.id, SLOTS, before))

    def replace_with(self, other: Cluster) -> None:
        own = self._cluster.id
        self._database.run("DELETE FROM server_blocks WHERE cluster_id = ?", (own,))
        self._database.run(
            "INSERT INTO server_blocks SELECT ?, kind, since, until, content FROM server_blocks "
            "WHERE cluster_id = ?",
            (own, other.id),
        )
