"""Rows turned into what is drawn: a cell for each GPU, and the charts that the script plots."""

import math
from calendar import day_abbr
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from gputally.model.report import Row, Table
from gputally.model.units import SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from gputally.model.window import local_time
from gputally.render.cells import nothing_measured

MOST_CELLS = 64  # On one node's tile.
_UNHELD = ("free", "stranded", "unavailable", "unknown")
_WAIT_UNITS = (("h", SECONDS_PER_HOUR), ("min", SECONDS_PER_MINUTE))
_PARTS = ("used", "unused", "unmeasured", "stranded", "unavailable", "free")


def gpu_cells(row: Row) -> list[tuple[str, list[Row]]]:
    """A row of `free` as its GPUs' states and holders. Their order is not the driver's."""
    allocated, holders = row["allocated"] or 0, row["holders"] or []
    whole = [each for each in holders if each["gpus"] and not each["gpus"] % 1]
    held = [[each] for each in whole for _ in range(min(int(each["gpus"]), allocated))][:allocated]
    # Which card a part is on is not in the row, so each remaining card names all that share.
    sharers = [each for each in holders if each not in whole]
    found = [("allocated", each) for each in (*held, *[sharers] * (allocated - len(held)))]
    counts = {state: min(row.get(state) or 0, MOST_CELLS + 1) for state in _UNHELD}
    return found + [(state, []) for state, count in counts.items() for _ in range(count)]


def line_chart(row: Row, unit: str, *lines: tuple[str, str, str]) -> dict[str, Any]:
    """Each line is a column, its name for people, and `use` or `limit`."""
    return {
        "kind": "lines",
        "unit": unit,
        "from": row["from"],
        "until": row["until"],
        "offset": _offset(row["until"]),
        "lines": [
            {"name": name, "role": role, "values": row[column]}
            for column, name, role in lines
            if row.get(column)
        ],
    }


def capacity_parts(row: Row) -> dict[str, float | None]:
    """A ledger row's hours, in parts that add up to its capacity.

    Borrowed hours are used, but lie in a neighbour's unused hours or in free ones too.
    """
    parts: dict[str, float | None] = {name: row.get(f"{name}_hours") for name in _PARTS}
    if nothing_measured(parts["used"], parts["unused"], parts["unmeasured"]):
        return parts | {"used": None, "unused": None}
    used = parts["used"]
    return parts | {"used": used and max(0, used - (row.get("borrowed_hours") or 0))}


def burn_downs(budgets: Sequence[Row], days: Sequence[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
    """What is left of each budget, day by day."""
    days_of = {name: list(own) for name, own in groupby(days, lambda row: row["name"])}
    lines = ("left", "Left", "use"), ("forecast_left", "Forecast", "limit")
    for row in (each for each in budgets if each["name"] in days_of):
        values = {name: [day[name] for day in days_of[row["name"]]] for name, _, _ in lines}
        known = {name: own for name, own in values.items() if set(own) != {None}}
        period = {"from": row["since"], "until": row["until"]}
        yield row, line_chart(period | known, row["unit"], *lines) | {"sloped": True}


def capacity_chart(rows: Sequence[Row]) -> dict[str, Any]:
    """Stacked, a bar for each period. A part's name gives its colour."""
    bars = list(map(capacity_parts, rows))
    return {
        "kind": "bars",
        "unit": "h",
        "labels": [row["period"] for row in rows],
        "lines": [
            {"name": name.capitalize(), "role": name, "values": [bar[name] for bar in bars]}
            for name in _PARTS
        ],
    }


def waits_chart(rows: Sequence[Row]) -> dict[str, Any]:
    """A bar for each period's median, in front of one for its 90th percentile."""
    longest = max(row["wait_p90_seconds"] or 0 for row in rows)
    unit, seconds = next((each for each in _WAIT_UNITS if longest >= 10 * each[1]), ("s", 1))
    lines = [
        {"name": name, "role": role, "values": [row[key] and row[key] / seconds for row in rows]}
        for key, name, role in (
            ("wait_p90_seconds", "9 in 10", "requested"),
            ("wait_p50_seconds", "Median", "used"),
        )
    ]
    labels = [row["period"] for row in rows]
    return {"kind": "bars", "overlay": True, "unit": unit, "labels": labels, "lines": lines}


def week_cells(rows: Sequence[Row]) -> dict[str, list[tuple[Row | None, float]]]:
    """Each weekday's hours, with a shade from 0 to 1. Square roots keep short waits in sight."""
    longest = max((row["wait_p50_seconds"] or 0 for row in rows), default=0) or 1
    cells = {
        (row["weekday"], row["hour"]): (row, round(0.1 + 0.9 * (wait / longest) ** 0.5, 2))
        for row in rows
        if (wait := row["wait_p50_seconds"]) is not None
    }
    return {day: [cells.get((day, hour), (None, 0)) for hour in range(24)] for day in day_abbr}


def knee_charts(curve: Table) -> Iterator[dict[str, Any]]:
    """For each model of `whatif`: waits on the left axis and cost on the right, against cards."""
    cost = next(column.label for column in curve.columns if column.name == "capacity_cost")
    for names, own in groupby(curve.rows, lambda row: (row["cluster"], row["model"])):
        rows = sorted(own, key=lambda row: row["cards"])
        in_hours = max(row["wait_p90_seconds"] or 0 for row in rows) >= 2 * SECONDS_PER_HOUR
        unit, seconds = ("h", SECONDS_PER_HOUR) if in_hours else ("min", SECONDS_PER_MINUTE)
        lines = [
            ("Median wait", "use", "wait_p50_seconds", seconds),
            ("90th percentile", "tail", "wait_p90_seconds", seconds),
            (cost, "limit", "capacity_cost", 1),
        ]
        yield {
            "kind": "knee",
            "title": " ".join(filter(None, names)),
            "unit": unit,
            "cards": [row["cards"] for row in rows],
            "today": next((row["cards"] for row in rows if row["today"]), None),
            "lines": [
                {"name": name, "role": role, "values": [r[key] and r[key] / per for r in rows]}
                for name, role, key, per in lines
            ],
        }


def marks(rows: Sequence[Row], start: str, end: str, *words: str) -> Iterator[dict[str, Any]]:
    for row in (each for each in rows if each.get("severity") != "info"):
        text = " ".join(str(row[each]) for each in words if row.get(each))
        yield {"from": row[start], "until": row[end], "text": text, "grave": row.get("severity")}


def steps(values: Sequence[float | None], *edges: float | None) -> dict[str, Any]:
    """What the script needs to name the value and the time under the pointer."""
    start, end = edges if len(edges) == 2 and None not in edges else (None, None)
    return {"values": values, "from": start, "until": end, "offset": _offset(end) if end else 0}


def percent_of(part: float | None, whole: float | None) -> float:
    """A bar's length. Its figure stands beside it."""
    usable = part is not None and whole and math.isfinite(part)
    return round(max(0, min(100, 100 * (part or 0) / (whole or 1))), 2) if usable else 0


def _offset(instant: float) -> float:
    """Charts show the server's local time, as the tables do."""
    offset = local_time(instant).utcoffset()
    return offset.total_seconds() if offset else 0
