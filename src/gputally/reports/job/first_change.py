"""The one thing to change first about each workload: a rule's advice, or that of `rightsize`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.report import Row
from gputally.model.runs import Run
from gputally.reports.alerts.entries import Policy, chosen_entries, policy_of
from gputally.reports.alerts.evidence import history_of
from gputally.reports.rightsize.advice_text import change_in_brief
from gputally.reports.rightsize.advisor import advisor_of
from gputally.reports.rightsize.stopping import idle_of
from gputally.reports.workloads.idle import idle_text
from gputally.rules import WITHOUT_HISTORY
from gputally.rules.engine import judge_all, reads_gpus, reads_hangs
from gputally.rules.policies.low_gpu_efficiency import LowGpuEfficiency
from gputally.rules.rule import TopOwnersRule

_SENDS_TO_RIGHTSIZE = "gpu-model-too-powerful"
# A GPU that does not work comes before one of the wrong size.
_IDLE, _GPU_FAULT, _GPU_SIZE, _LOW_USE, _OTHER = range(5)
_SHORTEST_ADVICE = 40  # In characters. A shorter first sentence only leads in to the second.


class _Change(NamedTuple):
    rank: int
    run: Run
    advised_by: str
    text: str


def first_changes(data: Dataset, runs: Sequence[Run]) -> dict[tuple[str | None, str], Row]:
    """By cluster and workload."""
    changes = [*_of_rightsize(data, runs), *_of_rules(data, runs)]
    first: dict[tuple[str | None, str], Row] = {}
    for _, run, source, text in sorted(changes, key=lambda each: each.rank):
        first.setdefault((run.cluster, run.workload), {"first_change": text, "advised_by": source})
    return first


def _of_rightsize(data: Dataset, runs: Sequence[Run]) -> Iterator[_Change]:
    for run, row in idle_of(data, runs):
        yield _Change(_IDLE, run, "rightsize", idle_text(row, data.prices.currency))
    for run, advice in advisor_of(data, runs, with_waits=False).for_each_run(runs):
        if text := change_in_brief(advice):
            yield _Change(_GPU_SIZE if advice.changes_gpus else _OTHER, run, "rightsize", text)


def _of_rules(data: Dataset, runs: Sequence[Run]) -> Iterator[_Change]:
    """A run counts even where its owner's sum is too small for a mail."""
    with data.remarks.muted():  # Which rules are off is of no use to a researcher.
        entries = [each for each in chosen_entries(data, ()) if each.rule not in WITHOUT_HISTORY]
    policies = [*filter(_advises_on_a_run, map(policy_of, entries))]
    history = history_of(data, runs)
    every, judged = history.frame["row"], history.runs()
    history.figures(every)
    history.check_summaries(every)
    verdicts = judge_all([each.rule for each in policies], history)
    for policy, verdict in zip(policies, verdicts, strict=True):
        rule, selected = policy.rule, verdict.selected
        rank = _GPU_FAULT if reads_gpus(rule) or reads_hangs(rule) else _OTHER
        if isinstance(rule, LowGpuEfficiency):  # Its threshold is otherwise for an owner's mean.
            low = history.figures(every).filter(pl.col("util_pct") <= rule.eff_thres_pct)
            rank, selected = _LOW_USE, selected.join(low, on="row", how="semi")
        end = rule.CHANGE.find(". ", _SHORTEST_ADVICE)
        text = rule.CHANGE if end < 0 else rule.CHANGE[: end + 1]
        yield from (_Change(rank, judged[row], policy.name, text) for row in selected["row"])


def _advises_on_a_run(policy: Policy) -> bool:
    """Other rules that rank owners say nothing of any one of their runs."""
    rule = policy.rule
    of_runs = isinstance(rule, LowGpuEfficiency) or not isinstance(rule, TopOwnersRule)
    return of_runs and bool(rule.CHANGE) and policy.kind != _SENDS_TO_RIGHTSIZE
