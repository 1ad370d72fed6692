"""The reports as Python functions. Each builds its request, and never sends or changes anything."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypedDict, Unpack

import polars as pl

from gputally.dispatch.answer import answer
from gputally.dispatch.config import read_config
from gputally.model.remarks import Problem
from gputally.model.report import Report
from gputally.render.frames import as_frame
from gputally.render.page import as_html
from gputally.render.terminal import Terminal
from gputally.reports.registry import request_type
from gputally.reports.request import texts_of

Path = str | os.PathLike[str]
Names = str | Sequence[str]
_REPEATED = ("cluster", "scrape", "saved")  # The sources that take several values.


class Sources(TypedDict, total=False):
    """The commands' common options. `saved` is --from."""

    config: Path
    scheduler: str
    cluster: Names
    kubeconfig: Path
    prometheus: str
    scrape: Names
    saved: Path | Sequence[Path]
    fields: str
    store: Path
    server: str
    since: str | datetime
    until: str | datetime
    timeout: float


@dataclass(frozen=True, repr=False)
class Result:
    """`result["nodes"]` is a table, with the columns of the command's JSON."""

    name: str
    as_of: datetime
    window: tuple[datetime, datetime] | None
    tables: dict[str, pl.DataFrame]
    totals: dict[str, dict[str, Any]]
    problems: list[Problem]  # Not empty where a source or a record failed: the rest still counts.
    notes: list[str]
    simulated: bool
    _report: Report

    def __getitem__(self, table: str) -> pl.DataFrame:
        return self.tables[table]

    def __repr__(self) -> str:
        problems = "".join(f"{each.source}: {each.message!r}\n" for each in self.problems)
        return Terminal().render(self._report) + problems

    def _repr_html_(self) -> str:
        from html import escape

        # In a frame of its own, so that its style sheet leaves the notebook alone.
        page = escape(as_html(self._report))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:36rem;border:0"></iframe>'


def overview(**sources: Unpack[Sources]) -> Result:
    """The fleet at a glance: use now, hours, cost, the largest waste and sick cards."""
    return _ask("overview", sources)


def free(
    *,
    partition: Names = (),
    nodelist: Names = (),
    model: Names = (),
    fit: str | None = None,
    quotas: bool = False,
    group: str | None = None,
    qos: str | None = None,
    check: bool = False,
    all: bool = False,
    **sources: Unpack[Sources],
) -> Result:
    """Which GPUs are free, and who holds the rest."""
    places = {"partition": partition, "nodelist": nodelist, "model": model}
    request = {"fit": fit, "group": group, "qos": qos}
    return _ask("free", sources, **places, **request, quotas=quotas, check=check, all=all)


def job(
    id: str | int | None = None,
    *,
    all: bool = False,
    me: bool = False,
    last: bool = False,
    owner: str | None = None,
    no_advice: bool = False,
    only_advice: bool = False,
    **sources: Unpack[Sources],
) -> Result:
    """What one job or workload did with its GPUs. `me` lists mine, and `last` opens my latest."""
    advice = {"no_advice": no_advice, "only_advice": only_advice}
    return _ask("job", sources, id=id, all=all, me=me, last=last, owner=owner, **advice)


def gpus(*, nodelist: Names = (), model: Names = (), **sources: Unpack[Sources]) -> Result:
    """What each GPU is doing now, and for whom."""
    return _ask("gpus", sources, nodelist=nodelist, model=model)


def card(card: str, **sources: Unpack[Sources]) -> Result:
    """One card over time, by `NODE/INDEX` or its UUID."""
    return _ask("card", sources, card=card)


def workloads(
    *,
    group: Names = (),
    owner: Names = (),
    partition: Names = (),
    model: Names = (),
    sharing: Names = (),
    scheduled_by: Names = (),
    containers: bool = False,
    **sources: Unpack[Sources],
) -> Result:
    """What each workload asks for and uses: now, or in a window."""
    filters = {"group": group, "owner": owner, "pool": partition, "model": model}
    filters |= {"sharing": sharing, "scheduled_by": scheduled_by}
    return _ask("workloads", sources, containers=containers, **filters)


def inference(
    *, group: Names = (), owner: Names = (), timeline: bool = False, **sources: Unpack[Sources]
) -> Result:
    """Model servers: cost per million tokens, and the replicas that they need."""
    return _ask("inference", sources, group=group, owner=owner, timeline=timeline)


def nodes(
    *, group: str | None = None, node: str | None = None, **sources: Unpack[Sources]
) -> Result:
    """Capacity, requested and used, per node group and node."""
    return _ask("nodes", sources, group=group, node=node)


def ledger(
    *,
    by: Names = "cluster",
    every: str | None = None,
    period: str | None = None,
    compare: bool = False,
    group: Names = (),
    owner: Names = (),
    pool: Names = (),
    model: Names = (),
    **sources: Unpack[Sources],
) -> Result:
    """Where every GPU-hour went, and what it cost."""
    filters = {"group": group, "owner": owner, "pool": pool, "model": model}
    return _ask("ledger", sources, by=by, every=every, period=period, compare=compare, **filters)


def budgets(*, name: Names = (), **sources: Unpack[Sources]) -> Result:
    """What each budget has spent, its forecast, and the day it runs out."""
    return _ask("budgets", sources, name=name)


def statement(*, month: str | None = None, group: Names = (), **sources: Unpack[Sources]) -> Result:
    """What each group owes for a month, such as "2026-11". It neither closes nor mails it."""
    return _ask("statement", sources, month=month, group=group)


def waits(
    *, by: str = "pool", partition: Names = (), model: Names = (), **sources: Unpack[Sources]
) -> Result:
    """How long jobs wait for GPUs, and how well their starts can be foretold."""
    return _ask("waits", sources, by=by, partition=partition, model=model)


def health(*, nodelist: Names = (), **sources: Unpack[Sources]) -> Result:
    """Which cards are sick, since when, and whose jobs it hit."""
    return _ask("health", sources, nodelist=nodelist)


def reliability(*, checkpoint_minutes: float = 5, **sources: Unpack[Sources]) -> Result:
    """How often the hardware ends jobs, which nodes are suspect, and how often to checkpoint."""
    return _ask("reliability", sources, checkpoint_minutes=checkpoint_minutes)


def alerts(rules: Names = (), **sources: Unpack[Sources]) -> Result:
    """The jobs that break the config's rules. It is always a dry run."""
    return _ask("alerts", sources, rule=rules)


def why(
    id: str | int, *, rule: Names = (), all: bool = False, **sources: Unpack[Sources]
) -> Result:
    """Each rule's conditions for one job, with value and threshold."""
    return _ask("why", sources, id=id, rule=rule, all=all)


def rightsize(
    id: str | int | None = None,
    *,
    owner: Names = (),
    group: Names = (),
    model: str | None = None,
    util: float | None = None,
    mem_gib: float | None = None,
    power: float | None = None,
    mem_util: float | None = None,
    **sources: Unpack[Sources],
) -> Result:
    """The cheapest GPU that would do: for a workload, for the fleet, or for a described job."""
    described = {"util": util, "mem_gib": mem_gib, "power": power, "mem_util": mem_util}
    return _ask("rightsize", sources, id=id, owner=owner, group=group, model=model, **described)


def mig_plan(*, time_limit: float | None = None, **sources: Unpack[Sources]) -> Result:
    """How many cards to partition, and into which layouts."""
    return _ask("mig-plan", sources, time_limit=time_limit)


def whatif(
    *,
    add: Names = (),
    remove: Names = (),
    add_node: Names = (),
    remove_node: Names = (),
    stop_idle: bool = False,
    follow_advice: bool = False,
    curve: bool = False,
    **sources: Unpack[Sources],
) -> Result:
    """The waits and the cost of the same jobs on another fleet. `add` is `MODEL=CARDS`."""
    fleet = {"add": add, "remove": remove, "add_node": add_node, "remove_node": remove_node}
    work = {"stop_idle": stop_idle, "follow_advice": follow_advice}
    return _ask("whatif", sources, curve=curve, **fleet, **work)


def backtest(
    rule: str, *, set: Names = (), every: str | None = None, **sources: Unpack[Sources]
) -> Result:
    """What a rule would have done over the stored history. `set` is `KEY=V1,V2`."""
    return _ask("backtest", sources, rule=rule, set=set, every=every)


def impact(rules: Names = (), **sources: Unpack[Sources]) -> Result:
    """Whether the notices worked."""
    return _ask("impact", sources, rule=rules)


def audit(
    rules: Names = (),
    *,
    owner: str | None = None,
    id: str | int | None = None,
    **sources: Unpack[Sources],
) -> Result:
    """Every notice that was sent and every job that was stopped, with the evidence."""
    return _ask("audit", sources, rule=rules, owner=owner, id=id)


def store_status(**sources: Unpack[Sources]) -> Result:
    """What the store holds, how old it is, and who is collecting."""
    return _ask("store status", sources)


def doctor(**sources: Unpack[Sources]) -> Result:
    """Each link from the scheduler and the cards to a report, and how to mend it."""
    return _ask("doctor", sources)


def _ask(command: str, sources: Sources, **values: object) -> Result:
    if unknown := sources.keys() - Sources.__annotations__.keys():
        raise TypeError(f"{command}() got an unexpected keyword argument {unknown.pop()!r}")
    request = request_type(command).parse(values)
    options: dict[str, Any] = {
        "from" if key == "saved" else key: tuple(texts) if key in _REPEATED else texts[-1]
        for key, value in sources.items()
        if (texts := texts_of(value))
    }
    return _result(answer(command, request, read_config(options.pop("config", None), options)))


def _result(report: Report) -> Result:
    def instant(seconds: float) -> datetime:
        return datetime.fromtimestamp(seconds, UTC)

    window = report.window
    return Result(
        name=report.name,
        as_of=instant(report.as_of),
        window=(instant(window.start), instant(window.end)) if window else None,
        tables={table.name: as_frame(table) for table in report.tables},
        totals={table.name: table.total for table in report.tables if table.total},
        problems=report.problems,
        notes=report.notes,
        simulated=report.simulated,
        _report=report,
    )
