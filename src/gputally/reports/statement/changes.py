"""The changes that would save a group most, as far as its lines can tell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gputally.model.report import Row
from gputally.model.statement import Charge, StatementLine
from gputally.model.units import SECONDS_PER_HOUR

MOST = 3
# By the share of the measured hours that was used. Above the last, little can be gained.
_BY_USE = (
    (0.05, "Give GPUs back when they are idle."),
    (0.5, "Ask for fewer or smaller GPUs."),
    (0.9, "Look at data loading and batch size."),
)
_HUNG = "Stop jobs that hang sooner."


def best_changes(lines: Iterable[StatementLine], month: str) -> list[Row]:
    """`lines` are one group's. Each saving is an upper bound: all the unused or hung hours."""
    by_holder = defaultdict(list)
    for line in lines:
        if line.item.charge is Charge.USAGE and line.item.month == month:
            by_holder[line.item.owner, line.item.model].append(line)
    rows = [row for own in by_holder.values() for row in _changes(own)]
    rows.sort(key=lambda row: (-(row["saved_cost"] or 0), -row["saved_hours"]))
    return rows[:MOST]


def _changes(lines: list[StatementLine]) -> Iterator[Row]:
    used = unused = hung = unused_cost = hung_cost = 0.0
    for line in lines:
        used += line.used_seconds
        unused += line.unused_seconds
        hung += line.hung_seconds
        unused_cost += float(line.unused_cost or 0)
        hung_cost += line.hung_seconds * (line.item.rate or 0) / SECONDS_PER_HOUR
    share = used / ((used + unused) or 1)
    by_use = next((text for limit, text in _BY_USE if share < limit), None)
    item, is_priced = lines[0].item, any(line.cost is not None for line in lines)
    for change, seconds, cost in ((by_use, unused, unused_cost), (_HUNG, hung, hung_cost)):
        if change and seconds >= 1:
            yield {
                "group": item.group,
                "owner": item.owner,
                "model": item.model,
                "used_pct": round(100 * share, 1),
                "change": change,
                "saved_hours": round(seconds / SECONDS_PER_HOUR, 6),
                "saved_cost": round(cost, 2) if is_priced else None,
            }
