"""Applies a rule to runs. The report, the mail and `why` all come from here."""

from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from msgspec import Struct

from gputally.model.runs import Run
from gputally.model.usage import Usage
from gputally.rules.conditions import Condition
from gputally.rules.frame import GPU_HOURS, HOURS, OWNER, USAGE_COLUMNS, usage_frame
from gputally.rules.rule import Rule

Measure = Callable[[Sequence[Run]], Sequence[Usage]]

_SHARED_CARD = "it shares its card, and its own use of it is not known"
_HAS_OWNER = OWNER.testing("owner", "is", "known", pl.when(OWNER.value.is_not_null()).then(True))
_STILL_RUNNING = "include_running_jobs"


class Verdict(Struct):
    selected: pl.DataFrame  # Runs that meet every condition, whether or not their owner does.
    findings: pl.DataFrame  # Those of the owners who do.
    not_judged: pl.DataFrame  # Runs that fail no condition, but leave one unknown; with `reason`.


class Explained(Struct):
    condition: Condition
    value: Any
    holds: bool | None
    reason: str | None  # Why it is unknown.


def _conditions(rule: Rule) -> list[Condition]:
    return [each for each in (*rule.scope(), *rule.conditions(), _HAS_OWNER) if each]


def judge(rule: Rule, frame: pl.DataFrame, runs: Sequence[Run], measure: Measure) -> Verdict:
    """`frame` is run_frame(runs). Only runs that may still be selected are measured."""
    conditions = _conditions(rule)
    cheap = [each for each in conditions if not each.columns & USAGE_COLUMNS]
    possible = frame.filter(*(each.holds.fill_null(True) for each in cheap))
    # A job that is only too recent would cost queries; any other doubt may yet be ruled out.
    recent = next(each.holds for each in cheap if each.name == _STILL_RUNNING).is_null()
    measured = _with_usage(possible.filter(~recent), runs, measure).with_columns(
        holds=pl.all_horizontal(each.holds for each in conditions),
        hours=HOURS,
        gpu_hours=GPU_HOURS,
    )
    selected = measured.filter("holds").with_columns(**rule.values())
    passing = [each.holds.over("owner") for each in rule.owner_conditions()]
    unknown = [
        possible.filter(recent).with_columns(gpu_hours=GPU_HOURS, reason=_reason(cheap)),
        measured.filter(pl.col("holds").is_null()).with_columns(reason=_reason(conditions)),
    ]
    kept = ["row", "cluster", "owner", "id", "gpu_hours", "reason"]
    return Verdict(
        selected=selected,
        findings=selected.filter(*passing) if passing else selected,
        not_judged=pl.concat(each.select(kept) for each in unknown).sort("row"),
    )


def explain(
    rule: Rule, frame: pl.DataFrame, runs: Sequence[Run], measure: Measure
) -> list[list[Explained]]:
    """Every condition for every run, with none skipped."""
    measured = _with_usage(frame, runs, measure)
    columns = [
        (each, measured.select(value=each.value, holds=each.holds, reason=_reason([each])))
        for each in _conditions(rule)
    ]
    return [
        [Explained(condition, *results.row(row)) for condition, results in columns]
        for row in range(len(runs))
    ]


def explain_owner(rule: Rule, verdict: Verdict, owner: str | None) -> list[Explained]:
    own = verdict.selected.filter(pl.col("owner") == pl.lit(owner, pl.String))
    return [
        Explained(each, *own.select(value=each.value, holds=each.holds, reason=None).row(0))
        for each in rule.owner_conditions()
    ]


def _with_usage(frame: pl.DataFrame, runs: Sequence[Run], measure: Measure) -> pl.DataFrame:
    own = [runs[row] for row in frame["row"].to_list()]
    return frame.hstack(usage_frame(own, measure(own) if own else []))


def _reason(conditions: list[Condition]) -> pl.Expr:
    """That of the first unknown condition. The source's own account of a gap says the most."""

    def why(condition: Condition) -> pl.Expr:
        general = pl.lit(condition.if_unknown)
        if not condition.columns & USAGE_COLUMNS:
            return general
        return pl.coalesce(pl.when("whole_card").then(pl.lit(_SHARED_CARD)), "missing", general)

    return pl.coalesce(pl.when(each.holds.is_null()).then(why(each)) for each in conditions)
