"""Makes one cluster of two that are the same.

The one is copied into the other, and deleted last. Each step changes nothing when it is repeated,
so a repair that is cut off is simply made again.
"""

from msgspec.structs import replace

from gputally.collect import servers
from gputally.collect.collector import Collector
from gputally.collect.writer import ClusterWriter
from gputally.model.errors import UsageError
from gputally.model.remarks import Remarks
from gputally.model.runs import Phase
from gputally.model.telemetry import Query
from gputally.model.usage import Usage
from gputally.model.window import Window, joined
from gputally.store import renaming
from gputally.store.blocks import DAILY, Blocks
from gputally.store.capacity import capacity_in
from gputally.store.runs import Runs, usages_of
from gputally.store.store import Cluster


def rename(collector: Collector, cluster: Cluster, name: str) -> None:
    """Inside `holding_leases`. A collector that still uses the old name goes on with it."""
    cluster = _leased(collector, cluster)
    with collector.leases.writing(cluster):
        cluster.state.other_names += filter(None, [cluster.name])
        renaming.rename(collector.store, cluster, name)
        collector.store.save_state(cluster)


def merge(collector: Collector, source: Cluster, target: Cluster, remarks: Remarks) -> None:
    """Inside `holding_leases`. What the two have collected must overlap."""
    store, source, target = collector.store, *(_leased(collector, c) for c in (source, target))
    assert source.collected
    assert target.collected
    [whole] = joined([source.collected, target.collected])
    writer = ClusterWriter(store, collector.leases, target, None, remarks, whole.end)
    _take_runs(writer, source)
    _take_buckets(writer, source)
    _take_the_rest(writer, source, whole)
    servers.take_over(writer, source)
    writer.recompute()
    collector.derive(writer, remarks, None, to_the_end=True)
    with writer.writing():
        writer.state.other_names += filter(None, [source.name, *source.state.other_names])
        renaming.delete(store, source)


def _leased(collector: Collector, cluster: Cluster) -> Cluster:
    if holder := collector.leases.take(cluster):
        raise UsageError(
            f"{cluster.label} is being collected by {holder}. Stop that first; afterwards it goes "
            "on from where it stopped."
        )
    return collector.store.cluster_at(cluster.id)


def _take_runs(writer: ClusterWriter, source: Cluster) -> None:
    store, reached_at = writer.store, source.state.reached_at or 0
    is_older = reached_at < (writer.state.reached_at or 0)
    for runs in Runs(store, source).batches():
        if is_older:  # What it last saw running must not outlive that, or undo an end.
            runs = [run for run in runs if run.phase is not Phase.WAITING]
            runs = [
                run
                if run.phase is Phase.ENDED
                else replace(run, known_until=run.last_seen(reached_at))
                for run in runs
            ]
        writer.put_runs(runs, lambda own: [each or Usage() for each in usages_of(store, own)])


def _take_buckets(writer: ClusterWriter, source: Cluster) -> None:
    blocks, collected = Blocks(writer.store, source), source.collected
    assert collected
    devices = blocks.devices
    placed = {each for number, each in devices.by_id.items() if devices.shards[number] >= 0}
    for chunk in blocks.chunks(Query(), Window(collected.start - DAILY, collected.end + 1)):
        writer.put_buckets(chunk, chunk.devices, placed)


def _take_the_rest(writer: ClusterWriter, source: Cluster, whole: Window) -> None:
    store, ours, theirs = writer.store, writer.state, source.state
    assert source.collected
    snapshot, own = Runs(store, source).snapshot(), writer.snapshot
    with writer.writing():
        if snapshot and (
            not own or (bool(snapshot.nodes), snapshot.taken_at) > (bool(own.nodes), own.taken_at)
        ):
            writer.keep_snapshot(snapshot)
        ours.first_at, ours.reached_at = whole.start, whole.end
        ours.passed_at = max(ours.passed_at or 0, theirs.passed_at or 0)
        ours.hourly_before = max(ours.hourly_before, theirs.hourly_before)
        ours.daily_before = max(ours.daily_before, theirs.daily_before)
        ours.several_owners |= theirs.several_owners
        ours.saved_accounting |= theirs.saved_accounting
        ours.unseen = ours.unseen and theirs.unseen
        ours.between_files = joined([*ours.between_files, *theirs.between_files])
        ours.unread = joined([*ours.unread, *theirs.unread])
        ours.stale = joined([*ours.stale, source.collected])
        renaming.copy_losses(store, source, writer.cluster)
        writer.fill_capacity(lambda gap: capacity_in(store, source, gap))
