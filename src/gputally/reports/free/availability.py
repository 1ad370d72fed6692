"""Puts each GPU in exactly one class: allocated, unavailable, stranded or free, in that order."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from msgspec import Struct

from gputally.model.amounts import sum_if_known
from gputally.model.fleet import Node, Pool, Reservation, Snapshot, Stock
from gputally.model.runs import Grant, Phase, Run, Sharing
from gputally.model.units import whole_if_exact

CLASSES = ("allocated", "free", "stranded", "unavailable")
_PARTS_OF_A_UNIT = (Sharing.SHARD, Sharing.MPS, Sharing.FRACTION, Sharing.VGPU)


class Unusable(Struct, gc=False):
    """Units of a stock that the scheduler would hand out, and should not."""

    stray: int = 0  # In use, and not allocated.
    faulty: int = 0
    faults: tuple[str, ...] = ()


Unusables = Mapping[tuple[str | None, str, str | None], Unusable]  # By cluster, node and model.
_SOUND = Unusable()


class HeldGpus(Struct, gc=False):
    run: Run | None  # None for GPUs that are allocated to nobody whom we can see.
    gpus: float | None
    shares: int | None = None
    indexes: tuple[int, ...] = ()


class Standing(Struct, gc=False):
    """One kind of GPU on one node. The counts are all None where its use is not known."""

    node: Node
    stock: Stock
    allocated: int | None = None
    free: int | None = None
    stranded: int | None = None
    unavailable: int | None = None
    reason: str | None = None  # Why the GPUs that nobody holds are not simply free.
    reservation: Reservation | None = None  # They are free only through this.
    # Where that reservation is of a part of the node: how many of `free` are in it.
    free_in_reservation: int | None = None
    cpus_left: float | None = None  # Outside any reservation of a part.
    faulty: int = 0  # The part of `unavailable` that only a fault makes so.


class Availability:
    def __init__(self, snapshot: Snapshot, unusable: Unusables | None = None) -> None:
        self.snapshot = snapshot
        self._unusable = unusable or {}
        self.pools = {pool.name: pool for pool in snapshot.pools}
        self._reservations: dict[str, list[Reservation]] = defaultdict(list)
        for reservation in snapshot.reservations:
            for name in reservation.nodes:
                self._reservations[name].append(reservation)
        self._grants: dict[str, list[tuple[Run, Grant]]] = defaultdict(list)
        for run in snapshot.runs or ():
            for grant in run.grants if run.phase is Phase.HOLDING else ():
                for node in (grant.node,) if grant.node else run.nodes:
                    self._grants[node].append((run, grant))

    def pools_of(self, node: Node, among: Collection[str] = ()) -> list[Pool]:
        names = (name for name in node.pools if not among or name in among)
        return [self.pools.get(name) or Pool(name=name) for name in names]

    def reservations_of(self, node: Node) -> Sequence[Reservation]:
        return self._reservations.get(node.name, ())

    def expiring_on(self, node: Node) -> list[Run]:
        """The runs there that have a time limit, the first to reach it first."""
        return self._expiring.get(node.name, [])

    def waiting_in(self, pools: Collection[str]) -> list[Run]:
        """Those that wait for any of the pools, or name none. Without pools: all."""
        names = (None, *pools) if pools else self._waiting
        return [run for name in names for run in self._waiting.get(name, ())]

    @cached_property
    def _waiting(self) -> dict[str | None, list[Run]]:
        by_pool: dict[str | None, list[Run]] = defaultdict(list)
        for run in self.snapshot.runs or ():
            for name in (run.pools or (None,)) if run.phase is Phase.WAITING else ():
                by_pool[name].append(run)
        return by_pool

    @cached_property
    def _expiring(self) -> dict[str, list[Run]]:
        by_node: dict[str, list[Run]] = defaultdict(list)
        limited = (run for run in self.snapshot.runs or () if run.expires_at)
        for run in sorted(limited, key=lambda run: run.expires_at or 0):
            for name in run.nodes:
                by_node[name].append(run)
        return by_node

    def standing(self, node: Node, stock: Stock, among: Collection[str] = ()) -> Standing:
        """As seen through the pools in `among`, or through all of the node's."""
        closed, reservation = self._closed_reason(node, among)
        if stock.allocated is None:
            unknown = "its use is not known" if stock.consumable else "its use is never counted"
            unknown = "; ".join([unknown, *_withdrawals(stock, stock.withdrawn)])
            return Standing(node, stock, reason=closed or unknown, cpus_left=node.cpus_left)
        spare = max(0, stock.total - stock.allocated)
        standing = Standing(node, stock, stock.total - spare, 0, 0, 0, closed)
        standing.cpus_left = node.cpus_left
        if closed:
            standing.unavailable = spare
            return standing
        withdrawn = min(stock.withdrawn, spare)
        own = self._unusable.get((self.snapshot.cluster, node.name, stock.model), _SOUND)
        # The cards that were withdrawn as unhealthy are taken to be among the faulty ones.
        faulty = max(0, min(own.faulty - stock.withdrawn + stock.cordoned, spare - withdrawn))
        stray = min(own.stray, spare - withdrawn - faulty)
        standing.faulty, standing.unavailable = faulty, withdrawn + faulty + stray
        reasons = _withdrawals(stock, withdrawn)
        reasons += [f"{faulty} with a critical fault ({', '.join(own.faults)})"] if faulty else []
        reasons += [f"{stray} in use, not allocated"] if stray else []
        left = self._set_parts_aside(standing, spare - standing.unavailable, reasons)
        standing.free = standing.free_in_reservation or 0
        if left and (lacking := _lacking(standing.cpus_left, node.mem_left_gib)):
            standing.stranded = left
            reasons.append(lacking)
        else:
            standing.free += left
            standing.reservation = reservation or standing.reservation
            reasons += [f"only in reservation {reservation.name}"] if reservation else []
        standing.reason = "; ".join(reasons) or None
        return standing

    def _set_parts_aside(self, standing: Standing, left: int, reasons: list[str]) -> int:
        """For the reservations of a part of the node. Returns how many GPUs are left outside."""
        for each in self.reservations_of(standing.node):
            if not (each.active and (part := each.parts.get(standing.node.name))):
                continue
            if standing.cpus_left is not None:
                standing.cpus_left -= part.cpus
            kept = min(left, part.gpus.get(standing.stock.resource, 0))
            left -= kept
            if kept and part.cpus and each.admits_viewer and not standing.reservation:
                standing.reservation, standing.free_in_reservation = each, kept
                reasons.append(f"{kept} only in reservation {each.name}")
            elif kept:
                standing.unavailable = (standing.unavailable or 0) + kept
                reasons.append(f"{kept} reserved: {each.name}")
        return left

    def holdings(self, node: Node, stock: Stock) -> list[HeldGpus] | None:
        """None where the jobs could not be listed."""
        if self.snapshot.runs is None:
            return [] if stock.allocated == 0 else None
        own = [
            (run, grant)
            for run, grant in self._grants.get(node.name, ())
            if grant.model in (stock.model, None) or len(node.stocks) == 1 == len(run.nodes)
        ]
        exact = len(node.stocks) == 1 or all(grant.model == stock.model for _, grant in own)
        holdings: dict[str, HeldGpus] = {}
        for run, grant in own:
            # A total over several nodes, or of no type, cannot be put on this row.
            gpus = grant.gpus if grant.node and (exact or grant.model) else None
            _add(holdings, HeldGpus(run, gpus, grant.shares, grant.indexes), run.id)
        listed = list(holdings.values())
        if stock.allocated and all(each.gpus is not None for each in listed):
            unexplained = stock.allocated - _units_taken(grant for _, grant in own)
            listed += [HeldGpus(None, unexplained)] if unexplained > 0 else []
        return listed

    def _closed_reason(
        self, node: Node, among: Collection[str]
    ) -> tuple[str | None, Reservation | None]:
        if node.closed_reason:
            return node.closed_reason, None
        down = [pool.down_reason for pool in self.pools_of(node, among)]
        if down and all(down):
            return "; ".join(filter(None, down)), None
        if node.kept_for and node.kept_for != self.snapshot.viewer:
            return f"kept for {node.kept_for}", None
        active = [each for each in self.reservations_of(node) if each.active]
        whole = [each for each in active if node.name not in each.parts]
        if others := [each.name for each in whole if not each.admits_viewer]:
            return f"reserved: {', '.join(others)}", None
        if whole:
            return None, whole[0]
        return "reserved" if node.reserved and not active else None, None


def _withdrawals(stock: Stock, count: int) -> list[str]:
    cordoned = min(stock.cordoned, count)
    counts = {"withdrawn as unhealthy": count - cordoned, "cordoned": cordoned}
    return [f"{number} {why}" for why, number in counts.items() if number]


def _lacking(cpus_left: float | None, mem_left_gib: float | None) -> str | None:
    gone = [
        name
        for name, left in (("CPU", cpus_left), ("memory", mem_left_gib))
        if left is not None and left <= 0
    ]
    return f"no {' or '.join(gone)} left" if gone else None


def gpu_sum(amounts: Iterable[float | None]) -> float | None:
    total = sum_if_known(amounts)
    return None if total is None else whole_if_exact(total)


def _add(holdings: dict[str, HeldGpus], more: HeldGpus, run_id: str) -> None:
    known = holdings.setdefault(run_id, more)
    if known is not more:
        known.gpus = gpu_sum([known.gpus, more.gpus])
        known.shares = (known.shares or 0) + (more.shares or 0) or None
        known.indexes += more.indexes


def _units_taken(grants: Iterable[Grant]) -> int:
    """At most this many: parts of cards that are not named may each be on a card of their own."""
    whole = 0
    named: set[int | str] = set()
    for grant in grants:
        cards = grant.uuids or grant.indexes or ([grant.device] if grant.device else [])
        if cards and grant.sharing in _PARTS_OF_A_UNIT and (grant.gpus or 0) < len(cards):
            named.update(cards)
        else:
            whole += max(grant.devices or 0, math.ceil(grant.gpus or 0))
    return whole + len(named)


def tally(standings: Collection[Standing]) -> dict[str, int | None]:
    """`total` is the sum of the classes and `unknown`. A class is None if no GPU's is known."""
    known = [each for each in standings if each.allocated is not None]
    total = sum(each.stock.total for each in standings)
    counts: dict[str, int | None] = {"total": total}
    for name in CLASSES:
        counts[name] = sum(getattr(each, name) for each in known) if known or not total else None
    counts["unknown"] = total - sum(each.stock.total for each in known)
    return counts
