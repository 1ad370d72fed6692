"""What has one card been doing: load, memory, heat, power and clocks, its slices and its faults."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.dataset.connect.telemetry import NO_TELEMETRY
from gputally.dataset.marks import marks_of
from gputally.model.amounts import total_of_known
from gputally.model.errors import SourceError, UsageError
from gputally.model.fleet import Snapshot
from gputally.model.health import Finding, Mark
from gputally.model.node_index import Listed
from gputally.model.node_names import NodeNames, node_and_index
from gputally.model.readings import Device, DeviceKind, Reading
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.telemetry import Chunk, Latest, Query, Telemetry
from gputally.model.units import counted
from gputally.model.window import Window
from gputally.reports.card.traces import Traces
from gputally.reports.gpus.report import device_rows

# Each panel's unit, its reading, and what that is measured against.
_PANELS = {
    "Utilisation": ("%", Reading.BUSY_PCT, None),
    "Memory": ("GiB", Reading.MEM_USED_GIB, Reading.MEM_TOTAL_GIB),
    "Tensor cores": ("%", Reading.TENSOR_ACTIVE_PCT, None),
    "SM activity": ("%", Reading.SM_ACTIVE_PCT, None),
    "Power": ("W", Reading.POWER_WATTS, Reading.POWER_LIMIT_WATTS),
    "SM clock": ("MHz", Reading.SM_CLOCK_MHZ, Reading.SM_CLOCK_MAX_MHZ),
    "Temperature": ("°C", Reading.TEMP_C, Reading.TEMP_SLOWDOWN_C),
    "Memory temperature": ("°C", Reading.MEM_TEMP_C, None),
}
_DRAWN = frozenset(each for _, *pair in _PANELS.values() for each in pair if each)
_LATEST = _DRAWN | {Reading.HELD}
_EDGES = ("from", "until")
_EDGE_COLUMNS = [Column(edge, Kind.TIME, shown=False) for edge in _EDGES]
_NOW = [
    Column("util_pct", Kind.PERCENT, "Util"),
    Column("mem_used_gib", Kind.GIB, "Memory"),
    Column("mem_total_gib", Kind.GIB, "Of"),
]
_CARD = [
    Column("node"),
    Column("index", Kind.COUNT, "GPU"),
    Column("uuid", shown=False),
    Column("model", spare=2),
    Column("driver", shown=False),
    *_NOW,
    Column("power_watts", Kind.DECIMAL, "Watts"),
    Column("temp_c", Kind.COUNT, "°C"),
    Column("status", Kind.STATUS, optional=True),
    Column("holders", Kind.HOLDERS, optional=True),
]


def card_report(data: Dataset, name: str) -> Report:
    telemetry = data.telemetry_or_local
    if telemetry is None:
        raise SourceError(f"There are no GPU readings, and no NVIDIA driver here. {NO_TELEMETRY}")
    window = data.window
    card, latest = _find(data, telemetry, name)
    readings = _DRAWN | {Reading.SLOWDOWN_REASONS}
    # A window leaves out its end, and a scrape is dated now.
    asked = window and Window(window.start, window.end + (window.end == data.now))
    query = Query(readings=readings, nodes=(card.node,) if card.node else ())
    chunks: Iterable[Chunk] = telemetry.history(query, [asked] if asked else None)
    if asked is None:  # Saved input, which is in memory already.
        chunks = list(chunks)
        windows = [chunk.window for chunk in chunks] or [Window(data.now, data.now + 1)]
        asked = Window(windows[0].start, windows[-1].end)
    traces = Traces(card, _DRAWN, asked)
    for chunk in chunks:
        traces.add(chunk)
    episodes = data.episodes(window, query.nodes)
    findings = [
        each
        for each in episodes.outcome.findings
        if each.device.card_key == card.card_key or (each.of_node and each.device.node == card.node)
    ]
    snapshots = _around(episodes.nodes.find(card), episodes.snapshots)
    cards, instances, parts = device_rows(latest, snapshots, data.now)

    def own(rows: list[Row]) -> list[Row]:
        return [row for row in rows if (row["uuid"], row["index"]) == (card.uuid, card.index)]

    row = next(iter(own(cards)), None) or _unread(card)
    edges = dict(zip(_EDGES, (asked.start, asked.end), strict=True))
    tables = [
        Table(name="card", title="Now", columns=_CARD, rows=[row]),
        _panels_table(data, traces, edges),
        _slices_table(row, own(instances), own(parts), traces, edges),
        _faults_table(findings),
        _marks_table([each for each in marks_of(data) if each.covers(card)]),
        _slowdowns_table(traces),
        _neighbours_table(cards),
    ]
    title = f"Card {card.uuid}" if card.index is None else f"Card {row['node']}/{card.index}"
    return data.report("card", title, tables, headline=_headline(row, findings), window=window)


def _find(data: Dataset, telemetry: Telemetry, name: str) -> tuple[Device, Latest]:
    """The card, and the latest readings of its node."""
    if place := node_and_index(name):
        query = Query(readings=_LATEST, nodes=(place[0],))
    elif re.fullmatch(r"[\w./:-]{5,}", name):
        query = Query(readings=_LATEST, uuids=(name,))
    else:
        raise UsageError(f"card: {name!r} is neither NODE/INDEX, such as a01/3, nor a card's UUID.")
    names = NodeNames(query.nodes)

    def among(devices: Iterable[Device]) -> list[Device]:
        cards = (each for each in devices if each.hardware is DeviceKind.GPU and not each.instance)
        if place:
            return [each for each in cards if each.index == place[1] and names.find(each.node)]
        return [each for each in cards if each.uuid == name]

    latest = telemetry.latest(query)
    # A card that fell off the bus is only in the past.
    found = among(latest.devices) or among(
        each
        for chunk in telemetry.history(query, [data.window] if data.window else None)
        for each in chunk.devices
    )
    if not found:
        if problems := data.remarks.problems:
            raise SourceError("\n".join(problem.message for problem in problems))
        raise UsageError(
            f"card: there are no readings of {name!r}. `gputally gpus` lists the cards."
        )
    card = found[-1]
    if query.uuids and card.node:
        latest = telemetry.latest(Query(readings=_LATEST, nodes=(card.node,)))
    here = [
        each for each in latest.devices if (each.cluster, each.node) == (card.cluster, card.node)
    ]
    keys = {each.key for each in here}
    points = [point for point in latest.points if point.series_key.device.key in keys]
    return card, Latest(devices=here, points=points)


def _around(listed: Listed | None, snapshots: list[Snapshot]) -> list[Snapshot]:
    """Only its node and the runs on it, since placing every run of a large fleet is slow."""
    if listed is None:
        return snapshots
    runs = listed.snapshot.runs and [r for r in listed.snapshot.runs if listed.node.name in r.nodes]
    return [replace(listed.snapshot, nodes=[listed.node], runs=runs)]


def _unread(card: Device) -> Row:
    row = dict.fromkeys(column.name for column in _CARD) | {"status": "no readings now"}
    return row | {
        name: getattr(card, name) for name in ("node", "index", "uuid", "model", "driver")
    }


def _panels_table(data: Dataset, traces: Traces, edges: Row) -> Table:
    rows, absent = [], []
    for panel, (unit, reading, limit) in _PANELS.items():
        series, whole = traces.of_card(reading), traces.own(reading)
        known = [value for value in series if value is not None]
        if not known:
            absent.append(reading.value)
            continue
        limits = traces.of_card(limit) if limit else []
        rows.append(
            {
                "panel": panel,
                "unit": unit,
                "mean": sum(known) / len(known) if whole.mean is None else whole.mean,
                "peak": max(known) if whole.peak is None else whole.peak,
                "series": series,
                "limit_series": limits if any(limits) else None,
                **edges,
            }
        )
    if absent:
        data.remarks.note(f"This card has no readings of: {', '.join(absent)}.")
    columns = [
        Column("panel", label="Reading"),
        Column("unit"),
        Column("mean", Kind.DECIMAL),
        Column("peak", Kind.DECIMAL),
        Column("series", Kind.SERIES, "Over time", parts=_EDGES),
        Column("limit_series", Kind.SERIES, shown=False),
        *_EDGE_COLUMNS,
    ]
    return Table(name="panels", title="Over time", columns=columns, rows=rows)


def _slices_table(
    card: Row, instances: list[Row], parts: list[Row], traces: Traces, edges: Row
) -> Table:
    rows = [
        row | edges | {"util_series": traces.own(Reading.BUSY_PCT, row["instance"]).series}
        for row in instances
    ]
    holders = [] if instances else card["holders"] or []
    for holder in holders if len(holders) > 1 or any(h["gpus"] != 1 for h in holders) else ():
        figures = [part for part in parts if part["id"] == holder["id"]]
        rows.append(
            {"share": holder["gpus"], "holders": [holder]}
            | {c.name: total_of_known(part.get(c.name) for part in figures) for c in _NOW}
        )
    columns = [
        Column("instance", optional=True),
        Column("profile", optional=True),
        Column("share", Kind.COUNT, optional=True),
        *_NOW,
        Column("holders", Kind.HOLDERS, optional=True),
        Column("util_series", Kind.SERIES, "Util over time", True, True, _EDGES, 100),
        *_EDGE_COLUMNS,
    ]
    title = "MIG instances" if instances else "Shares of this card"
    return Table(name="slices", title=title, columns=columns, rows=rows)


def _faults_table(findings: list[Finding]) -> Table:
    columns = [
        Column("severity", Kind.STATUS),
        Column("check"),
        Column("code", shown=False),
        Column("first_at", Kind.TIME, "First seen"),
        Column("last_at", Kind.TIME, "Last seen", spare=1),
        Column("detail", Kind.PROSE),
        Column("action", Kind.PROSE),
        Column("of_node", Kind.FLAG, shown=False),
        Column("mark", shown=False),
    ]
    rows = [
        {column.name: getattr(each, column.name) for column in columns}
        | {"severity": str(each.severity), "check": str(each.check)}
        | {"mark": each.mark and str(each.mark.state)}
        for each in sorted(findings, key=lambda each: (-each.severity.rank, each.first_at))
    ]
    return Table(name="faults", title="Faults", columns=columns, rows=rows)


def _marks_table(marks: list[Mark]) -> Table:
    columns = [
        Column("state", Kind.STATUS, "Mark"),
        Column("at", Kind.TIME, "Time"),
        Column("by"),
        Column("whole_node", Kind.FLAG, shown=False),
        Column("faults", Kind.PROSE, optional=True),
        Column("note", Kind.PROSE, optional=True),
    ]
    rows = [
        {column.name: getattr(each, column.name) for column in columns}
        | {"state": str(each.state), "faults": ", ".join(each.faults)}
        for each in reversed(marks)
    ]
    return Table(name="marks", title="Marks", columns=columns, rows=rows)


def _slowdowns_table(traces: Traces) -> Table:
    return Table(
        name="slowdowns",
        title="Why the clock was held down",
        columns=[Column("reason"), *(Column(edge, Kind.TIME) for edge in _EDGES)],
        rows=[
            {"reason": reason, "from": stretch.start, "until": stretch.end}
            for reason, stretch in traces.slowdowns()
        ],
        shown=False,
    )


def _neighbours_table(cards: list[Row]) -> Table:
    """Each card's power counts once, and the hottest is not hidden in a mean."""
    heat = [row["temp_c"] for row in cards if row["temp_c"] is not None]
    return Table(
        name="neighbours",
        title="The node's cards now: total power, highest temperature",
        columns=[*_CARD, Column("temp_mean_c", Kind.DECIMAL, shown=False)],
        rows=cards,
        total={
            "power_watts": total_of_known(row["power_watts"] for row in cards),
            "temp_c": max(heat, default=None),
            "temp_mean_c": sum(heat) / len(heat) if heat else None,
        },
    )


def _headline(row: Row, findings: list[Finding]) -> str:
    named = ", ".join(filter(None, (row["model"], row["uuid"])))
    return f"{named}: {counted(len(findings), 'finding')}." if findings else f"{named}."
