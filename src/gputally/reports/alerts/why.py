"""Why did each rule pick this job, or pass it over?"""

from collections.abc import Sequence

import polars as pl
import polars.selectors as cs
from msgspec import Struct

from gputally.config.load import Entry
from gputally.dataset.base import Dataset
from gputally.model.limits import BRIEF_RUNS, MOST_RUNS_LISTED
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Run
from gputally.reports.alerts.entries import chosen_entries, policy_of, start_history
from gputally.reports.alerts.evidence import history_of
from gputally.reports.alerts.exemptions import with_exemptions
from gputally.reports.alerts.judged_runs import JudgedRuns
from gputally.reports.alerts.past_actions import PastActions, find_runs
from gputally.rules import CARD_RULES
from gputally.rules.engine import Judgement, judge_all
from gputally.rules.history import History
from gputally.rules.rule import Rule, TopOwnersRule

_SUMMARISED = (
    "Runs that fare alike are counted together, and the values are those of the first. --all lists "
    "every run, and a run's own id gives it alone."
)


def why_report(
    data: Dataset, rules: Sequence[str], run_id: str, *, every_run: bool = False
) -> Report:
    entries = [each for each in chosen_entries(data, rules) if each.rule not in CARD_RULES]
    policies = [with_exemptions(data, policy_of(entry)) for entry in entries]
    runs = find_runs(data, run_id)
    past = PastActions(data, runs)
    own = history_of(data, runs)
    _go_by_samples(own, runs)
    # An owner's threshold is a sum over the window, so it takes the whole alert to know.
    judged = {each.name: each.rule for each in policies if each.rule.JUDGED_BY_ENGINE}
    alerts = _owners_verdicts(data, [each for each in entries if each.name in judged], judged, runs)
    runs = own.runs()
    in_brief = len(runs) > BRIEF_RUNS and not every_run
    summarised = in_brief and len(runs) > MOST_RUNS_LISTED
    shown = _Rows()
    whole = _Rows() if in_brief and not summarised else shown
    for policy in policies:
        judged_runs = JudgedRuns(data, policy, own, runs, alerts.get(policy.name), past)
        each_alone = {place: run.copies for place, run in enumerate(runs)}
        shown.add(judged_runs, judged_runs.alike() if in_brief else each_alone)
        if whole is not shown:
            whole.add(judged_runs, each_alone)
    if summarised:
        data.remarks.note(_SUMMARISED)
    which = [
        Column("runs", Kind.COUNT, shown=in_brief, trailing=True),
        Column("id", label="Such as" if in_brief else None, shown=len(runs) > 1),
        Column("started_at", Kind.TIME, shown=len({run.id for run in runs}) < len(runs)),
        Column("owner", shown=False),
        Column("group", shown=False),
    ]
    telling = {row["rule"] for row in shown.verdicts if row["verdict"] != "passed over"}
    brief = [row for row in shown.to_the_point if row["rule"] in telling or row["holds"] is False]
    several = len(policies) > 1
    tables = [
        Table(
            name="verdicts",
            title="Verdict",
            columns=[Column("rule"), *which, Column("verdict"), Column("because", Kind.PROSE)],
            rows=whole.verdicts,
            brief=None if whole is shown else shown.verdicts,
            brief_caption=None if whole is shown else _SUMMARISED,
        ),
        past.table(),
        Table(
            name="conditions",
            title="Conditions",
            columns=[
                Column("rule", shown=several),
                *which,
                Column("condition"),
                Column("value"),
                Column("test"),
                Column("threshold", Kind.PROSE),
                Column("unit", optional=True, spare=1),
                Column("holds", Kind.FLAG),
                Column("reason", Kind.PROSE, "Unknown because", optional=True),
                Column("sentence", Kind.PROSE, "In words", shown=False, trailing=True),
            ],
            rows=whole.conditions,
            brief=brief if several else shown.to_the_point,
            brief_caption="Of a rule that passed it over, only what it failed: --rule shows all."
            if several
            else None,
        ),
    ]
    return data.report("why", f"Why {run_id}", tables, window=data.window, main_table="conditions")


def _go_by_samples(history: History, runs: Sequence[Run]) -> None:
    """As `job` does, for the runs that were asked about."""
    rows = history.frame.filter(pl.col("id").is_in([run.id for run in runs]))["row"]
    history.figures(rows)
    history.check_summaries(rows)


def _owners_verdicts(
    data: Dataset, entries: Sequence[Entry], rules: dict[str, Rule], runs: Sequence[Run]
) -> dict[str, Judgement]:
    """Other people's runs matter only to a rank or a share, and are read only if that decides."""
    owners = sorted({run.owner for run in runs if run.owner})
    history = start_history(data, entries, owners=owners)()
    _go_by_samples(history, runs)
    verdicts = dict(zip(rules, judge_all([*rules.values()], history, owners), strict=True))
    ranking = [name for name, rule in rules.items() if isinstance(rule, TopOwnersRule)]
    unknown = pl.when(False).then(cs.by_name("rank", "proportion_pct", require_all=False))
    for name in ranking:
        verdicts[name].owners = verdicts[name].owners.with_columns(unknown)
    if deciding := [name for name in ranking if verdicts[name].owners["listed"].any()]:
        history = start_history(data, [each for each in entries if each.name in deciding])()
        _go_by_samples(history, runs)
        among_all = judge_all([rules[name] for name in deciding], history)
        verdicts.update(zip(deciding, among_all, strict=True))
    return verdicts


class _Rows(Struct):
    verdicts: list[Row] = []
    conditions: list[Row] = []
    to_the_point: list[Row] = []  # An owner's sums say nothing of a run that is not in them.

    def add(self, judged: JudgedRuns, stands_for: dict[int, int]) -> None:
        """`stands_for` has the places to add, each with the number of runs that are like it."""
        for place, count in stands_for.items():
            run, (rows, of_owner, verdict) = judged.runs[place], judged.of(place)
            label = {"rule": judged.name, "runs": count, "id": run.id, "started_at": run.started_at}
            label |= {"owner": run.owner, "group": run.group}
            labelled = [label | row for row in (*rows, *of_owner)]
            ruled_out = any(row["holds"] is False for row in rows)
            self.conditions += labelled
            self.to_the_point += labelled[: len(rows)] if ruled_out else labelled
            self.verdicts.append(label | verdict)
