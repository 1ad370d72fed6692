"""The whole way from readings and runs to one cluster's fact tables."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby, repeat

import polars as pl
from msgspec import Struct
from msgspec.structs import astuple, replace

from gputally.model.allocations import Allocation
from gputally.model.facts import DEVICE_READINGS, OWN_READINGS
from gputally.model.hangs import Hang
from gputally.model.readings import HOST, Device, Holder, Reading
from gputally.model.remarks import Remarks
from gputally.model.runs import Run
from gputally.model.shifts import note_shifts
from gputally.model.telemetry import Chunk, Query
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.usage import FINER
from gputally.model.window import Window, joined, without
from gputally.pipeline import attribution, shifts
from gputally.pipeline.buckets import cut_buckets
from gputally.pipeline.cluster_input import ClusterInput
from gputally.pipeline.hangs import slots, spins
from gputally.pipeline.hangs.episodes import could_hang, find_hangs
from gputally.pipeline.hourly_usage import DeviceSums, RunSums
from gputally.pipeline.ledger.entries import Ledger
from gputally.pipeline.ledger.held import HeldHours
from gputally.pipeline.ledger.parts import NodeModels

# A bucket can reach into the window from before it, and a run's first reaches back to its start.
MARGIN_SECONDS = 600
_WORTH_A_GAP_SECONDS = 1800  # Reading through a shorter pause is cheaper than starting again.
_EVIDENCE_REACH_SECONDS = 14 * SECONDS_PER_DAY

Read = Callable[[Query, Sequence[Window] | None], Iterable[Chunk]]


class Wanted(Struct, frozen=True, kw_only=True):
    """Which tables to make. Holdings are always made."""

    usage: bool = False
    finer: bool = False  # With usage.
    hosts: bool = False
    hours: bool = False
    devices: bool = False
    ledger: bool = False
    spins: bool = False  # Which runs may have hung.
    hangs: bool = False  # Only for those: it reads much, and keeps every five minutes.
    series_window: Window | None = None

    def includes(self, other: "Wanted") -> bool:
        return all(
            not theirs or ours == theirs
            for ours, theirs in zip(astuple(self), astuple(other), strict=True)
        )

    @property
    def readings(self) -> frozenset[Reading]:
        return frozenset(
            chain(
                (Reading.HELD, Reading.BUSY_PCT),
                OWN_READINGS if self.usage else (),
                FINER if self.finer else (),
                HOST if self.hosts else (),
                DEVICE_READINGS if self.devices else (),
                (Reading.POWER_WATTS,) if self.ledger else (),
                spins.READINGS if self.spins else (),
                slots.READINGS if self.hangs else (),
            )
        )


class ClusterFacts:
    """Its tables have a row for each period between two edges. `compute` fills them."""

    def __init__(self, inputs: ClusterInput, edges: Sequence[float], wanted: Wanted) -> None:
        self.inputs, self.edges, self.wanted = inputs, edges, wanted
        self.attribution = inputs.attribution
        self._numbers = {each: number for number, each in inputs.allocations.items()}
        self._node_models = NodeModels(inputs.cluster, inputs.capacity)
        counted = self._numbers if wanted.hours or wanted.ledger else ()
        self._whole = {stretch: whole for whole in counted for stretch in whole.stretches()}
        self._parts = self._node_models.parts(self._whole)
        by_run = groupby(self._parts, lambda part: self._whole[part.allocation])
        self._parts_of = {whole: list(parts) for whole, parts in by_run}
        self.has_readings = False
        self.clear()

    def clear(self) -> None:
        """Forgets the sums, and keeps the evidence."""
        inputs, edges = self.inputs, self.edges
        # A scrape made just now still counts.
        reach = [*edges[:-1], edges[-1] + 0.001] if edges[-1] >= inputs.now else edges
        self.runs = RunSums(self._numbers, reach, self.wanted.series_window)
        self.devices = DeviceSums(reach, lambda device: inputs.node_names.find(device.node))
        self._spins, self._slots = spins.Spins(), slots.Slots()
        self.ledger = (
            Ledger(inputs, self._node_models, self._parts, edges) if self.wanted.ledger else None
        )
        self._held = HeldHours(self._parts_of, edges, self.ledger.queue if self.ledger else None)

    def add(self, chunk: Chunk) -> None:
        wanted, holdings = self.wanted, self.attribution.during(chunk.window)
        if chunk.spans.is_empty():
            return
        self.has_readings = True
        chunk = self.inputs.shifts.without_doubtful(chunk, holdings)
        if wanted.usage:
            self.runs.add_gpus(chunk, holdings)
        if wanted.hosts:
            present = self.attribution.present(chunk.window)
            self.runs.add_hosts(chunk, present, self.attribution.node_of)
        if wanted.hangs:
            self._slots.add(chunk, holdings)
        if not (wanted.hours or wanted.devices or wanted.ledger or wanted.spins):
            return
        self._see(chunk.devices)
        # Hours always come from buckets, so that they are the same live and from a store.
        if not chunk.bucketed:
            needed = replace(wanted, usage=False, finer=False, hosts=False).readings
            chunk = cut_buckets(_only(chunk, needed - {Reading.HELD}), holdings)
        if wanted.spins:
            self._spins.add(chunk)
        if wanted.devices:
            self.devices.add(chunk)
        if shares := self._held.shares(holdings):
            self._held.add(self._held.use.busy(chunk, shares))
        if self.ledger:
            held, idle = self._held.use.power(chunk, shares, self.ledger.curve_of)
            self._held.add(held)
            self.ledger.add_idle_power(idle)

    def name_the_rest(self, known: Callable[[set[str]], Iterable[Device]]) -> None:
        """For untyped GPUs on nodes without readings: `known` gives devices from other times."""
        priced = self.wanted.hours or self.wanted.ledger
        if priced and (unseen := self._node_models.unseen(self._parts)):
            find = self.inputs.node_names.find
            self._see(each for each in known(unseen) if find(each.node) in unseen)

    def _see(self, devices: Iterable[Device]) -> None:
        for device in devices:
            self._node_models.see(self.inputs.node_names.find(device.node), device)

    def spinning(self) -> list[Run]:
        """The runs that may have hung."""
        stretches = self._spins.stretches(self.inputs.now)
        held = (each for own in self._numbers if stretches for each in self.attribution.of(own))
        found = dict.fromkeys(each.allocation for each in spins.on_spinning_cards(held, stretches))
        return [each.run for each in found if could_hang(each.run)]

    def hangs(self, known: Sequence[Hang] = (), since: float = 0) -> list[Hang]:
        return find_hangs(self._numbers, self.attribution.of, self._slots, known, since)

    @cached_property
    def held(self) -> pl.DataFrame:
        return self._held.finish(self.attribution.of, self.inputs.now)

    def hours(self) -> pl.DataFrame:
        """By `period`, `run` and `node`, and by what prices depend on."""
        keys = map(self._node_models.key_of, self._parts)
        parts = pl.DataFrame(
            [
                (self._numbers[self._whole[part.allocation]], key.pool, key.model, key.spot)
                for part, key in zip(self._parts, keys, strict=True)
            ],
            {"run": pl.Int64, "pool": str, "model": str, "spot": bool},
            orient="row",
        )
        amounts = pl.col("held", "used", "unused", "borrowed").name.suffix("_seconds")
        rows = self.held.select("period", "node", amounts, unsampled_seconds="unsampled")
        return rows.hstack(parts[self.held["part"]])


def compute(
    clusters: Sequence[ClusterFacts],
    read: Read,
    query: Query,
    windows: Sequence[Window] | None,
    remarks: Remarks,
    own_parts: Callable[[Chunk], Sequence[Chunk]] | None = None,
) -> None:
    """`own_parts` gives each cluster its part of a chunk. No windows: all that can be read."""

    def parts(
        query: Query, windows: Sequence[Window] | None
    ) -> Iterator[list[tuple[ClusterFacts, Chunk]]]:
        for chunk in read(query, windows):
            yield list(
                zip(clusters, own_parts(chunk) if own_parts else repeat(chunk), strict=False)
            )

    # Evidence is gathered a chunk ahead of the sums, since a label can come a little late.
    waiting: list[tuple[ClusterFacts, Chunk]] = []
    for latest in chain(parts(query, windows), [[]]):
        for cluster, chunk in latest:
            cluster.attribution.observe(chunk)
            cluster.inputs.shifts.observe(chunk)
        _add(waiting)
        waiting = latest
    unsure = dict(each for cluster in clusters for each in _unsure(cluster, windows, query))
    if rest := joined(chain.from_iterable(unsure.values())):
        more = query_for([each.run for each in unsure], attribution.READINGS)
        with remarks.muted():  # Nobody asked about those times, so their gaps are no problem.
            for cluster, chunk in chain.from_iterable(parts(more, rest)):
                cluster.attribution.observe(chunk)
    shifted = _find_shifts(clusters, parts, windows, remarks)
    if shifted + sum(cluster.attribution.take_revised() for cluster in clusters):
        for cluster in clusters:
            cluster.clear()
        _add(chain.from_iterable(parts(query, windows)))


def _add(parts: Iterable[tuple[ClusterFacts, Chunk]]) -> None:
    for cluster, chunk in parts:
        cluster.add(chunk)


def _find_shifts(
    clusters: Sequence[ClusterFacts],
    parts: Callable[[Query, Sequence[Window]], Iterable[list[tuple[ClusterFacts, Chunk]]]],
    windows: Sequence[Window] | None,
    remarks: Remarks,
) -> bool:
    """Returns whether any was not known before."""
    looking = [each.inputs.shifts for each in clusters if each.inputs.shift_reach_seconds]
    seen = [Window(0, math.inf)] if windows is None else windows
    unread = dict(pair for each in looking for pair in each.unread(seen))
    answers = any(each.has_readings for each in clusters) or not remarks.problems
    if answers and (rest := joined(chain.from_iterable(unread.values()))):
        query = query_for([each.run for each in unread], shifts.READINGS)
        with remarks.muted():
            for cluster, chunk in chain.from_iterable(parts(query, rest)):
                cluster.inputs.shifts.observe(chunk)
    changed = [each.decide() for each in looking]
    note_shifts([shift for each in looking for shift in each.found.values()], remarks)
    return any(changed)


def _unsure(
    cluster: ClusterFacts, windows: Sequence[Window] | None, query: Query
) -> Iterator[tuple[Allocation, list[Window]]]:
    """Runs whose devices the rest of their lives may decide, with the times that are still unread.

    A sole tenant's cards are picked over its whole run, and a label may come only later.
    """
    inputs, edges = cluster.inputs, cluster.edges
    reach = Window(edges[0] - _EVIDENCE_REACH_SECONDS, edges[-1] + _EVIDENCE_REACH_SECONDS)
    seen = [reach] if windows is None else windows
    for each in inputs.allocations.values() if cluster.has_readings else ():
        evidence, life = cluster.attribution.evidence_of(each), Window(each.start, each.end)
        known = each in inputs.evidence  # Stored evidence covers the rest of its life.
        if any(holding.one_of_several and not holding.refuted for holding in evidence):
            unread = (
                joined(seen, life) if known and inputs.evidence[each] else joined([life], reach)
            )
            for window in seen if query.readings >= attribution.READINGS else ():
                unread = without(unread, window)
        elif not known and each.run.gpus != 0 and not cluster.attribution.of(each):
            unread = joined([Window(seen[-1].end, each.end)], reach) * (each.start < edges[-1])
        else:
            continue
        if unread:
            yield each, unread


def _only(chunk: Chunk, readings: frozenset[Reading]) -> Chunk:
    kept = pl.Series([each.reading in readings for each in chunk.series_keys], dtype=pl.Boolean)
    return replace(chunk, spans=chunk.spans.filter(kept.gather(chunk.spans["series_key"])))


def widened(window: Window) -> Window:
    """To whole buckets, so that a reading counts the same whichever window asks for it."""
    start, end = window.start - MARGIN_SECONDS, window.end + 2 * MARGIN_SECONDS
    return Window(max(0, start - start % MARGIN_SECONDS), end - end % MARGIN_SECONDS)


def covering(times: Iterable[Allocation | Window]) -> list[Window]:
    """The windows to read for them."""
    padded = joined(Window(each.start, each.end + _WORTH_A_GAP_SECONDS) for each in times)
    return [Window(each.start, each.end - _WORTH_A_GAP_SECONDS) for each in padded]


def query_for(runs: Sequence[Run], readings: frozenset[Reading]) -> Query:
    holders = set()
    for run in runs:
        namespace, slash, pod = run.id.partition("/")
        if slash:
            holders.add(Holder(namespace=namespace, pod=pod))
        else:
            holders |= {Holder(job=each) for each in (run.raw_id, run.id, run.sluid) if each}
    return Query(
        readings=readings if any(run.gpus != 0 for run in runs) else readings & set(HOST),
        nodes=tuple({node for run in runs for node in run.nodes}),
        holders=tuple(holders),
        uuids=tuple({uuid for run in runs for grant in run.grants for uuid in grant.uuids}),
    )
