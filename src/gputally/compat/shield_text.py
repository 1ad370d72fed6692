"""Job Defense Shield's tables and its mail history, as it lays them out."""

import calendar
from collections.abc import Sequence
from datetime import timedelta

from gputally.actions.mailing import mail_history
from gputally.actions.violation_log import ViolationLog
from gputally.model.units import SECONDS_PER_DAY, counted
from gputally.model.window import local_time
from gputally.render.cells import SIMULATED
from gputally.render.mail import centred_table
from gputally.render.text import printable
from gputally.reports.alerts import Alert, Offender, reasons_not_judged
from gputally.reports.site import Site
from gputally.rules.rule import hours_text, rule_type

_LONGEST_PARTITIONS = 67


def information(site: Site, alerts: Sequence[Alert]) -> list[str]:
    lines = [SIMULATED] if site.simulated else []
    for alert in alerts:
        lines.append(f"{alert.policy.name}: {counted(len(alert.offenders), 'user')} found.")
        lines += [
            f"{alert.policy.name}: {counted(row['jobs'], 'job')} not judged: {row['reason']}."
            for row in reasons_not_judged(alert)
        ]
    return [f"INFO: {printable(line)}" for line in (*lines, *site.remarks.notes)]


def alert_table(site: Site, alert: Alert) -> str:
    policy, rule = alert.policy, alert.policy.rule
    if not alert.offenders and not site.settings.show_empty_reports:
        return ""
    shown = getattr(rule, "max_num_jobid_admin", 3)
    rows = [
        [each.owner, hours_text(each.gpu_hours), str(len(each.findings)), _ids(each, shown), emails]
        for each, emails in zip(alert.offenders, _emails(site, alert), strict=True)
    ]
    headings = ("User", "GPU-Hours", "Jobs", "JobID", "Emails")
    header, *body = centred_table(headings, rows, (False, False, True, False, False))
    width = max(len(header), len(policy.title))
    dashes = "-" * width
    partitions = ", ".join(rule.partitions or "*")
    if len(partitions) > _LONGEST_PARTITIONS:
        partitions = partitions[:_LONGEST_PARTITIONS] + "+"
    clusters = rule.cluster or alert.verdict.selected["cluster"].drop_nulls().unique().sort()
    footer = {"Cluster": ", ".join(clusters), "Partitions": partitions}
    if window := site.window:
        for label, instant in (("Start", window.start), ("End", window.end)):
            footer[label] = local_time(instant).strftime("%a %b %d, %Y at %I:%M %p")
    lines = ["", "", policy.title.center(width), dashes, header, dashes]
    lines += [*(body or ["no entries".center(width)]), dashes]
    lines += [f"{label:>10}: {value}" for label, value in footer.items()]
    return "\n".join(map(printable, lines))


def _ids(offender: Offender, shown: int) -> str:
    ids = [finding["id"] for finding in offender.findings]
    return ",".join(ids[:shown]) + ("+ " if len(ids) > shown else "  ")


def _emails(site: Site, alert: Alert) -> list[str]:
    """`2 (5)`: two mails so far, the latest five days ago."""
    cells = []
    for offender in alert.offenders:
        cell = ("?", "")
        with site.remarks.tolerating("mail"):
            sent = mail_history(site, alert.policy, offender)
            days = round(max(0, site.now - sent[-1]) / SECONDS_PER_DAY) if sent else None
            cell = (str(len(sent)), "" if days is None else f"({days})")
        cells.append(cell)
    width = max((len(ago) for _, ago in cells), default=0)
    return [f"{count} {ago:>{width}}" if width else count for count, ago in cells]


def history(site: Site, rule_name: str, log: ViolationLog, days: int) -> str:
    today = local_time(site.now).date()
    period = [today - timedelta(back) for back in reversed(range(days))]
    marks = {}
    for owner in log.owners():
        with site.remarks.tolerating("mail"):
            mailed = {local_time(instant).date() for instant in log.sent_at(owner)}
            if not mailed.isdisjoint(period):
                marks[printable(owner)] = "".join(
                    "X" if day in mailed else "_" if day.weekday() < calendar.SATURDAY else " "
                    for day in period
                )
    if not log.owners():
        return f"No mail has been logged in {log.folder}/."
    name_width = max(map(len, marks), default=0)
    last_column = name_width + 1 + days
    title = f"{rule_type(rule_name).TITLE.upper()} (EMAILS SENT)"
    rule = "=" * max(last_column + 2, len(title))
    return "\n".join(
        [
            rule,
            title.center(len(rule)),
            rule,
            "today".rjust(last_column + 2),
            "|".rjust(last_column),
            "V".rjust(last_column),
            *(f"{owner:>{name_width}} {line}" for owner, line in marks.items()),
            rule,
            f"Number of X: {sum(line.count('X') for line in marks.values())}",
            f"Number of users: {len(marks)}",
            f"Violation files: {log.folder}/",
        ]
    )
