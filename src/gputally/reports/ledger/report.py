"""`ledger`: where every GPU-hour went, and what it cost."""

from collections.abc import Iterator

from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.dataset.ledger_priced import priced_ledger
from gputally.model.calendar import Period
from gputally.model.ledger import Account, LedgerEntries, added
from gputally.model.periods import period_before
from gputally.model.report import Report
from gputally.model.units import duration_text
from gputally.model.window import Window, joined
from gputally.reports.ledger import CSV_DECIMALS, LABEL
from gputally.reports.ledger.comparison import Comparison
from gputally.reports.ledger.demand import demand_tables
from gputally.reports.ledger.grouping import Filters, Grouping
from gputally.reports.ledger.tables import LedgerTables


def ledger_report(
    data: Dataset,
    *,
    by: str | tuple[str, ...] = "cluster",
    every: Period | None = None,
    filters: Filters | None = None,
    compare: bool = False,
) -> Report:
    grouping = Grouping((by,) if isinstance(by, str) else by, filters or Filters())
    tables = _tables(data, grouping, every)
    listed = [*tables.all(every), *demand_tables(_demand_of(tables), every or "day")]
    headline, notes = tables.headline(), [*_notes(tables), *_unknowns(tables), *tables.notes()]
    if compare:
        comparison = _comparison(data, tables)
        listed.insert(2, comparison.table())
        headline = headline and headline + comparison.headline()
        notes.append(comparison.note())
    for note in notes:
        data.remarks.note(note)
    chosen = [f"{name} {', '.join(own)}" for name, own in grouping.filters.given().items()]
    return data.report(
        "ledger",
        f"GPU-hours by {', '.join(grouping.by)}" + (f", of {'; '.join(chosen)}" if chosen else ""),
        [replace(table, csv_decimals=CSV_DECIMALS) for table in listed],
        window=tables.account.window,
        headline=headline,
        main_table="changes" if compare else "series" if every else "ledger",
    )


def _tables(data: Dataset, grouping: Grouping, every: Period | None) -> LedgerTables:
    ledger = priced_ledger(data, every=every, detail=grouping.detail)
    return LedgerTables(ledger, grouping, data.settings.co2_kg_per_kwh)


def _demand_of(tables: LedgerTables) -> Account:
    """Demand is kept by model alone, so under any other filter there is none."""
    account, filters = tables.account, tables.grouping.filters
    known = account.entries.demand if filters.given().keys() <= {"model"} else []
    demand = [each for each in known if filters.has_model(each.model)]
    return replace(account, entries=LedgerEntries(demand=demand))


def _comparison(data: Dataset, tables: LedgerTables) -> Comparison:
    asked = tables.account.asked
    window = period_before(asked, data.now, data.calendar)
    if asked.start >= data.now:
        return Comparison(tables, None, "this period has not begun")
    if window.start <= 0:
        return Comparison(tables, None, "there is no period before this one")
    with data.remarks.muted() as remarks:  # Its notes would pass for those of this period.
        before = _tables(data.over(window), tables.grouping, None)
    for problem in remarks.problems:
        data.remarks.problem(problem.source, problem.message)
    # Saved input does not say how far back it reaches.
    if data.offline and not any(line.amounts.held for line in before.account.entries.lines):
        return Comparison(tables, None, "the input has no run in the period before")
    # A cluster that has no part in either period, such as a retired one, changes nothing.
    clusters = {line.key.cluster for line in (*tables.lines, *before.lines)}
    if before.account.is_partial_in(window, clusters):
        known = before if before.account.entries.lines else None
        return Comparison(tables, known, "in the period before, runs are missing")
    so_far = Window(asked.start, min(asked.end, data.now))
    missing = tables.account.is_partial_in(so_far, clusters)
    return Comparison(tables, before, "in this period, runs are missing" if missing else None)


def _unknowns(tables: LedgerTables) -> Iterator[str]:
    account, grouping = tables.account, tables.grouping
    yield from account.assumptions
    for cluster in account.gaps if account.entries.lines else ():
        gaps = account.uncollected(cluster)
        if seconds := sum(each.seconds for each in joined(gaps, account.window)):
            yield (
                f"The period is partial: for {duration_text(seconds)} of it, runs of "
                f"{cluster or 'the cluster'} may be missing."
            )
    for place, by in enumerate(grouping.by):
        rows = (row for names, row in tables.named_rows.items() if names[place] is None)
        hours = sum(row["held_hours"] for row in rows)
        if hours and (by in ("node", "qos") or by.startswith(LABEL)):
            yield f"For {hours:,.1f} GPU-hours, {by} was not recorded. They count as unknown."


def _notes(tables: LedgerTables) -> list[str]:
    account, total = tables.account, added(line.amounts for line in tables.lines)
    capacity = total.unavailable + total.free + total.stranded + total.held
    summarised = total.summary_used + total.summary_unused
    notes = []
    if total.assumed and {line.key.cluster for line in tables.lines} - account.without_nodes:
        notes.append(
            f"{_percent(total.assumed, capacity)} of the capacity is assumed from today's, or from "
            "when it was collected: the same cards, in the same state but for recorded outages."
        )
    if summarised:
        notes.append(
            f"{_percent(summarised, total.held)} of the held hours are judged by their job's "
            "stored summary, which is a mean over the whole job."
        )
    if total.unsampled - summarised > 0.2 * total.held and not account.has_readings:
        notes.append("Unmeasured hours are neither used nor unused. --prometheus measures them.")
    if "pool" in tables.grouping.by or tables.grouping.filters.pool:
        notes.append(
            "A card in several pools counts once: while held, under the job's pool, "
            "and otherwise under the first that its node lists."
        )
    return notes


def _percent(part: float, whole: float) -> str:
    return f"{min(100, max(1, round(100 * part / (whole or part))))}%"
