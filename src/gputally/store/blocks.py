"""Buckets, in compressed columns: a block holds one family of readings of one shard over an hour.

A row for each bucket would take ten times the space, and most of a pass's time to insert.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, cast

import msgspec
import polars as pl
from msgspec.structs import replace

from gputally.model.readings import HOST, MEMORY, PERCENTAGES, Device, Holder, Reading, SeriesKey
from gputally.model.telemetry import Chunk, Query, Span
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window, joined
from gputally.store.database import StoreError, listed
from gputally.store.devices import Devices
from gputally.store.store import Cluster, Store, encode

SLOT_SECONDS = 300
SERIES_KEY = ["device", "reading", "holder", "detail"]
# Grains. The hour under way has a loose block for every five minutes, so a pass rewrites little.
LOOSE, FINE, HOURLY, DAILY = 0, SLOT_SECONDS, SECONDS_PER_HOUR, 24 * SECONDS_PER_HOUR
LEDGER_READINGS = frozenset({Reading.BUSY_PCT, Reading.HELD, Reading.POWER_WATTS})
_OF_RUNS = frozenset({*MEMORY, *HOST, *PERCENTAGES})
_PRESENT = ""  # In place of a reading: the device reported, though none of the ledger's readings.
_LONGEST_BLOCK_SECONDS = 26 * SECONDS_PER_HOUR
_BYTES_PER_CHUNK = 8 * 2**20
_SHORTEST_PART_SECONDS = 1200  # A window's margin is not worth a chunk of its own.
_SHARD_SECONDS_AT_A_GO = 6 * SECONDS_PER_HOUR
_PACKED_AT_ONCE = 2  # Blocks are too small for Polars to share one out among its threads.
_SPAN = list(Span.__struct_fields__)
_SCHEMA = (
    {"device": pl.Int64}
    | dict.fromkeys(SERIES_KEY[1:], pl.String)
    | dict.fromkeys(_SPAN, pl.Float64)
)
_READINGS = {each.value: each for each in Reading}
_start = pl.col("start")

Merge = Callable[[pl.DataFrame, pl.DataFrame, Mapping[int, Device]], pl.DataFrame]


class DamagedBlock(StoreError):
    """The database works, but this part of it cannot be decoded."""


def _family(reading: Reading) -> int:
    return 0 if reading in LEDGER_READINGS else 1 if reading in _OF_RUNS else 2


class Blocks:
    def __init__(self, store: Store, cluster: Cluster) -> None:
        self._store = store
        self._database = store.database
        self.cluster = cluster
        self.devices = Devices(store, cluster)

    def put(
        self,
        chunk: Chunk,
        kept: Sequence[Device],
        is_placed: Callable[[Device], bool],
        merge: Merge,
    ) -> list[Window]:
        """Buckets of the `kept` devices only. `merge` makes one of the stored and the new rows.

        Returns the times in which anything changed.
        """
        rows = self._rows(chunk, self.devices.register(kept, is_placed))
        if rows.is_empty():
            return []
        slots = rows.select((_start // SLOT_SECONDS * SLOT_SECONDS).unique().sort())["start"]
        around = self._store.calendar.around
        extent = Window(around(slots[0], "hour").start, around(slots[-1], "hour").end)
        condition, values = self._choice(extent, None)
        stored = self._database.rows(
            f"SELECT DISTINCT since, until, grain FROM blocks WHERE {condition}", values
        )
        units = self._units(slots.to_list(), stored, chunk.window)
        starts = pl.Series([window.start for window, _ in units])
        rows = rows.with_columns(unit=starts.search_sorted(rows["start"], side="right") - 1)
        untouched, changed = [], []
        for number, (window, grain) in enumerate(units):
            if not any(window.overlap_seconds(since, until) for since, until, _ in stored):
                untouched.append(number)
                continue
            own = rows.filter(pl.col("unit") == number).drop("unit")
            for shards in self.batches(window):
                new = own.filter(self._shard().is_in(shards))
                merged = merge(old := self._read(window, shards), new, self.devices.by_id)
                if not _same(old, merged):
                    self._write(merged, window, grain, shards)
                    changed.append(window)
        self._insert(rows.filter(pl.col("unit").is_in(untouched)), units)
        return joined([*changed, *(units[number][0] for number in untouched)], chunk.window)

    def chunks(self, query: Query, window: Window) -> Iterator[Chunk]:
        devices, shards, families = self._narrowed(query)
        # The ledger's readings show which devices reported.
        readings = [_PRESENT, *(each.value for each in query.readings | LEDGER_READINGS)]
        for part in self.parts(query, window):
            wanted = _start.is_between(part.start, part.end, closed="left")
            wanted &= pl.col("reading").is_in(readings)
            if devices is not None:
                wanted &= pl.col("device").is_in(devices)
            yield self._chunk(self._read(part, shards, families, wanted), part, query.readings)

    def parts(self, query: Query, window: Window) -> list[Window]:
        """The window in steps of bounded size; none if it has no buckets."""
        condition, values = self._choice(window, *self._narrowed(query)[1:])
        sizes = self._database.rows(
            f"SELECT since, SUM(LENGTH(content)) FROM blocks WHERE {condition} "
            "GROUP BY 1 ORDER BY 1",
            values,
        )
        edges, size = [window.start] if sizes else [], 0
        for since, more in sizes:
            long_enough = min(since - window.start, window.end - since) > _SHORTEST_PART_SECONDS
            if size and size + more > _BYTES_PER_CHUNK and long_enough:
                edges.append(since)
                size = 0
            size += more
        return list(map(Window, edges, [*edges[1:], window.end]))

    def oldest(self, grains: Collection[int], before: float) -> float | None:
        """The start of the oldest block of those grains that ends by then."""
        since = self._database.value(
            f"SELECT MIN(since) FROM blocks WHERE cluster_id = ? AND grain IN ({listed(grains)}) "
            "AND since < ? AND until <= ?",
            (self.cluster.id, before, before),
        )
        return None if since is None else float(since)

    def repack(
        self,
        window: Window,
        grain: int,
        shards: list[int],
        coarsen: Callable[[Chunk], Chunk] | None = None,
    ) -> None:
        """The window's blocks become one for each shard and family."""
        rows = self._read(window, shards)
        if coarsen and not rows.is_empty():
            ids = {device: number for number, device in self.devices.by_id.items()}
            rows = self._rows(coarsen(self._chunk(rows, window, frozenset(Reading))), ids)
        self._write(rows, window, grain, shards)

    def batches(self, window: Window) -> list[list[int]]:
        """The shards in groups, since a long window of a large fleet is too much to hold."""
        shards = sorted(set(self.devices.shards.values()))
        size = max(1, int(_SHARD_SECONDS_AT_A_GO // window.seconds))
        return [shards[first : first + size] for first in range(0, len(shards), size)]

    def _units(
        self, slots: list[float], stored: list[tuple[float, float, int]], read: Window
    ) -> list[tuple[Window, int]]:
        """The windows and grains of the blocks in which those slots belong."""
        packed = [Window(since, until) for since, until, grain in stored if grain != LOOSE]
        hours: defaultdict[Window, list[float]] = defaultdict(list)
        hour = Window(0, 0)
        for slot in slots:
            hour = hour if slot < hour.end else self._store.calendar.around(slot, "hour")
            hours[hour].append(slot)
        units: dict[Window, int] = {}
        for hour, inside in hours.items():
            around = [each for each in packed if each.start <= hour.start < each.end]
            if around or read.overlap_seconds(hour.start, hour.end) > hour.seconds / 2:
                units[max([hour, *around], key=lambda each: each.seconds)] = FINE
            else:
                units |= {Window(slot, slot + SLOT_SECONDS): LOOSE for slot in inside}
        return list(units.items())

    def _narrowed(self, query: Query) -> tuple[list[int] | None, set[int] | None, set[int]]:
        """Its devices, shards and families. The first family shows which devices reported."""
        devices = self.devices.matching(query)
        shards = None if devices is None else {self.devices.shards[each] for each in devices}
        return devices, shards, {0, *map(_family, query.readings)}

    def _write(self, rows: pl.DataFrame, window: Window, grain: int, shards: list[int]) -> None:
        condition, values = self._choice(window, shards)
        self._database.run(f"DELETE FROM blocks WHERE {condition}", values)
        self._insert(rows.with_columns(unit=0), [(window, grain)])

    def _insert(self, rows: pl.DataFrame, units: list[tuple[Window, int]]) -> None:
        families = {each.value: _family(each) for each in Reading}
        parts = rows.with_columns(
            shard=self._shard(), family=pl.col("reading").replace_strict(families, default=0)
        ).partition_by("unit", "shard", "family", as_dict=True, include_key=False)
        with ThreadPoolExecutor(_PACKED_AT_ONCE) as pool:
            contents = pool.map(packed, parts.values())
        blocks = []
        for (unit, shard, family), content in zip(parts, contents, strict=True):
            window, grain = units[cast(int, unit)]
            place = self.cluster.id, window.start, shard, family
            blocks.append((*place, window.end, grain, content))
        self._database.insert("blocks", blocks)

    def _shard(self) -> pl.Expr:
        return pl.col("device").replace_strict(self.devices.shards, return_dtype=pl.Int64)

    def _read(
        self,
        window: Window,
        shards: Iterable[int] | None,
        families: Iterable[int] = (0, 1, 2),
        wanted: pl.Expr | bool = True,
    ) -> pl.DataFrame:
        condition, values = self._choice(window, shards, families)
        found = self._database.rows(
            f"SELECT content FROM blocks WHERE {condition} ORDER BY since", values
        )
        if not found:
            return pl.DataFrame(schema=_SCHEMA)
        with unpacking(self._store):
            return pl.scan_ipc([bytes(content) for (content,) in found]).filter(wanted).collect()

    def _choice(
        self, window: Window, shards: Iterable[int] | None, families: Iterable[int] = (0, 1, 2)
    ) -> tuple[str, tuple[float, ...]]:
        condition = "cluster_id = ? AND since > ? AND since < ? AND until > ?"
        condition += f" AND family IN ({listed(families)})"
        condition += "" if shards is None else f" AND shelf IN ({listed(shards)})"
        earliest = window.start - _LONGEST_BLOCK_SECONDS
        return condition, (self.cluster.id, earliest, window.end, window.start)

    def _rows(self, chunk: Chunk, ids: dict[Device, int]) -> pl.DataFrame:
        by_key = {device.key: number for device, number in ids.items()}
        holders = {each: encode(each) for each in {c.holder for c in chunk.series_keys} if each}
        names = pl.DataFrame(
            {
                "device": [
                    ids.get(c.device) or by_key.get(c.device.key) for c in chunk.series_keys
                ],
                "reading": [str(each.reading) for each in chunk.series_keys],
                "holder": [
                    holders[each.holder] if each.holder else "" for each in chunk.series_keys
                ],
                "detail": [str(each.detail) for each in chunk.series_keys],
            },
            schema={name: _SCHEMA[name] for name in SERIES_KEY},
        )
        rows = (
            names[chunk.spans["series_key"]].hstack(chunk.spans.select(_SPAN)).drop_nulls("device")
        )
        of_ledger = pl.col("reading").is_in([each.value for each in LEDGER_READINGS])
        silent = rows.join(
            rows.filter(of_ledger).select("device").unique(), on="device", how="anti"
        )
        marks = silent.unique(["device", "start"], keep="first", maintain_order=True)
        marks = marks.with_columns(**dict.fromkeys(SERIES_KEY[1:], pl.lit(_PRESENT)))
        return pl.concat([rows, marks])

    def _chunk(self, rows: pl.DataFrame, window: Window, readings: Collection[Reading]) -> Chunk:
        # A series' rows lie together in each block, so only the first of them is looked up.
        begins = pl.any_horizontal(pl.col(each) != pl.col(each).shift() for each in SERIES_KEY)
        heads = (
            rows.select(SERIES_KEY)
            .with_row_index("first")
            .filter(begins.fill_null(True))
            .with_columns(stop=pl.col("first").shift(-1, fill_value=rows.height))
        )
        by_id = {each: self.devices.at(each) for each in heads["device"].unique().sort()}
        devices = {each.key: each for each in by_id.values()}
        for each in [each for each in devices.values() if each.instance is not None]:
            card = replace(each, instance=None, profile=None, instance_uuid=None)
            devices.setdefault(each.card_key, card)
        heads = heads.filter(pl.col("reading").is_in([each.value for each in readings]))
        names = heads.select(SERIES_KEY).unique().sort(SERIES_KEY).with_row_index("series_key")
        holders = {
            text: msgspec.json.decode(text, type=Holder) if text else None
            for text in names["holder"].unique()
        }
        lookups: list[Callable[[Any], Any]]
        lookups = [by_id.__getitem__, _READINGS.__getitem__, holders.__getitem__, str]
        fields = (map(f, names[n].to_list()) for f, n in zip(lookups, SERIES_KEY, strict=True))
        series_keys = list(map(SeriesKey, *fields))
        spans = _in_order(rows, heads.join(names, on=SERIES_KEY))
        return Chunk(
            window=window,
            devices=list(devices.values()),
            series_keys=series_keys,
            spans=spans,
            bucketed=True,
        )


def _same(old: pl.DataFrame, new: pl.DataFrame) -> bool:
    """Marks of presence depend on how much was read at a go, and tell nothing new."""
    old, new = (each.filter(pl.col("reading") != _PRESENT) for each in (old, new))
    if old.height != new.height:
        return False
    return old.hash_rows().sort().equals(new.select(old.columns).hash_rows().sort())


def _in_order(rows: pl.DataFrame, heads: pl.DataFrame) -> pl.DataFrame:
    """The spans of each head's rows, from `first` to before `stop`, by series and start."""
    places = (
        heads.sort("series_key", "first")
        .select("series_key", row=pl.int_ranges("first", "stop", dtype=pl.UInt32))
        .explode("row")
    )
    spans = rows.select(_SPAN).rechunk()[places["row"]].insert_column(0, places["series_key"])
    backwards = (pl.col("series_key").diff() == 0) & (_start.diff() < 0)
    return spans.sort("series_key", "start") if spans.select(backwards.any()).item() else spans


def packed(rows: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    rows.write_ipc(buffer, compression="zstd", compat_level=pl.CompatLevel.oldest())
    return buffer.getvalue()


@contextmanager
def unpacking(store: Store) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        raise DamagedBlock(
            f"Readings in the store {store.place} are damaged: {error}. Restore a backup."
        ) from None
