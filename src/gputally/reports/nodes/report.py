"""How much of each node group and node is requested, and how much is used?"""

import re
from collections.abc import Sequence
from typing import Any

import polars as pl
from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.dataset.base import Dataset
from gputally.dataset.connect import telemetry
from gputally.dataset.facts import Facts
from gputally.model.amounts import total
from gputally.model.errors import SourceError, UsageError
from gputally.model.fleet import Node
from gputally.model.hostlist import natural_key
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Phase, Run
from gputally.model.units import counted, duration_text
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.pipeline.run_rows import run_rows
from gputally.reports.nodes.occupancy import (
    AMOUNTS,
    PLACE,
    Place,
    Stretch,
    occupancy,
    requests_in,
    requests_now,
    together,
)
from gputally.reports.nodes.slices import slices_table
from gputally.reports.workloads.figures import run_figures
from gputally.reports.workloads.hours import hour_columns, known_window
from gputally.reports.workloads.report import explain_figures, reads_saved_telemetry
from gputally.reports.workloads.tables import WELL_COVERED_PCT, workload_tables

RECENT_SECONDS = 300  # What "now" is for use: one reading alone jumps between 0 and 100.
GONE = "gone"  # The state of a node that the scheduler no longer lists.
_DESCRIBED = {
    **dict.fromkeys(("group", "state", "reason", "instance_type", "model"), pl.String),
    "spot": pl.Boolean,
    "seen": pl.Boolean,
}


def nodes_report(
    data: Dataset, group: str | None, node_name: str | None, *, with_hours: bool = True
) -> Report:
    snapshots = data.snapshots()
    today = {(each.cluster, node.name): node for each in snapshots for node in each.nodes}
    mean_over = known_window(data) if data.window_given else None
    every = _stretches(data, today, mean_over)
    stretches = [
        each
        for each in every
        if node_name in (None, "", each.node.name) and (not group or group in each.node.pools)
    ]
    if group or not mean_over:
        _check_names(data, every, group, node_name)
    chosen = {each.node.name for each in stretches}
    # To pick many nodes out of the fleet takes longer than to read it all.
    names = (node_name,) if node_name else tuple(chosen) if len(chosen) < len(every) / 10 else ()
    wanted: dict[str, Any] = {"nodes": names, "hosts": False, "finer": bool(node_name)}
    if mean_over:
        window: Window | None = mean_over
        facts = data.facts(window, columns=("cards", "mem_asked_gib"), **wanted)
        devices = facts.devices
        hours = facts.hours.with_columns(pl.col("node").fill_null("(unknown)"))
        requests = requests_in(mean_over, hours, facts.requests)
        if not group:
            stretches += _unlisted(hours, every, node_name)
            _check_names(data, [*every, *stretches], None, node_name)
    else:
        window = _recent(data)
        runs = [
            run
            for each in snapshots
            for run in each.runs or ()
            if run.grants and run.phase is not Phase.WAITING and not chosen.isdisjoint(run.nodes)
        ]
        facts = data.facts(window, runs if with_hours else [], **wanted)
        devices, hours = facts.devices, facts.hours
        requests = requests_now(stretches, runs)
    if data.telemetry is None:
        data.remarks.note(f"Use is not measured. {telemetry.NO_TELEMETRY}")
    stretches.sort(key=lambda each: (each.cluster or "", natural_key(each.node.name)))
    nodes = occupancy(stretches, requests, devices, hours, mean_over)
    # A silent node's memory follows from like nodes. Live, a window of theirs is too slow to read.
    if node_name and nodes["mem_total_gib"].has_nulls() and (data.collected or not mean_over):
        kinds = {each.kind for each in stretches}
        like = [*stretches, *(e for e in every if e.kind in kinds and e.node.name != node_name)]
        theirs = tuple({each.node.name for each in like})
        devices = data.facts(window, [], nodes=theirs, hosts=False, finer=False).devices
        nodes = occupancy(like, requests, devices, hours, mean_over).filter(node=node_name)
    nodes = _described(nodes, stretches, today, averaged=bool(mean_over))
    whole = nodes.select(together()).row(0, named=True)
    if not every and (data.remarks.problems or data.offline):  # Unseen is not none.
        whole = dict.fromkeys(whole)
    amounts = _amounts(nodes, whole)
    if with_hours:  # The tables are wide already, and Used tells how much went unused.
        amounts += (
            replace(each, shown=each.shown and each.name != "unused_hours", spare=each.spare or 5)
            for each in hour_columns(data, whole, shown=bool(mean_over))
        )
    tables = [
        _groups_table(nodes, group, amounts, whole),
        _nodes_table(nodes, amounts, whole),
        _memory_table(nodes, amounts),
    ]
    tables[0].shown, tables[1].shown = not node_name, bool(group or node_name)
    if node_name:
        tables += _node_tables(data, facts, stretches, window)
    elif not group and stretches:
        data.remarks.note("--group lists a group's nodes, and --node a node's workloads.")
    _explain(data, whole, window)
    return data.report(
        "nodes",
        f"Node {node_name}" if node_name else f"Node group {group}" if group else "GPU nodes",
        tables,
        headline=_headline(whole, len(nodes), None if mean_over else window),
        window=mean_over,
        main_table="workloads" if node_name else "nodes" if group else "groups",
    )


def _recent(data: Dataset) -> Window | None:
    if data.window is None and reads_saved_telemetry(data):
        return None
    # A store's latest whole bucket may have begun almost two lengths ago.
    return Window(data.now - RECENT_SECONDS - data.bucket_seconds(data.now), data.now + 1)


def _stretches(data: Dataset, today: dict[Place, Node], window: Window | None) -> list[Stretch]:
    if window is None:
        return [Stretch(cluster, node) for (cluster, _), node in today.items() if node.stocks]
    return [
        Stretch(cluster, each.node, window.overlap_seconds(each.start, each.end) / window.seconds)
        for cluster, past in data.past_nodes(window).items()
        for each in past
        if each.node.stocks
    ]


def _unlisted(hours: pl.DataFrame, listed: list[Stretch], only: str | None) -> list[Stretch]:
    """Nodes that runs held GPUs on, and of which nothing else is on record."""
    places = set(hours.select(PLACE).unique().iter_rows()) - {each.place for each in listed}
    return [
        Stretch(cluster, Node(name=name), 0) for cluster, name in places if only in (None, "", name)
    ]


def _check_names(
    data: Dataset, stretches: list[Stretch], group: str | None, name: str | None
) -> None:
    """A mistyped name must not read as an empty group."""
    nodes = [each.node for each in stretches]
    for option, wanted, what, names_of in (
        ("--group", group, "node group or partition", lambda node: node.pools),
        ("--node", name, "node", lambda node: (node.name,)),
    ):
        known = {each for node in nodes for each in names_of(node)}
        if wanted and wanted not in known:
            if data.remarks.problems or not known:
                reasons = [each.message for each in data.remarks.problems] + data.remarks.notes
                raise SourceError("\n".join([f"No {what} {wanted!r} could be seen.", *reasons]))
            hint = nearest(wanted, known) if len(known) < 5000 else ""
            raise UsageError(f"{option}: there is no {what} {wanted!r} with GPUs. {hint[:300]}")
        nodes = [node for node in nodes if not wanted or wanted in names_of(node)]


def _described(
    nodes: pl.DataFrame, stretches: list[Stretch], today: dict[Place, Node], *, averaged: bool
) -> pl.DataFrame:
    """Each node as it last was in the window, in the state that it has today."""
    rows = []
    for place, node in {each.place: each.node for each in stretches}.items():
        now = today.get(place) or Node(name=node.name, state=GONE)
        models = sorted({_card_of(stock.model) for stock in node.stocks if stock.model})
        seen = all(stock.allocated is not None for stock in now.stocks)
        texts = ",".join(node.pools), now.state, now.closed_reason, node.instance_type
        rows.append((*(each or None for each in (*texts, ",".join(models))), node.spot, seen))
    # Whoever cannot see all that holds a node now did not see all of its history either.
    return nodes.hstack(pl.DataFrame(rows, _DESCRIBED, orient="row")).with_columns(
        pl.when(pl.col("seen") | (not averaged)).then(pl.col("requested", "mem_requested_gib"))
    )


def _groups_table(
    nodes: pl.DataFrame, only: str | None, amounts: list[Column], whole: Row
) -> Table:
    groups = pl.lit([only]) if only else pl.col("group").str.split(",")
    kinds = (
        pl.col(name).drop_nulls().str.join(",").str.split(",").list.unique().list.sort()
        for name in ("instance_type", "model")
    )
    rows = (
        nodes.with_columns(group=groups)
        .explode("group")
        .group_by("cluster", "group")
        .agg(
            *together(), *(each.list.join(",").replace("", None) for each in kinds), nodes=pl.len()
        )
        .to_dicts()
    )
    rows.sort(key=lambda row: (row["cluster"] or "", natural_key(row["group"] or "")))
    columns = [_cluster(nodes), Column("group"), *_kinds(rows), Column("nodes", Kind.COUNT)]
    return Table(
        name="groups",
        title="Node groups",
        columns=[*columns, *amounts],
        rows=rows,
        total=whole | {"nodes": len(nodes)} if rows else whole,
    )


def _nodes_table(nodes: pl.DataFrame, amounts: list[Column], whole: Row) -> Table:
    rows = nodes.select(*PLACE, *_DESCRIBED, *AMOUNTS).drop("seen").to_dicts()
    for row in (each for each in rows if each["spot"] is None):
        del row["spot"]  # It does not apply.
    columns = [
        _cluster(nodes),
        Column("node"),
        Column("group", shown=False),
        *_kinds(rows),
        Column("spot", Kind.FLAG, shown=nodes["spot"].any()),
        Column("state"),
        Column("reason", Kind.PROSE, shown=False),
    ]
    return Table(name="nodes", title="Nodes", columns=[*columns, *amounts], rows=rows, total=whole)


def _memory_table(nodes: pl.DataFrame, amounts: list[Column]) -> Table:
    """One node of unknown size blanks the total's GPU memory. These are the sums over the rest."""
    sized = nodes.filter(pl.col("mem_total_gib").is_not_null())
    rows = sized.select(*together(), nodes=pl.len()).to_dicts() if len(sized) else []
    columns = [Column("nodes", Kind.COUNT), *amounts]
    title = "Nodes whose GPU memory is known"
    return Table(name="memory", title=title, columns=columns, rows=rows, shown=False)


def _cluster(nodes: pl.DataFrame) -> Column:
    return Column("cluster", shown=nodes["cluster"].n_unique() > 1)


def _kinds(rows: Sequence[Row]) -> list[Column]:
    return [
        Column("instance_type", optional=True, spare=9),
        Column("model", shown=any(row["model"] != row["group"] for row in rows)),
    ]


def _amounts(nodes: pl.DataFrame, whole: Row) -> list[Column]:
    measured = whole["used"] is not None
    sized = measured or nodes["mem_total_gib"].count() > 0
    return [
        Column("gpus", Kind.COUNT),
        Column("requested", Kind.COUNT),
        Column("used", Kind.COUNT),
        Column("measured", Kind.COUNT, shown=measured),
        Column("mem_total_gib", Kind.GIB, "GPU memory", shown=sized, spare=5),
        Column("mem_requested_gib", Kind.GIB, "Mem requested", shown=sized, spare=6),
        Column("mem_used_gib", Kind.GIB, "Mem used", shown=sized, spare=4),
        Column("unattributed", Kind.COUNT, shown=bool(whole["unattributed"]), spare=8),
    ]


def _explain(data: Dataset, whole: Row, window: Window | None) -> None:
    note = data.remarks.note
    if data.window_given:
        note("Cards and memory are means over the window. Used memory is over the time measured.")
    elif whole["held_hours"]:
        span = f"the last {duration_text(window.seconds - 1)}" if window else "their whole time"
        note(f"Hours and costs in JSON and CSV are those of today's holders, over {span}.")
    if whole["unattributed"]:
        note(
            "Unattributed is the part of Used that no workload is known to account for: nobody "
            "held the card, or it is not known who did."
        )
    measured_pct = 100 * (whole["measured"] or 0)
    if whole["used"] is not None and measured_pct < WELL_COVERED_PCT * (whole["gpus"] or 0):
        note("Used is what the measured GPUs did. The others' use is not known.")


def _card_of(model: str) -> str:
    """The name of a slice, without its profile or its way of sharing."""
    card = re.sub(r"(-MIG)?[-_]\d[cg]\.[\w.+]*gb.*|-SHARED$", "", model)
    return card or model


def _node_tables(
    data: Dataset, facts: Facts, stretches: list[Stretch], window: Window | None
) -> list[Table]:
    node, clusters = stretches[-1].node, {each.cluster for each in stretches}
    parts = (
        _on_node(run, usage, node.name)
        for run, usage in zip(facts.listed, facts.usages, strict=True)
        if run.cluster in clusters
    )
    here = [(run, usage) for run, usage in parts if run.grants]
    runs, usages = [run for run, _ in here], [usage for _, usage in here]
    table = run_rows(runs, [Usage()] * len(runs), usages, advice=False)
    hours = facts.hours.filter(pl.col("node") == node.name)
    averaged = data.window_given
    figures = run_figures(table.with_row_index("row"), hours, window, data.now, averaged=averaged)
    workloads, containers = workload_tables(data, figures, per_container=False, of_window=averaged)
    workloads.if_empty = "No workload that could be seen holds a GPU here."
    if window and not averaged:  # A workload's own page is about its whole life.
        workloads.title += f", over the last {duration_text(window.seconds - 1)}"
    explain_figures(data, figures, lambda rows: [runs[row] for row in rows])
    held = [(*here[row], weight) for row, weight in figures.select("row", "weight").iter_rows()]
    devices = facts.devices.filter(pl.col("node") == node.name)
    return [workloads, containers, slices_table(node, held, devices)]


def _on_node(run: Run, usage: Usage, node: str) -> tuple[Run, Usage]:
    """Where only a run's total is known, its part on one of several nodes is not."""
    if len(run.nodes) <= 1:
        return run, usage
    grants = tuple(
        grant if grant.node else replace(grant, node=node, gpus=None, cards=None, mem_gib=None)
        for grant in run.grants
        if grant.node in (node, None)
    )
    here = replace(run, nodes=(node,), grants=grants, gpus=total(each.gpus for each in grants))
    return here, Usage(gpus=tuple(gpu for gpu in usage.gpus if gpu.node == node))


def _headline(whole: Row, count: int, recent: Window | None) -> str:
    if not count:
        return "No node with GPUs could be seen."
    if whole["gpus"] is None:
        return f"{counted(count, 'node')} with GPUs."
    line = f"{counted(whole['gpus'], 'GPU')} on {counted(count, 'node')}"
    if whole["requested"] is not None:
        line += f": {round(whole['requested'], 2):,g} requested"
    if whole["used"] is not None:
        line += f", {round(whole['used'], 2):,g} used"
        line += f" over the last {duration_text(recent.seconds - 1)}" if recent else ""
    return f"{line}."
