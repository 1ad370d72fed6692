"""/metrics: columns of the viewer's reports, added up by a few labels."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from msgspec import Struct
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.concurrency import run_in_threadpool

from gputally import __version__
from gputally.model.report import Report, Row
from gputally.model.units import BYTES_PER_GIB, SECONDS_PER_HOUR
from gputally.reports.free.availability import CLASSES
from gputally.web.refusal import Refusal
from gputally.web.service import ReportService
from gputally.web.viewers import Viewer

MEDIA_TYPE = "text/plain; version=0.0.4"
MOST_LABEL_SETS = 500  # For each metric. The smallest of the rest are added up under OTHER.
OTHER = "(other)"
REPORTS: dict[str, list[tuple[str, str]]] = {
    "free": [],
    "nodes": [],
    "workloads": [("since", "15m")],
    "health": [],
    "alerts": [],
    "ledger": [("since", "24h")],
    "budgets": [],
    "inference": [("since", "24h")],
}
_PATIENCE = 0.8  # The share of Prometheus' scrape timeout that a report may take.
_COLUMN_OF = {"budget": "name", "pool": "partition", "node_group": "group", "server": "id"}

Samples = Iterable[tuple[Mapping[str, str], float]]


class Gauge(Struct, frozen=True):
    name: str
    help: str
    source: str  # report.table
    labels: tuple[str, ...]
    column: str | None = None  # With neither this nor `states`, rows are counted.
    states: Mapping[str, str] = {}  # The column for each value of the label `state`.
    factor: float = 1
    partial: bool = False  # A sum may leave out unknown values, as another series says how many.
    takes: Callable[[Row], bool] = lambda row: True
    combine: Callable[[list[float]], float] = sum


def _occupancy(prefix: str, source: str, labels: tuple[str, ...], whose: str) -> list[Gauge]:
    cards = {
        "capacity": ("gpus", "Physical cards"),
        "requested": ("requested", "Cards that workloads hold"),
        "used": ("used", "Cards times utilisation over the last 5 minutes"),
        "measured": ("measured", "Cards whose use is known"),
    }
    memory = {"capacity": "mem_total_gib", "requested": "mem_requested_gib", "used": "mem_used_gib"}
    return [
        Gauge(
            f"{prefix}_{name}_cards",
            f"{text}, {whose}.",
            *(source, labels, column),
            partial=name == "used",
        )
        for name, (column, text) in cards.items()
    ] + [
        Gauge(
            f"{prefix}_memory_{name}_bytes",
            f"GPU memory {name}, {whose}.",
            *(source, labels, column),
            factor=BYTES_PER_GIB,
            partial=name == "used",
        )
        for name, column in memory.items()
    ]


def _ongoing(row: Row) -> bool:
    return row["ongoing"] is not False


_STATES = {name: name for name in (*CLASSES, "unknown")}
_LEDGER = "unavailable free stranded unused used unmeasured borrowed".split()
_BUDGETS = {"limit": "The limit", "spent": "The spent part", "forecast": "The forecast"}
_WORKLOADS = ("workloads.workloads", ("cluster", "group"))
_SERVERS = ("inference.servers", ("cluster", "server"))
METRICS = [
    Gauge(
        "gpus",
        "GPUs as users ask for them, each in one state.",
        *("free.nodes", ("cluster", "model")),
        states=_STATES,
        partial=True,
    ),
    Gauge(
        "pool_gpus",
        "The same by partition or node group. Partitions may overlap.",
        *("free.partitions", ("cluster", "pool", "model")),
        states=_STATES,
        partial=True,
    ),
    Gauge(
        "pool_pending_gpus",
        "GPUs that waiting jobs ask of a partition or node group.",
        *("free.overview", ("cluster", "pool"), "pending"),
        combine=max,  # A pool's total row includes the rows of its models.
    ),
    *_occupancy("cluster", "nodes.nodes", ("cluster",), "in a cluster"),
    *_occupancy("node_group", "nodes.groups", ("cluster", "node_group"), "in a node group"),
    Gauge("group_workloads", "Workloads that held GPUs in the last 15 minutes.", *_WORKLOADS),
    Gauge(
        "group_requested_cards",
        "Cards held by an account or namespace, as a mean over 15 minutes.",
        *(*_WORKLOADS, "requested"),
    ),
    Gauge(
        "group_measured_cards",
        "The part of those that is held by workloads whose own use is known.",
        *(*_WORKLOADS, "requested"),
        takes=lambda row: row["used"] is not None,
    ),
    Gauge(
        "group_used_cards",
        "Those cards times their utilisation.",
        *(*_WORKLOADS, "used"),
        partial=True,
    ),
    Gauge(
        "last_day_card_seconds",
        "The ledger of the last 24 hours. Borrowed time is part of used, and not of capacity.",
        *("ledger.ledger", ("cluster",)),
        states={name: f"{name}_hours" for name in _LEDGER},
        factor=SECONDS_PER_HOUR,
    ),
    Gauge(
        "last_day_cost",
        "What the last 24 hours cost. Unused is part of held.",
        *("ledger.ledger", ("cluster", "currency")),
        states={"held": "cost"} | {name: f"{name}_cost" for name in _LEDGER[:4]},
    ),
    Gauge(
        "last_day_hung_card_seconds",
        "The part of the last 24 hours' used time that was hung.",
        *("ledger.ledger", ("cluster",), "hung_hours"),
        factor=SECONDS_PER_HOUR,
    ),
    *(
        Gauge(
            f"budget_{name}",
            f"{text} of a budget that is under way, in money or GPU-hours.",
            *("budgets.budgets", ("budget", "unit"), name),
            takes=lambda row: not row["ended"] and row["status"] != "upcoming",
        )
        for name, text in _BUDGETS.items()
    ),
    Gauge(
        "hung_gpus",
        "GPUs held by runs that are hung now.",
        *("alerts.findings", ("cluster", "rule"), "gpus"),
        takes=lambda row: bool(row.get("hung_since")),
    ),
    Gauge(
        "server_replicas",
        "The replicas that a model server has, and needed at the last 24 hours' busy times.",
        *_SERVERS,
        states={"running": "replicas", "needed": "replicas_needed"},
    ),
    Gauge(
        "server_last_day_tokens",
        "A model server's tokens in the last 24 hours.",
        *_SERVERS,
        states={"input": "input_tokens", "output": "output_tokens"},
    ),
    Gauge("server_last_day_cost", "What its GPUs cost in those hours.", *_SERVERS, "cost"),
    Gauge(
        "server_last_day_quiet_seconds",
        "The part of them that lies in clock hours without a request.",
        *(*_SERVERS, "hours_without_request"),
        factor=SECONDS_PER_HOUR,
    ),
    Gauge("health_cards", "Cards by their gravest finding.", "health.cards", ("verdict",)),
    Gauge(
        "health_findings",
        "Health findings that are not known to be over.",
        *("health.findings", ("cluster", "node", "check", "severity")),
        takes=_ongoing,
    ),
    Gauge("alert_findings", "Runs that break a rule.", "alerts.findings", ("cluster", "rule")),
]


async def exposition(service: ReportService, viewer: Viewer, scrape_timeout: str = "") -> bytes:
    """A report that is not ready in time is down for this scrape, and goes on being made."""
    given = re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", scrape_timeout) and float(scrape_timeout)

    async def report(name: str) -> Report | None:
        try:
            async with asyncio.timeout(given * _PATIENCE if given else None):
                return await service.report(viewer, name, REPORTS[name], stale=True)
        except (Refusal, TimeoutError):
            return None

    reports = dict(zip(REPORTS, await asyncio.gather(*map(report, REPORTS)), strict=True))
    return await run_in_threadpool(lambda: generate_latest(_Scrape([*_families(reports, service)])))


class _Scrape(Struct):
    """A collector, as prometheus-client wants one."""

    families: list[GaugeMetricFamily]

    def collect(self) -> list[GaugeMetricFamily]:
        return [family for family in self.families if family.samples]


def _families(
    reports: dict[str, Report | None], service: ReportService
) -> Iterator[GaugeMetricFamily]:
    made = {name: report for name, report in reports.items() if report}
    about = {"version": __version__, "simulated": str(service.simulated).lower()}
    yield _family("build_info", "Always 1.", [(about, 1)])
    yield _family(
        "report_up",
        "1 if the report could be made. The metrics that rest on it are absent otherwise.",
        [({"report": name}, name in made) for name in reports],
    )
    yield _family(
        "report_problems",
        "Sources or records that could not be read for the report.",
        [({"report": name}, len(report.problems)) for name, report in made.items()],
    )
    yield _family(
        "data_timestamp_seconds",
        "The moment that the report describes: with a store, its latest collection.",
        [({"report": name}, report.as_of) for name, report in made.items()],
    )
    yield _family(
        "collected_timestamp_seconds",
        "How far the store has been filled for a cluster.",
        [({"cluster": name}, at) for name, at in sorted(service.collected.items())],
    )

    @cache  # Many gauges share a table, and making its rows is most of a scrape.
    def rows_of(source: str) -> list[Row]:
        name, _, table = source.partition(".")
        tables = made[name].tables if name in made else []
        return [row for each in tables if each.name == table for row in each.rows]

    for metric in METRICS:
        yield _family(metric.name, metric.help, samples_of(metric, rows_of(metric.source)))


def samples_of(metric: Gauge, rows: list[Row]) -> Samples:
    """What is not measured has no sample. It is never zero."""
    columns: Mapping[str, str | None] = metric.states or {"": metric.column}
    amounts: dict[tuple[str, ...], dict[str, list[float | None]]] = {}
    for row in filter(metric.takes, rows):
        key = tuple(str(row.get(_COLUMN_OF.get(label, label)) or "") for label in metric.labels)
        for state, column in columns.items():
            amounts.setdefault(key, {}).setdefault(state, []).append(
                row.get(column) if column else 1
            )
    sums = {key: dict(_combined(metric, own)) for key, own in amounts.items()}
    # A critical finding must not vanish among a thousand warnings.
    ranked = sorted(sums, key=lambda key: ("critical" not in key, -sum(sums[key].values()), key))
    for key in ranked[MOST_LABEL_SETS:]:
        rest = sums.setdefault((OTHER,) * len(key), {})
        for state, value in sums.pop(key).items():
            rest[state] = rest.get(state, 0) + value
    for key, own in sorted(sums.items()):
        labels = dict(zip(metric.labels, key, strict=True))
        for state, value in own.items():
            yield labels | ({"state": state} if state else {}), value * metric.factor


def _combined(
    metric: Gauge, by_state: dict[str, list[float | None]]
) -> Iterator[tuple[str, float]]:
    for state, values in by_state.items():
        known = [value for value in values if value is not None]
        if known and (metric.partial or len(known) == len(values)):
            yield state, metric.combine(known)


def _family(name: str, help_text: str, samples: Samples) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"gputally_{name}", help_text)
    for labels, value in samples:
        family.add_sample(family.name, dict(labels), value)
    return family
