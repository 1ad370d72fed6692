"""Why did each rule pick this job, or pass it over?"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Run
from gputally.model.units import whole_if_exact
from gputally.model.window import iso_utc
from gputally.reports.alerts import Alert, find_alerts
from gputally.reports.entries import chosen_entries, policy_of, start_history
from gputally.reports.measure import measure
from gputally.reports.site import Site
from gputally.rules.engine import Explained, explain, explain_owner
from gputally.rules.frame import run_frame


def why_report(site: Site, rules: Sequence[str], run_id: str) -> Report:
    entries = chosen_entries(site, rules)
    policies = [policy_of(entry) for entry in entries]
    runs = site.find(run_id)
    frame = run_frame(runs, site.settings.partition_renamings, None)
    explained = [explain(each.rule, frame, runs, partial(measure, site)) for each in policies]
    conditions: list[Row] = []
    verdicts = []
    # An owner's threshold is a sum over the window, so it takes the whole alert to know.
    alerts = find_alerts(site, policies, start_history(site, entries)())
    for alert, own in zip(alerts, explained, strict=True):
        for run, results in zip(runs, own, strict=True):
            rows = [*_window_row(site, run), *map(_row, results)]
            rows += map(_row, explain_owner(alert.policy.rule, alert.verdict, run.owner))
            label = {"rule": alert.policy.name, "id": run.id, "started_at": run.started_at}
            conditions += [label | row for row in rows]
            verdicts.append(label | _verdict(alert, rows))
    which = [
        Column("rule", shown=len(policies) > 1),
        Column("id", shown=len(runs) > 1),
        Column("started_at", Kind.TIME, shown=len({run.id for run in runs}) < len(runs)),
    ]
    tables = [
        Table(
            name="verdicts",
            title="Verdict",
            columns=[Column("rule"), *which[1:], Column("verdict"), Column("because", Kind.PROSE)],
            rows=verdicts,
        ),
        Table(
            name="conditions",
            title="Conditions",
            columns=[
                *which,
                Column("condition"),
                Column("value"),
                Column("test"),
                Column("threshold", Kind.PROSE),
                Column("holds", Kind.FLAG),
                Column("reason", Kind.PROSE, "Unknown because", optional=True),
            ],
            rows=conditions,
        ),
    ]
    return site.report("why", f"Why {run_id}", tables, window=site.window, main_table="conditions")


def _window_row(site: Site, run: Run) -> list[Row]:
    window = site.window
    if window is None or run.started_at is None:
        return []
    return [
        {
            "condition": "window",
            "value": iso_utc(run.ended_at) if run.ended_at else "running",
            "test": "overlaps",
            "threshold": f"{iso_utc(window.start)} to {iso_utc(window.end)}",
            "holds": run.started_at <= window.end and (run.ended_at or window.end) >= window.start,
        }
    ]


def _row(result: Explained) -> Row:
    return {
        "condition": result.condition.name,
        "value": _tidy(result.value),
        "test": result.condition.test,
        "threshold": _tidy(result.condition.threshold),
        "holds": result.holds,
        "reason": result.reason,
    }


def _tidy(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    # A job without GPUs has no figure per GPU.
    return whole_if_exact(round(value, 4)) if abs(value) < float("inf") else None


def _verdict(alert: Alert, rows: list[Row]) -> Row:
    owners = {each.name for each in alert.policy.rule.owner_conditions()}
    failed = [row for row in rows if row["holds"] is False]
    unknown = [row["reason"] for row in rows if row["holds"] is None]
    # The owner's sum leaves out a job that is not judged, so it is not what keeps that job out.
    own_failures = [row for row in failed if row["condition"] not in owners]
    if unknown and not own_failures:
        return {"verdict": "not judged", "because": unknown[0]}
    if failed:
        names = ", ".join(row["condition"] for row in own_failures or failed)
        return {"verdict": "passed over", "because": f"it does not meet {names}"}
    return {"verdict": "flagged", "because": "it meets every condition"}
