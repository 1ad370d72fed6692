"""What is the cheapest thing on offer that would do, for one workload or for them all?"""

from collections.abc import Sequence

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError
from gputally.model.report import Column, Kind, Report, Table
from gputally.model.rows import FrameRows
from gputally.model.runs import Phase
from gputally.model.scheduler import RunQuery
from gputally.model.units import counted
from gputally.pipeline.advice_table import wants_gpus
from gputally.reports.rightsize.advice_text import label_of, sentences, slowdown_text
from gputally.reports.rightsize.advised import targets_of
from gputally.reports.rightsize.advisor import Advice, Advisor, advisor_of
from gputally.reports.rightsize.needs import Need
from gputally.reports.rightsize.spare_nodes import (
    spare_node_rows,
    spare_nodes_table,
    spare_nodes_text,
)
from gputally.reports.rightsize.stopping import idle_among, idle_one, with_stops
from gputally.sources.schedulers import SYSTEMS

ROWS_SHOWN = 20
SLOWDOWN_COLUMNS = [
    Column("slowdown_text", Kind.PROSE, "Slowdown (80% interval)", optional=True),
    *(Column(f"slowdown{end}", Kind.DECIMAL, shown=False) for end in ("", "_low", "_high")),
    Column("basis", shown=False),
    Column("extrapolated", Kind.FLAG, shown=False),
]
_WHO = [Column(name, shown=False) for name in ("cluster", "group", "name", "container")]
_HOURS = Column("gpu_hours", Kind.DECIMAL, "GPU-hours")
_ABOUT: dict[str, type] = {"row": int, "gpu_hours": float}
_ABOUT |= dict.fromkeys("id owner cluster group name container".split(), str)
_CHANGED: dict[str, type] = {
    **_ABOUT,
    "runs": int,
    "kustomize": str,
    **dict.fromkeys("current target action slowdown_text basis caveat change".split(), str),
    **dict.fromkeys("hours util_pct mem_peak_gib saved_gpu_hours saved_cost".split(), float),
    **dict.fromkeys("slowdown slowdown_low slowdown_high".split(), float),
    **dict.fromkeys("wait_seconds target_wait_seconds".split(), float),
    **dict.fromkeys("extrapolated has_caveat for_speed for_load".split(), bool),
}


def rightsize_fleet(
    data: Dataset, owners: Sequence[str] = (), groups: Sequence[str] = ()
) -> Report:
    advisor = Advisor(data, RunQuery(window=data.window))
    wanted = pl.col("owner").is_in(list(owners)) if owners else pl.col("row") >= 0
    wanted &= pl.col("group").is_in(list(groups)) if groups else True
    changed, left, targets = [_changed_rows([])], [_left_rows([])], []
    idle = idle_among(advisor, wanted)
    for batch in advisor.for_workloads(advisor.everybodys, wanted):
        targets.append(targets_of(batch))
        stopped = with_stops(batch, idle, advisor)
        changed.append(_changed_rows([each for each in stopped if each.change]))
        left.append(_left_rows([each for each in stopped if not each.change]))
    advice, kept = (pl.concat(each).filter(wanted).sort("row") for each in (changed, left))
    worth = (~pl.col("for_speed"), pl.col("saved_cost").fill_null(0), "saved_gpu_hours", "hours")
    advice = advice.sort(worth, descending=True, maintain_order=True)
    _note_on_list(data, advice)
    _note_on_offers(advisor, any_costs=not advice.is_empty())
    currency = data.prices.currency
    table = _advice_table(advice, currency, one=False).shortened(ROWS_SHOWN)
    headline = _headline(advice.height + kept.height, advice, currency)
    # Nodes are shared, so what one owner or group saves frees none for certain.
    spare = [] if owners or groups else spare_node_rows(advisor, targets)
    tables = [table, spare_nodes_table(data, spare), *_left_tables(kept, shown=True)]
    headline += spare_nodes_text(spare)
    return data.report("rightsize", "Right-sizing", tables, window=data.window, headline=headline)


def rightsize_one(data: Dataset, run_id: str) -> Report:
    runs = data.find(run_id)
    if all(run.phase is Phase.WAITING for run in runs):
        raise SourceError(f"{run_id} has not started, so there is nothing to go by yet.")
    if not any(map(wants_gpus, runs)):
        raise SourceError(f"{run_id} held no GPU, or its GPUs were not recorded.")
    advisor = advisor_of(data, runs, with_waits=True)
    advices = with_stops(advisor.for_runs(runs), idle_one(data, runs), advisor)
    for advice in advices:
        if advice.need.container is None:  # The latest job of that name may be another.
            advice.need.id = runs[-1].id if len({run.id for run in runs}) == 1 else runs[0].workload
    said = [
        (f"{label_of(each)}: " if len(advices) > 1 else "") + sentences(each, data.prices.currency)
        for each in advices
    ]
    given = [each for each in advices if each.choice]
    for system in {
        each.need.system for each in given if each.change and each.choice and each.choice.changes
    }:
        data.remarks.note(SYSTEMS[system].advice_writer().HOW_TO_APPLY)
    _note_on_offers(advisor, any_costs=any(each.saved_cost for each in given))
    left = _left_rows([each for each in advices if not each.choice])
    tables = [
        _advice_table(_changed_rows(given), data.prices.currency, one=True),
        *_left_tables(left, shown=False),
    ]
    title = f"Right-sizing {run_id}"
    return data.report("rightsize", title, tables, window=advisor.window, headline="\n".join(said))


def _headline(count: int, changed: pl.DataFrame, currency: str) -> str:
    if not count:
        return "No workload held a GPU in this window. Widen it with --since."
    saving = changed.filter(~pl.col("for_speed"), ~pl.col("for_load"))
    # A move to a slower model takes more hours of a cheaper card, which only money can weigh.
    hours, cost = saving["saved_gpu_hours"].clip(0).sum(), saving["saved_cost"].sum()
    parts = [f"saved {cost:,.0f} {currency}"] if cost >= 1 else []
    parts += [f"freed {hours:,.0f} GPU-hours outright"] if hours >= 1 else []
    said = f"{len(saving):,} of {counted(count, 'workload')} could cost less"
    said += f", which would have {' and '.join(parts)}." if parts else "."
    faster, short = (len(changed.filter(name)) for name in ("for_speed", "for_load"))
    said += f" {counted(short, 'server')} should have more replicas." if short else ""
    return said + (f" {faster:,} would finish sooner on a larger card." if faster else "")


def _advice_table(rows: pl.DataFrame, currency: str, *, one: bool) -> Table:
    columns = [
        Column("id", shown=not one),
        Column("owner", shown=not one, spare=1),
        *_WHO,
        Column("runs", Kind.COUNT, shown=one, spare=3),
        Column("gpu_hours", Kind.DECIMAL, shown=False),
        Column("util_pct", Kind.PERCENT, "Util", shown=one),
        Column("mem_peak_gib", Kind.GIB, shown=False),
        Column("current", label="Now", spare=1),
        Column("target", Kind.PROSE),
        Column("action", Kind.PROSE, shown=not one, spare=4),
        *SLOWDOWN_COLUMNS,
        Column("saved_gpu_hours", Kind.DECIMAL, "Saved GPU-hours", spare=2),
        Column("saved_cost", Kind.DECIMAL, f"Saved {currency}", spare=-1),
        Column("wait_seconds", Kind.SECONDS, "Wait now", optional=True, spare=5),
        Column("target_wait_seconds", Kind.SECONDS, "Wait there", optional=True, spare=5),
        Column("caveat", shown=False),
        Column("change", Kind.CODE, shown=one, optional=True),
        Column("kustomize", Kind.CODE, shown=one, optional=True),
    ]
    return Table(name="advice", title="Advice", columns=columns, rows=FrameRows(rows))


def _about(need: Need) -> tuple[object, ...]:
    gpu_hours = None if need.cards is None else need.hours * need.cards
    names = need.id, need.owner, need.cluster, need.group, need.name, need.container
    return need.row, gpu_hours, *names


def _changed_rows(advices: Sequence[Advice]) -> pl.DataFrame:
    rows = []
    for each in advices:
        need, choice = each.need, each.choice
        assert choice
        slowdown = choice.slowdown
        marked = slowdown_text(slowdown) + ("†" if slowdown.beyond_data else "")
        own = {
            "runs": need.runs,
            "hours": need.hours,
            "util_pct": need.util_pct,
            "mem_peak_gib": need.mem_peak_gib,
            "current": each.current,
            "target": each.target,
            "action": ", ".join(each.actions),
            "slowdown_text": marked if choice.offer else "none",
            "slowdown": slowdown.likely,
            "slowdown_low": slowdown.low,
            "slowdown_high": slowdown.high,
            "basis": each.server.said if each.server else slowdown.basis,
            "extrapolated": bool(slowdown.beyond_data),
            "saved_gpu_hours": each.saved_gpu_hours,
            "saved_cost": each.saved_cost,
            "wait_seconds": each.wait_seconds,
            "target_wait_seconds": each.target_wait_seconds,
            "caveat": choice.caveat or choice.why_kept,
            "has_caveat": bool(choice.caveat),
            "for_speed": choice.for_speed,
            "for_load": bool(each.server and each.saved_gpu_hours < 0),
            "change": each.change,
            "kustomize": each.kustomize,
        }
        if each.server and each.server.action:  # What it does to latency is not predicted.
            own |= dict.fromkeys(name for name in own if name.startswith("slowdown"))
        rows.append(dict(zip(_ABOUT, _about(need), strict=True)) | own)
    return pl.DataFrame(rows, _CHANGED, strict=False)


def _left_rows(advices: Sequence[Advice]) -> pl.DataFrame:
    rows = [
        (*_about(each.need), each.choice.why_kept if each.choice else each.need.doubt)
        for each in advices
    ]
    return pl.DataFrame(rows, _ABOUT | {"reason": str}, orient="row")


def _left_tables(rows: pl.DataFrame, *, shown: bool) -> list[Table]:
    hours, reason = pl.col("gpu_hours"), Column("reason", Kind.PROSE)
    counts = rows.group_by("reason", maintain_order=True).agg(
        workloads=pl.len(), gpu_hours=pl.when(hours.count() > 0).then(hours.sum())
    )
    return [
        Table(
            name="reasons",
            title="Left as they are",
            columns=[Column("workloads", Kind.COUNT), _HOURS, reason],
            rows=counts.sort("workloads", descending=True, maintain_order=True).to_dicts(),
            shown=shown,
        ),
        Table(
            name="not_advised",
            title="Left as they are",
            columns=[Column("id"), Column("owner"), *_WHO, _HOURS, reason],
            rows=FrameRows(rows),
            shown=False,
        ),
    ]


def _note_on_list(data: Dataset, advice: pl.DataFrame) -> None:
    note = data.remarks.note
    if advice.height:
        note("`gputally rightsize ID` explains one, and gives the exact change.")
    if advice["extrapolated"].any():
        note(
            "A slowdown marked † is an extrapolation from the measurements, with a wider interval."
        )
    if advice["has_caveat"].any():
        note("Some advice comes with a caveat, which `rightsize ID` and the JSON give.")
    if (advice.filter(~pl.col("for_load"))["saved_gpu_hours"] < 0).any():
        note("A slower model takes more GPU-hours, of a cheaper kind; a larger card may cost more.")


def _note_on_offers(advisor: Advisor, *, any_costs: bool) -> None:
    note = advisor.data.remarks.note
    if any_costs and advisor.used_list_prices:
        note("Costs rest on public clouds' list prices, and are indicative. Set your own `prices`.")
    for (_, cluster), market in advisor.markets.items():
        if not market.nodes:
            note(
                f"The nodes of {cluster or 'the cluster'} were not read, so it is taken to "
                "offer whatever ran in the window."
            )
    if unknown := sorted({name for each in advisor.markets.values() for name in each.unknown}):
        note(
            f"Nobody is sent to {', '.join(unknown)}, which the catalogue does not have. Say "
            "which card that is under advice.cards in the config."
        )
