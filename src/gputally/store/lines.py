"""The stored ledger: lines by hour and run, their totals, demand and losses.

Totals change only together with the lines that they sum, in one transaction.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count

from msgspec.structs import replace

from gputally.model.dating import in_stretch
from gputally.model.identity import identity
from gputally.model.ledger import (
    Amounts,
    Demand,
    Detail,
    Key,
    LedgerEntries,
    Line,
    Loss,
    SummaryShares,
)
from gputally.model.line_details import labels_of, qos_of
from gputally.model.runs import Run
from gputally.model.window import Window
from gputally.store.database import listed
from gputally.store.runs import Runs, row_of
from gputally.store.store import Cluster, Store, encode

# The schema's names for the fields of Amounts, in their order.
AMOUNT_COLUMNS = (
    "unavailable free stranded assumed idle_joules held joules borrowed used unused hurt crowd "
    "gap gap_hurt gap_crowd told_used told_unused told_hurt told_crowd"
).split()
_NAMES = ", ".join(AMOUNT_COLUMNS)
_SUMS = ", ".join(f"SUM({name})" for name in AMOUNT_COLUMNS)
_TOTALS = {"hour_totals": "hour", "day_totals": "day"}
_RUNS_AT_A_GO = 20_000
_NOTHING = 1e-4  # Taking a line off a total can leave this much of rounding behind.
_SIZE = "ABS(unavailable) + ABS(free) + ABS(stranded) + ABS(held) + ABS(idle_joules)"


class Lines:
    def __init__(self, store: Store, cluster: Cluster, detail: Detail | None = None) -> None:
        """`detail` is for reading."""
        self._detail = detail or Detail()
        self._store = store
        self._database = store.database
        self._cluster = cluster
        self._runs = Runs(store, cluster)
        self._keys: dict[int, Key] = {}

    def replace(self, window: Window, entries: LedgerEntries, rows: Mapping[str, int]) -> None:
        """`entries` are by the hour. `rows` gives each run's row by its identity."""
        calendar, own = self._store.calendar, self._cluster.id

        @cache
        def periods(start: float) -> tuple[int, int]:
            return int(calendar.around(start, "day").start), int(
                calendar.around(start, "hour").start
            )

        first_day, first_hour = periods(window.start)
        last_day = int(calendar.around(window.end, "day").start)
        chosen = f"day BETWEEN {first_day} AND {last_day} AND hour >= {first_hour} AND hour < ?"
        keys = self._numbered(line.key for line in entries.lines)
        self._post(chosen, [window.end], sign="-")
        self._database.run(f"DELETE FROM lines WHERE cluster_id = {own} AND {chosen}", [window.end])
        self._database.insert(
            "lines",
            sorted(
                (
                    own,
                    *periods(each.start),
                    rows[each.run] if each.run else 0,
                    keys[each.key],
                    *_stored(each.amounts),
                )
                for each in entries.lines
            ),
        )
        self._post(chosen, [window.end], sign="")
        for table, period in _TOTALS.items():
            self._database.run(
                f"DELETE FROM {table} WHERE cluster_id = ? AND {period} >= ? AND {period} < ? "
                f"AND {_SIZE} < {_NOTHING}",
                (own, first_hour if period == "hour" else first_day, window.end),
            )
        self._database.run(
            "DELETE FROM demand WHERE cluster_id = ? AND since >= ? AND since < ?",
            (own, first_hour, window.end),
        )
        self._database.insert(
            "demand",
            (
                (
                    own,
                    each.start,
                    each.model or "",
                    each.end,
                    each.capacity,
                    each.held,
                    each.waiting,
                )
                for each in entries.demand
            ),
        )

    def fill(self, summaries: Mapping[int, SummaryShares]) -> None:
        """Takes in late summaries, by their runs' rows."""
        database, chosen = self._database, f"run_id IN ({listed(summaries)})"
        rows = database.rows(f"SELECT * FROM lines WHERE {chosen}") if summaries else []
        if rows:
            self._post(chosen, [], sign="-", scoped=False)
            database.run(f"DELETE FROM lines WHERE {chosen}")
            filled = ((row, summaries[row[3]].fill(Amounts(*row[5:]))) for row in rows)
            database.insert("lines", ((*row[:5], *_stored(each)) for row, each in filled))
            self._post(chosen, [], sign="", scoped=False)

    def oldest_hour(self) -> float | None:
        hour = self._database.value(
            "SELECT MIN(hour) FROM hour_totals WHERE cluster_id = ?", (self._cluster.id,)
        )
        return None if hour is None else float(hour)

    def merge_day(self, day: Window) -> None:
        """Its hours become one line for each run. The day's totals stay as they are."""
        database, values = self._database, (self._cluster.id, int(day.start))
        chosen = "FROM lines WHERE cluster_id = ? AND day = ?"
        rows = database.rows(f"SELECT run_id, key_id, {_SUMS} {chosen} GROUP BY 1, 2", values)
        database.run(f"DELETE {chosen}", values)
        database.insert("lines", ((*values, int(day.start), *row) for row in rows))
        database.run(
            "DELETE FROM hour_totals WHERE cluster_id = ? AND hour >= ? AND hour < ?",
            (*values, int(day.end)),
        )

    def sums(self, window: Window) -> list[Line]:
        """The window's ends must be those of stored periods."""
        totals, detail = self._totals(window), self._detail
        by_run = detail.run or detail.node
        if not (by_run or detail.workload or any(self._needs_run(line.key) for line in totals)):
            return totals
        apart = [n for n, key in self._keys.items() if by_run or self._needs_run(key)]
        start, end = int(window.start), int(window.end)
        days = (int(self._store.calendar.around(at, "day").start) for at in (start, end))
        rows = self._database.rows(
            f"SELECT key_id, workload, MIN(run_id), MIN(identity), {_SUMS} "
            "FROM lines LEFT JOIN runs ON runs.id = run_id "
            "WHERE lines.cluster_id = ? AND day BETWEEN ? AND ? AND hour >= ? AND hour < ? "
            f"GROUP BY 1, 2, CASE WHEN key_id IN ({listed([0, *apart])}) THEN run_id END",
            (self._cluster.id, *days, start, end),
        )
        lines = [
            Line(start, self._key(row[0]), Amounts(*row[4:]), row[1], row[3] if by_run else None)
            for row in rows
        ]
        stale = [n for n, line in enumerate(lines) if self._needs_run(line.key)]
        for first in range(0, len(stale), _RUNS_AT_A_GO):
            some = stale[first : first + _RUNS_AT_A_GO]
            runs = {row_of(run): run for run in self._runs.at([rows[n][2] for n in some])}
            for n in some:
                lines[n].key = self._from_run(lines[n].key, runs.get(rows[n][2]))
        return lines

    def of_runs(self, stored: Iterable[Run], window: Window) -> list[Line]:
        """As `sums`, for those runs."""
        runs = {row_of(run): run for run in stored}
        statement = (
            f"SELECT run_id, key_id, {_SUMS} FROM lines WHERE run_id IN ({listed(runs)}) "
            "AND hour >= ? AND hour < ? GROUP BY 1, 2"
        )
        rows = self._database.rows(statement, (int(window.start), int(window.end))) if runs else []
        lines = []
        for row, number, *amounts in rows:
            run, key = runs[row], self._key(number)
            key = self._from_run(key, run) if self._needs_run(key) else key
            lines.append(Line(window.start, key, Amounts(*amounts), run.workload, identity(run)))
        return lines

    def checksum(self, window: Window) -> list[tuple[float, ...]]:
        """Changes with any day's hours under any key, and is far quicker than `sums`."""
        weight = "((key_id % 9973) * (key_id % 99991) % 999983 + 1)"
        query = (
            f"SELECT day, ROUND(SUM((held + free + 2 * stranded) * {weight})) FROM day_totals "
            "WHERE cluster_id = ? AND day >= ? AND day < ? GROUP BY 1 ORDER BY 1"
        )
        rows = self._database.rows(query, (self._cluster.id, int(window.start), int(window.end)))
        return [tuple(map(float, row)) for row in rows]

    def _has_other_owner_keys(self, key: Key) -> bool:
        """Its owner was found under other keys than the reader's, from labels that were kept."""
        return bool(self._store.owner_keys) and key.owner_keys not in (None, self._store.owner_keys)

    def _needs_run(self, key: Key) -> bool:
        """The key lacks something that is asked for, and that its run may have."""
        lacks_qos = self._detail.qos and not key.has_qos
        return bool(self._detail.labels) or lacks_qos or self._has_other_owner_keys(key)

    def _from_run(self, key: Key, run: Run | None) -> Key:
        if run is None:
            return key
        then = in_stretch(run, key.stretch)
        return replace(
            key,
            owner=then.owner if self._has_other_owner_keys(key) else key.owner,
            qos=key.qos if key.has_qos else qos_of(run),
            labels=labels_of(then, self._detail.labels),
        )

    def _totals(self, window: Window) -> list[Line]:
        calendar, own = self._store.calendar, self._cluster.id
        start, end = int(window.start), int(window.end)
        first, last = calendar.around(start, "day"), calendar.around(end, "day")
        days_from = min(end, start if start == first.start else int(first.end))
        days_to = max(days_from, int(last.start))
        parts = (("hour", start, days_from), ("day", days_from, days_to), ("hour", days_to, end))
        union = " UNION ALL ".join(
            f"SELECT key_id, {_NAMES} FROM {period}_totals "
            f"WHERE cluster_id = {own} AND {period} >= {since} AND {period} < {until}"
            for period, since, until in parts
        )
        rows = self._database.rows(f"SELECT key_id, {_SUMS} FROM ({union}) AS totals GROUP BY 1")
        return [Line(start, self._key(row[0]), Amounts(*row[1:])) for row in rows]

    def unsampled_hours(self, window: Window) -> list[float]:
        """The starts of the hours in which some card was held for over a minute without samples."""
        rows = self._database.rows(
            "SELECT DISTINCT hour FROM hour_totals "
            "WHERE cluster_id = ? AND hour >= ? AND hour < ? AND gap > 60 ORDER BY 1",
            (
                self._cluster.id,
                int(self._store.calendar.around(window.start, "hour").start),
                window.end,
            ),
        )
        return [float(hour) for (hour,) in rows]

    def demand(self, window: Window) -> list[Demand]:
        rows = self._database.rows(
            "SELECT model, since, until, capacity, held, waiting FROM demand "
            "WHERE cluster_id = ? AND since >= ? AND since < ?",
            (self._cluster.id, window.start, window.end),
        )
        return [Demand(self._cluster.name, model or None, *rest) for model, *rest in rows]

    def losses(self, window: Window) -> list[Loss]:
        rows = self._database.rows(
            "SELECT document FROM losses WHERE cluster_id = ? AND ended_at > ? AND ended_at <= ?",
            (self._cluster.id, window.start, window.end),
        )
        losses = [self._store.decode(document, Loss) for (document,) in rows]
        lacking = [loss for loss in losses if self._needs_run(loss.key)]
        runs = {identity(run): run for run in self._runs.known(loss.run for loss in lacking)}
        for loss in lacking:
            loss.key = self._from_run(loss.key, runs.get(loss.run))
        return losses

    def add_losses(self, losses: Iterable[Loss]) -> None:
        """One that is stored stays as it is, unless its run's end has moved."""
        self._database.run_each(
            "INSERT INTO losses VALUES (?, ?, ?, ?) ON CONFLICT (cluster_id, identity) "
            "DO UPDATE SET ended_at = excluded.ended_at, document = excluded.document "
            "WHERE losses.ended_at <> excluded.ended_at",
            [(self._cluster.id, each.run, each.ended_at, encode(each)) for each in losses],
        )

    def _post(
        self, chosen: str, values: Sequence[float], *, sign: str, scoped: bool = True
    ) -> None:
        """Adds the chosen lines to their totals, or takes them off."""
        sums = ", ".join(f"{sign}SUM({name})" for name in AMOUNT_COLUMNS)
        scope = f"cluster_id = {self._cluster.id} AND " if scoped else ""
        for table, period in _TOTALS.items():
            added = ", ".join(
                f"{name} = {table}.{name} + excluded.{name}" for name in AMOUNT_COLUMNS
            )
            self._database.run(
                f"INSERT INTO {table} SELECT cluster_id, {period}, key_id, {sums} FROM lines "
                f"WHERE {scope}{chosen} GROUP BY 1, 2, 3 "
                f"ON CONFLICT (cluster_id, {period}, key_id) DO UPDATE SET {added}",
                values,
            )

    def all_keys(self) -> list[Key]:
        self._load_keys()
        return list(self._keys.values())

    def _key(self, number: int) -> Key:
        if number not in self._keys:
            self._load_keys()
        return self._keys[number]

    def _load_keys(self) -> None:
        rows = self._database.rows(
            "SELECT id, document FROM line_keys WHERE cluster_id = ?", (self._cluster.id,)
        )
        keys = self._store.decode(f"[{','.join(row[1] for row in rows)}]", list[Key])
        self._keys = {row[0]: key for row, key in zip(rows, keys, strict=True)}

    def _numbered(self, keys: Iterable[Key]) -> dict[Key, int]:
        self._load_keys()
        numbers = {key: number for number, key in self._keys.items()}
        fresh = count(self._store.next_id("line_keys", self._cluster))
        new = {key: next(fresh) for key in dict.fromkeys(keys) if key not in numbers}
        self._database.insert(
            "line_keys", ((number, self._cluster.id, encode(key)) for key, number in new.items())
        )
        return numbers | new


def _stored(amounts: Amounts) -> tuple[float, ...]:
    return amounts[: len(AMOUNT_COLUMNS)]
