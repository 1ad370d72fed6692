"""Runs from a scheduler into the store, with whatever they change in lines already drawn."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gputally.dataset.interruptions import is_interrupted
from gputally.model.dating import in_stretch
from gputally.model.identity import dated, identity, is_unnumbered, shown_identity
from gputally.model.runs import Phase, Run
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.pipeline.summaries import summary_of
from gputally.store.interrupted import list_interrupted
from gputally.store.lines import Lines
from gputally.store.runs import OPEN, Runs, row_of, steady, usages_of
from gputally.store.store import Cluster, Store

VANISHED = "Vanished"
StoredUsage = Callable[[Sequence[Run]], Sequence[Usage]]


def take_in(
    store: Store,
    cluster: Cluster,
    runs: Sequence[Run],
    stored_usage: StoredUsage,
    *,
    all_open: bool,
) -> list[Window]:
    """Returns the times whose holders have changed. `all_open`: a run not listed has ended."""
    table = Runs(store, cluster)
    known = {identity(run): run for run in table.known(map(identity, runs))}
    runs = _matched_by_id(table, runs, known)
    ended = [run for run in known.values() if run.phase is Phase.ENDED]
    before = dict(zip(map(row_of, ended), usages_of(store, ended), strict=True))
    changed, usages, late = [], [], {}
    moved: list[Window] = []
    reached_at = cluster.state.reached_at or 0
    for seen, usage in zip(runs, stored_usage(runs), strict=True):
        old = known.get(identity(seen))
        if old and seen.known_until and old.phase is Phase.HOLDING and not old.known_until:
            # Live passes saw it until the last of them, whatever an older file says.
            seen = replace(seen, known_until=max(seen.known_until, reached_at))
        run = replace(dated(old, seen, reached_at) if old else seen, summary=old and old.summary)
        run.cluster = cluster.name
        kept = before.get(row_of(run))
        # A summary that has since been wiped or damaged takes nothing away.
        usage = kept if kept and kept.gpus and not usage.gpus else usage
        same_usage = kept is None or (kept.gpus, kept.hosts) == (usage.gpus, usage.hosts)
        if old and same_usage and steady(old) == steady(run):
            continue
        changed.append(run)
        usages.append(usage)
        moved += _differences(old, run)
        if old and usage.gpus:
            late[row_of(run)] = summary_of(run, usage)
    # A job has another identity while it waits, since its start is part of the one that it gets.
    waiting = {
        identity(replace(run, raw_id=name, started_at=None))
        for run in changed
        if run.started_at and not run.summary
        for name in {run.raw_id, run.id}
    } - set(map(identity, runs))
    table.delete([*table.known(waiting), *_admitted(table, changed)])
    if all_open:
        still_open = table.overlapping(Window(OPEN, OPEN))
        listed = set(map(row_of, known.values()))
        closed = [_closed(run, cluster) for run in still_open if row_of(run) not in listed]
        changed += closed
        usages += [Usage(missing="it was gone when the scheduler was next asked")] * len(closed)
    table.save(changed, usages)
    list_interrupted(store, cluster, changed, is_interrupted)
    Lines(store, cluster).fill(late)
    return moved


def _matched_by_id(table: Runs, runs: Sequence[Run], known: dict[str, Run]) -> list[Run]:
    """Where only one of two records has a task's number. Adds the stored one to `known`."""
    new = {r.id for r in runs if not (r.is_pod or r.id.isdecimal() or identity(r) in known)}
    stored = {shown_identity(run): run for run in table.shown_as(new)}
    matched = []
    for run in runs:
        old = None if not stored or identity(run) in known else stored.get(shown_identity(run))
        if old and (is_unnumbered(old) or is_unnumbered(run)):
            run = replace(run, raw_id=old.raw_id) if is_unnumbered(run) else run
            known[identity(run)] = old
        matched.append(run)
    return matched


def _admitted(table: Runs, runs: Sequence[Run]) -> Iterator[Run]:
    """Jobs that waited in Kueue and now have pods, which carry that wait from here on."""
    for workload, since in {
        (r.workload, r.eligible_at) for r in runs if r.is_pod and r.eligible_at
    }:
        for run in table.named(workload):
            if (run.submitted_at, run.eligible_at, run.started_at) == (since, None, None):
                yield run


def _closed(run: Run, cluster: Cluster) -> Run:
    """At the last time that it was seen."""
    end = max(run.last_seen(cluster.state.reached_at or 0), run.started_at or run.submitted_at or 0)
    closed = replace(run, phase=Phase.ENDED, state=VANISHED, ended_at=end, known_until=None)
    if run.started_at is None:
        return replace(closed, asked=run.grants, grants=(), gpus=0)
    return replace(closed, elapsed_seconds=end - run.started_at)


def _differences(old: Run | None, new: Run) -> Iterator[Window]:
    def end(run: Run) -> float:
        return (run.ended_at or 0) if run.phase is Phase.ENDED else run.last_seen(OPEN)

    def holding(run: Run) -> tuple[object, ...]:
        whose = run.raw_id, run.owner, run.group, run.qos
        return *whose, run.started_at, run.grants, run.nodes, run.pools, run.cpus

    if old and old.started_at and holding(old) == holding(in_stretch(new, len(old.earlier))):
        if len(new.earlier) > len(old.earlier):
            # No hour that is collected changes, but the buckets are cut at this time.
            yield Window(new.earlier[-1].until, end(new))
        if end(old) != end(new):
            yield Window(*sorted((end(old), end(new))))
        return
    yield from (Window(run.started_at, end(run)) for run in (old, new) if run and run.started_at)
