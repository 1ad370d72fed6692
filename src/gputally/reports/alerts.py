"""Which runs break the site's rules?"""

from collections.abc import Iterator, Sequence
from functools import partial

import polars as pl
from msgspec import Struct

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Run
from gputally.model.units import counted
from gputally.reports.entries import Policy
from gputally.reports.measure import measure
from gputally.reports.site import Site
from gputally.rules.engine import Verdict, judge
from gputally.rules.frame import run_frame
from gputally.rules.rule import Finding

IDS_SHOWN = 3

_FINDING_COLUMNS = [
    Column("rule"),
    Column("cluster"),
    Column("owner"),
    Column("id"),
    Column("pool", label="Partition"),
    Column("gpus", Kind.COUNT),
    Column("gpu_hours", Kind.DECIMAL, "GPU-hours"),
    Column("util_pct", Kind.PERCENT, "GPU util"),
    Column("mem_peak_gib", Kind.GIB, "GPU mem peak"),
]
_NOT_JUDGED_COLUMNS = [
    Column("rule"),
    Column("cluster"),
    Column("owner"),
    Column("id"),
    Column("gpu_hours", Kind.DECIMAL, "GPU-hours"),
    Column("reason", Kind.PROSE),
]


class Offender(Struct):
    """One owner's findings under one entry: what one notice is about."""

    owner: str
    findings: list[Finding]
    first_run: Run

    @property
    def gpu_hours(self) -> float:
        return float(sum(finding["gpu_hours"] for finding in self.findings))


class Alert(Struct):
    policy: Policy
    verdict: Verdict
    offenders: list[Offender]  # Most GPU-hours first.


class Outcome(Struct, frozen=True):
    rule: str
    owner: str
    action: str
    status: str  # dry-run, done, suppressed or failed.
    detail: str | None = None


def find_alerts(
    site: Site, policies: Sequence[Policy], runs: Sequence[Run], *, clip_start: bool = False
) -> list[Alert]:
    """`clip_start` counts no hours from before the window."""
    since = site.window.start if clip_start and site.window else None
    frame = run_frame(runs, site.settings.partition_renamings, since)
    verdicts = [judge(each.rule, frame, runs, partial(measure, site)) for each in policies]
    return [
        Alert(policy, verdict, _offenders(verdict, runs))
        for policy, verdict in zip(policies, verdicts, strict=True)
    ]


def _offenders(verdict: Verdict, runs: Sequence[Run]) -> list[Offender]:
    offenders: dict[str, Offender] = {}
    for finding in verdict.findings.iter_rows(named=True):
        if finding["owner"] not in offenders:
            offenders[finding["owner"]] = Offender(finding["owner"], [], runs[finding["row"]])
        offenders[finding["owner"]].findings.append(finding)
    return sorted(offenders.values(), key=lambda each: (-each.gpu_hours, each.owner))


def alerts_report(site: Site, alerts: Sequence[Alert], outcomes: Sequence[Outcome]) -> Report:
    status = {(each.rule, each.owner): each for each in outcomes}
    owners = [
        _owner_row(alert.policy.name, offender, status.get((alert.policy.name, offender.owner)))
        for alert in alerts
        for offender in alert.offenders
    ]
    findings = [
        {**finding, "rule": alert.policy.name}
        for alert in alerts
        for offender in alert.offenders
        for finding in offender.findings
    ]
    not_judged = [row for alert in alerts for row in _named(alert, alert.verdict.not_judged)]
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
                hours,
                Column("jobs", Kind.COUNT),
                Column("ids", label="IDs"),
                *outcome,
            ],
            rows=owners,
        ),
        Table(
            name="findings", title="Findings", columns=_FINDING_COLUMNS, rows=findings, shown=False
        ),
        Table(
            name="reasons",
            title="Not judged",
            columns=[rule, Column("jobs", Kind.COUNT), hours, Column("reason", Kind.PROSE)],
            rows=[row for alert in alerts for row in reasons_not_judged(alert)],
        ),
        Table(
            name="not_judged",
            title="Not judged",
            columns=_NOT_JUDGED_COLUMNS,
            rows=not_judged,
            shown=False,
        ),
        Table(
            name="outcomes",
            title="Outcomes",
            columns=[Column("rule"), Column("owner"), Column("action"), *outcome],
            rows=[
                {name: getattr(each, name) for name in each.__struct_fields__} for each in outcomes
            ],
            shown=False,
        ),
    ]
    if findings or not_judged:
        site.remarks.note(
            "--table findings and --table not_judged list the jobs; `gputally why ID` explains one."
        )
    if any(each.status == "dry-run" for each in outcomes):
        site.remarks.note(
            "Nothing was sent or written. --preview shows the mails; --send sends them."
        )
    people = len({row["owner"] for row in owners})
    headline = f"{counted(len(findings), 'finding')} for {counted(people, 'owner')}"
    headline += f"; {counted(len(not_judged), 'job')} could not be judged." if not_judged else "."
    return site.report(
        "alerts", "Alerts", tables, window=site.window, headline=headline, main_table="findings"
    )


def reasons_not_judged(alert: Alert) -> Iterator[Row]:
    hours = pl.col("gpu_hours")
    counts = alert.verdict.not_judged.group_by("reason").agg(
        jobs=pl.len(), gpu_hours=pl.when(hours.count() > 0).then(hours.sum())
    )
    return _named(alert, counts.sort("jobs", "reason", descending=[True, False]))


def _named(alert: Alert, frame: pl.DataFrame) -> Iterator[Row]:
    return frame.with_columns(rule=pl.lit(alert.policy.name)).iter_rows(named=True)


def _owner_row(rule: str, offender: Offender, outcome: Outcome | None) -> Row:
    ids = [finding["id"] for finding in offender.findings]
    return {
        "rule": rule,
        "owner": offender.owner,
        "gpu_hours": offender.gpu_hours,
        "jobs": len(ids),
        "ids": ", ".join(ids[:IDS_SHOWN]) + (", …" if len(ids) > IDS_SHOWN else ""),
        "status": outcome and outcome.status,
        "detail": outcome and outcome.detail,
    }
