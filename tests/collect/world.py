"""A simulated cluster whose clock the test moves. It shows only what has happened so far."""

import random

from msgspec.structs import replace

from gputally.collect.collector import Collector, Sources
from gputally.collect.settings import CollectSettings
from gputally.config.load import load_config
from gputally.dataset.connect.telemetry import CleanedFeed
from gputally.dataset.open import open_dataset
from gputally.model.errors import SourceError
from gputally.model.fleet import Node, Snapshot, Stock
from gputally.model.remarks import Remarks
from gputally.model.runs import Grant, Phase, Run
from gputally.model.usage import Evidence, GpuUse, Usage
from gputally.reports.ledger.report import ledger_report
from gputally.sources.telemetry.feed import ExporterFeed
from gputally.sources.telemetry.saved import recognize
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.store.store import Store
from tests.labs.prometheus import card
from tests.pipeline.simulated import reply

HOUR, DAY = 3600, 86400
T0 = 1_780_012_800  # Friday 2026-05-29, at midnight in UTC.


def node(name, cards=4, model="a100", **more):
    stock = Stock(model=model, total=cards, allocated=0)
    return Node(name=name, stocks=(stock,), **{"pools": ("gpu",), "cpus": 16} | more)


def job(number, start, end, on="n1", indexes=(0,), *, model="a100", util=None, **more):
    """Times are hours after T0, and `util` is what its summary will say."""
    count = len(indexes)
    grants = (Grant(node=on, model=model, gpus=count, cards=count, indexes=indexes),) * bool(count)
    fields = {
        **dict.fromkeys(("id", "raw_id", "workload"), str(number)),
        **{"system": "slurm", "scheduler": "slurm", "cluster": "alpha", "kind": "job"},
        **{"owner": "ann", "group": "physics", "pools": ("gpu",), "nodes": (on,), "cpus": 1},
        **{"phase": Phase.ENDED, "state": "COMPLETED", "gpus": count, "grants": grants},
        **dict.fromkeys(("submitted_at", "started_at"), T0 + round(start * HOUR)),
        "ended_at": T0 + round(end * HOUR),
        "summary": None if util is None else str(util),
    }
    return Run(**fields | more)


def readings(run, util, *, watts=None, step=60, start=None, end=None):
    """On the exporter's own beat, which knows nothing of when jobs start."""
    start = run.started_at if start is None else T0 + start * HOUR
    end = run.ended_at if end is None else T0 + end * HOUR
    times = range(int(start + -start % step), int(end), step)
    values = {"GPU_UTIL": util, "POWER_USAGE": watts}
    return [
        (
            {"__name__": f"DCGM_FI_DEV_{name}", **card(run.nodes[0], index, hpc_job=run.id)},
            [(at, value(at) if callable(value) else value) for at in times],
        )
        for index in run.grants[0].indexes
        for name, value in values.items()
        if value is not None
    ]


class World:
    system = "slurm"
    scrapes = None
    has_servers = False

    def __init__(self, runs=(), series=(), nodes=None, now=T0 + DAY, name="alpha"):
        self.runs, self.series, self.now = list(runs), list(series), now
        self.nodes = [node("n1"), node("n2")] if nodes is None else nodes
        self.clusters = (name,)
        self.controller_up = self.accounting_up = True
        self.asked = []

    @classmethod
    def busy(cls, seed, hours=24, step=60):
        """Jobs one after another on each card; some have samples, some a summary, some neither."""
        chance, world = random.Random(seed), cls(now=T0 + hours * HOUR)
        world.nodes = [node("n1", 2), node("n2", 2, "h100", spot=True), node("n3", 1, cpus=1)]
        for on, model, index in (("n1", "a100", 0), ("n1", "a100", 1), ("n2", "h100", 0)):
            at = -chance.random() * 3
            while at < hours:
                end, util = at + chance.uniform(0.2, hours / 3), chance.randrange(101)
                run = job(len(world.runs) + 1, at, end, on, (index,), model=model)
                run.owner, run.group = chance.choice([("ann", "a"), ("bob", "a"), ("cat", "b")])
                run.submitted_at -= chance.choice([0, HOUR])
                run.summary = chance.choice([None, str(util)])
                world.runs.append(run)
                if chance.random() < 0.7:
                    varying = lambda time, util=util: (util + time // step * 7) % 101  # noqa: E731
                    world.series += readings(run, varying, watts=150, step=step)
                at = end + chance.choice([0, 0.5])
        world.runs.append(job(999, 2, 5, "n3", ()))
        return world

    def snapshots(self, **options):
        if not self.controller_up:
            raise SourceError("The controller is down.")
        runs = [run for run in self._so_far() if run.phase is not Phase.ENDED]
        place = {"system": self.system, "cluster": self.clusters[0]}
        return [Snapshot(**place, taken_at=self.now, nodes=self.nodes, runs=runs)]

    def history(self, query):
        if not self.accounting_up:
            raise SourceError("Accounting is down.")
        self.asked.append(query.window)
        return [
            run
            for run in self._so_far()
            if run.submitted_at <= query.window.end
            and (run.ended_at or self.now) >= query.window.start
        ]

    def stored_usage(self, runs, *, thorough=False):
        def told(run):
            use = GpuUse(node=None, index=0, evidence=Evidence.SUMMARY, util_pct=float(run.summary))
            return Usage(gpus=(use,) * round(run.gpus))

        return [told(run) if run.summary else Usage(missing="no summary") for run in runs]

    def telemetry(self, remarks):
        feed = self._feed(remarks)
        return feed and CleanedFeed(feed, remarks, 180)

    def _feed(self, remarks):
        cut = [(labels, [s for s in each if s[0] <= self.now]) for labels, each in self.series]
        if not (cut := [pair for pair in cut if pair[1]]):
            return None
        saved = recognize(reply(cut), "simulated")
        return ExporterFeed(TelemetrySettings(), remarks, self.now, saved=saved)

    def collect(self, location, *, at=None, since=T0, zone="UTC", simulated=False, **settings):
        """One pass, by a new collector. `at` moves the clock, to that many hours after T0."""
        self.now = self.now if at is None else T0 + at * HOUR
        self.remarks = Remarks()
        store = Store.for_writing(location, simulated=simulated, zone=zone)
        collector = Collector(store, CollectSettings(**settings), clock=lambda: self.now)
        try:
            sources = Sources([self], self.telemetry(self.remarks), self.remarks, self.scrapes)
            sources.servers = self._feed(self.remarks) if self.has_servers else None
            return collector.run_once(sources, since=since)
        finally:
            store.database.close()

    def live(self, start=0, end=None, *, config=None, **options):
        site = open_dataset(_config(config, start, end, store="none"))
        site.now, site.schedulers = self.now, [self]
        site.telemetry = self.telemetry(site.remarks)
        return Tables(ledger_report(site, **options))

    def _so_far(self):
        for run in self.runs:
            if run.ended_at <= self.now:
                yield replace(run, elapsed_seconds=run.ended_at - run.started_at)
            elif run.started_at <= self.now:
                more = {"summary": None, "elapsed_seconds": self.now - run.started_at}
                yield replace(run, phase=Phase.HOLDING, state="RUNNING", ended_at=None, **more)
            elif run.submitted_at <= self.now:
                unknown = dict.fromkeys(("started_at", "ended_at", "summary"))
                yield replace(run, phase=Phase.WAITING, state="PENDING", nodes=(), **unknown)


class Tables:
    def __init__(self, report):
        self.report = report
        self.rows = {table.name: table.rows for table in report.tables}
        self.total = report.tables[0].total
        self.by_key = {row["key"]: row for row in self.rows["ledger"]}
        self.notes = " ".join(report.notes)

    def hours(self, *names, key=None):
        row = self.total if key is None else self.by_key[key]
        return [row[f"{name}_hours"] for name in names]


def stored_site(location, start=0, end=None, config=None):
    return open_dataset(_config(config, start, end, store=location))


def stored(location, start=0, end=None, *, config=None, **options):
    site = stored_site(location, start, end, config)
    try:
        return Tables(ledger_report(site, **options))
    finally:
        site.close()


def _config(file, start, end, store):
    times = {"since": start, "until": end}
    options = {name: str(T0 + at * HOUR) for name, at in times.items() if at is not None}
    return load_config(str(file or "/dev/null"), options | {"store": store})
