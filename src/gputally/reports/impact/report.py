"""Did the notices work?"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import polars as pl

from gputally.config.decode import canonical, nearest
from gputally.dataset.base import Dataset
from gputally.model.calendar import Calendar
from gputally.model.errors import UsageError
from gputally.model.ledger import Amounts
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, counted, duration_text
from gputally.model.window import Window
from gputally.reports.impact.comparison import LEAST_OWNERS, REGRESSION, Case, effect_of
from gputally.rules import RULE_NAMES

LONGEST_SECONDS = 180 * SECONDS_PER_DAY  # Of history, unless --since says otherwise.
TOO_LITTLE = "too little data"
_LEAST_GPU_HOURS = 1  # Measured, for an owner's period to count.
_ROWS_SHOWN = 15

_RULE_COLUMNS = [
    Column("rule"),
    Column("notified", Kind.COUNT),
    Column("counted", Kind.COUNT, "Of those, counted", spare=3),
    Column("before_pct", Kind.PERCENT, "Unused before"),
    Column("after_pct", Kind.PERCENT, "Unused after"),
    Column("others", Kind.COUNT, spare=4),
    Column("others_before_pct", Kind.PERCENT, "Others before", spare=2),
    Column("others_after_pct", Kind.PERCENT, "Others after", spare=2),
    Column("effect_text", Kind.PROSE, "Effect, points (95% interval)"),
    *(Column(f"effect{end}_pct", Kind.DECIMAL, shown=False) for end in ("", "_low", "_high")),
    Column("method", shown=False),
    Column("verdict", Kind.PROSE),
]
_OWNER_COLUMNS = [
    Column("rule"),
    Column("owner"),
    Column("notified_at", Kind.TIME, "First notice"),
    Column("baseline_pct", Kind.PERCENT, "Unused earlier", spare=3),
    Column("before_pct", Kind.PERCENT, "Before"),
    Column("after_pct", Kind.PERCENT, "After"),
    Column("others_before_pct", Kind.PERCENT, "Others before", spare=2),
    Column("others_after_pct", Kind.PERCENT, "Others after", spare=2),
    Column("detail", Kind.PROSE, optional=True),
]


def impact_report(
    data: Dataset, first_notices: Mapping[str, Mapping[str, float]], rules: Sequence[str] = ()
) -> Report:
    for name in rules:
        if canonical(name) not in RULE_NAMES:
            raise UsageError(f"There is no rule {name!r}. {nearest(name, RULE_NAMES)}")
    wanted = set(map(canonical, rules)) or set(first_notices)
    notices = {rule: first_notices[rule] for rule in sorted(wanted & set(first_notices))}
    period = data.settings.days * SECONDS_PER_DAY
    end = min(data.window.end, data.now) if data.window else data.now
    first = min((at for each in notices.values() for at in each.values()), default=end)
    start = max(
        min(first, end) // SECONDS_PER_HOUR * SECONDS_PER_HOUR - 2 * period, end - LONGEST_SECONDS
    )
    start = data.window.start if data.window and data.settings.since else start
    window = Window(min(start, end), end)
    rule_rows, owner_rows = [], []
    if notices:
        rounds = {at for each in notices.values() for at in _rounds(each)}
        launches = (min(_rounds(each)) for each in notices.values())
        cuts = {at + side * period for at in rounds for side in (-1, 0, 1)}
        shares = _Shares(data, window, cuts | {at - 2 * period for at in launches})
        window = shares.window
        for rule, notified_at in notices.items():
            cases, rows = _cases(shares, notified_at, period)
            rule_rows.append({"rule": rule, "notified": len(notified_at), **_summary(data, cases)})
            owner_rows += [{"rule": rule, **row} for row in rows]
        data.remarks.note(
            f"Before and after are the {duration_text(period)} on each side of an owner's first "
            "notice. Most people improve after a bad week anyway; the effect is what is left."
        )
    owners = Table(name="owners", title="By owner", columns=_OWNER_COLUMNS, rows=owner_rows)
    tables = [
        Table(name="rules", title="By rule", columns=_RULE_COLUMNS, rows=rule_rows),
        owners.shortened(_ROWS_SHOWN),
    ]
    headline = _headline(rule_rows)
    return data.report("impact", "Impact of notices", tables, window=window, headline=headline)


def _headline(rows: list[Row]) -> str:
    if not rows:
        return "No notice is in the logs under violation-logs-path, so there is nothing to judge."
    said = [f"{row['rule']}: {row['verdict']}." for row in rows if row["verdict"] != TOO_LITTLE]
    if unjudged := len(rows) - len(said):
        said.append(f"There is {TOO_LITTLE} to judge {counted(unjudged, 'rule')}.")
    return " ".join(said)


def _rounds(notified_at: Mapping[str, float]) -> dict[float, list[str]]:
    """One run's mails take minutes, and count as of one time: the start of that hour."""
    rounds, at = defaultdict(list), min(notified_at.values())
    for owner in sorted(notified_at, key=lambda owner: (notified_at[owner], owner)):
        at = notified_at[owner] if notified_at[owner] - at > SECONDS_PER_HOUR else at
        rounds[at // SECONDS_PER_HOUR * SECONDS_PER_HOUR].append(owner)
    return rounds


class _Shares:
    """Each owner's unused share of the measured card-hours, from the ledger's lines."""

    def __init__(self, data: Dataset, window: Window, cuts: Collection[float]) -> None:
        def edges_of(own: Window, calendar: Calendar) -> list[float]:
            return sorted({own.start, own.end, *(at for at in cuts if own.start < at < own.end)})

        account = data.over(window).account(edges_of)
        self.window = account.window
        # A store may have rounded the edges, so a line goes by the middle of its period.
        middles = {start: (start + end) / 2 for start, end in pairwise(account.edges)}
        rows = [
            (line.key.owner, middles[line.start], *_measured_and_unused(line.amounts))
            for line in account.entries.lines
            if line.key.owner
        ]
        schema = {"owner": str, "at": float, "measured": float, "unused": float}
        self._lines = pl.DataFrame(rows, schema, orient="row")

    def between(self, start: float, end: float) -> dict[str, float]:
        """Each end is one of the cuts."""
        sums = self._lines.filter(pl.col("at").is_between(start, end)).group_by("owner").sum()
        sums = sums.filter(pl.col("measured") >= _LEAST_GPU_HOURS * SECONDS_PER_HOUR)
        return dict(sums.select("owner", 100 * pl.col("unused") / pl.col("measured")).iter_rows())


def _measured_and_unused(amounts: Amounts) -> tuple[float, float]:
    unmeasured = amounts.unsampled - amounts.summary_used - amounts.summary_unused
    return amounts.held - unmeasured, amounts.unused + amounts.summary_unused


def _cases(
    shares: _Shares, notified_at: Mapping[str, float], period: float
) -> tuple[list[Case], list[Row]]:
    rounds = _rounds(notified_at)
    launch = min(rounds)
    baseline = shares.between(launch - 2 * period, launch - period)
    cases, rows = [], []
    for at, owners in rounds.items():
        too_soon = at + period > shares.window.end + period / 8
        before = shares.between(at - period, at)
        after = {} if too_soon else shares.between(at, at + period)
        # Those who are notified later are compared too. Leaving them out would keep only the
        # owners whose next week was good.
        own = [
            Case(owner, at, owner in owners, baseline.get(owner), before[owner], after[owner])
            for owner in sorted(before.keys() & after.keys())
            if notified_at.get(owner, at) >= at
        ]
        cases += own
        others = _means([case for case in own if not case.notified], "others_")
        for owner in owners:
            measured = owner in before and owner in after
            why = "too soon to tell" if too_soon else "no measured GPU work on one side"
            figures = {"baseline_pct": baseline, "before_pct": before, "after_pct": after}
            rows.append(
                {
                    "owner": owner,
                    "notified_at": notified_at[owner],
                    "detail": None if measured else why,
                }
                | {name: each.get(owner) for name, each in figures.items()}
                | others
            )
    return cases, rows


def _means(cases: Sequence[Case], prefix: str = "") -> Row:
    return {
        f"{prefix}{name}_pct": statistics.fmean(getattr(c, name) for c in cases) if cases else None
        for name in ("before", "after")
    }


def _summary(data: Dataset, cases: list[Case]) -> Row:
    effect = effect_of(cases)
    notified, others = (
        [case for case in (effect.cases if effect else cases) if case.notified is side]
        for side in (True, False)
    )
    row = {
        "counted": len(notified),
        "others": len({case.owner for case in others}),
        **_means(notified),
        **_means(others, "others_"),
    }
    if effect is None:
        data.remarks.note(
            f"An effect needs {LEAST_OWNERS} notified owners and {LEAST_OWNERS} others with "
            "measured GPU work in the whole period before a notice and after it."
        )
        return row | {"effect_text": "not known", "effect_pct": None, "verdict": TOO_LITTLE}
    if effect.method == REGRESSION:
        data.remarks.note(
            "Too few owners have history from before the rule's first notices, so the correction "
            "is a straight-line guess from the others, which can be off. Widen --since if you can."
        )
    verdict = "no effect can be told from chance"
    if effect.high < 0 or effect.low > 0:
        way = "fell" if effect.high < 0 else "rose"
        verdict = f"the unused share {way} by {abs(effect.points):.0f} points beyond what is usual"
    return row | {
        "effect_text": f"{effect.points:+.1f} ({effect.low:+.1f} to {effect.high:+.1f})",
        "effect_pct": effect.points,
        "effect_low_pct": effect.low,
        "effect_high_pct": effect.high,
        "method": effect.method,
        "verdict": verdict,
    }
