"""The telemetry's lines of `doctor`. A link behind a broken one is skipped, not failed again."""

from collections.abc import Iterator

from gputally.dataset.base import Dataset, FactQuery
from gputally.dataset.live_facts import LiveFacts
from gputally.model.allocations import allocation_of
from gputally.model.cards import top_tensor_mhz
from gputally.model.checks import Check, Status
from gputally.model.fleet import Snapshot
from gputally.model.node_index import NodeIndex
from gputally.model.readings import HOST, Device, DeviceKind, Reading
from gputally.model.runs import Phase
from gputally.model.scheduler import RunQuery
from gputally.model.telemetry import FeedEndpoint, Latest, Query, RawSeries, Telemetry
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, counted, some_of
from gputally.model.window import Window
from gputally.reports.doctor import links
from gputally.reports.doctor.links import nodes_of
from gputally.sources.schedulers import SYSTEMS
from gputally.sources.telemetry import advice

R = Reading

# What is lost without them, and the readings: any one will do, and the first is the one to add.
_NEEDED = {
    "utilisation": (R.UTIL_PCT, R.ENGINE_ACTIVE_PCT, R.BUSY_PCT),
    "memory in use": (R.MEM_USED_GIB,),
}
_WANTED = {
    "memory size": (R.MEM_FREE_GIB, R.MEM_TOTAL_GIB),
    "power": (R.POWER_WATTS,),
    "temperature": (R.TEMP_C,),
    "clocks": (R.SM_CLOCK_MHZ,),
    "XIDs": (R.XID_EVENTS_RECENT, R.XID_EVENTS_TOTAL, R.XID),
    "ECC errors": (R.ECC_UNCORRECTED_TOTAL, R.ECC_UNCORRECTED_LIFETIME_TOTAL),
    "failed row remaps": (R.ROW_REMAP_FAILED, R.PAGES_RETIRED_UNCORRECTABLE_TOTAL),
    "pending row remaps": (R.ROW_REMAP_PENDING, R.PAGE_RETIREMENT_PENDING),
    "slowdowns": (R.SLOWDOWN_REASONS, R.SLOWDOWN_EVENTS_RECENT, R.SLOWDOWN_EVENTS_TOTAL),
    "PCIe replays": (R.PCIE_REPLAYS_TOTAL,),
    "NVLink errors": (R.NVLINK_CRC_ERRORS_TOTAL,),
    "NVLink recoveries": (R.NVLINK_RECOVERIES_TOTAL,),
    "health status": (R.HEALTH_STATUS,),
    "power limits": (R.POWER_LIMIT_WATTS, R.POWER_LIMIT_REQUESTED_WATTS),
    "ECC mode": (R.ECC_MODE,),
}
_FOR_FLOPS = {"tensor activity": (R.TENSOR_ACTIVE_PCT,), "clocks": (R.SM_CLOCK_MHZ,)}
_FOR_ACTIVITY = {
    "SM activity": (R.SM_ACTIVE_PCT,),
    "DRAM activity": (R.DRAM_ACTIVE_PCT,),
    "FP64 activity": (R.FP64_ACTIVE_PCT,),
    "PCIe traffic in": (R.PCIE_RX_BYTES_PER_SECOND,),
    "PCIe traffic out": (R.PCIE_TX_BYTES_PER_SECOND,),
    "NVLink traffic": (R.NVLINK_RX_BYTES_PER_SECOND, R.NVLINK_BYTES_PER_SECOND),
}
# Every exporter has one of these, so their series show which scrape jobs are about GPUs.
_TYPICAL = (R.UTIL_PCT, R.ENGINE_ACTIVE_PCT, R.MEM_USED_GIB)
_NEED_NODES = ["node-names", "coverage", "labels"]
_RUNS_COMPARED = 30
_SHORT_RUN_SECONDS = 12 * SECONDS_PER_HOUR
_LINKS = {
    "prometheus": ("prometheus", "Check the URL, any path prefix, and the telemetry: settings."),
    "scrape": ("exporter", advice.START_EXPORTER),
    "local": ("driver", "Reload the driver or reboot, or name --prometheus or --scrape."),
}


class TelemetryDoctor:
    def __init__(self, data: Dataset, telemetry: Telemetry) -> None:
        self._data = data
        self._telemetry = telemetry
        self._endpoints = telemetry.endpoints()
        self._answering = [each for each in self._endpoints if not each.error]
        self._metrics = {n: r for each in self._answering for n, r in each.metrics.items()}
        self._local = any(each.kind == "local" for each in self._endpoints)
        self.reads_metrics = any(each.kind != "local" for each in self._answering)
        self.counter_lines: list[str] = []

    def checks(self) -> list[Check]:
        checks = list(self._reachable())
        for server in (each for each in self._answering if each.kind == "prometheus"):
            with self._data.remarks.tolerating("prometheus"):
                checks.append(self._scraping(server))
        checks.append(links.check_clocks(self._endpoints))
        latest = self._telemetry.latest(Query()) if self._answering else Latest()
        checks += self._present(latest)
        checks += self._job_cgroups(latest)
        checks += self._shifts()
        if not (cards := links.cards_in(latest)):
            return checks + _skipped(["freshness", *_NEED_NODES], "There are no readings.")
        if all(each.kind == "saved" for each in self._answering):
            checks.append(Check("freshness", Status.SKIPPED, "The readings are saved ones."))
        else:
            checks.append(links.check_freshness(latest, self._data.now))
        snapshots = self._data.ask_if_known(lambda each: each.snapshots())
        if not any(snapshot.nodes for snapshot in snapshots):
            why = "The scheduler lists no nodes." if snapshots else "No scheduler was read."
            return checks + _skipped(_NEED_NODES, why)
        node_index = NodeIndex(snapshots)
        checks += [self._node_names(node_index, cards), self._coverage(node_index, cards)]
        return checks + [self._labels(each, node_index, latest) for each in snapshots]

    def _reachable(self) -> Iterator[Check]:
        for kind in dict.fromkeys(each.kind for each in self._endpoints):
            name, remedy = _LINKS.get(kind, (kind, "Mend it, or leave it out."))
            alike = [each for each in self._endpoints if each.kind == kind]
            for error in filter(None, (each.error for each in alike)):
                # A server's error ends in its own remedy.
                cause, _, own = error.rpartition(". ") if kind == "prometheus" else ("", "", "")
                detail, how = (f"{cause}.", own) if cause else (error, remedy)
                yield Check(name, Status.FAILED, detail, how)
            if well := [each.origin for each in alike if not each.error]:
                yield Check(name, Status.OK, f"Answering: {some_of(well)}.")

    def _scraping(self, server: FeedEndpoint) -> Check:
        """An exporter's targets are those of the scrape jobs that give GPU metrics, or seem to."""
        gpu_metrics = sorted(name for name, each in server.metrics.items() if each not in HOST)
        typical = [name for name in gpu_metrics if server.metrics[name] in _TYPICAL]
        probes = typical or gpu_metrics[:1]
        jobs = {s.labels.get("job") for name in probes for s in self._telemetry.select(name)}
        targets = [
            each
            for each in self._telemetry.select("up")
            if each.labels.get("job") in jobs
            or advice.may_be_gpu_exporter(each.labels, by_name=not gpu_metrics)
        ]
        if not targets and gpu_metrics:
            detail = "It has GPU metrics but no `up` series for them, as with remote write."
            return Check("scraping", Status.SKIPPED, detail)
        if not targets:
            return Check("scraping", Status.FAILED, self._why_no_target(), advice.ADD_TARGET)
        down, exporters = _down(targets), counted(len(targets), "exporter")
        if not down:
            return Check("scraping", Status.OK, f"{exporters} scraped, all up.")
        detail = f"{len(down):,} of {exporters} down: {some_of(down)}."
        remedy = f"{advice.START_EXPORTER} Prometheus' Targets page gives its own error."
        return Check("scraping", Status.FAILED, detail, remedy)

    def _why_no_target(self) -> str:
        detail = "Prometheus scrapes no target that gives GPU metrics"
        selected = list(self._telemetry.select("up"))
        if not selected and self._telemetry.evaluate("count(up)"):
            return f"{detail}: telemetry.selector matches none of its targets."
        if down := _down(selected):
            return f"{detail}, unless it is among those that are down: {some_of(down)}."
        return f"{detail}."

    def _present(self, latest: Latest) -> Iterator[Check]:
        cards = links.cards_in(latest)
        if not self._answering:
            yield Check("metrics", Status.SKIPPED, "Nothing answers.")
            return
        if not cards:
            remedy = (
                "See that the exporter finds its cards and that no relabelling drops its metrics. "
                "An exporter that gputally does not know goes under telemetry.metrics."
            )
            yield Check("metrics", Status.FAILED, "There are no current GPU metrics.", remedy)
            return
        empty = [e.origin for e in self._answering if e.kind == "scrape" and not e.metrics]
        if empty:
            detail = f"No GPU metrics at {some_of(empty)}."
            remedy = "Check the port; dcgm-exporter's is 9400."
            yield Check("metrics", Status.FAILED, detail, remedy)
        gaps = {
            what: lack
            for what, any_of in _NEEDED.items()
            if (lack := links.lacking(latest, any_of))
        }
        fleet = counted(len(cards), "card")
        if gaps:
            detail = " ".join(
                f"No {what} for {len(lack):,} of {fleet}, on {nodes_of(lack)}."
                for what, lack in gaps.items()
            )
            # A MIG instance has only the second of the two.
            wanted = {reading: what for what in gaps for reading in _NEEDED[what][:2]}
            status = Status.WARNING if self._local else Status.FAILED
            yield Check("metrics", status, detail, self._how_to_add(wanted))
        else:
            yield Check("metrics", Status.OK, f"Utilisation and memory for {fleet}.")
        had = {*self._metrics.values(), *(point.series_key.reading for point in latest.points)}
        if absent := [what for what, any_of in _WANTED.items() if had.isdisjoint(any_of)]:
            detail = f"Not reported, so not shown or checked: {', '.join(absent)}."
            remedy = self._how_to_add({_WANTED[what][0]: what for what in absent})
            yield Check("optional-metrics", Status.WARNING, detail, remedy)
        else:
            yield Check("optional-metrics", Status.OK, "Those for `health` are reported too.")
        yield self._efficiency(latest, had)

    def _efficiency(self, latest: Latest, had: set[Reading]) -> Check:
        cards, said, wanted = links.cards_in(latest), [], {}
        for what, any_of in _FOR_FLOPS.items():
            if lack := links.lacking(latest, any_of):
                said.append(f"No {what}, so no flop_pct, on {nodes_of(lack)}.")
                wanted[any_of[0]] = what
        if absent := [what for what, any_of in _FOR_ACTIVITY.items() if had.isdisjoint(any_of)]:
            said.append(f"Not reported, so `activity` is less often known: {', '.join(absent)}.")
            wanted |= {_FOR_ACTIVITY[what][0]: what for what in absent}
        if models := {each.model or "unnamed" for each in cards if not top_tensor_mhz(each.model)}:
            said.append(f"No top tensor clock is known, so no flop_pct: {some_of(sorted(models))}.")
        if not wanted:
            detail = " ".join(["The readings for flop_pct and activity are reported.", *said])
            return Check("efficiency", Status.OK, detail)
        remedy = f"{advice.PROFILING} {self._how_to_add(wanted)}"
        return Check("efficiency", Status.WARNING, " ".join(said), remedy)

    def _how_to_add(self, purposes: dict[Reading, str]) -> str:
        if self._local:
            return (
                "NVML alone does not give them here. Run dcgm-exporter, and name it with --scrape."
            )
        lines = advice.counter_lines(purposes, self._metrics)
        names = {each.partition(",")[0] for each in self.counter_lines}
        self.counter_lines += [each for each in lines if each.partition(",")[0] not in names]
        if not lines:
            return advice.OTHER_EXPORTER
        return f"{advice.ADD_COUNTERS} {' '.join(f'`{line}`' for line in lines)}"

    def _job_cgroups(self, latest: Latest) -> Iterator[Check]:
        names = sorted(filter(advice.is_job_cgroup_metric, self._metrics))
        if not names:
            return
        if any(
            p.series_key.holder and p.series_key.holder.job
            for p in latest.points
            if p.series_key.device.hardware is DeviceKind.HOST
        ):
            yield Check("cgroup-labels", Status.OK, "Jobs' CPU and memory series name their job.")
        else:
            detail = f"{names[0]} has no jobid label, so jobs' CPU and memory are unmeasured."
            yield Check("cgroup-labels", Status.FAILED, detail, advice.CGROUP_LABEL)

    def _shifts(self) -> Iterator[Check]:
        """Only the history of labels shows it, so the latest short runs are read."""
        data, kinds = self._data, {each.kind for each in self._answering}
        if kinds.isdisjoint({"prometheus", "saved"}) or not data.schedulers:
            return
        lately = Window(data.now - SECONDS_PER_DAY, data.now)
        query = RunQuery(window=data.window if data.offline or data.window_given else lately)
        with data.remarks.muted():  # The scheduler's own checks tell of its faults.
            runs = data.history(query, required=False)
        lives = (allocation_of(run, data.now) for run in runs if run.gpus != 0)
        short = [each for each in lives if each and each.end - each.start < _SHORT_RUN_SECONDS]
        # Only a run that has ended shows whether its label is merely slow to come.
        short.sort(key=lambda each: (each.run.phase is Phase.ENDED, each.end))
        runs = [each.run for each in short[-_RUNS_COMPARED:]]
        with data.remarks.muted():
            shifts = LiveFacts(data, FactQuery(None, runs, hours=False)).shifts() if runs else []
        if shifts:
            yield links.shifts_check(shifts, len(runs))

    def _node_names(self, node_index: NodeIndex, cards: list[Device]) -> Check:
        strangers = [card for card in cards if not node_index.find(card)]
        if not strangers:
            return Check("node-names", Status.OK, "Every card is on a node that a scheduler lists.")
        # One Prometheus often serves several clusters, and a workstation is in none.
        harmless = len(strangers) < len(cards) or self._local
        return Check(
            "node-names",
            Status.WARNING if harmless else Status.FAILED,
            f"No scheduler lists {nodes_of(strangers)} ({counted(len(strangers), 'card')}).",
            f"{advice.NODE_LABEL} To leave another cluster out, set telemetry.selector.",
        )

    def _coverage(self, node_index: NodeIndex, cards: list[Device]) -> Check:
        if self._local:
            detail = "Only this machine's cards are read."
            return Check("coverage", Status.WARNING, detail, "Name --prometheus or --scrape.")
        remedy = "Run an exporter there, and add it to Prometheus' targets or to --scrape."
        return links.check_coverage(node_index, cards, remedy)

    def _labels(self, snapshot: Snapshot, node_index: NodeIndex, latest: Latest) -> Check:
        if self._local:
            return Check("labels", Status.SKIPPED, "The driver knows processes, not jobs.")
        found = links.labelling(snapshot, node_index, latest, self._data.now)
        traits = SYSTEMS[snapshot.system].TRAITS
        noun = traits.run_noun
        if found.unlabelled:
            detail = (
                f"No {noun} label names {len(found.unlabelled):,} of "
                f"{counted(len(found.runs), noun)} with GPUs: "
                f"{some_of(run.id for run in found.unlabelled)}. {traits.without_labels}"
            )
            broken = not traits.names_cards and len(found.unlabelled) == len(found.runs)
            status = Status.FAILED if broken else Status.WARNING
            return Check("labels", status, detail, traits.how_to_label)
        if found.strays:
            detail = f"Labels name {noun}s that are not seen to run: {some_of(found.strays)}."
            remedy = traits.how_to_unlabel
            remedy += " There is no need if they have just ended, or are hidden from you."
            return Check("labels", Status.WARNING, detail, remedy)
        if not found.runs:
            detail = f"No {noun} needs a label now: try with one running."
            return Check("labels", Status.SKIPPED, detail)
        detail = f"Labels name {counted(len(found.runs), noun)} with GPUs."
        return Check("labels", Status.OK, detail)


def _skipped(names: list[str], why: str) -> list[Check]:
    return [Check(name, Status.SKIPPED, why) for name in names]


def _down(targets: list[RawSeries]) -> list[str]:
    return [each.labels.get("instance", "?") for each in targets if not each.samples[-1][1]]
