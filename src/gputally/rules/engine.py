"""Applies a rule to runs. The report, the mail and `why` all come from here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

import polars as pl
from msgspec import Struct

from gputally.model.run_table import HOST_COLUMNS, USAGE_COLUMNS
from gputally.model.runs import Phase
from gputally.rules.conditions import Condition
from gputally.rules.frame import OWNER, SHARED_CARD, hours_of
from gputally.rules.history import History
from gputally.rules.rule import RUNNING_JOBS, Conditions, Rule

_RULES_REMEMBERED = 128  # Building a rule's expressions takes longer than judging a few runs.
_SHARED_CARD = "it shares its card, and its own use of it is not known"
_KEPT = ("row", "cluster", "owner", "group", "id", "gpu_hours")
_ALWAYS = (*_KEPT, "gpus", "seconds", "missing", "whole_card", "mem_whole_card")
_HUNG = "hung_minutes"  # With it come the other columns of a hang.
_COSTLY = USAGE_COLUMNS | {_HUNG, "server", "idle_seconds"}
_OF_THE_CARD = {"whole_card", "mem_whole_card"}
# Every finding shows these, and a shared card's must not pass for the run's.
_OWN_FIGURES = {
    "util_pct": pl.when(~pl.col("whole_card")).then("util_pct"),
    "mem_peak_gib": pl.when(~pl.col("mem_whole_card")).then("mem_peak_gib"),
}


class Judgement(Struct):
    selected: pl.DataFrame  # Which runs meet every condition, whether or not their owner does.
    owners: pl.DataFrame  # Of those runs, by rank; with the flags `listed` and `told`.
    findings: pl.DataFrame  # The selected runs of the owners who are either.
    not_judged: pl.DataFrame  # Runs that fail no condition, but leave one unknown; with `reason`.


class Explained(Struct):
    condition: Condition
    value: Any
    holds: bool | None
    reason: str | None  # Why it is unknown.


class _Plan:
    """The conditions, apart from those that need figures, and the runs that pass the others."""

    def __init__(self, rule: Rule, history: History, owners: Collection[str] | None) -> None:
        self.rule = rule
        self.conditions = run_conditions(rule)
        self.cheap = [each for each in self.conditions if not each.columns & _COSTLY]
        read = _columns_read(rule)
        self.needs_figures = bool(read & USAGE_COLUMNS)
        self.reads_gpus = reads_gpus(rule)
        # Most of the work is copying rows, so only the columns that are read are copied.
        self.columns = read.union(_ALWAYS)
        # A job that is only too recent would cost queries; any other doubt may yet be ruled out.
        recent = next(
            (each.holds.is_null() for each in self.cheap if each.name == RUNNING_JOBS),
            pl.lit(False),
        )
        possible = _all(self.cheap).fill_null(True)
        if owners is not None:
            possible &= pl.col("owner").is_in(list(owners))
        marks = history.frame.select("row", possible=possible, recent=recent).filter("possible")
        self.recent_rows = marks.filter("recent")["row"]
        self.rows = marks.filter(~pl.col("recent"))["row"]


@lru_cache(_RULES_REMEMBERED)
def _columns_read(rule: Rule) -> set[str]:
    shown = [*rule.values().values(), *rule.owner_values().values()]
    if (look_back := rule.look_back_seconds()) is not None:
        shown.append(look_back)
    read = {name for each in shown for name in each.meta.root_names()}
    return read.union(*(each.columns for each in run_conditions(rule)))


def reads_gpus(rule: Rule) -> bool:
    return bool(_columns_read(rule) & USAGE_COLUMNS - HOST_COLUMNS)


def reads_hangs(rule: Rule) -> bool:
    return _HUNG in _columns_read(rule)


def reads_quiet_time(rule: Rule) -> bool:
    return "quiet_seconds" in _columns_read(rule)


def reads_hosts(rule: Rule) -> bool:
    """Whether it needs CPUs and host memory, which are about half of all the readings."""
    return bool(_columns_read(rule) & HOST_COLUMNS)


@lru_cache(_RULES_REMEMBERED)
def run_conditions(rule: Rule) -> list[Condition]:
    return _set([*rule.scope(), *rule.conditions(), OWNER.known("owner")])


def judge(rule: Rule, history: History) -> Judgement:
    return judge_all([rule], history)[0]


def judge_all(
    rules: Sequence[Rule], history: History, owners: Collection[str] | None = None
) -> list[Judgement]:
    """Only runs that may still be selected are measured, and in one pass for all the rules.

    Nobody is named on a summary that samples contradict: the samples of the runs that are found
    are read, and all is judged again, since an owner's sums and rank may then bring in others.

    With `owners`, other people's runs are not judged, so ranks are only among those.
    """
    plans = [_Plan(rule, history, owners) for rule in rules]
    if len(plans) > 1:
        for last_seconds, rows in _to_measure(plans, history).items():
            history.figures(rows, last_seconds)
    verdicts = [_judge(plan, history) for plan in plans]
    while history.check_summaries(_found_on_gpu_figures(plans, verdicts)):
        verdicts = [_judge(plan, history) for plan in plans]
    return verdicts


def _found_on_gpu_figures(plans: Sequence[_Plan], verdicts: Sequence[Judgement]) -> pl.Series:
    pairs = zip(plans, verdicts, strict=True)
    found = [verdict.findings["row"] for plan, verdict in pairs if plan.reads_gpus]
    return pl.concat([pl.Series("row", [], pl.UInt32), *found])


def measure_ended(rules: Sequence[Rule], history: History) -> None:
    """In one pass, for whoever is going to judge the history piece by piece."""
    rows = _to_measure([_Plan(rule, history, None) for rule in rules], history).get(None)
    if rows is not None:
        history.figures(rows.filter(history.at(rows, ["phase"])["phase"] == Phase.ENDED.value))


def _to_measure(plans: Sequence[_Plan], history: History) -> dict[float | None, pl.Series]:
    """Rows, by how far back their figures reach."""
    wanted: defaultdict[float | None, list[pl.Series]] = defaultdict(list)
    for plan in (plan for plan in plans if plan.needs_figures):
        if (look_back := plan.rule.look_back_seconds()) is None:
            wanted[None].append(plan.rows)
            continue
        reaches = history.at(plan.rows, plan.columns).select("row", last=look_back)
        for (last_seconds,), part in reaches.group_by("last"):
            wanted[last_seconds].append(part["row"])
    return {last: pl.concat(rows).unique().sort() for last, rows in wanted.items()}


def _judge(plan: _Plan, history: History) -> Judgement:
    rule = plan.rule

    def with_figures(part: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
        if seconds := rule.pause_seconds():
            return history.with_pauses(part, seconds)
        if not plan.needs_figures:
            return history.with_hangs(part) if reads_hangs(rule) else part
        return history.with_figures(part, rule.look_back_seconds(), names)

    measured = with_figures(history.at(plan.rows, plan.columns), plan.columns)
    measured = measured.with_columns(holds=_all(plan.conditions))
    selected = measured.filter("holds").with_columns(**rule.values()).sort(rule.JOB_ORDER)
    owners = _owners(rule, selected, history.frame)
    flagged = owners.filter(pl.col("listed") | pl.col("told"))["owner"]
    found = selected.select("row", "owner").filter(pl.col("owner").is_in(flagged.implode()))
    unknown = [
        part.select(*_KEPT, reason=_reason(conditions) if len(part) else pl.lit(None, pl.String))
        for part, conditions in (
            (history.at(plan.recent_rows, plan.columns), plan.cheap),
            (measured.filter(pl.col("holds").is_null()), plan.conditions),
        )
    ]
    findings = with_figures(history.at(found["row"]), USAGE_COLUMNS)
    own = _OWN_FIGURES if plan.needs_figures else {}
    return Judgement(
        selected=selected.select(_KEPT),
        owners=owners,
        findings=findings.with_columns(**own | rule.values()),
        not_judged=pl.concat(unknown).sort("row"),
    )


def _owners(rule: Rule, selected: pl.DataFrame, frame: pl.DataFrame) -> pl.DataFrame:
    ids, shown = pl.col("id").unique(maintain_order=True), rule.max_num_jobid_admin
    more = pl.when(ids.len() > shown).then(pl.lit("+ ")).otherwise(pl.lit("  "))
    owners = selected.group_by("owner").agg(
        jobs=pl.len(),
        clusters=pl.col("cluster").unique(),
        gpu_hours=hours_of(pl.col("gpus")),
        ids=ids.head(shown).str.join(",") + more,
        **rule.owner_values(),
    )
    if type(rule).among_others is not Rule.among_others:
        started = (pl.col("phase") != Phase.WAITING.value) & (pl.col("elapsed_seconds") > 0)
        owners = rule.among_others(owners, frame.lazy().filter(started & _all(_set(rule.places()))))
    return (
        owners.sort(rule.RANK_BY, "owner", descending=[True, False], nulls_last=True)
        .with_row_index("rank", 1)
        .with_columns(
            listed=_all(_set(rule.owner_conditions())).fill_null(False),
            told=_all(_set(rule.notice_conditions())).fill_null(False),
        )
    )


class Explanation:
    """Every condition for every run, with none skipped. Runs go by their place in the history."""

    def __init__(self, rule: Rule, history: History) -> None:
        measured = history.with_figures(history.frame, rule.look_back_seconds())
        measured = history.with_hangs(measured) if reads_hangs(rule) else measured
        if seconds := rule.pause_seconds():
            measured = history.with_pauses(measured, seconds)
        self._conditions = run_conditions(rule)
        self._results = measured.select("row", *_explaining(rule)).drop("row")

    def of(self, place: int) -> list[Explained]:
        fours = zip(self._conditions, _in_fours(self._results.row(place)), strict=True)
        return [Explained(each, *result) for each, (applies, *result) in fours if applies]

    def outcomes(self) -> list[int]:
        """For each run. Runs have the same number where only their values differ."""
        return self._results.drop(self._results.columns[1::4]).hash_rows().to_list()

    def meeting_all(self) -> list[int]:
        fours = _in_fours(tuple(map(pl.col, self._results.columns)))
        met = pl.all_horizontal(holds | ~applies.fill_null(False) for applies, _, holds, _ in fours)
        return self._results.select(met.arg_true()).to_series().to_list()


@lru_cache(_RULES_REMEMBERED)
def _explaining(rule: Rule) -> list[pl.Expr]:
    """Four columns for each condition: whether it applies, its value, its result, and why."""
    parts = (
        part
        for each in run_conditions(rule)
        for part in (
            pl.lit(True) if each.applies is None else each.applies,
            each.value,
            each.holds,
            _reason([each]),
        )
    )
    return [part.alias(str(place)) for place, part in enumerate(parts)]


def _in_fours(row: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [row[first : first + 4] for first in range(0, len(row), 4)]


def owner_conditions(rule: Rule) -> list[Condition]:
    both = _set([*rule.owner_conditions(), *rule.notice_conditions()])
    return list({each.name: each for each in both}.values())


def explain_owner(rule: Rule, verdict: Judgement, owner: str | None) -> list[Explained]:
    own = verdict.owners.filter(pl.col("owner") == pl.lit(owner, pl.String))
    if own.is_empty():  # With no selected run, their hours are 0 and they have no ratio or rank.
        own = own.clear(1).with_columns(pl.col("^.*_hours$").fill_null(0))
    return [
        Explained(each, *own.select(value=each.value, holds=each.holds, reason=None).row(0))
        for each in owner_conditions(rule)
    ]


def _set(conditions: Conditions) -> list[Condition]:
    return [each for each in conditions if each]


def _all(conditions: Iterable[Condition]) -> pl.Expr:
    return pl.all_horizontal(pl.lit(True), *(each.holds for each in conditions))


def _reason(conditions: list[Condition]) -> pl.Expr:
    """That of the first unknown condition. The source's own account of a gap says the most."""

    def why(condition: Condition) -> pl.Expr:
        general = pl.lit(condition.if_unknown)
        if _HUNG in condition.columns:
            return pl.coalesce("hang_doubt", general)
        if not condition.columns & USAGE_COLUMNS:
            return general
        shared = SHARED_CARD & bool(condition.columns & _OF_THE_CARD)
        return pl.coalesce(pl.when(shared).then(pl.lit(_SHARED_CARD)), "missing", general)

    return pl.coalesce(pl.when(each.holds.is_null()).then(why(each)) for each in conditions)
