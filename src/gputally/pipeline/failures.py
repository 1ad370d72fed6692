"""Joins how runs ended with nodes' outages and cards' faults, into failures."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from gputally.model.allocations import allocation_of
from gputally.model.capacity import PastNode
from gputally.model.failures import Attempt, Cause, Failure, Outage, Place
from gputally.model.identity import identity
from gputally.model.ledger import Loss
from gputally.model.node_names import NodeNames
from gputally.model.runs import Ending, Phase, Run
from gputally.model.scheduler import Traits
from gputally.model.window import Window

MANY_AT_ONCE = 4  # So many nodes within STEP_SECONDS have a cause in common.
STEP_SECONDS = 300  # A store and kube-state-metrics date a node's state to within this.
_LAG_SECONDS = 60  # Between a scheduler's record of a run and that of its node.
_DYING_SECONDS = 900  # One failure can take this long to end all the jobs that it hit.
_SAME_FAULT_SECONDS = 3600  # A broken card ends job after job, and is still one failure.
# The pods of these run as one job. Those of a Deployment or a plain Job each stand alone.
_GANGS = frozenset("PyTorchJob TFJob MPIJob JAXJob TrainJob JobSet RayJob".split())
_NO_TRACE = (Ending.FINISHED, Ending.STOPPED)


class _Clue(Struct):
    rank: int  # The lowest names the node best.
    cause: Cause
    at: float
    nodes: Sequence[str]


def outages_of(past: Mapping[str | None, Sequence[PastNode]]) -> dict[Place, list[Outage]]:
    """Each cluster's nodes come oldest first."""
    found: defaultdict[Place, list[Outage]] = defaultdict(list)
    for cluster, stretches in past.items():
        new = {}
        for each in (each for each in stretches if each.node.closed_reason):
            own = found[cluster, each.node.name]
            if not own or own[-1].end < each.start:
                own.append(Outage(each.start, each.end, None))
                new[each.start, frozenset([(cluster, each.node.name)])] = own[-1]
            own[-1].end = each.end
            if each.node.down and own[-1].down_at is None:
                own[-1].down_at = each.start
        drains = {key: each for key, each in new.items() if each.down_at != each.start}
        for outage, crowded in zip(drains.values(), _in_crowd([*drains]), strict=True):
            outage.planned = crowded
    return dict(found)


def attempts_of(
    runs: Iterable[Run], window: Window, now: float, traits: Mapping[str, Traits]
) -> list[Attempt]:
    """Of the runs that held GPUs in the window, oldest first."""
    attempts = []
    gangs: dict[object, tuple[Attempt, float]] = {}  # With the first end among its pods.
    for run in sorted(runs, key=lambda run: run.started_at or 0):
        held = _held(run, now, window) if run.nodes and run.gpus != 0 else None
        if held is None:
            continue
        ended = run.phase is Phase.ENDED and (run.ended_at or held.end) <= window.end
        ending = traits[run.system].endings.get(run.state or "", Ending.REMOVED) if ended else None
        places = frozenset((run.cluster, node) for node in run.nodes)
        gpus = (run.is_pod and run.cards) or run.gpus or 0
        is_heterogeneous = run.kind == "job" and run.id != run.workload
        key = run.cluster, run.workload if run.kind in _GANGS or is_heterogeneous else run.raw_id
        same, first_end = gangs.get(key, (None, 0))
        if same and held.start < first_end:
            same.runs.append(run)
            same.places |= places
            same.gpus += gpus
            same.end = max(same.end, held.end)
            same.ending = ending if same.ending is Ending.FINISHED else same.ending
            gangs[key] = same, min(first_end, held.end)
        else:
            attempts.append(Attempt([run], places, held.start, held.end, gpus, ending))
            if run.is_pod or is_heterogeneous:
                gangs[key] = attempts[-1], held.end
    return attempts


def _held(run: Run, now: float, window: Window) -> Window | None:
    if own := allocation_of(run, now, window):
        return Window(own.start, own.end)
    # A broken node can end a job within the second in which it started.
    at = run.ended_at
    return (
        Window(at, at) if at and at == run.started_at and window.start < at <= window.end else None
    )


def failures_of(
    attempts: Sequence[Attempt],
    outages: Mapping[Place, Sequence[Outage]],
    losses: Iterable[Loss],
    window: Window,
    traits: Mapping[str, Traits],
) -> list[Failure]:
    """Oldest first. The attempts that they ended are marked `interrupted`, and end then."""
    losses_of = defaultdict(list)
    for loss in losses:
        losses_of[loss.run].append(loss)
    hit = []
    for attempt in attempts:
        clues, own_losses = list[_Clue](), []
        for run in attempt.runs:
            if (own := traits[run.system]).endings.get(run.state or "") is Ending.FINISHED:
                continue
            clues += _clues(run, attempt, outages, own)
            for loss in losses_of.get(identity(run), ()):
                if None in (loss.key.cluster, run.cluster) or loss.key.cluster == run.cluster:
                    own_losses.append(loss)
                    node = NodeNames(run.nodes).find(loss.node)
                    nodes = [node] if node else run.nodes
                    clues.append(_Clue(2, Cause.CARD_FAULT, loss.ended_at, nodes))
        if any(each.at <= window.start for each in clues):
            attempt.end = attempt.start  # Its pod lingers on a node that died before the window.
        elif clues := [each for each in clues if each.at <= window.end]:
            best = min(clues, key=lambda each: (each.rank, each.at))
            cluster = attempt.runs[0].cluster
            named = frozenset((cluster, n) for c in clues if c.rank == best.rank for n in c.nodes)
            attempt.interrupted = True
            attempt.end = max(attempt.start, min(attempt.end, best.at))
            hit.append(Failure(best.at, best.cause, named, [attempt], own_losses))
    failures = _merged(sorted(hit, key=lambda each: each.at))
    _clear_survivors(failures, attempts)
    by_cluster = defaultdict(list)
    for each in failures:
        by_cluster[each.attempts[0].runs[0].cluster].append(each)
    for own_failures in by_cluster.values():
        crowds = _in_crowd([(each.at, each.places) for each in own_failures])
        for each, crowded in zip(own_failures, crowds, strict=True):
            each.widespread = crowded
    return failures


def lost_its_node(
    run: Run, now: float, outages: Mapping[Place, Sequence[Outage]], traits: Traits
) -> bool:
    """Its scheduler says so, or a node of it went down under it. A drain is too weak a sign."""
    if not outages:
        return traits.endings.get(run.state or "") is Ending.NODE_FAILED
    attempts = attempts_of([run], Window(0, now), now, {run.system: traits})
    clues = (clue for each in attempts for clue in _clues(run, each, outages, traits))
    return any(clue.cause is Cause.NODE_DOWN for clue in clues)


def _clues(
    run: Run, attempt: Attempt, outages: Mapping[Place, Sequence[Outage]], traits: Traits
) -> Iterator[_Clue]:
    ending = traits.endings.get(run.state or "")
    if ending in _NO_TRACE or (run.phase is not Phase.ENDED and ending is not Ending.REMOVED):
        return
    # A pod on a dead node is never seen to end: it stays Terminating.
    start, end = run.started_at or attempt.start, run.ended_at or attempt.end
    is_told = ending is Ending.NODE_FAILED
    if is_told:
        named = run.failed_node in run.nodes
        nodes = [str(run.failed_node)] if named else run.nodes
        yield _Clue(0 if named else 4, Cause.NODE_DOWN, end, nodes)
    for node in run.nodes:
        for outage in outages.get((run.cluster, node), ()):
            down_at = outage.down_at
            # Whoever drains a node and then stops it has failed nobody, unless a job says so.
            if down_at is not None and (is_told or down_at == outage.start):
                was_running = start < min(down_at + STEP_SECONDS, outage.end)
                # Slurm ends a lost node's jobs at once, so one that ran on was not ended by it.
                lingers = is_told or run.is_pod
                latest = min(
                    outage.end + STEP_SECONDS, end if lingers else down_at + _DYING_SECONDS
                )
                if was_running and down_at - _LAG_SECONDS <= end <= latest:
                    yield _Clue(1, Cause.NODE_DOWN, max(start, min(down_at, end)), [node])
                    continue
            is_near = -_DYING_SECONDS <= outage.start - end <= STEP_SECONDS and start < outage.start
            if is_near and traits.drains_on_faults and not outage.planned:
                yield _Clue(3, Cause.NODE_DOWN if is_told else Cause.NODE_DRAINED, end, [node])


def _merged(hit: Sequence[Failure]) -> list[Failure]:
    failures = []
    latest: dict[Place, tuple[Failure, float]] = {}  # With the time at which it last ended a job.
    for each in hit:
        earlier = (latest[place] for place in sorted(each.places, key=str) if place in latest)
        same = next((old for old, last_at in earlier if _is_part(each, old, last_at)), None)
        if same:
            same.places &= each.places
            same.attempts += each.attempts
            same.losses += each.losses
        else:
            failures.append(each)
        latest |= dict.fromkeys(each.places, (same or each, each.at))
    return failures


def _is_part(new: Failure, old: Failure, last_at: float) -> bool:
    if new.places.isdisjoint(old.places):
        return False
    if new.attempts[0].start <= old.at and new.at - old.at <= _DYING_SECONDS:
        return True
    cards = [{(loss.node, loss.index, loss.check) for loss in each.losses} for each in (new, old)]
    return new.at - last_at <= _SAME_FAULT_SECONDS and not cards[0].isdisjoint(cards[1])


def _clear_survivors(failures: Sequence[Failure], attempts: Sequence[Attempt]) -> None:
    """A node on which another job ran on did not go down."""
    doubtful = [f for f in failures if len(f.places) > 1 and f.cause is Cause.NODE_DOWN]
    on_node: dict[Place, list[Attempt]] = {place: [] for f in doubtful for place in f.places}
    for attempt in attempts if doubtful else ():
        for place in attempt.places & on_node.keys():
            on_node[place].append(attempt)
    for each in doubtful:
        before, after = each.at - _LAG_SECONDS, each.at + STEP_SECONDS
        up = {p for p in each.places if any(a.start < before and after < a.end for a in on_node[p])}
        each.places = each.places - up or each.places


def _in_crowd(events: Sequence[tuple[float, frozenset[Place]]]) -> Iterator[bool]:
    """For each of these, oldest first: whether many came then, no two of them on one node."""
    times = [at for at, _ in events]
    for at in times:
        seen, apart = set[Place](), 0
        for near in range(bisect_left(times, at - STEP_SECONDS), len(times)):
            if apart == MANY_AT_ONCE or times[near] > at + STEP_SECONDS:
                break
            apart += seen.isdisjoint(events[near][1])
            seen |= events[near][1]
        yield apart == MANY_AT_ONCE
