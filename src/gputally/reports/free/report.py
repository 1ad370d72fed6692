"""Which GPUs can be had now?"""

from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.dataset.base import Dataset
from gputally.model.amounts import times
from gputally.model.catalogue import names_match
from gputally.model.errors import UsageError
from gputally.model.fleet import Snapshot
from gputally.model.hostlist import natural_key
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Phase
from gputally.model.units import counted
from gputally.reports.free.availability import (
    CLASSES,
    Availability,
    HeldGpus,
    Standing,
    Unusables,
    gpu_sum,
    tally,
)
from gputally.reports.free.choice import FreeFilter
from gputally.reports.free.pools import COUNT_COLUMNS, pool_tables, waiting_gpus
from gputally.reports.free.quotas import Quotas, quotas_table
from gputally.sources.schedulers import SYSTEMS, leading

BRIEF_NODES = 8
_PLAIN_STATES = (None, "idle", "mixed", "ready")


def free_report(data: Dataset, choice: FreeFilter) -> Report:
    is_fit = choice.request is not None
    snapshots = data.snapshots(check_access=is_fit, quotas=is_fit or choice.quotas)
    _check_names(data, snapshots, choice)
    unusable = _unusable(data, snapshots, choice)
    availabilities = [Availability(snapshot, unusable) for snapshot in snapshots]
    clusters = [(each, choice.standings(each)) for each in availabilities]
    fit = None
    if choice.request:
        from gputally.reports.free.starts import Fit

        fit = Fit(data, availabilities, choice)
        clusters = [(each, fit.fitting(own)) for each, own in clusters]
    for availability, standings in clusters:
        _note_limits(data, availability, standings)
    total = tally([standing for _, standings in clusters for standing in standings])
    if not any(snapshot.nodes and snapshot.gpus_listed for snapshot in snapshots):
        total = dict.fromkeys(total)
    overview, partitions = pool_tables(clusters, total, choice.pools, choice.has_model)
    nodes = _nodes_table(clusters, total, choice)
    tables = [overview, partitions, nodes, _owners_table(snapshots, nodes, choice)]
    if fit:
        overview.shown, nodes.shown = False, choice.every_node
        tables = [*fit.tables(), *tables]
    elif choice.quotas:
        for table in tables:
            table.shown = False
    tables.append(_quotas_table(data, availabilities, choice))
    names = ", ".join(snapshot.cluster for snapshot in snapshots if snapshot.cluster)
    return data.report(
        "free",
        f"Free GPUs on {names}" if names else "Free GPUs",
        tables,
        headline=fit.headline() if fit else _headline(snapshots, total, choice),
        main_table="nodes",
        as_of=min((snapshot.taken_at for snapshot in snapshots), default=0) or data.now,
    )


def _unusable(data: Dataset, snapshots: list[Snapshot], choice: FreeFilter) -> Unusables:
    """Telemetry is slow, so it is not read where only the config names it."""
    is_named = data.saved("telemetry") or {"prometheus", "scrape"} & data.config.named
    if not (is_named or choice.check or data.collected):
        if not data.offline and (data.settings.prometheus or data.settings.scrape):
            data.remarks.note("--check also reads telemetry, and leaves out cards with a fault.")
        return {}
    from gputally.reports.free.unusable import unusable_on

    return unusable_on(data, snapshots, choice.nodes)


def _check_names(data: Dataset, snapshots: list[Snapshot], choice: FreeFilter) -> None:
    """A mistyped name must not read as "nothing is free"."""
    if not (choice.pools or choice.nodes or choice.models) or data.remarks.problems:
        return
    nodes = [node for snapshot in snapshots for node in snapshot.nodes]
    if choice.request and not nodes:
        return  # The answer is from history, and says if it has none of that name.
    pools = {pool.name for snapshot in snapshots for pool in snapshot.pools}
    pools.update(name for node in nodes for name in node.pools)
    for name in set(choice.pools) - pools:
        hint = nearest(name, pools) if pools else "None is known."
        raise UsageError(f"-p: there is no partition or node group {name!r}. {hint}")
    if unknown := sorted(choice.nodes - {node.name for node in nodes}, key=natural_key):
        if len(unknown) == len(choice.nodes):
            raise UsageError(f"-w: there is no node {unknown[0]!r}. `free --all` lists them.")
        data.remarks.note(
            f"-w names {counted(len(unknown), 'unknown node')}, such as {unknown[0]}."
        )
    models = sorted({stock.model for node in nodes for stock in node.stocks if stock.model})
    for name in choice.models:
        if not any(names_match(name, model) for model in models):
            data.remarks.note(f"No GPU here is a {name}. Models: {', '.join(models) or 'unnamed'}.")


def _note_limits(data: Dataset, availability: Availability, standings: list[Standing]) -> None:
    spare = [each for each in standings if each.free]
    if any(each.faulty for each in standings):
        data.remarks.note(
            "Cards with a critical fault count as unavailable, but the scheduler may still hand "
            "them out. `gputally health` says how to keep work off them."
        )
    if any(each.node.cpus_left is None for each in spare):
        data.remarks.note(
            "The input does not say how many CPUs are left, so some free GPUs may be stranded."
        )
    uncounted = any(each.allocated is None and each.stock.consumable for each in standings)
    remedy = SYSTEMS[availability.snapshot.system].TRAITS.how_to_count
    if uncounted and data.offline and remedy:
        data.remarks.note(f"The input does not say how many GPUs are in use: {remedy}.")
    for name in dict.fromkeys(name for each in spare for name in each.node.pools):
        if (pool := availability.pools.get(name)) and pool.barred_reason:
            data.remarks.note(f"{name} is closed to you: {pool.barred_reason}.")
    if shares := sum(each.stock.spare_shares or 0 for each in standings if not each.unavailable):
        data.remarks.note(f"Cards that are shared already have {counted(shares, 'share')} left.")


def _nodes_table(
    clusters: list[tuple[Availability, list[Standing]]], total: Row, choice: FreeFilter
) -> Table:
    rows = [_node_row(availability, each) for availability, own in clusters for each in own]
    listing_all = choice.every_node or bool(choice.nodes)
    odd_states = any(row["state"] not in _PLAIN_STATES for row in rows if row["free"])
    columns = [
        Column("cluster", shown=len(clusters) > 1),
        Column("node"),
        Column("model"),
        Column("state", shown=listing_all or odd_states),
        Column("partitions", shown=False),
        *(
            replace(each, shown=listing_all or each.name in ("total", "free"))
            for each in COUNT_COLUMNS
        ),
        Column("unknown", Kind.COUNT, shown=False),
        Column("cpus_left", Kind.COUNT, "CPUs left", shown=not listing_all),
        Column("mem_left_gib", Kind.GIB, "Memory left", shown=not listing_all),
        Column("sharing", shown=False),
        Column("spare_shares", Kind.COUNT, shown=False),
        Column("reason", Kind.PROSE, optional=True),
        Column("holders", Kind.HOLDERS, optional=True),
    ]
    table = Table(name="nodes", title="Nodes", columns=columns, rows=rows, total=total)
    if not listing_all and total["free"] is not None:
        giving = sorted((row for row in rows if row["free"]), key=lambda row: -row["free"])
        table.brief, rest = giving[:BRIEF_NODES], giving[BRIEF_NODES:]
        more = f"{counted(len(rest), 'more node')} with {sum(row['free'] for row in rest):,} free."
        no_more = "No other node has a free GPU." if giving else "No GPU is free."
        others = more if rest else no_more
        table.brief_caption = f"{others} --all lists every node, with its holders."
    return table


def _node_row(availability: Availability, standing: Standing) -> Row:
    node, stock = standing.node, standing.stock
    holdings = availability.holdings(node, stock)
    return {
        "cluster": availability.snapshot.cluster,
        "node": node.name,
        "model": stock.model,
        "state": node.state,
        "partitions": node.pools,
        "total": stock.total,
        **{name: getattr(standing, name) for name in CLASSES},
        "unknown": stock.total if standing.allocated is None else 0,
        "cpus_left": standing.cpus_left and max(0, standing.cpus_left),
        "mem_left_gib": node.mem_left_gib,
        "sharing": stock.sharing.value,
        "spare_shares": stock.spare_shares,
        "reason": standing.reason,
        "holders": holdings and [_holder(each) for each in holdings],
    }


def _holder(holding: HeldGpus) -> Row:
    run = holding.run
    row = {"id": run and run.id, "owner": run and run.owner, "gpus": holding.gpus}
    return row | {"shares": holding.shares} if holding.shares else row


def _owners_table(snapshots: list[Snapshot], nodes: Table, choice: FreeFilter) -> Table:
    """Of whole runs: their GPUs are not always known node by node."""
    owners: dict[tuple[str | None, str | None], Row] = {}
    for snapshot in snapshots:
        for run in snapshot.runs or ():
            if run.grants and choice.has_run(run):
                blank = {"cluster": snapshot.cluster, "owner": run.owner, "gpus": 0, "pending": 0}
                row = owners.setdefault((snapshot.cluster, run.owner), blank)
                name = "gpus" if run.phase is Phase.HOLDING else "pending"
                row[name] = gpu_sum([row[name], times(run.gpus, run.copies)])
    rows = sorted(owners.values(), key=lambda row: (-(row["gpus"] or 0), row["owner"] or ""))
    total = {name: gpu_sum(row[name] for row in rows) for name in ("gpus", "pending")}
    return Table(
        name="owners",
        title="Who holds GPUs, and who waits",
        columns=[
            Column("cluster", shown=len(snapshots) > 1),
            Column("owner"),
            Column("gpus", Kind.COUNT),
            Column("pending", Kind.COUNT),
        ],
        rows=rows,
        total=total if rows else None,
        shown=not nodes.rows and not any(snapshot.nodes for snapshot in snapshots),
    )


def _quotas_table(data: Dataset, clusters: list[Availability], choice: FreeFilter) -> Table:
    rows = [row for each in clusters for row in Quotas(each).rows()]
    if names := {choice.requester.group, choice.requester.qos} - {None}:
        rows = [row for row in rows if names & {row["group"], row["quota"]}]
    table = quotas_table(data, rows)
    if choice.quotas:
        table.if_empty = "No quota on GPUs is known."
        return table
    waiting = (run for each in clusters for run in each.snapshot.runs or () if run.at_limit)
    is_felt = any(row.get("left") == 0 for row in table.rows) or any(
        r.phase is Phase.WAITING for r in waiting
    )
    table.shown = is_felt and not choice.request
    return table.shortened(BRIEF_NODES)


def _headline(snapshots: list[Snapshot], total: Row, choice: FreeFilter) -> str:
    if total["total"] is None:
        lacking = "GPUs" if any(snapshot.nodes for snapshot in snapshots) else "GPU nodes"
        return f"The input lists no {lacking}, so it is not known how many GPUs are free."
    if total["free"] is None:
        return f"{counted(total['total'], 'GPU')}; it is not known how many are free."
    others = [
        f"{total[name]:,} {name}"
        for name in (*CLASSES, "unknown")
        if name != "free" and total[name]
    ]
    line = f"{total['free']:,} of {counted(total['total'], 'GPU')} free"
    line += f" ({', '.join(others)})." if others else "."
    if choice.pools or choice.nodes or choice.models:
        return line
    pending, ready = waiting_gpus(run for snapshot in snapshots for run in snapshot.runs or ())
    if pending:
        noun = leading({snapshot.system for snapshot in snapshots}).TRAITS.run_noun
        line += f"\nPending {noun}s ask for {pending:,}; {ready:,} of those wait only for hardware."
    return line
