"""The cheapest thing on offer that would do for a workload."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from gputally.model.advice import AdviceSettings, Offer
from gputally.model.cards import Hardware
from gputally.model.fleet import Node, Pool
from gputally.model.purpose import Purpose
from gputally.model.runs import Sharing
from gputally.model.student import t_quantile
from gputally.reports.rightsize.needs import Need
from gputally.reports.rightsize.offers import Market
from gputally.reports.rightsize.predictor import (
    FITTED,
    UNCHANGED,
    Activity,
    Slowdown,
    predict,
    shortfall_of,
    with_neighbours,
)

# What a workload pays for an hour of a whole card: its model, its pool and its catalogue entry.
Pricing = Callable[[Need, str | None, str | None, Hardware | None], float | None]

FULL_CARD = (
    "its GPU memory is nearly full, as it is when a framework reserves it, which proves no need "
    "and no fit"
)
UNKNOWN_MODEL = "its GPU model is not in the catalogue; name it under advice.cards in the config"
NOTHING_CHEAPER = "nothing cheaper here has the memory and the speed"

MOSTLY_IDLE = "it sits idle nearly all the time, so end it when it is not in use"
_OLDER_CARD = "That card has no BF16 or TF32: check that the program runs without them."
_FULL = 0.88  # vLLM takes 90% of the memory, and TensorFlow nearly all.
_THREE_QUARTERS = (0.74, 0.78)  # JAX.
_EXPONENT = FITTED.tflops_exponent
_IDLE_PCT, _BUSY_PCT = 2, 85
_WORTH_A_LARGER_CARD = 0.8
_SPARE_CORES = 2  # Only the mean is known, and data loading comes in bursts.
_SPARE_HOST_MEMORY = 1.25
_LIMIT_STEP_SECONDS = 900
_LOOSEST_RATIO = math.log(1.5)  # Run times that vary more than this are of different work.


class Recommendation(Struct, kw_only=True, gc=False):
    """Counts are for each node. None leaves a thing as it is."""

    offer: Offer | None = None
    gpus: int | None = None
    pool: str | None = None
    cpus: int | None = None
    cpus_per_gpu: int | None = None  # The same, where that is how they are asked for.
    host_mem_gib: int | None = None
    limit_seconds: float | None = None
    slowdown: Slowdown = UNCHANGED
    cards: float  # That a run would hold.
    saved_per_hour: float | None = 0  # Money, for each hour that a run takes now.
    why_kept: str | None = None  # Why it stays on its kind of GPU.
    caveat: str | None = None
    for_speed: bool = False  # It is advised to finish sooner, not to save.

    @property
    def changes(self) -> bool:
        return bool(self.offer or self.gpus is not None or self.cpus or self.host_mem_gib)


class _Target(NamedTuple):
    """A kind of GPU to move to, as seen from one kind of hardware."""

    in_pools: list[Offer]
    mem_gib: float
    whole: bool
    no_smaller: bool
    same_platform: bool


def activity_of(need: Need) -> Activity:
    return Activity(
        need.util_pct, need.power_watts, need.mem_util_pct, need.purpose == Purpose.SERVING
    )


def may_reserve_memory(fullness: float | None) -> bool:
    share = fullness or 0
    return share >= _FULL or _THREE_QUARTERS[0] <= share <= _THREE_QUARTERS[1]


def hardware_now(need: Need, market: Market) -> Hardware | None:
    own_size = need.mem_total_gib if need.sharing == Sharing.NONE else None
    return market.hardware(need.model, need.pool, own_size and round(own_size))


class Chooser:
    def __init__(self, market: Market, settings: AdviceSettings, pricing: Pricing) -> None:
        self._market = market
        self._settings = settings
        self._pricing = pricing
        self._targets = cache(self._targets_from)

    def choose(self, need: Need, siblings: Sequence[Need], now: Hardware | None) -> Recommendation:
        """`need` has no doubt. `siblings` are the workload's shapes, this one among them."""
        cards, gpus = need.cards or 0, need.gpus or 0
        choice = Recommendation(cards=cards)
        price = self._pricing(need, need.model, need.pool, now)
        per_node = math.ceil(gpus / need.nodes)
        if need.working == 0:
            choice.gpus = choice.cards = per_node = 0
        elif need.working < per_node and need.sharing in (Sharing.NONE, Sharing.MIG):
            choice.gpus = per_node = int(need.working)
            choice.cards = cards * per_node * need.nodes / gpus
        trim_host(need, choice, per_node)
        choice.saved_per_hour = None if price is None else price * (cards - choice.cards)
        if choice.gpus == 0:
            choice.pool = self._pool_without_gpus(need, choice)
            return choice
        full = may_reserve_memory(need.fullness)
        usual = MOSTLY_IDLE if need.util_pct < _IDLE_PCT else NOTHING_CHEAPER
        choice.why_kept = FULL_CARD if full else usual if now else UNKNOWN_MODEL
        if now:
            self._move(need, siblings, choice, now, per_node, price)
        return choice

    def _move(
        self,
        need: Need,
        siblings: Sequence[Need],
        choice: Recommendation,
        now: Hardware,
        per_node: int,
        price: float | None,
    ) -> None:
        count = per_node * need.nodes
        options: list[tuple[float, float, int, Offer, Slowdown, float | None]] = []
        for offer, slowdown in self._that_would_do(need, siblings, choice, now, per_node):
            theirs = self._pricing(need, offer.model, offer.pool_name, offer.hardware)
            # Without prices, a card counts as dearer by as much as it is faster.
            dearness = (
                theirs / price
                if price and theirs is not None
                else shortfall_of(Hardware(offer.hardware.card), Hardware(now.card), _EXPONENT) or 1
            )
            cost = dearness * count * offer.cards * slowdown.likely / choice.cards
            options.append((cost, slowdown.likely, len(options), offer, slowdown, theirs))
        cheaper = [each for each in options if is_worth_it(each[0], each[4], self._settings)]
        busy = need.util_pct >= _BUSY_PCT
        faster = [each for each in options if busy and each[1] <= _WORTH_A_LARGER_CARD]
        best = min(cheaper or faster, default=None)
        if best is None:
            return
        *_, offer, slowdown, theirs = best
        choice.offer, choice.gpus, choice.slowdown = offer, per_node, slowdown
        choice.cards, choice.why_kept, choice.for_speed = count * offer.cards, None, not cheaper
        choice.pool = offer.pool_name
        choice.limit_seconds = _new_limit(need, slowdown, offer.pool)
        older = now.card.has_bf16 and not offer.hardware.card.has_bf16 and not slowdown.is_measured
        choice.caveat = _OLDER_CARD if older else _plateau(need, now)
        choice.saved_per_hour = None
        if price is not None and theirs is not None:
            after = theirs * choice.cards * slowdown.likely
            choice.saved_per_hour = price * (need.cards or 0) - after

    def _that_would_do(
        self,
        need: Need,
        siblings: Sequence[Need],
        choice: Recommendation,
        now: Hardware,
        per_node: int,
    ) -> Iterator[tuple[Offer, Slowdown]]:
        activity, full = activity_of(need), may_reserve_memory(need.fullness)
        wanted_gib = self._settings.with_headroom(need.mem_peak_gib)
        one_gpu = per_node * need.nodes == 1
        for in_pools, gib, whole, no_smaller, same_platform in self._targets(now):
            kind = in_pools[0]
            fits = (not full and wanted_gib <= gib) or (no_smaller and need.mem_peak_gib <= gib)
            if not fits or not (need.util_pct >= _IDLE_PCT if whole else one_gpu):
                continue
            slowdown = measured_ratio(need, siblings, kind)
            if slowdown is None and same_platform:
                slowdown = predicted(activity, now, kind)
            if slowdown is None or slowdown.likely > (1 if full else self._settings.max_slowdown):
                continue
            seconds = need.longest_seconds * max(1, slowdown.high)
            roomy = [
                offer
                for offer in in_pools
                if offer.is_on_nodes(need.nodes, per_node)
                and _has_room(offer.pool, offer.node, need, choice, seconds)
            ]
            if roomy:
                own = (offer for offer in roomy if offer.pool_name == need.pool)
                yield next(own, roomy[0]), slowdown

    def _targets_from(self, now: Hardware) -> list[_Target]:
        targets = []
        for in_pools in self._market.kinds:
            kind, card = in_pools[0], in_pools[0].hardware.card
            whole = kind.sharing is Sharing.NONE
            if kind.hardware != now or kind.sharers > 1:
                no_smaller = whole and card.mem_gb >= now.card.mem_gb
                same_platform = card.platform == now.card.platform
                targets.append(_Target(in_pools, kind.mem_gib, whole, no_smaller, same_platform))
        return targets

    def _pool_without_gpus(self, need: Need, choice: Recommendation) -> str | None:
        seconds = need.limit_seconds or need.longest_seconds
        places = self._market.nodes_without_gpus
        return next(
            (pool.name for pool, node in places if _has_room(pool, node, need, choice, seconds)),
            None,
        )


def is_worth_it(cost_ratio: float, slowdown: Slowdown, settings: AdviceSettings) -> bool:
    """It saves enough, and even at the slow end of the interval it costs no more than now."""
    saves = cost_ratio <= 1 - settings.min_saving_pct / 100
    return saves and cost_ratio * slowdown.high / slowdown.likely <= 1


def predicted(activity: Activity, now: Hardware, offer: Offer) -> Slowdown | None:
    alone = UNCHANGED if offer.hardware == now else predict(activity, now, offer.hardware)
    if alone is None or offer.sharers == 1:
        return alone
    return with_neighbours(alone, activity.util_pct, offer.sharers)


def measured_ratio(need: Need, siblings: Sequence[Need], offer: Offer) -> Slowdown | None:
    """From the workload's own finished runs on both: the ratio of geometric means."""
    if need.finished < 2 or len(siblings) < 2 or offer.sharers > 1:
        return None
    kind = (offer.model, None if offer.model else offer.pool_name, offer.sharing)
    for other in siblings:
        there = (other.model, other.untyped_pool, other.sharing) == kind
        if there and other.finished >= 2 and (other.gpus, other.nodes) == (need.gpus, need.nodes):
            freedom = need.finished + other.finished - 2
            squares = sum((each.finished - 1) * (each.log_variance or 0) for each in (need, other))
            error = math.sqrt(squares / freedom * (1 / need.finished + 1 / other.finished))
            spread = t_quantile(0.9, freedom) * error
            if spread <= _LOOSEST_RATIO:
                ratio = math.exp((other.log_seconds or 0) - (need.log_seconds or 0))
                basis = f"measured: {other.finished} runs there, {need.finished} here"
                return Slowdown(ratio, ratio / math.exp(spread), ratio * math.exp(spread), basis)
    return None


def trim_host(need: Need, choice: Recommendation, gpus_per_node: int) -> None:
    """Only where at least half would go: a near miss is not worth a failed job."""
    if need.cpus and need.cpus_used:
        cores = max(2, math.ceil(_SPARE_CORES * need.cpus_used))
        # A job on several GPUs is told its cores for each, and cannot ask for part of one.
        shares = max(1, gpus_per_node) if need.container is None else 1
        each = math.ceil(cores / shares)
        if each * shares <= need.cpus / need.nodes / 2:
            choice.cpus, choice.cpus_per_gpu = each * shares, each if shares > 1 else None
    if need.host_mem_gib and need.host_mem_peak_gib:
        gib = max(2, math.ceil(_SPARE_HOST_MEMORY * need.host_mem_peak_gib))
        choice.host_mem_gib = gib if gib <= need.host_mem_gib / need.nodes / 2 else None


def _has_room(
    pool: Pool | None, node: Node | None, need: Need, choice: Recommendation, seconds: float
) -> bool:
    if pool and pool.max_seconds and seconds > pool.max_seconds:
        return False
    cpus = choice.cpus or (need.cpus or 0) / need.nodes
    gib = choice.host_mem_gib or (need.host_mem_gib or 0) / need.nodes
    return node is None or (cpus <= (node.cpus or cpus) and gib <= (node.mem_gib or gib))


def _new_limit(need: Need, slowdown: Slowdown, pool: Pool | None) -> float | None:
    """Long enough for the slow end of the interval, as far as the pool allows."""
    if need.limit_seconds is None:
        return None
    steps = math.ceil(need.limit_seconds * max(1, slowdown.high) / _LIMIT_STEP_SECONDS)
    return min(steps * _LIMIT_STEP_SECONDS, (pool and pool.max_seconds) or math.inf)


def _plateau(need: Need, now: Hardware) -> str | None:
    slices = now.profile.slices if now.profile else 1
    if slices > 1 and abs((need.util_peak_pct or need.util_pct) - 100 / slices) <= 2:
        return (
            f"Its activity levels off at 1/{slices}, which can be a ceiling: check that the "
            "compute instance covers the whole GPU instance before moving it."
        )
    return None
