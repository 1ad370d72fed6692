"""Gives the Kubernetes source what the site's telemetry holds of kube-state-metrics."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from gputally.dataset.base import Dataset
from gputally.model.capacity import PastNode
from gputally.model.checks import Check, Status
from gputally.model.errors import SourceError
from gputally.model.fleet import Snapshot
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.sources.kubernetes.history.series import Series
from gputally.sources.kubernetes.inventory import Inventory
from gputally.sources.kubernetes.settings import KubernetesSettings

if TYPE_CHECKING:
    from gputally.model.readings import Device
    from gputally.sources.kubernetes.history.departed import DepartedNodes
    from gputally.sources.kubernetes.objects import NodeObject


class StateMetrics:
    def __init__(self, data: Dataset, settings: KubernetesSettings) -> None:
        self._data = data
        self._settings = settings

    def recall(self, inventories: list[Inventory], window: Window | None) -> None:
        from gputally.sources.kubernetes.history.recall import Recall

        data = self._data
        # A recording has its deleted pods already.
        if not (wanting := [each for each in inventories if each.past_nodes is None]):
            return
        if self._series is None:
            data.remarks.note(
                "Pods that were deleted are missing. To count them, give --prometheus with a "
                "server that scrapes kube-state-metrics."
            )
            return
        usual = Window(data.now - data.settings.days * SECONDS_PER_DAY, data.now)
        window = window or data.window or usual
        series, settings = self._series, self._settings
        recall = Recall(series, self._departed, settings, data.remarks, window, data.progress)
        try:
            recall.complete(wanting)
        except SourceError as error:
            data.remarks.problem("prometheus", f"{error} Pods that were deleted are missing.")

    def past_nodes(
        self, snapshot: Snapshot, inventory: Inventory, window: Window
    ) -> list[PastNode] | None:
        from gputally.sources.kubernetes.history.capacity import PastCapacity

        if self._series is None:
            return None
        today = {node.metadata.name: node for node in inventory.nodes or ()}
        past = PastCapacity(self._series, self._departed, self._settings, window)
        return past.nodes(snapshot, today)

    def diagnose(self, gpu_nodes: Sequence["NodeObject"]) -> list[Check]:
        from gputally.sources.kubernetes.history.diagnosis import diagnose

        reason = "It needs --prometheus."
        try:
            if self._data.has_sample_history and self._series:
                return diagnose(self._series, self._settings, gpu_nodes, self._data.now)
        except SourceError as error:
            reason = str(error)
        return [Check("kubernetes-history", Status.SKIPPED, reason)]

    @cached_property
    def _departed(self) -> "DepartedNodes":
        from gputally.sources.kubernetes.history.departed import DepartedNodes

        assert self._series
        devices = cache(partial(self._devices, self._series))
        return DepartedNodes(self._series, self._settings, self._data.remarks, devices)

    def _devices(self, series: Series, window: Window) -> set["Device"]:
        """Those that an exporter showed in the window. No sample of theirs is fetched."""
        from gputally.model.readings import Reading
        from gputally.sources.telemetry.exporters import Tables
        from gputally.sources.telemetry.labels import LabelReader
        from gputally.sources.telemetry.settings import TelemetrySettings

        settings = self._data.config.section("telemetry", TelemetrySettings)
        tables, usual = Tables(settings).by_name, (Reading.UTIL_PCT, Reading.MEM_USED_GIB)
        names = [name for name, (_, metric) in tables.items() if metric.reading in usual]
        labels = [each for each, _ in series.latest(names, window, {})]
        reader = LabelReader(settings, labels)
        found = (reader.identify(each, tables[each["__name__"]][0]) for each in labels)
        return {each.sighting.device for each in found if each}

    @cached_property
    def _series(self) -> Series | None:
        from gputally.sources.telemetry.settings import TelemetrySettings

        if (access := self._data.telemetry) is None:
            return None
        return Series(access, self._data.config.section("telemetry", TelemetrySettings).matchers)
