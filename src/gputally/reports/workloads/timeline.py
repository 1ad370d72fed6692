"""Allocation against use over time, for one run or all the runs of a workload."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from gputally.model.allocations import Allocation
from gputally.model.figures import devices_held
from gputally.model.idle import FULL_COVERAGE_PCT
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.usage import SERIES_STEPS, GpuUse, Series, Usage
from gputally.model.window import Window
from gputally.model.workload_table import cards_in

_EDGES = ("from", "until")
_COLUMNS = [
    Column("resource"),
    Column("unit"),
    Column("allocated_peak", Kind.DECIMAL, "Allocated"),
    Column("used_mean", Kind.DECIMAL, "Mean use"),
    # Both as a share of the largest allocation, so that the two plots have one scale.
    Column("used_pct_series", Kind.SERIES, "Use, % of allocation", parts=_EDGES, ceiling=100),
    Column(
        "allocated_pct_series",
        Kind.SERIES,
        "Allocation, %",
        optional=True,
        parts=_EDGES,
        ceiling=100,
    ),
    Column("used_series", Kind.SERIES, shown=False),
    Column("allocated_series", Kind.SERIES, shown=False),
    Column("measured_pct_series", Kind.SERIES, shown=False, trailing=True),
    *(Column(edge, Kind.TIME, shown=False) for edge in _EDGES),
]
_UNITS = {"GPU": "cards", "GPU memory": "GiB", "CPU": "cores", "Host memory": "GiB"}
_LEAST_MEASURED = 0.5  # Of what is held in a step. With less, the step is a gap.


class _Use(NamedTuple):
    series: Series | None
    factor: float  # It gives the row's unit.
    size: float  # Of its device, in the unit of _Part.size.


class _Part(Struct):
    resource: str
    allocated: float | None
    size: float  # Of all its devices, measured or not: cards, or hosts.
    uses: list[_Use]


def timeline_table(
    allocations: Sequence[Allocation | None],
    usages: Sequence[Usage],
    gains: Sequence[float],
    span: Window | None,
    collected: Window | None,
) -> Table:
    rows = []
    if span and any(map(_has_series, usages)):
        # Before the first collection other runs may have come and gone, so a pause is not known.
        before = collected.start - span.start if collected else 0
        unknown = max(0, int(before / span.seconds * SERIES_STEPS))
        lines = {resource: _Line(unknown) for resource in _UNITS}
        for allocation, usage, gain in zip(allocations, usages, gains, strict=True):
            if allocation:
                presence = _presence(allocation, span)
                for part in _parts(allocation, usage, gain):
                    lines[part.resource].add(part, presence)
        rows = [line.row(name, span) for name, line in lines.items() if line.is_measured]
    return Table(name="timeline", title="Allocated and used over time", columns=_COLUMNS, rows=rows)


def _has_series(usage: Usage) -> bool:
    return any(gpu.util_series or gpu.mem_series for gpu in usage.gpus) or any(
        host.cpu_series or host.mem_series for host in usage.hosts
    )


def is_partly_measured(timeline: Table) -> bool:
    pairs = (zip(r["used_series"], r["measured_pct_series"], strict=True) for r in timeline.rows)
    return any(used is not None and pct < FULL_COVERAGE_PCT for own in pairs for used, pct in own)


def _presence(allocation: Allocation, span: Window) -> dict[int, float]:
    """The part of each step for which the run was there."""
    seconds = span.seconds / SERIES_STEPS
    first, last = (allocation.start - span.start) / seconds, (allocation.end - span.start) / seconds
    steps = range(int(first), min(SERIES_STEPS, int(last) + 1))
    return {step: min(last, step + 1) - max(first, step) for step in steps}


def _parts(allocation: Allocation, usage: Usage, gain: float) -> Iterator[_Part]:
    run, gpus, hosts = allocation.run, usage.gpus, usage.hosts
    share = (run.cards or 0) / (devices_held(run) or 1) if allocation.shares else 1

    def cards(gpu: GpuUse) -> float:
        """A shared card's figure is scaled to the run's used hours, which are an estimate."""
        return share * gain if gpu.whole_card else cards_in(gpu, run) or 1

    sizes = [grant.mem_gib for grant in run.grants]
    if not allocation.shares or None in sizes:
        known = len(gpus) == devices_held(run)
        sizes = (
            [gpu.mem_total_gib and gpu.mem_total_gib * share for gpu in gpus] if known else [None]
        )
    each = [share if allocation.shares else cards(gpu) for gpu in gpus]
    unseen = (devices_held(run) or 0) - len(gpus)
    size = max(sum(each), (run.cards or unseen) if unseen > 0 else 0)
    sized = list(zip(gpus, each, strict=True))
    yield _Part("GPU", run.cards, size, [_Use(g.util_series, cards(g) / 100, n) for g, n in sized])
    yield _Part(
        "GPU memory",
        None if None in sizes else sum(filter(None, sizes)),
        size,
        [_Use(gpu.mem_series, share if gpu.mem_whole_card else 1, n) for gpu, n in sized],
    )
    nodes = max(len(hosts), len(run.nodes))
    yield _Part("CPU", run.cpus, nodes, [_Use(host.cpu_series, 1, 1) for host in hosts])
    yield _Part(
        "Host memory", run.host_mem_gib, nodes, [_Use(host.mem_series, 1, 1) for host in hosts]
    )


class _Line:
    def __init__(self, uncollected_steps: int) -> None:
        self._uncollected_steps = uncollected_steps
        self._allocated: Series = [0.0] * SERIES_STEPS
        self._used = [0.0] * SERIES_STEPS
        self._held = [0.0] * SERIES_STEPS
        self._measured = [0.0] * SERIES_STEPS

    @property
    def _measured_shares(self) -> list[float]:
        return [held and own / held for own, held in zip(self._measured, self._held, strict=True)]

    @property
    def is_measured(self) -> bool:
        return max(self._measured_shares) >= _LEAST_MEASURED

    def add(self, part: _Part, presence: dict[int, float]) -> None:
        for step, present in presence.items():
            before = self._allocated[step]
            known = before is not None and part.allocated is not None
            self._allocated[step] = (
                (before or 0) + (part.allocated or 0) * present if known else None
            )
            self._held[step] += part.size * present
            for series, factor, size in part.uses:
                if series and (value := series[step]) is not None:
                    self._used[step] += value * factor * present
                    self._measured[step] += size * present

    def row(self, resource: str, span: Window) -> Row:
        shares = self._measured_shares
        # A sum over only the measured devices would show the others as idle.
        used = [
            round(value / share, 4) if share >= _LEAST_MEASURED else None
            for value, share in zip(self._used, shares, strict=True)
        ]
        allocated = _scaled(self._allocated, 1)
        first = allocated[: self._uncollected_steps]
        allocated[: len(first)] = [value or None for value in first]
        measured = [value for value in used if value is not None]
        peak = max(filter(None, allocated), default=None)
        scale = 100 / (peak or max(measured) or 1)
        return {
            "resource": resource,
            "unit": _UNITS[resource],
            "allocated_peak": peak,
            "used_mean": sum(measured) / len(measured),
            "used_pct_series": _scaled(used, scale),
            "allocated_pct_series": _scaled(allocated, scale) if len(set(allocated)) > 1 else None,
            "used_series": used,
            "allocated_series": allocated,
            "measured_pct_series": [round(100 * share, 1) for share in shares],
            "from": span.start,
            "until": span.end,
        }


def _scaled(series: Series, factor: float) -> Series:
    return [None if value is None else round(value * factor, 4) for value in series]
