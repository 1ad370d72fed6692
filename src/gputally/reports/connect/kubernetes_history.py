"""Gives the Kubernetes source what the site's telemetry holds of kube-state-metrics."""

from functools import cached_property

from gputally.model.capacity import PastNode
from gputally.model.checks import Check, Status
from gputally.model.errors import SourceError
from gputally.model.fleet import Snapshot
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.reports.site import Site
from gputally.sources.kubernetes.history.series import Series
from gputally.sources.kubernetes.inventory import Inventory
from gputally.sources.kubernetes.settings import KubernetesSettings


class StateMetrics:
    def __init__(self, site: Site, settings: KubernetesSettings) -> None:
        self._site = site
        self._settings = settings

    def recall(self, inventories: list[Inventory], window: Window | None) -> None:
        from gputally.sources.kubernetes.history.recall import Recall

        site = self._site
        # A recording has its deleted pods already.
        if not (wanting := [each for each in inventories if each.past_nodes is None]):
            return
        if self._series is None:
            site.remarks.note(
                "Pods that were deleted are missing. To count them, give --prometheus with a "
                "server that scrapes kube-state-metrics."
            )
            return
        usual = Window(site.now - site.settings.days * SECONDS_PER_DAY, site.now)
        window = window or site.window or usual
        try:
            Recall(self._series, self._settings, site.remarks, window, site.progress).complete(
                wanting
            )
        except SourceError as error:
            site.remarks.problem("prometheus", f"{error} Pods that were deleted are missing.")

    def past_nodes(
        self, snapshot: Snapshot, inventory: Inventory, window: Window
    ) -> list[PastNode] | None:
        from gputally.sources.kubernetes.history.capacity import PastCapacity

        if self._series is None:
            return None
        today = {node.metadata.name: node for node in inventory.nodes or ()}
        return PastCapacity(self._series, self._settings, window).nodes(snapshot, today)

    def diagnose(self) -> list[Check]:
        from gputally.sources.kubernetes.history.diagnosis import diagnose

        reason = "It needs --prometheus."
        try:
            if self._site.settings.prometheus and self._series:
                return diagnose(self._series, self._settings, self._site.now)
        except SourceError as error:
            reason = str(error)
        return [Check("kubernetes-history", Status.SKIPPED, reason)]

    @cached_property
    def _series(self) -> Series | None:
        from gputally.reports.connect import telemetry
        from gputally.sources.telemetry.settings import TelemetrySettings

        if (access := self._site.source(telemetry.connect)) is None:
            return None
        return Series(access, self._site.config.section("telemetry", TelemetrySettings).matchers)
