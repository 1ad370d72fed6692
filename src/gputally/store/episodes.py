"""Episodes and what goes with them, in compressed columns: blocks of an hour and of a day.

A day's block repeats its hours', so that a long window reads few blocks.
"""

from collections.abc import Collection, Sequence
from functools import cached_property

import polars as pl
from msgspec.structs import replace

from gputally.model.episodes import SCHEMAS, EpisodeTables, subject_number
from gputally.model.readings import Device
from gputally.model.telemetry import Query
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window
from gputally.store.blocks import packed
from gputally.store.database import StoreError, listed
from gputally.store.devices import Devices
from gputally.store.store import Cluster, Store

_PERIOD = "period"  # The kind of a row without content, which says that its period is worked out.
_SHARDS_PER_PART = 4
_OURS = "cluster_id = ? AND limits = ?"
_subject = pl.col("subject")


class EpisodeBlocks:
    """Those that were detected under one set of limits. On disk a subject is a device's id."""

    def __init__(
        self, store: Store, cluster: Cluster, devices: Devices, key: str, query: Query | None = None
    ) -> None:
        """Only the devices that match `query` are read."""
        self._store = store
        self._database = store.database
        self._devices = devices
        self._ours = cluster.id, key
        self._ids = devices.matching(query) if query else None

    def periods(self, window: Window) -> list[Window]:
        """Those within it, oldest first, and a day before its first hour."""
        if not self._store.has_facts:
            return []
        rows = self._database.rows(
            f"SELECT since, until FROM episode_blocks WHERE {_OURS} AND kind = ? "
            "AND since >= ? AND until <= ? ORDER BY since, until DESC",
            (*self._ours, _PERIOD, window.start, window.end),
        )
        return [Window(*row) for row in rows]

    def get(self, periods: Sequence[Window], names: Collection[str] = SCHEMAS) -> EpisodeTables:
        """Their rows, not yet merged, with the series state of the last. Other tables are empty."""
        tables = EpisodeTables.empty()
        for name in names:
            rows = self._read(name, periods[-1:] if name == "series" else periods)
            if name == "subjects":
                order = rows.group_by("subject").max().sort("last_at", "subject")["subject"]
                cards = (_card(self._devices.by_id[each]) for each in order.to_list())
                tables.devices = {subject_number(each.key): each for each in cards}
            tables.frames[name] = rows.with_columns(self._as_subject)
        return tables

    def put(self, periods: Sequence[tuple[Window, EpisodeTables]]) -> None:
        """In the place of the same periods, and of the days that they are part of."""
        by_id = sorted(self._devices.by_id.items(), key=lambda pair: pair[1].instance is None)
        on_node = {(each.card_key, each.node): number for number, each in by_id}
        anywhere = {subject_number(each.card_key): number for number, each in by_id}
        parts = {
            number: shard // _SHARDS_PER_PART for number, shard in self._devices.shards.items()
        }
        self._database.run_each(
            f"DELETE FROM episode_blocks WHERE {_OURS} AND kind = ? "
            "AND since > ? AND since <= ? AND until >= ?",
            [
                (*self._ours, kind, period.start - 26 * SECONDS_PER_HOUR, period.start, period.end)
                for period, _ in periods
                for kind in (_PERIOD, *SCHEMAS)
            ],
        )
        blocks = []
        for period, tables in periods:
            ids = anywhere | {n: on_node[d.key, d.node] for n, d in tables.devices.items()}
            blocks.append((*self._ours, _PERIOD, period.start, period.end, 0, b""))
            for name, frame in ((n, each) for n, each in tables.frames.items() if each.height):
                # In this order they compress best.
                order = [each for each in ("reading", "subject", "start") if each in frame.columns]
                rows = frame.with_columns(_translated(ids)).sort(order)
                rows = rows.with_columns(_translated(parts).alias("part"))
                for (part,), own in rows.partition_by(
                    "part", as_dict=True, include_key=False
                ).items():
                    blocks.append((*self._ours, name, period.start, period.end, part, packed(own)))
        self._database.insert("episode_blocks", blocks)

    def forget_hours(self, before: float) -> None:
        """Their days stay."""
        hours = [
            each for each in self.periods(Window(0, before)) if each.seconds <= SECONDS_PER_HOUR
        ]
        self._database.run_each(
            f"DELETE FROM episode_blocks WHERE {_OURS} AND kind = ? AND since = ? AND until = ?",
            [(*self._ours, kind, h.start, h.end) for h in hours for kind in (_PERIOD, *SCHEMAS)],
        )

    def forget_other_limits(self, since: float) -> None:
        self._database.run(
            "DELETE FROM episode_blocks WHERE cluster_id = ? AND limits <> ? AND since >= ?",
            (*self._ours, since),
        )

    @cached_property
    def _wanted(self) -> pl.Series:
        return pl.Series(list(self._ids or self._devices.by_id), dtype=pl.Int64).implode()

    @cached_property
    def _as_subject(self) -> pl.Expr:
        by_id = self._devices.by_id
        return _translated({n: subject_number(by_id[n].card_key) for n in self._ids or by_id})

    def _read(self, name: str, periods: Sequence[Window]) -> pl.DataFrame:
        condition = f"{_OURS} AND kind = ? AND since = ? AND until = ?"
        if self._ids is not None:
            parts = {self._devices.shards[each] // _SHARDS_PER_PART for each in self._ids}
            condition += f" AND part IN ({listed(parts)})"
        found = [
            bytes(content)
            for each in periods
            for (content,) in self._database.rows(
                f"SELECT content FROM episode_blocks WHERE {condition}",
                (*self._ours, name, each.start, each.end),
            )
        ]
        if not found:
            return EpisodeTables.empty()[name]
        # A collector may have added devices since this reader listed them.
        wanted = _subject.is_in(self._wanted)
        try:
            return pl.scan_ipc(found).filter(wanted).collect()
        except (pl.exceptions.PolarsError, OSError) as error:
            raise StoreError(
                f"Episodes in the store {self._store.place} are damaged: {error}. Restore a backup."
            ) from None


def _card(device: Device) -> Device:
    whole = device.instance is None
    return device if whole else replace(device, instance=None, profile=None, instance_uuid=None)


def _translated(numbers: dict[int, int]) -> pl.Expr:
    old, new = (pl.Series(list(each), dtype=pl.Int64) for each in (numbers, numbers.values()))
    return _subject.replace_strict(old, new, return_dtype=pl.Int64)
