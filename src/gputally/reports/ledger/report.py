"""`ledger`: where every GPU-hour went, and what it cost."""

from gputally.dataset.base import Dataset
from gputally.dataset.ledger_priced import priced_ledger
from gputally.model.calendar import Period
from gputally.model.ledger import Account, Detail, added
from gputally.model.report import Report
from gputally.reports.ledger.demand import demand_tables
from gputally.reports.ledger.tables import LedgerTables


def ledger_report(data: Dataset, *, by: str = "cluster", every: Period | None = None) -> Report:
    ledger = priced_ledger(data, every=every, detail=Detail(workload=by == "workload"))
    account = ledger.account
    tables = LedgerTables(ledger, by, data.settings.co2_kg_per_kwh)
    listed = [*tables.all(every), *demand_tables(account, every or "day")]
    for note in (*_notes(account, by), *tables.notes()):
        data.remarks.note(note)
    return data.report(
        "ledger",
        f"GPU-hours by {by}",
        listed,
        window=account.window,
        headline=tables.headline(),
        main_table="series" if every else "ledger",
    )


def _notes(account: Account, by: str) -> list[str]:
    total = added(line.amounts for line in account.entries.lines)
    capacity = total.unavailable + total.free + total.stranded + total.held
    summarised = total.summary_used + total.summary_unused
    notes = []
    if (
        total.assumed
        and {line.key.cluster for line in account.entries.lines} - account.without_nodes
    ):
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
    if by == "pool":
        notes.append(
            "A card in several partitions counts once: while held, under the job's partition, "
            "and otherwise under the first that its node lists."
        )
    return notes


def _percent(part: float, whole: float) -> str:
    return f"{min(100, max(1, round(100 * part / (whole or part))))}%"
