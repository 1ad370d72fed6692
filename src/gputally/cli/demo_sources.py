"""The simulated fleet's wire formats, behind the readers that real systems go through."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from gputally.collect.collector import Sources
from gputally.dataset.connect.telemetry import CleanedFeed
from gputally.demo.exporters import SLOW_BEAT_SECONDS, Exporters
from gputally.demo.fleet import Fleet
from gputally.demo.kubernetes import kubernetes_replies
from gputally.demo.servers import servers_reply
from gputally.demo.slurm import slurm_replies
from gputally.model.capacity import PastNode
from gputally.model.checks import Check
from gputally.model.fleet import Snapshot
from gputally.model.remarks import Remarks
from gputally.model.telemetry import Query, Samples
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window, steps
from gputally.pipeline.capacity import assumed_throughout
from gputally.sources.kubernetes.inventory import Inventory, inventories_of
from gputally.sources.kubernetes.readers import SavedReader
from gputally.sources.kubernetes.scheduler import Kubernetes
from gputally.sources.kubernetes.settings import KubernetesSettings
from gputally.sources.slurm.fetch import SavedSlurm
from gputally.sources.slurm.scheduler import Slurm
from gputally.sources.telemetry.feed import ExporterFeed
from gputally.sources.telemetry.settings import TelemetrySettings

_CHUNK_SECONDS = 3.5 * SECONDS_PER_DAY
_PARTS_AHEAD = 3
# A sample's length is judged by its neighbours, so two on each side are read with it.
_SETTINGS = TelemetrySettings(stale_after=2 * SLOW_BEAT_SECONDS + 60)


def simulated_sources(fleet: Fleet) -> Sources:
    remarks = Remarks()
    slurm = Slurm(SavedSlurm(slurm_replies(fleet), ()), (), remarks)
    inventories = inventories_of(kubernetes_replies(fleet), None, fleet.now)
    kubernetes = Kubernetes(
        [*map(SavedReader, inventories)], KubernetesSettings(), remarks, _NoHistory()
    )
    telemetry = CleanedFeed(_Feed(fleet, remarks), remarks, _SETTINGS.stale_after)
    servers = ExporterFeed(_SETTINGS, remarks, fleet.now, saved=[servers_reply(fleet)])
    return Sources([slurm, kubernetes], telemetry, remarks, servers=servers)


class _Feed(ExporterFeed):
    """Samples are made as they are asked for: a month of them at once would fill the memory."""

    def __init__(self, fleet: Fleet, remarks: Remarks) -> None:
        super().__init__(_SETTINGS, remarks, fleet.now)
        self._simulated = Exporters(fleet)
        self._pool = ThreadPoolExecutor(1)
        self._ahead: dict[tuple[Query, Window], Future[list[Samples]]] = {}

    def samples(self, query: Query, windows: Sequence[Window] | None) -> Iterator[Samples]:
        """The collector goes forward in time, so the next parts are made while it stores this."""
        for part in (each for window in windows or () for each in steps(window, _CHUNK_SECONDS)):
            later = steps(Window(part.end, self._now + 1), _CHUNK_SECONDS)[:_PARTS_AHEAD]
            for each in (part, *later):
                if each.seconds > 0 and (query, each) not in self._ahead:
                    self._ahead[query, each] = self._pool.submit(self._samples_of, query, each)
            yield from self._ahead.pop((query, part)).result()

    def _samples_of(self, query: Query, part: Window) -> list[Samples]:
        margin = _SETTINGS.stale_after
        reply = self._simulated.reply_for(Window(part.start - margin, part.end + margin))
        feed = ExporterFeed(_SETTINGS, self._remarks, self._now, saved=[reply])
        return list(feed.samples(query, [part]))


class _NoHistory:
    """In place of kube-state-metrics: no simulated pod is deleted, and no node changes."""

    def recall(self, inventories: list[Inventory], window: Window | None) -> None:
        pass

    def past_nodes(
        self, snapshot: Snapshot, inventory: Inventory, window: Window
    ) -> list[PastNode]:
        return [replace(each, assumed=False) for each in assumed_throughout(snapshot.nodes, window)]

    def diagnose(self, gpu_nodes: object) -> list[Check]:
        return []
