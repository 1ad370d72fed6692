"""Which workloads are model servers, and are sized by their own metrics and not by their GPUs'."""

from functools import cache, cached_property

import polars as pl

from gputally.dataset.base import Dataset
from gputally.model.advice import AdviceSettings
from gputally.model.autoscalers import Autoscaler, KnowsAutoscalers
from gputally.model.window import Window
from gputally.reports.inference import sizing
from gputally.reports.inference.servers import servers_among
from gputally.reports.rightsize.needs import Need
from gputally.reports.rightsize.scaling import ServerAdvice, advise_server
from gputally.rules.history import RunsAt
from gputally.sources.schedulers import SYSTEMS

_RESERVING = ("vllm", "sglang", "nim", "tgi")  # So does any that has a cache gauge.
_RESERVED = (
    "it is a model server that reserves GPU memory for its cache, which proves no need and no fit"
)
_BY_REPLICAS = "it is part of a model server, which is sized by its replicas"


class ServerAdvisor:
    def __init__(
        self,
        data: Dataset,
        window: Window | None,
        settings: AdviceSettings,
        runs: pl.DataFrame,
        runs_at: RunsAt,
    ) -> None:
        """`runs` are rows of GpuRuns."""
        self._data, self._settings = data, settings
        self._autoscalers = cache(self._read_autoscalers)
        self._servers = servers_among(data, window, runs["row"], runs_at)
        self._by_id, self.used_list_prices = {}, False
        if self._servers:
            # A workload has a Need for each container and shape. Its newest gets the advice.
            started = runs.filter(~pl.col("waiting")).sort("started_at", "id", "row")
            newest = started.group_by("cluster", id="workload").agg(pl.col("row").last())
            table = self._servers.table.join(newest, on=["cluster", "id"], nulls_equal=True)
            table = table.join(self._servers.costs, on="server", how="left")
            self._by_id = {(row["cluster"], row["id"]): row for row in table.to_dicts()}
            self.used_list_prices = bool(table["indicative"].any())

    def of(self, need: Need) -> ServerAdvice | None:
        """None where its GPUs' own readings may decide."""
        if (server := self._by_id.get((need.cluster, need.id))) is None:
            return None
        advice = ServerAdvice(said="")
        if server["is_running"]:
            known = self._autoscalers(need.system, need.cluster)
            scaler = (known or {}).get(need.id)
            advice = advise_server(
                server,
                self._hours[server["server"],],
                scaler or SYSTEMS[need.system].advice_writer().own_autoscaler(need.id),
                self._settings.min_saving_pct,
                knows_scalers=known is not None or need.container is None,
            )
        reserves = server["engine"] in _RESERVING or server["cache_pct_peak"] is not None
        if not (advice.scaling or reserves or server["status"] == sizing.SATURATED):
            return None
        if need.row != server["row"]:
            return ServerAdvice(said=f"No change: {_BY_REPLICAS}.", why_kept=_BY_REPLICAS)
        if not advice.scaling:
            advice.why_kept = _RESERVED if reserves else _BY_REPLICAS
            advice.said = f"{advice.said} Keep its GPUs: {advice.why_kept}.".strip()
        return advice

    @cached_property
    def _hours(self) -> dict[tuple[object, ...], pl.DataFrame]:
        assert self._servers
        return self._servers.hours.partition_by("server", as_dict=True)

    def _read_autoscalers(self, system: str, cluster: str | None) -> dict[str, Autoscaler] | None:
        scheduler, found = self._data.scheduler(system), None
        if isinstance(scheduler, KnowsAutoscalers):
            with self._data.remarks.tolerating(system):
                found = scheduler.autoscalers(cluster)
        return None if found is None else {each.workload: each for each in found}
