"""The Scheduler protocol over one or more clusters, live or saved."""

import re
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from gputally.model.checks import Check
from gputally.model.errors import SourceError
from gputally.model.fleet import Placement, Snapshot
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.remarks import Remarks
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.sources.kubernetes.advice import pod_fields
from gputally.sources.kubernetes.cluster import Cluster
from gputally.sources.kubernetes.inventory import SOURCE, Inventory
from gputally.sources.kubernetes.settings import KubernetesSettings

MAX_PARALLEL_CLUSTERS = 8
_ID = re.compile(r"([a-z0-9-]+)/(?:([^/]+)/)?([^/]+)")
_NOTHING_STORED = Usage(
    missing="Kubernetes keeps no record of what a pod used",
    remedy="Give --prometheus, with a server that scrapes dcgm-exporter or another GPU exporter.",
)


class Reader(Protocol):
    """One cluster."""

    @property
    def name(self) -> str | None: ...

    def read(self, *, finished: bool, namespace: str | None) -> Inventory:
        """Finished pods and other namespaces may be left out if they are not asked for."""

    def diagnose(self) -> list[Check]: ...


# Adds to each inventory the pods that were deleted since the start of the window.
Recall = Callable[[list[Inventory], Window | None], None]


class Kubernetes:
    system = SOURCE

    def __init__(
        self,
        readers: Sequence[Reader],
        settings: KubernetesSettings,
        remarks: Remarks,
        recall: Recall,
        more_checks: Callable[[], list[Check]] = list,
    ) -> None:
        self._readers = readers
        self._settings = settings
        self._remarks = remarks
        self._recall = recall
        self._more_checks = more_checks
        self._current: list[Snapshot] | None = None
        self.clusters = tuple(reader.name for reader in readers if reader.name)

    def snapshots(self, *, check_access: bool = False) -> list[Snapshot]:
        """Read once: a report and the attribution under it must see the same pods."""
        if self._current is None:
            inventories = self._read(self._readers, finished=False)
            self._current = [self._cluster(each).snapshot() for each in inventories]
        return self._current

    def history(self, query: RunQuery) -> list[Run]:
        readers = [each for each in self._readers if each.name in query.clusters]
        if query.clusters and not readers and self.clusters:
            return []
        inventories = self._read(readers or self._readers, finished=True)
        self._recall(inventories, query.window)
        return [
            run
            for inventory in inventories
            for run in self._cluster(inventory).runs(lambda pod: True)
            if query.window is None or _overlaps(run, query.window)
        ]

    def find(self, run_id: str) -> list[Run]:
        if not (match := _ID.fullmatch(run_id)):
            return []
        namespace, kind, name = match.groups()

        def found() -> list[Run]:
            return [
                run
                for inventory in inventories
                for run in self._cluster(inventory).find(namespace, kind, name)
            ]

        inventories = self._read(self._readers, finished=True, namespace=namespace)
        if not kind and (runs := found()):
            return runs
        self._recall(inventories, None)
        return found()

    def stored_usage(self, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
        return [_NOTHING_STORED] * len(runs)

    def how_to_ask(self, placement: Placement) -> str:
        return pod_fields(placement)

    def how_to_close(self, cluster: str | None, node: str, reason: str) -> str:
        aim = [f"--context={cluster}"] if cluster and len(self._readers) > 1 else []
        return shlex.join(["kubectl", *aim, "cordon", node])

    def diagnose(self) -> list[Check]:
        checks = [check for reader in self._readers for check in reader.diagnose()]
        return checks + self._more_checks()

    def record(self, window: Window, pseudonyms: Pseudonyms | None) -> list[Reply]:
        from gputally.sources.kubernetes.recording import replies_of

        inventories = self._read(self._readers, finished=True)
        self._recall(inventories, window)
        return [
            reply
            for inventory in inventories
            for reply in replies_of(self._cluster(inventory), self._settings, pseudonyms)
        ]

    def _cluster(self, inventory: Inventory) -> Cluster:
        return Cluster(inventory, self._settings, self._remarks)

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
        if len(failures) == len(outcomes):
            raise SourceError("\n".join(failures))
        for failure in failures:
            self._remarks.problem(SOURCE, failure)
        return [each for each in outcomes if isinstance(each, Inventory)]


def _overlaps(run: Run, window: Window) -> bool:
    began = run.submitted_at if run.phase is Phase.WAITING else run.started_at
    if began is None:
        return run.phase is not Phase.ENDED
    return began <= window.end and (run.ended_at or window.end) >= window.start
