"""What would a rule have done? It sends and writes nothing."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, product

from msgspec.structs import asdict, replace

from gputally.config.decode import canonical, fields_by_key, nearest
from gputally.config.document import Value
from gputally.config.load import Config, Entry
from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError, UsageError
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.scheduler import RunQuery
from gputally.model.units import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    SECONDS_PER_MINUTE,
    counted,
    duration_text,
    parse_seconds,
)
from gputally.model.window import Window, iso_utc
from gputally.pipeline.buckets import BUCKET_SECONDS
from gputally.reports.alerts.entries import default_entries, policy_of, start_history, stoppers
from gputally.reports.backtest.mails import Trial, replay_mails
from gputally.rules import RULE_NAMES
from gputally.rules.engine import reads_hangs
from gputally.rules.policies.cancel_zero_gpu_jobs import CancelZeroGpuJobs
from gputally.rules.rule import Judged, rule_type
from gputally.rules.stopping import Step

MOST_TRIALS = 25
MOST_PASSES = 50_000
_CHART_STEPS = 40
_ROWS_SHOWN = 10


def backtest_report(
    data: Dataset,
    rule: str,
    changes: Sequence[str] = (),
    every: str | None = None,
    is_workday: Callable[[float], bool] = lambda now: True,
) -> Report:
    variants = [
        each for entry in entries_named(data.config, rule) for each in _variants(entry, changes)
    ]
    if len(variants) > MOST_TRIALS:
        raise UsageError(
            f"--set: that is {len(variants)} combinations. Give at most {MOST_TRIALS}."
        )
    trials = [Trial(policy_of(entry), setting) for entry, setting in variants]
    if len(stopping := stoppers([trial.policy for trial in trials])) == len(trials):
        trials = [replace(trial, policy=own) for trial, own in zip(trials, stopping, strict=True)]
    window = _window(data)
    passes = [passes_of(trial, window, every) for trial in trials]
    stops = isinstance(trials[0].policy.rule, CancelZeroGpuJobs)
    if stops:
        from gputally.reports.backtest.stops import replay_stops

        replay_stops(data.over(window, window.end), trials, passes)
    else:
        reach = Window(passes[0][0] - data.settings.days * SECONDS_PER_DAY, window.end)
        whole = start_history(data.over(reach, reach.end), [entry for entry, _ in variants])()
        if whole.frame.is_empty():
            raise SourceError("No job is in this window and the rule's scope. Check --since.")
        replay_mails(data, whole, trials, passes[0], is_workday)
    _note(data, trials, passes, stops=stops)
    rows = [_result(trial, each, window) for trial, each in zip(trials, passes, strict=True)]
    tables = [_results(rows, stops=stops), *_action_tables(trials), _reasons(trials)]
    title = f"Backtest of {rule}"
    return data.report("backtest", title, tables, window=window, headline=_headline(rows, stops))


def entries_named(config: Config, name: str) -> list[Entry]:
    """An entry that is not enabled is tried too, and a rule without one starts from ours."""
    wanted = canonical(name)
    for entries in (config.entries, default_entries()):
        if found := [each for each in entries if wanted in (canonical(each.name), each.rule)]:
            break
    if not found and wanted not in RULE_NAMES:
        hint = nearest(name, [*RULE_NAMES, *(each.name for each in config.entries)])
        raise UsageError(f"There is no rule or entry {name!r}. {hint}")
    found = found or [Entry(wanted, wanted, f"{wanted} (no entry: use --set)", {})]
    if rule_type(found[0].rule).JUDGES is not Judged.RUNS:
        raise UsageError(f"{name} is about cards as they are now, so it cannot be replayed.")
    return found


def _variants(entry: Entry, changes: Sequence[str]) -> list[tuple[Entry, str]]:
    fields = fields_by_key(rule_type(entry.rule))
    choices: dict[str, list[str]] = {}
    for change in changes:
        key, _, listed = change.partition("=")
        values = [each.strip() for each in listed.split(",")]
        if not all(values):
            raise UsageError(f"--set: write {change!r} like cancel_minutes=60,120.")
        if canonical(key) not in fields:
            hint = nearest(key, (each.encode_name for each in fields.values()))
            raise UsageError(f"--set: {entry.rule} has no setting {key!r}. {hint}")
        known = choices.setdefault(fields[canonical(key)].encode_name, [])
        known += [each for each in dict.fromkeys(values) if each not in known]
    if math.prod(map(len, choices.values())) > MOST_TRIALS:
        raise UsageError(f"--set: give at most {MOST_TRIALS} combinations of values.")
    kept = {
        key: value
        for key, value in entry.values.items()
        if canonical(key) not in fields or fields[canonical(key)].encode_name not in choices
    }
    variants = []
    for combination in product(*choices.values()):
        chosen = dict(zip(choices, combination, strict=True))
        setting = " ".join(f"{key}={value}" for key, value in chosen.items())
        written = kept | {key: Value("--set", value) for key, value in chosen.items()}
        place = f"{entry.place} with {setting}" if setting else entry.place
        variants.append((replace(entry, values=written, place=place), setting or "as configured"))
    return variants


def _window(data: Dataset) -> Window:
    window = data.window
    if window is None or not window.start:  # Saved input: all that it holds.
        runs = data.history(RunQuery(window=window))
        starts = [run.started_at for run in runs if run.started_at]
        if not starts:
            raise SourceError("No job ran in this window. Check --since and --until.")
        return Window(min(starts), window.end if window else data.now)
    return data.known_part(window)


def passes_of(trial: Trial, window: Window, every: str | None) -> list[float]:
    rule, end, seconds = trial.policy.rule, window.end, float(SECONDS_PER_DAY)
    if isinstance(rule, CancelZeroGpuJobs):
        seconds = rule.sampling_period_minutes * SECONDS_PER_MINUTE
    elif reads_hangs(rule):  # Few hangs last until a daily pass.
        seconds = SECONDS_PER_HOUR
    try:
        seconds = parse_seconds(every) if every else seconds
    except ValueError as error:
        raise UsageError(f"--every: {error}.") from None
    if isinstance(rule, CancelZeroGpuJobs):  # Only there is a bucket the whole of what was known.
        end = end // BUCKET_SECONDS * BUCKET_SECONDS
        seconds = math.ceil(seconds / BUCKET_SECONDS) * BUCKET_SECONDS
    if not seconds or window.seconds / seconds > MOST_PASSES:
        raise UsageError(f"--every: that makes over {MOST_PASSES:,} passes. Lengthen it.")
    count = max(1, math.ceil((end - window.start) / seconds))
    return [end - seconds * back for back in reversed(range(count))]


def _note(data: Dataset, trials: list[Trial], passes: list[list[float]], *, stops: bool) -> None:
    note, times = data.remarks.note, passes[0]
    pace = f", one every {duration_text(times[1] - times[0])}" if len(times) > 1 else ""
    note(
        f"{counted(len(times), 'pass').replace('passs', 'passes')}{pace}. Nothing was sent or "
        "written. Every mail is taken to arrive, and nobody to change their ways for it."
    )
    for trial in trials:
        if left_out := trial.too_coarse:
            note(
                f"{trial.setting}: from {iso_utc(left_out[0])} to {iso_utc(left_out[-1])} the "
                "stored buckets are too coarse for the rule's window, so that time is left out."
            )
    for trial in trials:
        stopped = [action for action in trial.actions if action.action == Step.STOP]
        if unknown := sum(action.lost_gpu_hours is None for action in stopped):
            note(
                f"{trial.setting}: of {counted(unknown, 'stopped job')}, too little was measured "
                "afterwards to tell whether work would have been lost."
            )
    if stops:
        note(
            "Real work is over 5% of any GPU for five minutes. GPU-hours are recovered up to a "
            "job's real end; the work that is lost would have to be run again."
        )


def _result(trial: Trial, passes: list[float], window: Window) -> Row:
    stops = [action for action in trial.actions if action.action == Step.STOP]
    regretted = [action for action in stops if action.lost_gpu_hours]
    charted = [0.0] * _CHART_STEPS
    stopping = isinstance(trial.policy.rule, CancelZeroGpuJobs)
    for action in stops if stopping else trial.actions:
        step = int(_CHART_STEPS * (action.at - window.start) / max(window.seconds, 1))
        charted[max(0, min(step, _CHART_STEPS - 1))] += (
            (action.recovered_gpu_hours or 0) if stopping else 1
        )
    figures = {
        "people_mailed": len({action.owner for action in trial.actions}),
        "mails": len({(action.owner, action.at, action.action) for action in trial.actions}),
        "jobs_flagged": len(trial.flagged),
        "flagged_gpu_hours": sum(trial.flagged.values()),
        "jobs_stopped": len(stops),
        "recovered_gpu_hours": sum(action.recovered_gpu_hours or 0 for action in stops),
        "stopped_then_worked": len(regretted),
        "lost_gpu_hours": sum(action.lost_gpu_hours or 0 for action in regretted),
        "jobs_not_judged": len(trial.unjudged),
        "chart": list(accumulate(charted)),
    }
    replayed = len(passes) - len(trial.too_coarse)
    return {
        "rule": trial.policy.name,
        "setting": trial.setting,
        **(figures if replayed else dict.fromkeys(figures)),
        "passes": replayed,
        "passes_left_out": len(trial.too_coarse),
        "since": window.start,
        "until": window.end,
    }


def _results(rows: list[Row], *, stops: bool) -> Table:
    ceiling = max((row["chart"][-1] for row in rows if row["chart"]), default=0) or 1
    drawn = "GPU-hours recovered" if stops else "Mails"
    columns = [
        Column("rule", shown=len({row["rule"] for row in rows}) > 1),
        Column("setting", Kind.PROSE),
        Column("people_mailed", Kind.COUNT),
        Column("mails", Kind.COUNT, spare=1),
        Column("jobs_flagged", Kind.COUNT, spare=2),
        Column("flagged_gpu_hours", Kind.DECIMAL, "GPU-hours flagged", shown=not stops),
        Column("jobs_stopped", Kind.COUNT, shown=stops),
        Column("recovered_gpu_hours", Kind.DECIMAL, "GPU-hours recovered", shown=stops),
        Column("stopped_then_worked", Kind.COUNT, "Stopped, but later worked", shown=stops),
        Column("lost_gpu_hours", Kind.DECIMAL, "GPU-hours of work lost", shown=stops),
        Column("jobs_not_judged", Kind.COUNT),
        *(Column(name, Kind.COUNT, shown=False) for name in ("passes", "passes_left_out")),
        *(Column(name, Kind.TIME, shown=False) for name in ("since", "until")),
        Column("chart", Kind.SERIES, f"{drawn} so far", parts=("since", "until"), ceiling=ceiling),
    ]
    return Table(name="results", title="Results", columns=columns, rows=rows)


def _action_tables(trials: list[Trial]) -> list[Table]:
    rows = [
        {"rule": trial.policy.name, "setting": trial.setting, **asdict(action)}
        for trial in trials
        for action in trial.actions
    ]
    regretted = sorted(
        (row for row in rows if row["lost_gpu_hours"]), key=lambda row: -row["lost_gpu_hours"]
    )
    columns = [
        Column("rule", shown=False),
        Column("setting"),
        Column("at", Kind.TIME, "Time"),
        *map(Column, ("action", "owner", "id")),
        Column("group", shown=False),
        Column("recovered_gpu_hours", Kind.DECIMAL, "GPU-hours recovered", optional=True),
        Column("lost_gpu_hours", Kind.DECIMAL, "GPU-hours of work lost", optional=True),
    ]
    return [
        Table(
            name="worked_later",
            title="Would have been stopped, but later did real work",
            columns=columns,
            rows=regretted,
        ).shortened(_ROWS_SHOWN),
        Table(name="actions", title="Actions", columns=columns, rows=rows, shown=False),
    ]


def _reasons(trials: list[Trial]) -> Table:
    return Table(
        name="reasons",
        title="Not judged, in some pass",
        columns=[Column("setting"), Column("jobs", Kind.COUNT), Column("reason", Kind.PROSE)],
        rows=[
            {"setting": trial.setting, "jobs": jobs, "reason": reason}
            for trial in trials
            for reason, jobs in Counter(trial.unjudged.values()).most_common()
        ],
    )


def _headline(rows: list[Row], stops: bool) -> str:
    if not any(row["passes"] for row in rows):
        return "Nothing could be replayed: the stored buckets are too coarse for this rule."
    if len(rows) > 1:
        return (
            f"{len(rows)} settings, side by side. --table actions lists what each would have done."
        )
    row = rows[0]
    said = f"It would have mailed {counted(row['people_mailed'], 'owner')}"
    if not stops:
        return f"{said} about {counted(row['jobs_flagged'], 'job')}."
    return (
        f"{said} and stopped {counted(row['jobs_stopped'], 'job')}, of which "
        f"{row['stopped_then_worked']:,} later did real work."
    )
