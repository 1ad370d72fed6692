"""One piece of advice for each workload. `rightsize`, `job` and the mail all show these."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.dataset.run_rows import RunRows, unmeasured_rows
from gputally.model.advice import AdviceSettings, Change
from gputally.model.cards import Hardware
from gputally.model.fleet import Snapshot
from gputally.model.runs import Phase, Run, Sharing
from gputally.model.scheduler import RunQuery
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.pipeline.advice_table import wants_gpus
from gputally.reports.rightsize.choice import Chooser, Recommendation, hardware_now, trim_host
from gputally.reports.rightsize.followed import MOVED_ON, NewestRequests
from gputally.reports.rightsize.gpu_runs import GpuRuns, ready_hardware
from gputally.reports.rightsize.needs import (
    SHAPE,
    Need,
    Waits,
    by_family,
    needs_in_batches,
    usual_waits,
    with_untyped_pool,
)
from gputally.reports.rightsize.offers import Market
from gputally.reports.rightsize.predictor import FITTED, shortfall_of
from gputally.reports.rightsize.scaling import ServerAdvice
from gputally.reports.rightsize.servers import ServerAdvisor
from gputally.sources.schedulers import SYSTEMS

_KEY = ("cluster", "id", "container", "started_at")


class Advice(Struct, kw_only=True, gc=False):
    need: Need
    choice: Recommendation | None  # None: no advice can be given, for the need's `doubt`.
    current: str
    target: str = ""
    actions: tuple[str, ...] = ()
    change: str | None = None
    kustomize: str | None = None  # The same change, for those who keep their manifests in files.
    wait_seconds: float | None = None
    target_wait_seconds: float | None = None
    server: ServerAdvice | None = None  # It is scaled or stopped, and its GPUs' kind stays.

    @property
    def changes_gpus(self) -> bool:
        return bool(self.choice and (self.choice.offer or self.choice.gpus is not None))

    @property
    def saved_gpu_hours(self) -> float:
        """In hours of physical cards, after the slowdown."""
        choice = self.choice
        if self.server or choice is None:
            return self.server.saved_gpu_hours if self.server else 0
        after = choice.cards * choice.slowdown.likely
        return self.need.hours * ((self.need.cards or 0) - after)

    @property
    def saved_cost(self) -> float | None:
        if self.server:
            return self.server.saved_cost
        per_hour = self.choice.saved_per_hour if self.choice else None
        return None if per_hour is None else per_hour * self.need.hours


class Advisor:
    """Advice on a workload rests on its own runs in the window, and on what the cluster offers.

    Neither depends on which other workloads are asked about, so every report gives the same.
    """

    def __init__(
        self, data: Dataset, query: RunQuery, *, required: bool = True, with_waits: bool = True
    ) -> None:
        """Waits need everybody's runs, which are slow to get from a large Slurm."""
        self.data, self.window = data, query.window
        self.settings = data.config.section("advice", AdviceSettings)
        self.used_list_prices = False
        self.markets: dict[tuple[str, str | None], Market] = {}
        self._query, self._required, self._with_waits = query, required, with_waits
        self._chooser, self._price = cache(self._new_chooser), cache(data.prices.of)

    @cached_property
    def everybodys(self) -> GpuRuns:
        return GpuRuns(self.data, self.window, self._rows(self._query))

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        return listed_snapshots(self.data)

    def market(self, system: str, cluster: str | None) -> Market:
        def everybodys() -> pl.LazyFrame:
            return self.everybodys.showing_hardware(system, cluster)

        if (system, cluster) not in self.markets:
            end = min(self.window.end, self.data.now) if self.window else self.data.now
            windows = (Window(end - SECONDS_PER_DAY, end), self.window)
            ready = [partial(ready_hardware, self.data, cluster, each) for each in windows]
            snapshot = snapshot_of(self.snapshots, system, cluster)
            schemes = (
                partial(SYSTEMS[system].advice_writer().fraction_schemes, snapshot)
                if snapshot
                else None
            )
            self.markets[system, cluster] = Market(
                snapshot, [*ready, everybodys], self.settings, schemes
            )
        return self.markets[system, cluster]

    def for_workloads(self, source: GpuRuns, wanted: pl.Expr) -> Iterator[list[Advice]]:
        """In batches: for each shape of each workload that has a `wanted` run.

        No other GPU is advised on a summary alone where there are samples to check it against.
        """
        table = source.measured(source.table.filter(_of_workloads_with(wanted)))
        newest = NewestRequests(table, source.without_gpus)
        servers = ServerAdvisor(self.data, self.window, self.settings, table, source.runs_at)
        self.used_list_prices |= servers.used_list_prices
        if table["on_summary"].any():
            on_summary = table.filter(_of_workloads_with(pl.col("on_summary")))
            first = self._batches(on_summary, newest, servers)
            moved = {each.need.family for batch in first for each in batch if each.changes_gpus}
            table = source.checked(table, pl.col("family").is_in(moved))
        return (
            self._with_changes(batch, source) for batch in self._batches(table, newest, servers)
        )

    def for_runs(self, runs: Sequence[Run], source: GpuRuns | None = None) -> list[Advice]:
        """For the workloads that these runs are part of, each in the shapes that they had."""
        return self._by_shape(runs, source or self._workloads_of(runs))[1]

    def for_each_run(self, runs: Sequence[Run]) -> list[tuple[Run, Advice]]:
        shapes, advices = self._by_shape(runs, self._workloads_of(runs))
        by_shape = {each.need.shape: each for each in advices}
        return [(run, by_shape[shape]) for run, shape in shapes if shape in by_shape]

    def _by_shape(
        self, runs: Sequence[Run], source: GpuRuns
    ) -> tuple[list[tuple[Run, tuple[object, ...]]], list[Advice]]:
        """Each run with its shape, and the advice on those shapes."""
        keys = {(run.cluster, run.id, run.container, run.started_at): run for run in runs}
        is_named = pl.col("id").is_in([run.id for run in runs])
        named = with_untyped_pool(source.table.filter(is_named))
        pairs = zip(named.select(_KEY).rows(), named.select(SHAPE).rows(), strict=True)
        shaped = [(keys[key], shape) for key, shape in pairs if key in keys]
        shapes = {shape for _, shape in shaped}
        batches = self.for_workloads(source, is_named)
        return shaped, [each for batch in batches for each in batch if each.need.shape in shapes]

    def _workloads_of(self, runs: Sequence[Run]) -> GpuRuns:
        """Those runs, as far as they are in the window, with the others of their workloads."""
        runs = [run for run in runs if _was_held_in(run, self.window, self.data.now)]
        if any(run.container for run in runs):  # The pods of one workload may name several people.
            query = replace(self._query, workloads=tuple({run.workload for run in runs}))
        else:
            query = replace(self._query, owners=tuple({run.owner for run in runs if run.owner}))
        rows = self._rows(query) if runs else unmeasured_rows([], for_advice=True)
        listed = set(rows.table.select(_KEY).rows())
        # Accounting may be missing, or lag behind the scheduler.
        more = [r for r in runs if (r.cluster, r.id, r.container, r.started_at) not in listed]
        rows = rows.followed_by(unmeasured_rows(more, for_advice=True))
        return GpuRuns(self.data, self.window, rows)

    def _rows(self, query: RunQuery) -> RunRows:
        return self.data.run_rows(query, for_advice=True, required=self._required)

    def _with_changes(self, advices: list[Advice], source: GpuRuns) -> list[Advice]:
        """Adds the lines to paste, which take each workload's latest run."""
        changing = [(each, each.choice) for each in advices if each.choice and each.choice.changes]
        runs = source.runs_at([advice.need.row for advice, _ in changing])
        for (advice, choice), run in zip(changing, runs, strict=True):
            nodes = self.market(run.system, advice.need.cluster).nodes
            change = Change(
                run=run,
                origin=nodes.get(run.nodes[0]) if run.nodes else None,
                offer=choice.offer,
                pool=choice.pool,
                gpus=choice.gpus,
                cpus=choice.cpus,
                host_mem_gib=choice.host_mem_gib,
                limit_seconds=choice.limit_seconds,
            )
            writer = SYSTEMS[run.system].advice_writer()
            advice.change, advice.kustomize = writer.change_text(change), writer.overlay(change)
        return advices

    def _batches(
        self, table: pl.DataFrame, newest: NewestRequests, servers: ServerAdvisor
    ) -> Iterator[list[Advice]]:
        for needs in needs_in_batches(table, self.window, self.settings):
            families = by_family(needs)
            yield [
                self._for_server(n, own)
                if (own := servers.of(n))
                else self._advise(n, families[n.cluster, n.family], newest)
                for n in needs
            ]

    def _for_server(self, need: Need, server: ServerAdvice) -> Advice:
        choice = Recommendation(
            cards=need.cards or 0, why_kept=server.why_kept, caveat=server.caveat
        )
        advice = Advice(
            need=need, choice=choice, current=server.current, target=server.target, server=server
        )
        if server.scaling:
            advice.actions = (server.action,)
            advice.change = SYSTEMS[need.system].advice_writer().scaling_text(server.scaling)
            return advice
        if not need.doubt:
            trim_host(need, choice, 1)
        advice.current = advice.target = _amount(need.gpus, need.model or "GPU", need.sharing)
        advice.actions = _actions(need, choice, None) or ("no change",)
        return advice

    def _advise(self, need: Need, siblings: Sequence[Need], newest: NewestRequests) -> Advice:
        now = hardware_now(need, self.market(need.system, need.cluster))
        name = need.model or (now.name if now else "GPU")
        current = _amount(need.gpus, name, need.sharing)
        if need.doubt:
            return Advice(need=need, choice=None, current=current)
        choice = self._chooser(need.system, need.cluster).choose(need, siblings, now)
        if choice.changes and newest.have_left(need, choice):
            return Advice(need=replace(need, doubt=MOVED_ON), choice=None, current=current)
        wait = self._waits.get((need.cluster, need.model, need.untyped_pool, need.sharing))
        advice = Advice(
            need=need,
            choice=choice,
            current=current,
            target=current,
            actions=("no change",),
            wait_seconds=wait,
            target_wait_seconds=wait,
        )
        if not choice.changes:
            return advice
        advice.actions = _actions(need, choice, now)
        if offer := choice.offer:
            advice.target = _amount((choice.gpus or 1) * need.nodes, offer.name)
            sharing = Sharing.VGPU if offer.scheme else offer.sharing  # A fraction is either.
            key = (need.cluster, offer.model, None if offer.model else choice.pool)
            advice.target_wait_seconds = self._waits.get(
                (*key, offer.sharing.value), self._waits.get((*key, sharing.value))
            )
        elif choice.gpus == 0:
            advice.target, advice.target_wait_seconds = "no GPU", None
        elif choice.gpus:
            advice.target = _amount(choice.gpus * need.nodes, name)
        return advice

    @cached_property
    def _waits(self) -> Waits:
        return usual_waits(self.everybodys.table) if self._with_waits else {}

    def _new_chooser(self, system: str, cluster: str | None) -> Chooser:
        return Chooser(self.market(system, cluster), self.settings, self._price_per_hour)

    def _price_per_hour(
        self, need: Need, model: str | None, pool: str | None, hardware: Hardware | None
    ) -> float | None:
        holder = {name: getattr(need, name) for name in self.data.prices.holder_terms}
        priced = partial(self._price, at=self.data.now, cluster=need.cluster, pool=pool, **holder)
        price = priced(model) or (priced(hardware.name) if hardware else None)
        self.used_list_prices |= bool(price and price.indicative)
        return price.per_hour if price else None


def listed_snapshots(data: Dataset) -> list[Snapshot]:
    """Those with nodes. Saved input without any is no fault."""
    saved = [reply for system in SYSTEMS for reply in data.saved(system)]
    if data.offline and all(reply.kind == "history" for reply in saved):
        return []
    return [each for each in data.snapshots(required=False) if each.nodes]


def snapshot_of(snapshots: Sequence[Snapshot], system: str, cluster: str | None) -> Snapshot | None:
    """Saved node lists do not name their cluster."""
    own = [each for each in snapshots if each.system == system]
    named = (each for each in own if each.cluster == cluster)
    unnamed = (each for each in own if None in (each.cluster, cluster))
    return next(named, None) or next(unnamed, None)


def advisor_of(data: Dataset, runs: Sequence[Run], *, with_waits: bool) -> Advisor:
    """For a few runs. If none is in the window, they are judged among those of their own time."""
    window = data.window
    if not any(_was_held_in(run, window, data.now) for run in runs):
        ends = (run.ended_at or data.now for run in runs if _was_held_in(run, None, data.now))
        end = max(ends, default=data.now)
        window = Window(end - data.settings.days * SECONDS_PER_DAY, end)
    query = RunQuery(window=window, clusters=tuple({run.cluster for run in runs if run.cluster}))
    return Advisor(data, query, required=False, with_waits=with_waits)


def _was_held_in(run: Run, window: Window | None, now: float) -> bool:
    if not wants_gpus(run) or run.phase is Phase.WAITING:
        return False
    start, end = run.started_at or 0, run.ended_at or now
    return window is None or (start <= window.end and end >= window.start)


def _of_workloads_with(run: pl.Expr) -> pl.Expr:
    return pl.col("family").is_in(pl.col("family").filter(run).implode())


def _amount(count: float | None, name: str, sharing: str = Sharing.NONE) -> str:
    if count is not None and count < 1:
        return f"{count:.2g} of {name} ({sharing})"
    return name if count in (None, 1) else f"{count:g} x {name}"


def _actions(need: Need, choice: Recommendation, now: Hardware | None) -> tuple[str, ...]:
    actions = []
    if choice.gpus == 0:
        actions.append("no GPU")
    elif choice.gpus and choice.gpus < math.ceil((need.gpus or 0) / need.nodes):
        actions.append("fewer GPUs")
    if offer := choice.offer:
        larger = now and (shortfall_of(now, offer.hardware, FITTED.tflops_exponent) or 1) <= 1
        if offer.sharers > 1:
            actions.append("time slice" if offer.sharing is Sharing.TIME_SLICING else "fraction")
        elif offer.hardware.profile:
            actions.append("MIG profile")
        else:
            actions.append("larger card" if larger else "smaller model")
    actions += ["fewer cores"] if choice.cpus else []
    actions += ["less host memory"] if choice.host_mem_gib else []
    return tuple(actions)
