"""Which runs break the site's rules?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from operator import itemgetter
from string import Formatter
from typing import Any

import polars as pl
import polars.selectors as cs
from msgspec import Struct
from msgspec.structs import asdict, replace

from gputally.config.decode import nearest
from gputally.dataset.base import Dataset
from gputally.model.exemptions import MISSPELT_EXEMPTION
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.rows import FrameRows, column_values
from gputally.model.runs import Run
from gputally.model.units import counted
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.exemptions import unknown_names, with_exemptions
from gputally.reports.alerts.faults import faults
from gputally.reports.alerts.hangs import HANG_COLUMNS
from gputally.reports.alerts.strays import stray_cards
from gputally.rules import OPERATORS
from gputally.rules.engine import Judgement, judge, judge_all, reads_hangs
from gputally.rules.history import History
from gputally.rules.rule import SERVING_CHANGE, Finding, Judged, Rule

IDS_SHOWN = 3
OWNERS_SHOWN = 5  # For each rule, where there are several.

_KNOWN_HOURS = pl.when(pl.col("gpu_hours").count() > 0).then(pl.col("gpu_hours").sum())
_WHOSE = [Column("rule"), Column("cluster"), Column("owner"), Column("group", shown=False)]
_FINDING_COLUMNS = [
    *_WHOSE,
    Column("id"),
    Column("name", optional=True, trailing=True, spare=2),
    Column("pool", label="Partition"),
    Column("purpose", shown=False),
    Column("gpus", Kind.COUNT),
    Column("gpu_hours", Kind.DECIMAL, "GPU-hours"),
    Column("util_pct", Kind.PERCENT, "GPU util"),
    Column("mem_peak_gib", Kind.GIB, "GPU mem peak"),
]
_NOT_JUDGED_COLUMNS = [
    *_WHOSE,
    Column("id"),
    Column("gpu_hours", Kind.DECIMAL, "GPU-hours"),
    Column("reason", Kind.PROSE),
]


class Offender(Struct):
    """One owner's findings under one entry: what one notice is about."""

    owner: str
    findings: Sequence[Row]
    runs: Sequence[Run]  # One for each finding.
    totals: Finding  # The owner's row.
    cost: str  # In a line.

    @property
    def gpu_hours(self) -> float:
        return float(sum(filter(None, column_values(self.findings, "gpu_hours"))))


class Alert(Struct):
    policy: Policy
    verdict: Judgement
    offenders: list[Offender]  # Those who are to be told, by rank.
    only_listed: list[Offender] = []  # Those who pass the operators' threshold and not their own.


class NoticeOutcome(Struct, frozen=True):
    rule: str
    owner: str
    action: str
    status: str  # dry-run, done, suppressed or failed.
    detail: str | None = None


class _RunsAt(Sequence[Run]):
    """Read only when asked for: a store would have to fetch them."""

    def __init__(self, history: History, rows: pl.Series) -> None:
        self._history, self._rows = history, rows

    @cached_property
    def _runs(self) -> list[Run]:
        return self._history.runs(self._rows.to_list())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, place: Any) -> Any:
        return self._runs[place]


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        return "?" if value is None else format(value, format_spec)


def find_alerts(data: Dataset, policies: Sequence[Policy], history: History) -> list[Alert]:
    """In the order of `policies`, without those that the engine does not judge."""
    policies = [with_exemptions(data, each) for each in policies if each.rule.JUDGED_BY_ENGINE]
    of_runs = [each.rule for each in policies if each.rule.JUDGES is Judged.RUNS]
    verdicts = iter(judge_all(of_runs, history))
    alerts = []
    for policy in policies:
        if policy.rule.JUDGES is Judged.RUNS:
            _note_unmatched_names(data, policy, history.frame)
            alerts.append(_alert(policy, next(verdicts), history))
            continue
        if data.telemetry is None:
            data.remarks.note(f"{policy.name} was not run: it needs --prometheus or --scrape.")
        cards = data.once(faults if policy.rule.JUDGES is Judged.FAULTS else stray_cards)
        alerts.append(_alert(policy, judge(policy.rule, cards), cards))
    return alerts


def _note_unmatched_names(data: Dataset, policy: Policy, frame: pl.DataFrame) -> None:
    """A mistyped name would otherwise pass for a well-behaved cluster."""
    rule = policy.rule
    known = (
        {key: frame[key].drop_nulls().unique().to_list() for key in ("owner", "group")}
        if rule.exemptions
        else {}
    )
    for key, name, hint in unknown_names(rule.exemptions, known):
        if hint:  # Without a like name, they have merely run nothing in the window.
            data.remarks.note(f"{MISSPELT_EXEMPTION}no job is of the {key} {name!r}. {hint}")
    places = {"cluster": rule.cluster, "pool": rule.partitions, "group": rule.groups}
    for column, names in ((column, names) for column, names in places.items() if names):
        for name in (name for name in names if name not in ("*", "all")):
            if (frame[column] == name).any() or (
                column == "cluster" and name.lower() in frame[column]
            ):
                continue
            seen = frame[column].drop_nulls().unique().to_list()
            hint = nearest(name, seen) if seen else ""
            noun = "partition" if column == "pool" else column
            said = f"{policy.name}: no job in the window is of the {noun} {name!r}."
            data.remarks.note(f"{said} {hint}" if hint.startswith("Did") else said)


def _alert(policy: Policy, verdict: Judgement, history: History) -> Alert:
    found = verdict.findings
    places = found.with_row_index("place").group_by("owner").agg("place")
    owners = verdict.owners.join(places, on="owner", maintain_order="left")
    alert = Alert(policy, verdict, [], [])
    for totals, own in zip(owners.drop("place").to_dicts(), owners["place"], strict=True):
        runs, cost = (
            _RunsAt(history, found["row"][own]),
            _Wording().format(policy.rule.COST, **totals),
        )
        offender = Offender(totals["owner"], FrameRows(found, own), runs, totals, cost)
        (alert.offenders if totals["told"] else alert.only_listed).append(offender)
    return alert


def alerts_report(
    data: Dataset, alerts: Sequence[Alert], outcomes: Sequence[NoticeOutcome]
) -> Report:
    status = {(each.rule, each.owner): each for each in reversed(outcomes)}
    owners = [row for alert in alerts for row in _owner_rows(alert, status)]
    by_rule = groupby(owners, itemgetter("rule"))
    first = [row for _, own in by_rule for row in islice(own, OWNERS_SHOWN if alerts[1:] else None)]
    finding_columns = _finding_columns([alert.policy.rule for alert in alerts])
    findings = _of_all(alerts, _in_owners_order, finding_columns)
    not_judged = _of_all(alerts, lambda verdict: verdict.not_judged, _NOT_JUDGED_COLUMNS)
    rule = Column("rule", shown=len(alerts) > 1)
    hours = Column("gpu_hours", Kind.DECIMAL, "GPU-hours")
    outcome = [Column("status", Kind.STATUS, "Mail"), Column("detail", Kind.PROSE, optional=True)]
    tables = [
        Table(
            name="owners",
            title=alerts[0].policy.title if len(alerts) == 1 else "Owners",
            columns=[
                rule,
                Column("owner"),
                Column("gpu_hours", Kind.DECIMAL, "GPU-hours", shown=False),
                Column("jobs", Kind.COUNT),
                Column("cost", Kind.PROSE),
                Column("ids", label="IDs", shown=len(alerts) == 1),
                *outcome,
            ],
            rows=owners,
            brief=first if len(first) < len(owners) else None,
            brief_caption=f"The first {OWNERS_SHOWN} of each rule. --table owners has all."
            if len(first) < len(owners)
            else None,
        ),
        Table(
            name="changes",
            title="What to change",
            columns=[rule, Column("change", Kind.PROSE)],
            rows=_changes(alerts),
        ),
        Table(
            name="findings",
            title="Findings",
            columns=finding_columns,
            rows=FrameRows(findings),
            shown=False,
        ),
        Table(
            name="reasons",
            title="Not judged",
            columns=[rule, Column("jobs", Kind.COUNT), hours, Column("reason", Kind.PROSE)],
            rows=[row for alert in alerts for row in reasons_not_judged(alert)],
            brief=_reasons_together(alerts) if len(alerts) > 1 else None,
        ),
        Table(
            name="not_judged",
            title="Not judged",
            columns=_NOT_JUDGED_COLUMNS,
            rows=FrameRows(not_judged),
            shown=False,
        ),
        Table(
            name="outcomes",
            title="Outcomes",
            columns=[Column("rule"), Column("owner"), Column("action"), *outcome],
            rows=[*map(asdict, outcomes)],
            shown=False,
        ),
    ]
    if of_hangs := [alert for alert in alerts if reads_hangs(alert.policy.rule)]:
        columns = [Column("cluster", shown=False), Column("owner"), Column("id"), *HANG_COLUMNS]
        columns.append(Column("group", shown=False))
        hung = FrameRows(_of_all(of_hangs, _in_owners_order, columns))
        table = Table(name="hangs", title="Hung now", columns=columns, rows=hung)
        tables.insert(1, table.shortened(OWNERS_SHOWN))
    if findings.height or not_judged.height:
        data.remarks.note(
            "--table findings and --table not_judged list the jobs; `gputally why ID` explains one."
        )
    if any(each.status == "dry-run" for each in outcomes):
        data.remarks.note(
            "This dry run sent and wrote nothing. --preview shows the mails; --send sends them."
        )
    people = len({row["owner"] for row in owners} - {OPERATORS})
    unknown = not_judged.n_unique(["cluster", "id"])
    headline = f"{counted(len(findings), 'finding')} for {counted(people, 'owner')}"
    headline += " and the operators" if any(row["owner"] == OPERATORS for row in owners) else ""
    headline += f"; {counted(unknown, 'job')} could not be judged." if unknown else "."
    return data.report(
        "alerts", "Alerts", tables, window=data.window, headline=headline, main_table="findings"
    )


def reasons_not_judged(alert: Alert) -> Iterator[Row]:
    counts = _by_reason(alert.verdict.not_judged)
    return counts.with_columns(rule=pl.lit(alert.policy.name)).iter_rows(named=True)


def _reasons_together(alerts: Sequence[Alert]) -> list[Row]:
    """Most rules miss the same jobs for the same reasons, so each job is counted once."""
    unjudged = pl.concat(alert.verdict.not_judged for alert in alerts)
    counts = _by_reason(unjudged.unique(["row", "id", "reason"]))
    return counts.with_columns(rule=pl.lit("any")).to_dicts()


def _by_reason(unjudged: pl.DataFrame) -> pl.DataFrame:
    counts = unjudged.group_by("reason").agg(jobs=pl.len(), gpu_hours=_KNOWN_HOURS)
    return counts.sort("jobs", "reason", descending=[True, False])


def _finding_columns(rules: list[Rule]) -> list[Column]:
    """Each rule's own figures follow those that all share."""
    shared = {column.name for column in _FINDING_COLUMNS}
    own = dict.fromkeys(name for rule in rules for name in rule.values() if name not in shared)
    typed = {each.name: replace(each, shown=False) for each in HANG_COLUMNS}
    typed["fault"] = Column("fault", optional=True)  # A card has a finding for each.
    more = (typed.get(name) or Column(name, shown=False) for name in own if name[0] != "_")
    return [*_FINDING_COLUMNS, *more]


def _changes(alerts: Sequence[Alert]) -> list[Row]:
    rows, serving = [], []
    for alert in alerts:
        found, rule = alert.verdict.findings, alert.policy.rule
        if found.height and rule.CHANGE:
            rows.append({"rule": alert.policy.name, "change": rule.CHANGE})
        if rule.ABOUT_IDLE_GPUS and "serving" in found["purpose"]:
            serving.append({"rule": alert.policy.name, "change": SERVING_CHANGE})
    return rows + serving[:1]


def _of_all(
    alerts: Sequence[Alert], rows_of: Callable[[Judgement], pl.DataFrame], columns: list[Column]
) -> pl.DataFrame:
    names = [column.name for column in columns]
    parts = (
        rows_of(each.verdict).select(
            cs.by_name(names, require_all=False), rule=pl.lit(each.policy.name)
        )
        for each in alerts
    )
    return pl.concat(
        [pl.DataFrame(schema=dict.fromkeys(names, pl.Null)), *parts], how="diagonal_relaxed"
    )


def _in_owners_order(verdict: Judgement) -> pl.DataFrame:
    """Those who are mailed come first."""
    owners = verdict.owners.sort("told", descending=True, maintain_order=True).select("owner")
    return owners.join(verdict.findings, on="owner", maintain_order="left_right")


def _owner_rows(alert: Alert, outcomes: Mapping[tuple[str, str], NoticeOutcome]) -> Iterator[Row]:
    ids, rule = pl.col("id").unique(maintain_order=True), alert.policy.name
    more = pl.when(ids.len() > IDS_SHOWN).then(pl.lit(", …")).otherwise(pl.lit(""))
    sums = alert.verdict.findings.group_by("owner").agg(
        gpu_hours=_KNOWN_HOURS, jobs=ids.len(), ids=ids.head(IDS_SHOWN).str.join(", ") + more
    )
    by_owner = sums.rows_by_key("owner", named=True, include_key=True, unique=True)
    for offender in (*alert.offenders, *alert.only_listed):
        row = {"rule": rule, "cost": offender.cost, **by_owner[offender.owner]}
        if outcome := outcomes.get((rule, offender.owner)):
            row |= {"status": outcome.status, "detail": outcome.detail}
        elif not offender.totals["told"]:
            row["detail"] = "too little for a mail"
        yield row
