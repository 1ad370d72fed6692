"""Replays a rule that mails: the real engine, on each pass's view of the history."""

from collections.abc import Callable, Sequence
from functools import partial

import polars as pl
from msgspec import Struct

from gputally.dataset.base import Dataset
from gputally.model.hangs import FRESH_SECONDS, Hang
from gputally.model.run_table import RUN_SCHEMA
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.pipeline.replay_buffer import as_of
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.evidence import pauses, usages
from gputally.reports.alerts.exemptions import with_exemptions
from gputally.reports.alerts.hangs import hang_frame
from gputally.rules.engine import judge, measure_ended, reads_hangs, reads_hosts
from gputally.rules.frame import IS_POD, STATE
from gputally.rules.history import History
from gputally.rules.pacing import is_due
from gputally.rules.rule import Rule

MAIL = "mail"
_BUCKETS_TO_A_WINDOW = 5  # With fewer, those that its ends cut leave too little of it measured.


class WouldDo(Struct, kw_only=True):
    """Something that the rule would have done."""

    at: float
    action: str
    owner: str
    id: str | None = None
    group: str | None = None
    recovered_gpu_hours: float | None = None  # These two are of a stop.
    lost_gpu_hours: float | None = None  # The work that it went on to do; None if unmeasured.


class Trial(Struct):
    """One rule, with one choice of its settings."""

    policy: Policy
    setting: str
    actions: list[WouldDo] = []
    flagged: dict[object, float] = {}  # GPU-hours, by run or job.
    stopped_at: dict[object, float] = {}  # By `Run.key`.
    unjudged: dict[int, str] = {}  # Why, by run.
    too_coarse: list[float] = []  # The passes that were left out.


class _HistoryAt(History):
    """Rows keep their numbers, so a run that had ended is measured once for all the passes."""

    def __init__(
        self, data: Dataset, whole: History, window: Window, hangs: Sequence[Hang], *, hosts: bool
    ) -> None:
        now, end = window.end, pl.col("ended_at")
        ended = (end <= now).fill_null(pl.col("phase") == Phase.ENDED.value)
        unfinished = {
            "phase": pl.lit(Phase.HOLDING.value),
            "state": pl.when(IS_POD).then(pl.lit("Running")).otherwise(pl.lit("RUNNING")),
            "out_of_memory": pl.lit(False),
            "ended_at": pl.lit(None),
            "elapsed_seconds": now - pl.col("started_at"),
        }
        table = whole.frame.select(*RUN_SCHEMA).with_columns(
            pl.when(ended).then(name).otherwise(value).alias(name)
            for name, value in unfinished.items()
        )

        def runs_at(rows: Sequence[int]) -> list[Run]:
            return [as_of(run, now) for run in whole.runs(rows)]

        then = data.over(window, now)
        super().__init__(
            table,
            runs_at,
            partial(usages, then, hosts=hosts),
            window=window,
            has_samples=data.telemetry is not None,
            hangs=partial(hang_frame, then, replayed=hangs),
            pauses=partial(pauses, then),
        )
        self._whole = whole
        uncut = ~IS_POD | (pl.col("started_at") >= window.start)
        self._settled = table.select((ended & uncut).fill_null(False)).to_series()
        self.frame = self.frame.filter(pl.col("started_at") <= now, ~(end < window.start) | ~ended)

    def figures(self, rows: pl.Series, last_seconds: float | None = None) -> pl.DataFrame:
        if last_seconds is not None:
            return super().figures(rows, last_seconds)
        settled = self._settled[rows]
        known = self._whole.figures(rows.filter(settled))
        known = known.filter(pl.lit(self._settled).gather("row"))
        return pl.concat([known, super().figures(rows.filter(~settled))], how="diagonal")

    def check_summaries(self, rows: pl.Series) -> bool:
        """A run has no summary before it ends."""
        return self._whole.check_summaries(rows.filter(self._settled[rows]))


def replay_mails(
    data: Dataset,
    whole: History,
    trials: Sequence[Trial],
    passes: Sequence[float],
    is_workday: Callable[[float], bool],
) -> None:
    """`whole` reaches `days` further back than the first pass."""
    days = data.settings.days * SECONDS_PER_DAY
    stretches = [_shortest_look_back(trial, whole) for trial in trials]
    last_mailed: list[dict[object, float]] = [{} for _ in trials]
    rules = [trial.policy.rule for trial in trials]
    hosts = any(map(reads_hosts, rules))
    measure_ended(rules, whole)
    seen = Window(passes[0] - 2 * FRESH_SECONDS, passes[-1])
    hangs = data.facts(seen, hours=False).hangs if any(map(reads_hangs, rules)) else []
    for now in filter(is_workday, passes):
        history = _HistoryAt(data, whole, Window(now - days, now), hangs, hosts=hosts)
        for trial, stretch, mailed in zip(trials, stretches, last_mailed, strict=True):
            grain = data.bucket_seconds(now - stretch) if stretch else 0
            if grain * _BUCKETS_TO_A_WINDOW > stretch:
                trial.too_coarse.append(now)
                continue
            verdict = judge(with_exemptions(data, trial.policy, now).rule, history)
            told = verdict.owners.filter("told")["owner"].implode()
            findings = verdict.findings.filter(pl.col("owner").is_in(told))
            hours = findings["gpu_hours"].fill_null(0)
            trial.flagged.update(zip(findings["row"].to_list(), hours.to_list(), strict=True))
            # A job that is only still running gets its turn in a later pass.
            waiting = history.frame.filter(~IS_POD, pl.col("phase") != Phase.ENDED.value)["row"]
            if trial.policy.rule.judges_running():
                waiting = waiting.clear()
            unjudged = verdict.not_judged.filter(
                ~pl.col("row").is_in(waiting.implode()), pl.col("reason") != STATE.if_unknown
            )
            trial.unjudged.update(unjudged.select("row", "reason").iter_rows())
            for owner in findings["owner"].unique().sort():
                topics = _topics(trial.policy.rule, owner, findings)
                if any(is_due(mailed.get(each), now, days) for each in topics):
                    mailed.update(dict.fromkeys(topics, now))
                    trial.actions.append(WouldDo(at=now, action=MAIL, owner=owner))


def _topics(rule: Rule, owner: str, findings: pl.DataFrame) -> list[object]:
    """What the gap between two mails holds for."""
    if news := next((each for each in rule.LOG_COLUMNS if each.heading == rule.NEWS_COLUMN), None):
        return [*map(news.text, findings.filter(owner=owner).iter_rows(named=True))]
    return [owner]


def _shortest_look_back(trial: Trial, whole: History) -> float:
    """0 for a rule that judges whole runs."""
    if (seconds := trial.policy.rule.look_back_seconds()) is None:
        return 0
    running = whole.frame.with_columns(phase=pl.lit(Phase.HOLDING.value))
    return float(running.select(seconds.min()).item() or 0)
