"""For `why`: what one entry makes of each run, and which runs fare alike."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from gputally.dataset.base import Dataset
from gputally.model.report import Row
from gputally.model.runs import Run
from gputally.model.units import whole_if_exact
from gputally.model.window import Window, iso_utc
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.past_actions import PastActions
from gputally.rules.engine import Explained, Explanation, Judgement, explain_owner
from gputally.rules.history import History
from gputally.rules.rule import Rule
from gputally.rules.sentences import sentence


class JudgedRuns:
    """One entry's judgement of the runs, each of which goes by its place among them."""

    def __init__(
        self,
        data: Dataset,
        policy: Policy,
        history: History,
        runs: Sequence[Run],
        verdict: Judgement | None,
        past: PastActions,
    ) -> None:
        self.name, self.runs = policy.name, runs
        self._window = data.window if verdict else None
        self._past = past
        self._explanation = Explanation(policy.rule, history)
        self._owners_rows = cache(partial(_owners_rows, policy.rule, verdict))
        self._owner_passes = cache(partial(_passes, verdict))
        self._as_running: dict[int, list[Row]] = {}
        if verdict is None and (places := self._explanation.meeting_all()):
            from gputally.reports.alerts import idle_jobs_report

            rows = idle_jobs_report.explain(data, policy, [runs[place] for place in places])
            self._as_running = dict(zip(places, rows, strict=True))

    def alike(self) -> dict[int, int]:
        """The first of each set of runs that fare alike, and the set's size. The largest first."""
        firsts: dict[object, int] = {}
        sizes: Counter[int] = Counter()
        outcomes = zip(self.runs, self._explanation.outcomes(), strict=True)
        for place, (run, outcome) in enumerate(outcomes):
            key = (
                *(outcome, run.owner, run.group, _overlaps(self._window, run)),
                bool(self._past.stop_of(self.name, run)),
                *(row["holds"] for row in self._as_running.get(place, ())),
            )
            sizes[firsts.setdefault(key, place)] += run.copies
        return dict(sizes.most_common())

    def of(self, place: int) -> tuple[list[Row], list[Row], Row]:
        """The rows of its own conditions, those of its owner's, and its verdict."""
        run = self.runs[place]
        rows = [*_window_row(self._window, run), *map(_row, self._explanation.of(place))]
        rows += self._as_running.get(place, ())
        of_owner = self._owners_rows(run.owner)
        verdict = _verdict(rows, of_owner, self._owner_passes(run.owner))
        return rows, of_owner, verdict | self._past.stop_of(self.name, run)


def _owners_rows(rule: Rule, verdict: Judgement | None, owner: str | None) -> list[Row]:
    results = explain_owner(rule, verdict, owner) if verdict else []
    return [_row(each, of_owner=True) | {"of_owner": True} for each in results]


def _overlaps(window: Window | None, run: Run) -> bool | None:
    if window is None or run.started_at is None:
        return None
    return run.started_at <= window.end and (run.ended_at or window.end) >= window.start


def _window_row(window: Window | None, run: Run) -> list[Row]:
    if window is None or run.started_at is None:
        return []
    return [
        {
            "condition": "window",
            "value": iso_utc(run.ended_at) if run.ended_at else "running",
            "test": "overlaps",
            "threshold": f"{iso_utc(window.start)} to {iso_utc(window.end)}",
            "holds": _overlaps(window, run),
            "sentence": f"it {'ran' if _overlaps(window, run) else 'did not run'} in the window",
        }
    ]


def _row(result: Explained, *, of_owner: bool = False) -> Row:
    value, holds = _tidy(result.value), result.holds
    return {
        "condition": result.condition.name,
        "value": value,
        "unit": result.condition.unit,
        "test": result.condition.test,
        "threshold": _tidy(result.condition.threshold),
        "holds": holds,
        "reason": result.reason,
        "sentence": result.reason
        if holds is None
        else sentence(result.condition, value, holds, of_owner=of_owner),
    }


def _tidy(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    # A job without GPUs has no figure per GPU.
    return whole_if_exact(round(value, 4)) if abs(value) < float("inf") else None


def _passes(verdict: Judgement | None, owner: str | None) -> bool:
    return verdict is None or (owner is not None and owner in verdict.findings["owner"])


def _verdict(rows: list[Row], of_owner: list[Row], owner_passes: bool) -> Row:
    failed = "; ".join(dict.fromkeys(row["sentence"] for row in rows if row["holds"] is False))
    unknown = [row.get("reason") or row["value"] for row in rows if row["holds"] is None]
    unmet = [row for row in of_owner if not row["holds"]]
    short = "; ".join(
        dict.fromkeys(
            row["sentence"] or "" for row in [r for r in unmet if r["holds"] is False] or unmet
        )
    )
    if failed:
        return {"verdict": "passed over", "because": failed}
    # The owner's sum leaves out a job that is not judged, so it is not what keeps that job out.
    if unknown:
        return {"verdict": "not judged", "because": unknown[0]}
    if not owner_passes:
        return {"verdict": "passed over", "because": short}
    because = (
        f"it meets every condition for the list, but {short}"
        if short
        else "it meets every condition"
    )
    return {"verdict": "flagged", "because": because}
