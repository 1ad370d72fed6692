"""The part of the ledger's hours in which runs were suspended, or that a node's failure wasted."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from gputally.dataset.base import Dataset
from gputally.dataset.stored import StoredDataset
from gputally.model.allocations import allocation_of, suspended_seconds
from gputally.model.errors import SourceError
from gputally.model.failures import Outage, Place
from gputally.model.identity import identity
from gputally.model.ledger import Account, Detail, Line
from gputally.model.runs import Ending, Run
from gputally.model.scheduler import RunQuery
from gputally.model.statement import Charge
from gputally.model.window import Window
from gputally.pipeline.failures import STEP_SECONDS, lost_its_node, outages_of
from gputally.sources.schedulers import SYSTEMS
from gputally.store.interrupted import perhaps_interrupted
from gputally.store.lines import Lines
from gputally.store.runs import Runs

Outages = Mapping[Place, Sequence[Outage]]
Interruption = tuple[Charge, float, Line]  # That share of the line's hours, from 0 to 1.


def is_interrupted(run: Run) -> bool:
    """As far as its own record tells."""
    failed = SYSTEMS[run.system].TRAITS.endings.get(run.state or "") is Ending.NODE_FAILED
    return bool(run.grants and (failed or suspended_seconds(run, run.ended_at or 0)))


def interruptions(data: Dataset, account: Account) -> Iterator[Interruption]:
    """A run may have been lost after the window's end. Its hours in the window were wasted too."""
    since = Window(account.window.start, max(account.window.end, data.now))
    outages = _outages(data, since)
    if isinstance(data, StoredDataset):
        return _stored(data, account, outages, since)
    return _live(data, account, outages)


def _live(data: Dataset, account: Account, outages: Outages) -> Iterator[Interruption]:
    lines = defaultdict(list)
    for line in account.entries.lines:
        lines[line.run].append(line)
    faulted = {(loss.key.cluster, loss.run) for loss in account.entries.losses}
    with data.remarks.muted():  # The ledger has said all that there is to say of these runs.
        runs = data.history(RunQuery(window=account.window))
    for run in {(run.cluster, identity(run)): run for run in runs}.values():
        for line in lines.get(identity(run), ()):
            cluster = line.key.cluster  # Saved input may name it only in its jobs or its nodes.
            if None in (cluster, run.cluster) or cluster == run.cluster:
                found = _share(run, data.now, outages, (cluster, line.run) in faulted)
                yield from [(*found, line)] if found else ()


def _stored(
    data: StoredDataset, account: Account, outages: Outages, since: Window
) -> Iterator[Interruption]:
    store = data.store
    for cluster in data.clusters:
        table = Runs(store, cluster)
        lines = Lines(store, cluster, Detail(qos="qos" in data.prices.holder_terms))
        faulted = {loss.run for loss in lines.losses(since)}
        runs = [*perhaps_interrupted(store, cluster, account.window), *table.known(faulted)]
        for (place, node), own in outages.items():
            for at in (each.down_at for each in own if each.down_at and place == cluster.name):
                near = Window(at - STEP_SECONDS, at + STEP_SECONDS)
                runs += table.overlapping(near, nodes=[node])
        shares, hit = {}, []
        for name, run in {identity(run): run for run in runs}.items():
            if found := _share(run, data.now, outages, name in faulted):
                shares[name] = found
                hit.append(run)
        # Where collection began within an hour, that hour's lines start before the window.
        periods = pairwise([account.asked.start, *account.edges[1:]])
        for start, period in zip(account.edges, periods, strict=False):
            for line in lines.of_runs(hit, Window(*period)):
                line.start = start
                yield *shares[line.run or ""], line


def _share(run: Run, now: float, outages: Outages, faulted: bool) -> tuple[Charge, float] | None:
    traits = SYSTEMS[run.system].TRAITS
    if faulted or lost_its_node(run, now, {} if traits.has_accounting else outages, traits):
        return Charge.NODE_FAILURE, 1.0
    # Accounting says for how long a job was suspended, but not when.
    if (seconds := suspended_seconds(run, now)) and (held := allocation_of(run, now)):
        return Charge.SUSPENDED, seconds / (held.end - held.start)
    return None


def _outages(data: Dataset, window: Window) -> Outages:
    """Only where there is no accounting, which would name a node's failure in the run's state."""
    if all(SYSTEMS[each.system].TRAITS.has_accounting for each in data.schedulers):
        return {}
    with suppress(SourceError), data.remarks.muted():  # Saved pods need not come with their nodes.
        return outages_of(data.past_nodes(window))
    return {}
