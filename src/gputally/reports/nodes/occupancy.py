"""Each node's capacity, what is requested of it and what is used, in physical cards."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import polars as pl
from msgspec import Struct

from gputally.model.amounts import times, total
from gputally.model.facts import mean
from gputally.model.fleet import Node, Stock
from gputally.model.report import Row
from gputally.model.runs import Grant, Run
from gputally.model.window import Window
from gputally.reports.workloads.hours import HOUR_NAMES, summed_hours

Place = tuple[str | None, str]  # Cluster and node.
PLACE = ("cluster", "node")
_CAPACITY = ("gpus", "mem_total_gib")
_REQUESTED = ("requested", "mem_requested_gib")
_USED = ("used", "unattributed", "mem_used_gib")
AMOUNTS = (*_CAPACITY, *_REQUESTED, *_USED, "measured", *HOUR_NAMES)
# A card's samples and its runs' part ways at each start and end. Up to this share, that is all.
_EDGE_SHARE = 0.02


class Stretch(Struct, gc=False):
    """A node over a time in which it did not change."""

    cluster: str | None
    node: Node
    weight: float = 1  # Its share of the window; 0 if only its runs tell of it.

    @property
    def place(self) -> Place:
        return self.cluster, self.node.name

    @property
    def kind(self) -> object:
        """Equal for nodes that are alike."""
        return self.cluster, self.node.pools, *((s.model, s.total) for s in self.node.stocks)


def occupancy(
    stretches: Sequence[Stretch],
    requests: pl.DataFrame,
    devices: pl.DataFrame,
    hours: pl.DataFrame,
    window: Window | None,
) -> pl.DataFrame:
    """A row for each node: means over the window or, without one, the state now.

    `requests` has cards that are held on a node, and the memory that goes with them if known.
    """
    use = _use(devices, window)
    per_card = pl.col("mem_total_gib") / pl.col("gpus")
    frame = (
        _capacity(stretches, use)
        .pipe(_joined, use)
        .pipe(_joined, _requested(requests))
        .pipe(_joined, hours.group_by(PLACE).agg(pl.col("^.*_seconds$").sum(), *summed_hours()))
    )
    unrequested, unsized = pl.col("grants").is_null(), pl.col("unsized")
    frame = frame.with_columns(
        pl.col(*HOUR_NAMES[:4], "held_seconds", "unused_seconds").fill_null(0),
        requested=pl.when(unrequested).then(0).otherwise("requested"),
        mem_requested_gib=pl.when(unrequested)
        .then(0)
        .otherwise(
            pl.col("sized_gib") + pl.when(unsized == 0).then(0).otherwise(unsized * per_card)
        ),
        # Nothing is assumed of a card that sent no reading, or of the time before a node came.
        mem_used_gib=pl.col("mem_used_gib") * pl.col("presence").replace(0, None),
        measured=pl.col("measured").fill_null(0),
        unattributed=pl.lit(None, pl.Float64),
    )
    frame = frame.with_columns(_with_runs_use(window)) if window else frame
    return frame.with_columns(pl.col(AMOUNTS).cast(pl.Float64).round(9))


def together() -> list[pl.Expr]:
    """Over nodes. Use is summed over those that were measured; `measured` says how much that is."""
    # A node of which only its runs tell must not blank the capacity of the others.
    listed = (pl.col(name).filter(pl.col("presence") > 0) for name in _CAPACITY)
    whole = (*listed, *map(pl.col, (*_REQUESTED, "measured")))
    return [
        *(pl.when(each.null_count() == 0).then(each.sum().round(9)) for each in whole),
        *(pl.when(pl.col(n).count() > 0).then(pl.col(n).sum().round(9)) for n in _USED),
        *summed_hours(),
    ]


def requests_now(stretches: Sequence[Stretch], runs: Iterable[Run]) -> pl.DataFrame:
    """The nodes' own counts add the jobs that the viewer cannot see."""
    grants: defaultdict[Place, list[Grant]] = defaultdict(list)
    for run in runs:
        # A pod that cannot be read is a problem of its own, and does not blank its node.
        for grant in run.grants:
            if grant.node and grant.gpus is not None:
                grants[run.cluster, grant.node].append(grant)
    rows = []
    for each in stretches:
        own = grants[each.place]
        rows += [(*each.place, grant.cards, grant.mem_gib) for grant in own]
        for stock in each.node.stocks:
            if (hidden := _hidden_units(stock, each.node, own)) != 0:
                amounts = times(hidden, stock.cards_each), times(hidden, stock.mem_gib)
                rows.append((*each.place, *amounts))
    return _frame(rows, "cards", "mem_gib")


def requests_in(window: Window, hours: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    cards = pl.col("held_seconds") / window.seconds
    sizes = runs.select("run", per_card=pl.col("mem_asked_gib") / pl.col("cards"))
    held = hours.select("run", *PLACE, cards=cards).join(sizes.unique("run"), "run", "left")
    return held.select(*PLACE, "cards", mem_gib=pl.col("cards") * pl.col("per_card").fill_nan(None))


def _with_runs_use(window: Window) -> list[pl.Expr]:
    """`used` is the runs', as in `workloads`, plus what the cards did beyond that."""
    measured = (pl.col("held_seconds") - pl.col("unmeasured_seconds")) / window.seconds
    of_runs = pl.when(measured > 1e-9).then(pl.col("used_seconds") / window.seconds)
    beyond = pl.col("used") - of_runs.fill_null(0)
    rest = pl.when(beyond > _EDGE_SHARE * of_runs.fill_null(0)).then(beyond).otherwise(0)
    known = pl.col("used").is_not_null() | of_runs.is_not_null()
    return [
        pl.when(known).then(of_runs.fill_null(0) + rest).alias("used"),
        pl.when(known).then(rest).alias("unattributed"),
        pl.max_horizontal("measured", measured).alias("measured"),
    ]


def _use(devices: pl.DataFrame, window: Window | None) -> pl.DataFrame:
    """Each node's own readings, whoever held its cards."""
    cards, seconds = pl.col("cards"), pl.col("busy_pct_seconds")
    # A gap may be a time when the node did not exist, so it is not filled with the mean.
    measured = pl.when(seconds > 0).then(
        cards * (seconds / window.seconds).clip(None, 1) if window else cards
    )
    filled = pl.col("mem_used_gib_seconds")
    # A card that was replaced, or partitioned anew, is several devices one after the other.
    slot = (*PLACE, pl.coalesce(pl.col("index").cast(pl.String), "uuid"))
    slot_seconds = pl.max_horizontal(filled.max().over(slot), (cards * filled).sum().over(slot))
    sizes = mean("mem_total_gib")
    return (
        devices.with_columns(
            measured=measured,
            used=measured * mean("busy_pct") / 100,
            mem_used_gib=pl.when(filled > 0).then(pl.col("mem_used_gib_sum") / slot_seconds)
            if window
            else mean("mem_used_gib"),
        )
        .group_by(PLACE)
        .agg(
            pl.col("measured").sum(),
            *(
                pl.when(pl.col(n).count() > 0).then(pl.col(n).sum())
                for n in ("used", "mem_used_gib")
            ),
            seen_cards=pl.when(cards.null_count() == 0).then(cards.sum().round(9)),
            seen_gib=pl.when(sizes.null_count() == 0).then(sizes.sum()),
        )
    )


def _requested(requests: pl.DataFrame) -> pl.DataFrame:
    """`unsized`: the cards whose memory follows from the node's."""
    cards, unsized = pl.col("cards"), pl.col("cards").filter(pl.col("mem_gib").is_null())
    return requests.group_by(PLACE).agg(
        grants=pl.len(),
        requested=pl.when(cards.null_count() == 0).then(cards.sum()),
        sized_gib=pl.col("mem_gib").sum(),
        unsized=pl.when(unsized.null_count() == 0).then(unsized.sum()),
    )


def _capacity(stretches: Sequence[Stretch], use: pl.DataFrame) -> pl.DataFrame:
    seen = {(row["cluster"], row["node"]): row for row in use.iter_rows(named=True)}
    rows = [
        (*each.place, times(_cards(each.node), each.weight), times(gib, each.weight), each.weight)
        for each, gib in zip(stretches, _memory_gib(stretches, seen), strict=True)
    ]
    return (
        _frame(rows, *_CAPACITY, "presence")
        .group_by(PLACE, maintain_order=True)
        .agg(
            *(pl.when(pl.col(n).null_count() == 0).then(pl.col(n).sum()) for n in _CAPACITY),
            pl.col("presence").sum(),
        )
    )


def _memory_gib(stretches: Sequence[Stretch], seen: Mapping[Place, Row]) -> list[float | None]:
    """From the scheduler, else from the cards, else from the like nodes if they all agree."""

    def own_gib(each: Stretch) -> float | None:
        node, cards = each.node, seen.get(each.place)
        told = node.gpu_mem_gib or total(times(s.total, s.mem_gib) for s in node.stocks)
        whole = cards and cards["seen_cards"] == _cards(node)
        return cards["seen_gib"] if told is None and cards and whole else told

    sizes = list(map(own_gib, stretches))
    alike: defaultdict[object, set[float]] = defaultdict(set)
    for each, gib in zip(stretches, sizes, strict=True):
        if gib and all(stock.model for stock in each.node.stocks):
            alike[each.kind].add(round(gib, 1))
    usual = {key: min(found) for key, found in alike.items() if len(found) == 1}
    return [gib or usual.get(each.kind) for each, gib in zip(stretches, sizes, strict=True)]


def _cards(node: Node) -> float | None:
    cards = (times(each.total, each.cards_each) for each in node.stocks)
    return node.cards or total(cards) if node.stocks else None


def _hidden_units(stock: Stock, node: Node, grants: Sequence[Grant]) -> float | None:
    """Allocated, but to no run that is listed on this node."""
    if stock.allocated is None:
        return None
    own = [grant for grant in grants if grant.model == stock.model or len(node.stocks) == 1]
    if any(grant.shares or grant.devices or (grant.gpus or 0) % 1 for grant in own):
        return 0  # The rest of a shared card is nobody's.
    return max(0, stock.allocated - sum(grant.gpus or 0 for grant in own))


def _frame(rows: Sequence[tuple[object, ...]], *amounts: str) -> pl.DataFrame:
    schema = dict.fromkeys(PLACE, pl.String) | dict.fromkeys(amounts, pl.Float64)
    return pl.DataFrame(rows, schema, orient="row")


def _joined(nodes: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    return nodes.join(other, PLACE, "left", nulls_equal=True, maintain_order="left")
