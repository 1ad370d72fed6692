"""A month's statement: the closed one, or else as it stands now."""

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from gputally.config.statements import StatementSettings
from gputally.dataset.base import Dataset
from gputally.dataset.interruptions import interruptions
from gputally.dataset.ledger_priced import priced_ledger
from gputally.dataset.statements import Books
from gputally.model.errors import UsageError
from gputally.model.ledger import Account
from gputally.model.money import minor_unit
from gputally.model.statement import (
    Statement,
    StatementLine,
    checked_month,
    month_after,
    month_at,
    month_window,
)
from gputally.model.window import Window
from gputally.reports.statement.corrections import closed_before, corrections
from gputally.reports.statement.lines import credits_for, in_order, month_lines, round_costs


def chosen_month(data: Dataset, asked: str | None) -> str:
    """By default the last one or, in a store that began later, the one under way."""
    current = month_at(data.calendar, data.now)
    is_new = data.collected and month_at(data.calendar, data.collected.start) == current
    if asked == "this-month" or (asked is None and is_new):
        return current
    if asked is None or asked == "last-month":
        return month_after(current, -1)
    if month_window(data.calendar, checked_month(asked)).start >= max(data.now, time.time()):
        raise UsageError(f"--month: {asked} has not begun. Name an earlier one.")
    return asked


def statement_of(data: Dataset, month: str, *, to_close: bool = False) -> Statement:
    books = Books(data)
    with books.at_one_moment():
        return books.closed(month) or _Draft(data, books, month).statement(to_close)


class _Draft:
    def __init__(self, data: Dataset, books: Books, month: str) -> None:
        self._data, self._books, self._month = data, books, month
        self._settings = data.config.section("statements", StatementSettings)
        self._currency = data.prices.currency
        self._unit = minor_unit(self._currency)

    def statement(self, to_close: bool) -> Statement:
        window = month_window(self._data.calendar, self._month)
        ledger = priced_ledger(self._data, window)
        parts = interruptions(self._data, ledger.account)
        lines = month_lines(self._month, ledger, parts, self._books)
        round_costs(lines, self._unit)
        missing = self._missing_seconds(ledger.account)
        statement = Statement(
            month=self._month,
            windows={self._month: window},
            currency=self._currency,
            issuer=self._settings.issuer,
            lines=[*lines, *credits_for(lines, self._settings.credit)],
            collected_pct=100 - 100 * sum(missing.values()) / (len(missing) or 1) / window.seconds,
            doubts=list(self._doubts(ledger.account, missing)),
            notes=list(ledger.account.assumptions),
        )
        self._correct(statement)
        if to_close:
            statement.checksums[self._month] = self._checksum(window)
        statement.lines = in_order(statement.lines)
        if any(map(self._books.is_being_revised, statement.windows.values())):
            statement.doubts.append("The collector is still working late records into its hours.")
        return statement

    def _missing_seconds(self, account: Account) -> dict[str | None, float]:
        retired = account.gaps.keys() & self._settings.retired_clusters
        return {
            cluster: sum(gap.seconds for gap in account.uncollected(cluster))
            for cluster in account.gaps
            if cluster not in retired or retired == account.gaps.keys()
        }

    def _doubts(self, account: Account, missing: dict[str | None, float]) -> Iterator[str]:
        if account.asked.end > time.time():
            yield f"{self._month} has not ended."
        for cluster in missing:
            # What lies ahead is no gap in the collection.
            if gaps := [each for each in account.uncollected(cluster) if not self._is_ahead(each)]:
                start, end = map(account.calendar.local, (gaps[0].start, gaps[0].end))
                yield (
                    f"Runs{f' on {cluster}' if cluster else ''} may be missing from "
                    f"{start:%F %R} to {end:%F %R}{', and later too' * (len(gaps) > 1)}."
                )
        if account.hides_runs:
            yield "Not everybody's runs could be read."
        if problems := self._data.remarks.problems:
            yield f"Not all could be read from: {', '.join(sorted({p.source for p in problems}))}."

    def _is_ahead(self, gap: Window) -> bool:
        return gap.end > time.time() and gap.start >= self._data.now

    def _correct(self, statement: Statement) -> None:
        books, found = self._books, list[StatementLine]()
        earlier = closed_before(books, self._month, self._settings.correction_months)
        # The last statement that looked at a month has billed all that had changed by then.
        settled = {m: own for each in reversed(earlier.values()) for m, own in each.items()}
        closed_in = cache(books.closed)
        for month in earlier:
            statement.windows[month] = month_window(self._data.calendar, month)
            checksum = self._checksum(statement.windows[month])
            if checksum is None or checksum != settled.get(month):
                since = [each for name in earlier if name >= month and (each := closed_in(name))]
                billed = (line for each in since for line in each.lines if line.item.month == month)
                own = corrections(self._as_it_is_now(since[-1]), billed, books, self._unit)
                if (currency := since[-1].currency).upper() != self._currency.upper():
                    _say_uncorrected(statement, month, currency, own)
                    continue
                found += own
            statement.checksums[month] = checksum
        round_costs(found, self._unit)
        statement.lines += found

    def _checksum(self, window: Window) -> str | None:
        """A credit depends on how runs ended, which the hours do not show."""
        return None if self._settings.credit else self._books.checksum(window)

    def _as_it_is_now(self, closed: Statement) -> list[StatementLine]:
        data, credit = self._data, self._settings.credit
        with data.remarks.muted() as aside:  # Its notes would pass for this month's.
            ledger = priced_ledger(data, closed.window)
            parts = interruptions(data, ledger.account) if credit else ()
            lines = month_lines(closed.month, ledger, parts, self._books)
        # Hours that could not be read must not be paid back.
        data.remarks.failures("store", [each.message for each in aside.problems], fatal=True)
        return [*lines, *credits_for(lines, credit)]


def _say_uncorrected(
    statement: Statement, month: str, currency: str, differences: list[StatementLine]
) -> None:
    seconds: defaultdict[str | None, float] = defaultdict(float)
    for line in differences:
        seconds[line.item.group] += line.held_seconds
    said = f"{month} was closed in {currency}, so it is not corrected here"
    if any(abs(each) >= 1 for each in seconds.values()):
        statement.doubts.append(f"{said}, though its hours have changed since.")
    else:
        statement.notes.append(f"{said}.")
