"""The window's GPU runs and what the clusters offer: what rightsize and mig-plan both rest on."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Protocol, cast

import polars as pl

from gputally.analysis.advice.needs import Need, needs_of
from gputally.analysis.advice.offers import Market
from gputally.analysis.advice.table import advice_table, family_of, wants_gpus
from gputally.model.advice import AdviceSettings, Change, NodeLayout
from gputally.model.cards import Hardware
from gputally.model.fleet import Snapshot, Stock
from gputally.model.runs import Phase, Run
from gputally.model.window import Window
from gputally.reports.measure import measure
from gputally.reports.prices import price_list
from gputally.reports.site import Site


class Wording(Protocol):
    """What sources/SYSTEM/changes.py provides. It reads nothing, so it serves a store too."""

    HOW_TO_APPLY: str

    def fraction_schemes(self, snapshot: Snapshot, stock: Stock) -> list[str]: ...

    def change_text(self, change: Change) -> str: ...

    def layout_text(self, layouts: Sequence[NodeLayout]) -> str: ...


@cache
def wording(system: str) -> Wording:
    return cast(Wording, import_module(f"gputally.sources.{system}.changes"))


class Survey:
    def __init__(
        self,
        site: Site,
        runs: Sequence[Run],
        window: Window | None,
        families: set[str] | None = None,
    ) -> None:
        """With `families`, the other runs are not measured: they give only waits and offers."""
        self.site = site
        self.window = window
        self.settings = site.config.section("advice", AdviceSettings)
        self.prices = price_list(site)
        self.used_list_prices = False
        self.runs = [run for run in runs if wants_gpus(run)]
        rows = [
            row
            for row, run in enumerate(self.runs)
            if run.phase is not Phase.WAITING and (families is None or family_of(run) in families)
        ]
        usages = measure(site, [self.runs[row] for row in rows], window=window) if rows else []
        by_row = dict(zip(rows, usages, strict=True))
        table = advice_table(self.runs, [by_row.get(row) for row in range(len(self.runs))])
        self.table = table.with_row_index("row")
        self._measured = self.table if families is None else self.table[rows]
        self.market = cache(self._market)
        self.price = cache(self._price)

    @cached_property
    def needs(self) -> list[Need]:
        return needs_of(self._measured, self.window, self.settings)

    @cached_property
    def families(self) -> dict[tuple[str | None, str], list[Need]]:
        families = defaultdict(list)
        for need in self.needs:
            families[need.cluster, need.family].append(need)
        return families

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        site = self.site
        saved = [reply for system in ("slurm", "kubernetes") for reply in site.saved(system)]
        if site.offline and all(reply.kind == "history" for reply in saved):
            return []
        return [each for each in site.snapshots(required=False) if each.nodes]

    def snapshot(self, system: str, cluster: str | None) -> Snapshot | None:
        """Saved node lists do not name their cluster."""
        own = [each for each in self.snapshots if each.system == system]
        named = (each for each in own if each.cluster == cluster)
        unnamed = (each for each in own if None in (each.cluster, cluster))
        return next(named, None) or next(unnamed, None)

    def _market(self, system: str, cluster: str | None) -> Market:
        table = self.table.filter(pl.col("cluster").eq_missing(cluster), pl.col("system") == system)
        if (snapshot := self.snapshot(system, cluster)) is None:
            self.site.remarks.note(
                f"The nodes of {cluster or 'the cluster'} were not read, so it is taken to offer "
                "whatever ran in the window."
            )
            return Market(None, table, self.settings)
        schemes = partial(wording(system).fraction_schemes, snapshot)
        return Market(snapshot, table, self.settings, schemes)

    def _price(
        self, cluster: str | None, model: str | None, pool: str | None, hardware: Hardware | None
    ) -> float | None:
        priced = partial(self.prices.of, at=self.site.now, cluster=cluster, pool=pool)
        price = priced(model) or (priced(hardware.name) if hardware else None)
        self.used_list_prices |= bool(price and price.indicative)
        return price and price.per_hour
