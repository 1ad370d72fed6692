"""The difference between what a closed month comes to now, and what has been billed for it."""

from collections.abc import Iterable
from decimal import Decimal

from msgspec.structs import replace

from gputally.dataset.statements import Books
from gputally.model.statement import Charge, Item, StatementLine, month_after
from gputally.reports.statement.lines import line_for

_LEAST_SECONDS = 1.0  # Less is left until it has grown, and so is less than half a cent.
_HELD = (Charge.SUSPENDED, Charge.NODE_FAILURE)


def closed_before(books: Books, month: str, most: int) -> dict[str, dict[str, str | None]]:
    """The closed months just before it, back to the first gap, each with its checksums.

    So only the first open month after a closed one corrects it. In whatever order months are
    closed, and however many at once, no difference is billed twice.
    """
    found = {}
    for earlier in (month_after(month, -back) for back in range(1, most + 1)):
        if (checksums := books.checksums(earlier)) is None:
            break
        found[earlier] = checksums
    return found


def corrections(
    now: Iterable[StatementLine], billed: Iterable[StatementLine], books: Books, unit: Decimal
) -> list[StatementLine]:
    """Under a new rate, owner or group, the old line is taken back and a new one is added."""
    differences: dict[Item, StatementLine] = {}
    for line in now:
        _add(line_for(differences, _compared(line.item)), line, 1)
    still_there, paid = set(differences), dict[Item, Decimal]()
    for line in billed:
        item = _compared(books.as_named_now(line.item))
        _add(line_for(differences, item), line, -1)
        if item not in still_there and line.cost is not None:
            paid[item] = paid.get(item, 0) + line.cost
    for item, cost in paid.items():
        differences[item].cost = -cost  # To the cent, however it was rounded then.
    return [
        line
        for line in differences.values()
        if abs(line.held_seconds) >= _LEAST_SECONDS or abs(line.exact_cost or Decimal()) >= unit / 2
    ]


def _compared(item: Item) -> Item:
    """Hours that turn out to have been suspended or lost cost the same. Only a credit is new."""
    return replace(item, charge=Charge.USAGE) if item.charge in _HELD else item


def _add(total: StatementLine, line: StatementLine, sign: int) -> None:
    total.held_seconds += sign * line.held_seconds
    total.used_seconds += sign * line.used_seconds
    total.unused_seconds += sign * line.unused_seconds
    total.unmeasured_seconds += sign * line.unmeasured_seconds
    if line.exact_cost is not None:
        total.exact_cost = (total.exact_cost or 0) + sign * line.exact_cost
