"""`statement`: chooses the lines that the reader may see, and says what they rest on."""

import math
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.money import money_text
from gputally.model.report import Report, Row
from gputally.model.statement import NO_GROUP, Charge, Statement, month_after
from gputally.model.units import counted
from gputally.model.window import iso_utc
from gputally.reports.statement.focus import has_iso_currency
from gputally.reports.statement.month import chosen_month, statement_of
from gputally.reports.statement.tables import doubts_of, statement_tables, sums

ONLY_LEADS = "You see only the accounts that you lead, and your namespaces."
_CREDITABLE = {Charge.SUSPENDED: "Suspended time", Charge.NODE_FAILURE: "Runs lost to node failure"}


def statement_report(data: Dataset, month: str | None, groups: Collection[str]) -> Report:
    statement = statement_of(data, chosen_month(data, month))
    # The lines are chosen before anything is summed, so no total tells of another group.
    if confined := data.served and data.asker.confined:
        led = {False: data.asker.accounts, True: data.asker.namespaces}
        lines = [each for each in statement.lines if each.item.group in led[each.item.in_namespace]]
        statement = replace(statement, lines=lines)
    report = report_of(of_groups(statement, groups), as_of=data.now, simulated=data.simulated)
    report.problems = data.remarks.problems
    if confined:
        report.notes.append(ONLY_LEADS)
    elif statement.closed_at is None:
        report.notes += data.remarks.notes
    if "since" in data.config.named or "until" in data.config.named:
        report.notes.append("A statement is of a whole month: --since and --until do not apply.")
    return report


def of_groups(statement: Statement, groups: Collection[str]) -> Statement:
    lines = [line for line in statement.lines if (line.item.group or NO_GROUP) in groups]
    return replace(statement, lines=lines) if groups else statement


def report_of(statement: Statement, *, as_of: float, simulated: bool) -> Report:
    """Of a closed statement it is always the same."""
    tables = statement_tables(statement)
    totals, _, changes, period, _ = tables
    groups = [row["group"] for row in totals.rows]
    notes = [*doubts_of(statement), *statement.notes, *_notes(statement)]
    if changes.rows:
        window = f"--since {statement.month}-01 --until {month_after(statement.month)}-01"
        notes.append(f"For the exact changes: `gputally rightsize -u OWNER {window}`")
    return Report(
        name="statement",
        title=f"Statement for {statement.month}" + (f": {groups[0]}" if len(groups) == 1 else ""),
        as_of=statement.closed_at or as_of,
        window=statement.window,
        headline=_headline(period.rows[0], totals.total or {}, len(groups)),
        tables=tables,
        main_table="lines",
        notes=notes,
        simulated=simulated,
    )


def _headline(period: Row, total: Row, groups: int) -> str:
    text = f"{total['held_hours']:,.1f} GPU-hours"
    if total["cost"] is not None:
        text = f"{money_text(total['cost'], period['currency'])} for {text}"
    text += f" of {counted(groups, 'group')}." if groups > 1 else "."
    if total["unused_cost"]:
        text += f" {money_text(total['unused_cost'], period['currency'])} was for unused hours."
    # Rounded down, so that a month with a gap never reads as whole.
    text += f"\n{math.floor(10 * period['collected_pct']) / 10:g}% of the month was collected. "
    if period["closed_at"] is None:
        return f"{text}It is open, and may still change."
    closed = f"on {iso_utc(period['closed_at'])[:10]} by {period['closed_by']}"
    return f"{text}Issued by {period['issuer']}; closed {closed}."


def _notes(statement: Statement) -> Iterator[str]:
    own = [line for line in statement.lines if line.item.month == statement.month]
    for charge, words in _CREDITABLE.items():
        if lines := [line for line in own if line.item.charge is charge]:
            total = sums(lines)
            cost = total["cost"] and money_text(total["cost"], statement.currency)
            yield f"{words}: {total['held_hours']:,.1f} GPU-hours{f', {cost}' if cost else ''}."
    if len(own) < len(statement.lines):
        total = sums([line for line in statement.lines if line.item.month != statement.month])
        yield (
            f"Corrections come to {money_text(total['cost'] or 0, statement.currency)}: records, "
            "prices or settings have changed since the closing."
        )
    if not has_iso_currency(statement):
        yield "The table focus is empty: FOCUS needs a currency's code, such as EUR."
