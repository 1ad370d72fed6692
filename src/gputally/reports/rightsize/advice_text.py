"""Advice in sentences, for the mail, `job` and the top of `rightsize ID`."""

import textwrap
from collections.abc import Callable, Sequence
from functools import cache

from gputally.dataset.base import Dataset
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.runs import Run
from gputally.model.scheduler import RunQuery
from gputally.model.units import counted, duration_text
from gputally.reports.rightsize.advisor import Advice, Advisor, advisor_of
from gputally.reports.rightsize.choice import MOSTLY_IDLE
from gputally.reports.rightsize.predictor import UNCHANGED, Slowdown
from gputally.reports.rightsize.stopping import as_idle, idle_of, with_stops
from gputally.sources.schedulers import SYSTEMS

_MOST_IN_A_MAIL = 3
_MAIL_WIDTH = 80


def slowdown_text(slowdown: Slowdown) -> str:
    return f"{slowdown.likely:.2f} ({slowdown.low:.2f} to {slowdown.high:.2f})"


def sentences(advice: Advice, currency: str | None) -> str:
    """Without a currency, money is not mentioned."""
    need, choice = advice.need, advice.choice
    if choice is None:
        return f"No advice: {need.doubt}."
    if advice.server:
        said = [advice.server.said]
    elif advice.changes_gpus:
        # --gres counts for each node.
        spread = f" ({choice.gpus} on each of {need.nodes:g} nodes)"
        spread = spread if choice.gpus and need.nodes > 1 else ""
        said = [f"Ask for {advice.target}{spread} in place of {advice.current}."]
    elif choice.why_kept == MOSTLY_IDLE:
        said = [f"{MOSTLY_IDLE.capitalize()}."]
    else:
        said = [f"Keep {advice.current}: {choice.why_kept}."]
    if choice.gpus == 0:
        said.append("No measured run used its GPU or put data in it. If it should, find out why.")
    elif "fewer GPUs" in advice.actions:
        said.append("The other GPUs did nothing in any measured run.")
    if choice.offer:
        said += _about_the_move(advice)
    said += _about_the_saving(advice, currency)
    on_each = " on each node" if need.nodes > 1 else ""
    if choice.cpus:
        shared_out = f": {choice.cpus_per_gpu} for each GPU" if choice.cpus_per_gpu else ""
        said.append(
            f"It used {need.cpus_used:.1f} cores on average, so {choice.cpus} would do"
            f"{on_each}{shared_out}."
        )
    if choice.host_mem_gib:
        said.append(
            f"Its host memory peaked at {need.host_mem_peak_gib:.1f} GiB, so "
            f"{choice.host_mem_gib} GiB would do{on_each}."
        )
    return " ".join(said)


def change_in_brief(advice: Advice) -> str | None:
    choice = advice.choice
    if advice.server and advice.server.scaling:
        return f"Run {advice.target} in place of {advice.current}."
    if not (choice and choice.changes):
        return None
    if not advice.changes_gpus:
        return f"Ask for {' and '.join(advice.actions)}."
    cost = f" (about {choice.slowdown.likely:.1f} times as long)" if choice.offer else ""
    return f"Ask for {advice.target} in place of {advice.current}{cost}."


def _about_the_move(advice: Advice) -> list[str]:
    need, choice = advice.need, advice.choice
    assert choice
    assert choice.offer
    slowdown = choice.slowdown
    source = slowdown.basis if slowdown.is_measured else f"predicted from {slowdown.basis}"
    said = [
        f"It would take about {slowdown.likely:.2f} times as long (80% interval "
        f"{slowdown.low:.2f} to {slowdown.high:.2f}; {source})."
    ]
    if slowdown.beyond_data:
        said.append(f"That is an extrapolation: {'; '.join(slowdown.beyond_data)}.")
    said.append(
        f"Its GPU memory peaked at {need.mem_peak_gib:.1f} GiB, and it would have "
        f"{choice.offer.mem_gib:.1f}."
    )
    if advice.wait_seconds is not None and advice.target_wait_seconds is not None:
        said.append(
            f"The usual wait there is {duration_text(advice.target_wait_seconds)}, against "
            f"{duration_text(advice.wait_seconds)} now."
        )
    return said + ([choice.caveat] if choice.caveat else [])


def _about_the_saving(advice: Advice, currency: str | None) -> list[str]:
    hours = round(advice.saved_gpu_hours, 1)
    cost = round(advice.saved_cost or 0, 2) if currency else 0
    amounts = [(hours, f"{abs(hours):,.1f} GPU-hours"), (cost, f"{abs(cost):,.2f} {currency}")]
    saved = " and ".join(text for amount, text in amounts if amount > 0)
    spent = " and ".join(text for amount, text in amounts if amount < 0)
    parts = [*([f"saved {saved}"] if saved else []), *([f"taken {spent} more"] if spent else [])]
    over = "the window" if advice.server else f"its {counted(advice.need.runs, 'recent run')}"
    return [f"Over {over} that would have {', and '.join(parts)}."] if parts else []


def label_of(advice: Advice) -> str:
    need = advice.need
    if need.container is not None:
        return f"{need.id} ({need.container})"
    return f'{need.id} ("{need.name}")' if need.name else need.id


def advice_for_mail(data: Dataset, runs: Sequence[Run], most: int = _MOST_IN_A_MAIL) -> str:
    """For one owner's flagged runs. The history is read once for all the mails of a pass."""
    advisors = [*map(data.once(_advisors), dict.fromkeys(run.cluster for run in runs))]
    # That cost may be at a cloud's list price, which no mail gives.
    idle = [(run, row | {"saved_cost_per_day": None}) for run, row in idle_of(data, runs)]
    advices = (
        each
        for advisor in advisors
        for each in with_stops(advisor.for_runs(runs, advisor.everybodys), idle, advisor)
    )
    ranked = sorted(advices, key=lambda each: -each.need.hours)
    blocks = []
    for advice in ranked[:most]:
        text = f"{label_of(advice)}: {sentences(advice, _own_currency(advisors))}"
        blocks.append(textwrap.fill(" ".join(text.split()), _MAIL_WIDTH, break_on_hyphens=False))
        blocks += [advice.change] if advice.change else []
    for system in {
        each.need.system for each in ranked[:most] if each.choice and each.choice.changes
    }:
        blocks.append(textwrap.fill(SYSTEMS[system].advice_writer().HOW_TO_APPLY, _MAIL_WIDTH))
    if len(ranked) > most or not ranked:
        blocks.append("For advice on any of the jobs, run: gputally rightsize ID")
    return "\n\n".join(blocks)


def _own_currency(advisors: Sequence[Advisor]) -> str | None:
    """Users are told of money only at the site's own prices, never at a cloud's."""
    indicative = any(each.used_list_prices for each in advisors)
    return None if indicative else advisors[0].data.prices.currency


def _advisors(data: Dataset) -> Callable[[str | None], Advisor]:
    @cache
    def of_cluster(cluster: str | None) -> Advisor:
        query = RunQuery(window=data.window, clusters=(cluster,) if cluster else ())
        return Advisor(data, query, required=False)

    return of_cluster


def advice_for_job(data: Dataset, runs: Sequence[Run], idle: Row | None) -> Table:
    advisor = advisor_of(data, runs, with_waits=False)
    rows = []
    for advice in with_stops(advisor.for_runs(runs), as_idle(runs, idle), advisor):
        need, slowdown = advice.need, advice.choice.slowdown if advice.choice else UNCHANGED
        rows.append(
            {
                **{name: getattr(need, name) for name in ("id", "owner", "group", "container")},
                "target": advice.target or None,
                "slowdown": slowdown.likely if advice.choice and not advice.server else None,
                "advice": sentences(advice, _own_currency([advisor])),
                "change": advice.change,
                "kustomize": advice.kustomize,
            }
        )
    hidden = [Column(name, shown=False) for name in ("id", "owner", "group", "target")]
    columns = [
        *hidden,
        Column("slowdown", Kind.DECIMAL, shown=False),
        Column("container", shown=len(rows) > 1, optional=True),
        Column("advice", Kind.PROSE, ""),
        Column("change", Kind.CODE, "", optional=True),
        Column("kustomize", Kind.CODE, shown=False),
    ]
    return Table(name="advice", title="Advice", columns=columns, rows=rows)
