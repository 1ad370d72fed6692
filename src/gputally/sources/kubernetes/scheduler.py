"""The Scheduler protocol over one or more clusters, live or saved."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from gputally.model.autoscalers import Autoscaler
from gputally.model.capacity import PastNode
from gputally.model.checks import Check, Status
from gputally.model.errors import SourceError
from gputally.model.fleet import Snapshot
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.remarks import Remarks
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.sources.kubernetes.cluster import KubeCluster
from gputally.sources.kubernetes.exporters import metrics_url
from gputally.sources.kubernetes.inventory import SOURCE, Inventory
from gputally.sources.kubernetes.objects import NodeObject
from gputally.sources.kubernetes.quotas import quotas_of
from gputally.sources.kubernetes.readers import Reader
from gputally.sources.kubernetes.settings import KubernetesSettings
from gputally.sources.unknown_ends import note_unknown_ends

if TYPE_CHECKING:
    from gputally.model.site import Site, SitePlan
    from gputally.sources.kubernetes.access.api import Api

MAX_PARALLEL_CLUSTERS = 8
_ID = re.compile(r"([a-z0-9-]+)/(?:([^/]+)/)?([^/]+)")
_NOTHING_STORED = Usage(
    missing="Kubernetes keeps no record of what a pod used",
    remedy="Give --prometheus, with a server that scrapes dcgm-exporter or another GPU exporter.",
)


class PodHistory(Protocol):
    """Past pods and nodes, from kube-state-metrics."""

    def recall(self, inventories: list[Inventory], window: Window | None) -> None:
        """Adds the pods that were deleted. None is the window of history reports."""

    def past_nodes(
        self, snapshot: Snapshot, inventory: Inventory, window: Window
    ) -> list[PastNode] | None: ...

    def diagnose(self, gpu_nodes: Sequence[NodeObject]) -> list[Check]: ...


class Kubernetes:
    system = SOURCE

    def __init__(
        self,
        readers: Sequence[Reader],
        settings: KubernetesSettings,
        remarks: Remarks,
        past: PodHistory,
    ) -> None:
        self._readers = readers
        self._settings = settings
        self._remarks = remarks
        self._past = past
        self.clusters = tuple(reader.name for reader in readers if reader.name)

    def snapshots(self, *, check_access: bool = False, quotas: bool = False) -> list[Snapshot]:
        """Read once: a report and the attribution under it must see the same pods."""
        if quotas:
            for cluster, snapshot in zip(self._current, self._snapshots, strict=True):
                self._add_queues(cluster.inventory)
                snapshot.quotas = quotas_of(cluster.inventory, self._settings)
        return self._snapshots

    def _add_queues(self, inventory: Inventory) -> None:
        if inventory.kueue_version:
            from gputally.sources.kubernetes.fetch import Fetch

            known = len(inventory.problems)
            with self.api(inventory.cluster) as api:
                Fetch(api, self._settings).add_queues(inventory)
            for message in (*inventory.notes, *inventory.problems[known:]):
                self._remarks.note(message)

    def autoscalers(self, cluster: str | None) -> list[Autoscaler] | None:
        from gputally.sources.kubernetes.scaling import autoscalers_of

        for inventory in (e.inventory for e in self._current if e.inventory.cluster == cluster):
            self._add_autoscalers(inventory)
            return None if inventory.autoscalers is None else autoscalers_of(inventory.autoscalers)
        return None

    def _add_autoscalers(self, inventory: Inventory) -> None:
        from gputally.sources.kubernetes.fetch import Fetch

        if inventory.autoscalers is None:
            with suppress(SourceError), self.api(inventory.cluster) as api:  # Saved input has none.
                Fetch(api, self._settings).add_autoscalers(inventory)

    @cached_property
    def _current(self) -> list[KubeCluster]:
        return [self._cluster(each) for each in self._read(self._readers, finished=False)]

    @cached_property
    def _snapshots(self) -> list[Snapshot]:
        return [cluster.snapshot() for cluster in self._current]

    def past_nodes(self, snapshot: Snapshot, window: Window) -> list[PastNode] | None:
        for cluster in self._current:
            if cluster.inventory.cluster == snapshot.cluster:
                return self._past.past_nodes(snapshot, cluster.inventory, window)
        return None

    def api(self, cluster: str | None) -> "Api":
        """For actions. Use it in a `with` block, which closes its connections."""
        for reader in self._readers:
            if reader.name == cluster:
                return reader.api()
        raise SourceError(f"The cluster {cluster} is not open. Name it with --cluster.")

    def own_namespaces(self) -> list[str]:
        """Those of the contexts. One that cannot be read is reported when it is asked for pods."""
        found = []
        for reader in self._readers:
            with suppress(SourceError):
                found.append(reader.api().access.namespace)
        return found

    def exporter_urls(self) -> list[str]:
        """Of the GPU exporters that are ready. They can be reached only from inside the cluster."""
        urls = []
        for cluster in self._current:
            nodes = {offer.name for offer in cluster.gpu_nodes}
            pods = (pod for pod in cluster.inventory.pods or () if pod.spec.node_name in nodes)
            urls += [url for pod in pods if (url := metrics_url(pod))]
        return urls

    def history(self, query: RunQuery) -> list[Run]:
        readers = [each for each in self._readers if each.name in query.clusters]
        if query.clusters and not readers and self.clusters:
            return []
        inventories = self._read(readers or self._readers, finished=True)
        self._past.recall(inventories, query.window)
        runs = [run for each in inventories for run in self._cluster(each).runs(lambda pod: True)]
        note_unknown_ends(runs, query, self._remarks)
        return [run for run in runs if query.window is None or _overlaps(run, query.window)]

    def find(self, run_id: str) -> list[Run]:
        if not (match := _ID.fullmatch(run_id)):
            return []
        namespace, kind, name = match.groups()
        inventories = self._read(self._readers, finished=True, namespace=namespace)

        def found() -> list[Run]:
            clusters = map(self._cluster, inventories)
            return [run for cluster in clusters for run in cluster.find(namespace, kind, name)]

        if not kind and (runs := found()):
            return runs
        self._past.recall(inventories, None)
        return found()

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
        return [_NOTHING_STORED] * len(runs)

    def diagnose(self) -> list[Check]:
        checks = [check for reader in self._readers for check in reader.diagnose()]
        nodes = []
        if all(
            each.status is not Status.FAILED or each.check != "kubernetes-api" for each in checks
        ):
            with suppress(SourceError):  # The checks above give the cause.
                nodes = [offer.node for cluster in self._current for offer in cluster.gpu_nodes]
        return checks + self._past.diagnose(nodes)

    def site_plan(self, site: "Site") -> "SitePlan":
        from gputally.sources.kubernetes.site import site_plan

        return site_plan(site, self.snapshots())

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        from gputally.sources.kubernetes.recording import replies_of

        inventories = self._read(self._readers, finished=True)
        self._past.recall(inventories, window)
        for inventory in inventories:
            self._add_queues(inventory)
            self._add_autoscalers(inventory)
        return [
            reply
            for inventory in inventories
            for reply in replies_of(self._cluster(inventory), self._settings, pseudonyms)
        ]

    def _cluster(self, inventory: Inventory) -> KubeCluster:
        return KubeCluster(inventory, self._settings, self._remarks)

    def _read(
        self, readers: Sequence[Reader], *, finished: bool, namespace: str | None = None
    ) -> list[Inventory]:
        def attempt(reader: Reader) -> Inventory | SourceError:
            try:
                return reader.read(finished=finished, namespace=namespace)
            except SourceError as error:
                return error

        if len(readers) == 1:  # In this thread, where Ctrl-C ends it at once.
            outcomes = [attempt(readers[0])]
        else:
            with ThreadPoolExecutor(MAX_PARALLEL_CLUSTERS) as pool:
                outcomes = list(pool.map(attempt, readers))
        failures = [str(each) for each in outcomes if isinstance(each, SourceError)]
        self._remarks.failures(SOURCE, failures, fatal=len(failures) == len(outcomes))
        return [each for each in outcomes if isinstance(each, Inventory)]


def _overlaps(run: Run, window: Window) -> bool:
    began = run.submitted_at if run.phase is Phase.WAITING or run.asked else run.started_at
    if began is None:
        return run.phase is not Phase.ENDED
    return began <= window.end and (run.ended_at or run.last_seen(window.end)) >= window.start
