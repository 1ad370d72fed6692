"""The partitions and node groups of `free`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from gputally.model.catalogue import names_match
from gputally.model.hostlist import natural_key
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.runs import Phase, Run
from gputally.model.units import whole_if_exact
from gputally.reports.free.availability import CLASSES, Availability, Standing, tally
from gputally.sources.schedulers import leading

BRIEF_ROWS = 14
COUNT_COLUMNS = [
    Column("total", Kind.COUNT),
    Column("allocated", Kind.COUNT, "Alloc", spare=2),
    Column("free", Kind.COUNT),
    Column("stranded", Kind.COUNT, spare=1),
    Column("unavailable", Kind.COUNT, "Unavail"),
]
_ALL_MODELS = "(all)"
_UNTYPED = "(untyped)"


def waiting_gpus(
    runs: Iterable[Run], counts: Callable[[str | None], bool] = lambda model: True
) -> tuple[float, float]:
    """The GPUs that waiting runs ask for, and those of runs that nothing else holds back."""
    pending = ready = 0.0
    for run in runs:
        if run.phase is Phase.WAITING:
            gpus = run.copies * sum(each.gpus or 0 for each in run.grants if counts(each.model))
            pending += gpus
            ready += 0 if run.held_back else gpus
    return whole_if_exact(pending), whole_if_exact(ready)


def pool_tables(
    clusters: list[tuple[Availability, list[Standing]]],
    total: Row,
    among: Collection[str],
    has_model: Callable[[str | None], bool],
) -> tuple[Table, Table]:
    """For people, each partition's sum and then its models; for programs, the models alone."""
    groups = [
        rows
        for availability, standings in clusters
        for rows in _cluster_rows(availability, standings, among, has_model)
    ]
    noun = leading({availability.snapshot.system for availability, _ in clusters}).TRAITS.pool_noun
    columns = [
        Column("cluster", shown=len(clusters) > 1),
        Column("partition", label=noun),
        Column("model"),
        Column("bar", Kind.BAR, "", parts=CLASSES, spare=3),
        *COUNT_COLUMNS,
        Column("unknown", Kind.COUNT, shown=bool(total["unknown"])),
        Column("pending", Kind.COUNT, optional=True),
        Column("pending_ready", Kind.COUNT, shown=False),
        Column("next_expiry_at", Kind.TIME, shown=False),
        Column("next_expiry_seconds", Kind.SECONDS, "Next limit", optional=True, spare=2),
        Column("reason", Kind.PROSE, optional=True),
    ]
    flat = [row for _, models in groups for row in models]
    partitions = Table(
        name="partitions", title=f"{noun}s", columns=columns, rows=flat, total=total, shown=False
    )
    rows = [
        row | {"model": row["model"] or _UNTYPED}
        for whole, models in groups
        for row in (models if len(models) == 1 else [whole, *models])
    ]
    overview = Table(name="overview", title=f"{noun}s", columns=columns, rows=rows, total=total)
    if len(rows) > BRIEF_ROWS:
        sums = [models[0] if len(models) == 1 else whole for whole, models in groups]
        overview.brief = sorted(sums, key=lambda row: -(row["free"] or 0))[:BRIEF_ROWS]
        overview.brief_caption = (
            f"{len(overview.brief)} of {len(groups)} {noun.lower()}s, most free first. "
            "--table overview lists them all, by model."
        )
    return overview, partitions


def _cluster_rows(
    availability: Availability,
    standings: list[Standing],
    among: Collection[str],
    has_model: Callable[[str | None], bool],
) -> list[tuple[Row, list[Row]]]:
    if not availability.snapshot.nodes:
        return _rows_without_nodes(availability, among, has_model)
    members: dict[str, list[Standing]] = defaultdict(list)
    for standing in standings:
        for pool in availability.pools_of(standing.node, among):
            # Through a partition that is down, even a node that is open elsewhere gives nothing.
            seen = (
                availability.standing(standing.node, standing.stock, [pool.name])
                if pool.down_reason
                else standing
            )
            members[pool.name].append(seen)
    default = {name for name, pool in availability.pools.items() if pool.default}
    order = sorted(members, key=lambda name: (name not in default, natural_key(name)))
    waiting: dict[str | None, list[Run]] = defaultdict(list)  # None: any pool will do.
    for run in availability.snapshot.runs or ():
        if run.phase is Phase.WAITING:
            for wanted in dict.fromkeys(run.pools or (None,)):
                waiting[wanted].append(run)
    return [
        _pool_rows(availability, name, members[name], waiting[name] + waiting[None])
        for name in order
    ]


def _pool_rows(
    availability: Availability, name: str, standings: list[Standing], waiting: list[Run]
) -> tuple[Row, list[Row]]:
    by_model: dict[str | None, list[Standing]] = defaultdict(list)
    for standing in standings:
        by_model[standing.stock.model].append(standing)
    pool = availability.pools.get(name)
    snapshot = availability.snapshot

    def row(model: str | None, own: list[Standing], counts: Callable[[str | None], bool]) -> Row:
        made: Row = {"cluster": snapshot.cluster, "partition": name, "model": model, **tally(own)}
        made["reason"] = pool and pool.down_reason
        if snapshot.runs is not None and all(r.grants or r.gpus == 0 for r in waiting):
            made["pending"], made["pending_ready"] = waiting_gpus(waiting, counts)
        if made["free"] == 0 and (expiry := _next_expiry(availability, own)):
            made["next_expiry_at"] = expiry
            made["next_expiry_seconds"] = max(0, round(expiry - snapshot.taken_at))
        return made

    def means(asked: str, model: str | None) -> bool:
        return asked == model if asked in by_model else names_match(asked, model)

    def asks_for(model: str | None) -> Callable[[str | None], bool]:
        # A request for any model belongs to no single row, unless there is only one.
        return lambda asked: means(asked, model) if asked else len(by_model) == 1

    def offered(asked: str | None) -> bool:
        return asked is None or any(means(asked, model) for model in by_model)

    models = sorted(by_model, key=lambda model: (model is None, natural_key(model or "")))
    rows = [row(model, by_model[model], asks_for(model)) for model in models]
    return row(_ALL_MODELS, standings, offered), rows


def _next_expiry(availability: Availability, standings: list[Standing]) -> float | None:
    """The earliest time limit among the holders on nodes that would then take a new job."""
    return min(
        (
            holding.run.expires_at
            for each in standings
            if not each.node.closed_reason
            for holding in availability.holdings(each.node, each.stock) or ()
            if holding.run and holding.run.expires_at
        ),
        default=None,
    )


def _rows_without_nodes(
    availability: Availability, among: Collection[str], has_model: Callable[[str | None], bool]
) -> list[tuple[Row, list[Row]]]:
    """`scontrol show partition` alone gives sizes, and nothing of their use."""
    groups = []
    for pool in availability.pools.values():
        base = {"cluster": availability.snapshot.cluster, "partition": pool.name}
        base |= dict.fromkeys(CLASSES) | {"reason": pool.down_reason}
        sizes: dict[str | None, int | None] = {None: None} if pool.gpus is None else {**pool.gpus}
        rows: list[Row] = [
            {**base, "model": model, "total": size, "unknown": size}
            for model, size in sizes.items()
            if has_model(model)
        ]
        if rows and (not among or pool.name in among):
            size = sum(row["total"] or 0 for row in rows)
            groups.append(({**base, "model": _ALL_MODELS, "total": size, "unknown": size}, rows))
    return groups


def competing(runs: Iterable[Run], pools: Collection[str], model: str | None) -> list[Run]:
    """The runs that are ready to take GPUs of that model in those pools. None or none is any."""
    return [
        run
        for run in runs
        if run.phase is Phase.WAITING and not run.held_back and run.gpus != 0
        if not pools or not run.pools or not set(pools).isdisjoint(run.pools)
        if not model or not run.grants or any(each.model in (model, None) for each in run.grants)
    ]
