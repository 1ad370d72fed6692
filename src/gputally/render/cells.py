"""Values and headings as people read them, in the terminal and in HTML alike."""

from collections.abc import Sequence
from typing import Any

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.rows import column_values, in_slices
from gputally.model.units import duration_text
from gputally.model.window import local_time
from gputally.render.text import name_text, printable

UNKNOWN = "?"
UNKNOWN_LEGEND = "? means not known or not measured; it is never counted as zero."
SIMULATED = "SIMULATED DATA: no real cluster or GPU is behind these figures."

NUMERIC = frozenset({Kind.COUNT, Kind.DECIMAL, Kind.MONEY, Kind.PERCENT, Kind.GIB, Kind.SECONDS})
GOOD, DOUBTFUL, BAD = "good", "doubtful", "bad"
TONES = {
    **dict.fromkeys(("ok", "done", "free", "healthy", "repaired", "sent"), GOOD),
    **dict.fromkeys(("warning", "stranded", "dry-run", "suppressed"), DOUBTFUL),
    **dict.fromkeys(("not checked", "partly checked", "acknowledged", "unconfirmed"), DOUBTFUL),
    **dict.fromkeys(("failed", "critical", "unavailable"), BAD),
    **{"on track": GOOD, "at risk": DOUBTFUL, "exceeded": BAD},
}
_WORDS = {"gpu": "GPU", "gpus": "GPUs", "cpu": "CPU", "cpus": "CPUs", "id": "ID", "uuid": "UUID"}
# Sums over measured time. Where there is none they are 0, which would read as a measurement.
_OF_MEASURED_TIME = (
    "used_hours",
    "unused_hours",
    "unused_cost",
    "borrowed_hours",
    "blocking_hours",
)
_UNIT_SUFFIXES = ("_pct", "_gib", "_seconds", "_at")


def heading(column: Column) -> str:
    if column.label is not None:
        return column.label
    name = column.name
    for suffix in _UNIT_SUFFIXES:  # The cells carry these units.
        name = name.removesuffix(suffix)
    text = " ".join(_WORDS.get(word, word) for word in name.split("_"))
    return text[:1].upper() + text[1:]


def shown_columns(table: Table, rows: Sequence[Row]) -> list[Column]:
    def filled(column: Column) -> bool:
        own = (value for part in in_slices(rows) for value in column_values(part, column.name))
        return any(value not in (None, "", [], ()) for value in own)

    return [each for each in table.columns if each.shown and (not each.optional or filled(each))]


def cell_text(column: Column, row: Row) -> str:
    """A key that is absent does not apply, and is blank. None is unknown."""
    [text] = column_texts(column, [row])
    return text


def column_texts(column: Column, rows: Sequence[Row]) -> list[str]:
    """`cell_text` of each row. Most columns repeat their values, so each is written once."""
    own, kind = column_values(rows, column.name, absent=""), column.kind
    if column.name in _OF_MEASURED_TIME:
        hours = (column_values(rows, f"{name}_hours") for name in ("used", "unused", "unmeasured"))
        own = [
            None if nothing_measured(*of) else value for value, *of in zip(own, *hours, strict=True)
        ]
    if kind not in NUMERIC and not set(map(type, own)) <= {str, type(None)}:
        return [_text(kind, value) for value in own]
    texts = {value: _text(kind, value) for value in set(own)}
    return list(map(texts.__getitem__, own))


def nothing_measured(used: float | None, unused: float | None, unmeasured: float | None) -> bool:
    return bool(unmeasured) and not (used or unused)


def _text(kind: Kind, value: Any) -> str:
    if value is None:
        return UNKNOWN if kind in NUMERIC or kind in (Kind.FLAG, Kind.HOLDERS) else ""
    if isinstance(value, str):
        return name_text(value) if kind is Kind.TEXT else printable(value)
    if kind in NUMERIC:
        return _quantity(kind, value)
    if kind is Kind.TIME:
        return local_time(value).strftime("%Y-%m-%d %H:%M")
    if kind is Kind.HOLDERS:
        return printable(", ".join(map(holder_text, value)))
    return printable(plain(value))


def plain(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(plain, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value)


def period(report: Report) -> str:
    def show(instant: float) -> str:
        return local_time(instant).strftime("%Y-%m-%d %H:%M")

    zone = local_time(report.as_of).strftime("%Z")
    if report.window:
        return f"{show(report.window.start)} to {show(report.window.end)} {zone}"
    return f"{show(report.as_of)} {zone}"


def _quantity(kind: Kind, value: float) -> str:
    if kind is Kind.SECONDS:
        return duration_text(value)
    if kind is Kind.COUNT:
        digits = f"{value:z,.2f}".rstrip("0").rstrip(".")
        return "<0.01" if digits == "0" and value > 0 else digits
    if kind is Kind.MONEY:
        return f"{value:z,.4f}".removesuffix("0").removesuffix("0")
    # Nothing above zero may read as zero: zero is an accusation.
    digits = "<0.1" if 0 < value < 0.05 else f"{value:z,.1f}"
    if kind is Kind.PERCENT:
        return digits.removesuffix(".0") + "%"
    return digits + " GiB" if kind is Kind.GIB else digits


def holder_text(holder: Row) -> str:
    if holder.get("shares"):
        amount = f"{holder['shares']} shares"
    else:
        amount = UNKNOWN if holder.get("gpus") is None else _quantity(Kind.COUNT, holder["gpus"])
    who = " ".join(str(holder[key]) for key in ("id", "owner") if holder.get(key))
    return f"{who or 'unknown'} ({amount})"
