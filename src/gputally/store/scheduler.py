"""The stored clusters of one system, as a Scheduler."""

from collections.abc import Sequence

from msgspec.structs import replace

from gputally.model.autoscalers import Autoscaler
from gputally.model.checks import Check
from gputally.model.errors import SourceError
from gputally.model.fleet import Snapshot
from gputally.model.identity import identity
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.runs import Run
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.store.runs import Runs, usages_of
from gputally.store.store import Cluster, Store

CANNOT_RECORD = "A store keeps no raw replies to record. Give --store none, or back it up instead."
_NOTHING_STORED = Usage(missing="no summary of it was collected")
_REMEDY = "Run `gputally collect` with --prometheus or --scrape."
_KINDS = ("StatefulSet", "DaemonSet", "ReplicaSet", "CronJob", "PyTorchJob", "RayCluster", "JobSet")


class StoredScheduler:
    def __init__(self, store: Store, clusters: Sequence[Cluster]) -> None:
        self.system = clusters[0].system
        self.clusters = tuple(each.name for each in clusters if each.name)
        self._store = store
        self._runs = {each.name: Runs(store, each) for each in clusters}
        self._unseen = next(filter(None, (each.state.unseen for each in clusters)), None)
        self._autoscalers = {each.name: each.state.autoscalers for each in clusters}
        self._snapshots: list[Snapshot] | None = None

    def snapshots(self, *, check_access: bool = False, quotas: bool = False) -> list[Snapshot]:
        if self._snapshots is None:
            self._snapshots = [each for runs in self._runs.values() if (each := runs.snapshot())]
        return self._snapshots

    def autoscalers(self, cluster: str | None) -> list[Autoscaler] | None:
        return self._autoscalers.get(cluster)

    def history(self, query: RunQuery) -> list[Run]:
        if query.everybodys and self._unseen:
            raise SourceError(self._unseen)
        every = not query.clusters or "all" in query.clusters
        found = [
            run
            for name, runs in self._runs.items()
            if every or name is None or name in query.clusters
            for run in runs.overlapping(query.window, query.pools, owners=query.owners)
            if query.window is None or (run.started_at or 0) <= query.window.end
        ]
        return sorted(found, key=lambda run: run.submitted_at or 0)  # As sacct lists them.

    def find(self, run_id: str) -> list[Run]:
        found: list[Run] = []
        for runs in self._runs.values():
            own = [run for name in _spellings(run_id) for run in runs.named(name)]
            own = [run for run in own if run.system == self.system]
            own.sort(key=lambda run: run.submitted_at or run.started_at or 0)
            # Ids come round again. A requeued job keeps its owner and name; a stranger's does not.
            latest = {run.raw_id: (run.owner, run.name) for run in own}
            kept = (run for run in own if latest[run.raw_id] == (run.owner, run.name))
            found += {identity(run): run for run in kept}.values()
        return found

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
        # A snapshot's runs have no row of their own, and have not ended.
        usages = usages_of(self._store, runs)
        return [
            replace(usage or _NOTHING_STORED, remedy=_REMEDY)
            if not usage or usage.missing
            else usage
            for usage in usages
        ]

    def diagnose(self) -> list[Check]:
        return []

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        raise SourceError(CANNOT_RECORD)


def _spellings(run_id: str) -> set[str]:
    """A step's id stands for its job, and a kind may be typed in any case."""
    if run_id.count("/") != 2:
        return {run_id if "/" in run_id else run_id.partition(".")[0]}
    namespace, kind, name = run_id.split("/")
    kinds = {kind, *(each for each in _KINDS if each.lower() == kind.lower())}
    spelled = {f"{namespace}/{each}/{name}" for each in kinds | {kind.capitalize()}}
    return spelled | ({f"{namespace}/{name}"} if kind.lower() == "pod" else set())
