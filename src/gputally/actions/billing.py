"""Closes a month, and mails its statements. The audit log has each act first."""

import time
from collections.abc import Callable, Collection
from contextlib import closing

from msgspec.structs import replace

from gputally.actions.statement_mail import check_statement_mail, mail_statements
from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.dataset.statements import Books, open_for_statements
from gputally.model.actions import ActionStatus
from gputally.model.errors import SourceError, UsageError
from gputally.model.money import money_text
from gputally.model.report import Report
from gputally.model.statement import Statement
from gputally.reports.audit import journal_of
from gputally.reports.statement.month import chosen_month, statement_of
from gputally.reports.statement.report import of_groups, report_of
from gputally.reports.statement.tables import doubts_of, sums
from gputally.sources.journal import actor
from gputally.store.statements import Statements
from gputally.store.store import Store


def bill(
    data: Dataset,
    month: str | None,
    groups: Collection[str] = (),
    *,
    close: bool = False,
    send: bool = False,
    force: bool = False,
    by: str | None = None,
    seen_cost: str | None = None,
) -> Report:
    """`seen_cost` is the total that whoever closes it was shown. No other is closed."""
    books, month, by = Books(data), chosen_month(data, month), by or actor()
    if books.store is None:
        raise UsageError("A month is closed in a store. Run `gputally collect`, and add --store.")
    if close and groups:
        raise UsageError("A month is closed for all groups at once. Leave out --group.")
    if books.left_out:
        raise UsageError(
            f"A month is billed for the whole store, which also has {books.left_out[0].label}. "
            "Add --cluster all, and choose no scheduler."
        )
    if send:
        check_statement_mail(data)
    statement, notes = statement_of(data, month, to_close=close), []
    was_open = statement.closed_at is None
    if was_open and not close:
        raise UsageError(f"{month} is open, and only a closed month is mailed. Add --close.")
    if was_open:
        _check_closing(statement, force, seen_cost)
    if close and not (was_open and _close(data, books.store, statement, by)):
        notes.append(f"{month} was closed already. Nothing was changed.")
    statement = of_groups(statement_of(data, month), groups)
    report = report_of(statement, as_of=data.now, simulated=data.simulated)
    if send:
        writer = _for_writing(books.store)
        with closing(writer.database):
            report.tables.append(mail_statements(data, Statements(writer), statement, by))
    return replace(report, notes=[*report.notes, *notes], problems=data.remarks.problems)


def with_dataset(config: Config, act: Callable[[Dataset], Report]) -> Report:
    """For the server, whose workers are handed a config and not an open store."""
    with closing(open_for_statements(config)) as data:
        return act(data)


def _check_closing(statement: Statement, force: bool, seen_cost: str | None) -> None:
    month = statement.month
    if not (statement.collected_pct or statement.lines):
        raise UsageError(f"Nothing of {month} was collected, so it is not closed. Check --month.")
    if seen_cost not in (None, str(sums(statement.lines)["cost"])):
        raise UsageError(f"{month} has changed since it was shown. Look again, and then close it.")
    if not force and (doubts := doubts_of(statement)):
        raise UsageError(
            "\n".join(
                [
                    f"{month} is not closed:",
                    *(f"- {each}" for each in doubts),
                    "`gputally collect --since` fills a gap, and `prices` in the config sets a "
                    "price. To close it as it is, add --force: what comes later is then a "
                    "correction in the next month.",
                ]
            )
        )


def _close(data: Dataset, store: Store, statement: Statement, by: str) -> bool:
    """False if somebody else has just done so."""
    now, journal = time.time(), journal_of(data)
    cost = money_text(sums(statement.lines)["cost"] or 0, statement.currency)
    said = [f"{statement.month} is closed at {cost}.", *doubts_of(statement)]
    entry = {"rule": "statement", "kind": "statement", "action": "close", "by": by}
    intent = journal.add(now, ActionStatus.INTENDED, detail=" ".join(said), **entry)
    try:
        writer = _for_writing(store)
        with closing(writer.database):
            added = Statements(writer).add(replace(statement, closed_at=now, closed_by=by))
    except (SourceError, UsageError) as error:
        journal.settle(intent, time.time(), ActionStatus.FAILED, str(error))
        raise
    if added:
        journal.settle(intent, time.time(), ActionStatus.DONE)
    else:
        lost = f"{statement.month} had just been closed from elsewhere."
        journal.settle(intent, time.time(), ActionStatus.FAILED, lost)
    return added


def _for_writing(store: Store) -> Store:
    return Store.for_writing(store.database.location, simulated=store.simulated)
