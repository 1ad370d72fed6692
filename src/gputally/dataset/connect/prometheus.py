"""Opens the Prometheus that the settings name, or looks for one among a cluster's Services."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, cast

from msgspec import Struct
from msgspec.structs import replace

from gputally.dataset.base import Dataset, PrometheusSearch
from gputally.dataset.connect.kubernetes import api_at
from gputally.model.checks import Check, Status
from gputally.model.errors import SourceError
from gputally.model.readings import Reading
from gputally.model.units import SECONDS_PER_DAY, some_of
from gputally.model.window import Window
from gputally.sources.kubernetes.access.api import Api, Refused
from gputally.sources.kubernetes.prometheus_services import ProxiedService, prometheus_services
from gputally.sources.kubernetes.proxy_client import ProxyClient, ProxyForbiddenError
from gputally.sources.kubernetes.settings import KubernetesSettings
from gputally.sources.promql import any_of
from gputally.sources.telemetry.client import parse_url
from gputally.sources.telemetry.exporters import Tables
from gputally.sources.telemetry.feed import QUERY_TIMEOUT_SECONDS
from gputally.sources.telemetry.prometheus import Prometheus
from gputally.sources.telemetry.settings import TelemetrySettings

if TYPE_CHECKING:
    from gputally.sources.kubernetes.scheduler import Kubernetes

MAX_PROBED = 24
_PROBE_SECONDS = 5
_CHECK = "prometheus-search"
_USUAL = (Reading.UTIL_PCT, Reading.ENGINE_ACTIVE_PCT)
_NAME_IT = "name the server with --prometheus URL."


class _Probe(Struct, frozen=True):
    service: ProxiedService
    series_now: int = 0
    has_gpus: bool = False  # Now or lately: the GPU nodes may be scaled to zero.
    error: SourceError | None = None


def prometheus_of(data: Dataset) -> Prometheus | str | None:
    """A URL is left to the feed, unless it leads through the proxy of a known API server."""
    url = data.settings.prometheus or data.prometheus_search.found
    settings = _telemetry_settings(data)
    service = ProxiedService.at(url) if url and not settings.has_credentials else None
    if not (service and (api := api_at(data, service.api))):
        return url
    timeout = data.settings.timeout or data.telemetry_timeout or QUERY_TIMEOUT_SECONDS
    return _through_proxy(api, service, settings, timeout)


def _telemetry_settings(data: Dataset) -> TelemetrySettings:
    """Credentials and headers are meant for a server that is named. No other gets them."""
    settings = data.config.section("telemetry", TelemetrySettings)
    if data.settings.prometheus:
        return settings
    return TelemetrySettings(selector=settings.selector, retries=settings.retries)


def _through_proxy(
    api: Api, service: ProxiedService, settings: TelemetrySettings, timeout: float
) -> Prometheus:
    client = ProxyClient(api, service, settings, timeout)
    return Prometheus(parse_url(service.url, "--prometheus"), client, settings)


def search(data: Dataset) -> PrometheusSearch:
    settings = data.config.section("kubernetes", KubernetesSettings)
    cluster = cast("Kubernetes", data.scheduler("kubernetes"))
    if not (settings.find_prometheus and cluster.clusters):
        return PrometheusSearch()
    # One cluster's server would seem to speak for another's nodes of the same names.
    if len(data.schedulers) > 1 or len(cluster.clusters) > 1:
        detail = "Prometheus is looked for only where one cluster is read."
        remedy = f"Choose one with --cluster, or {_NAME_IT}"
        return PrometheusSearch(check=Check(_CHECK, Status.SKIPPED, detail, remedy))
    try:
        with cluster.api(cluster.clusters[0]) as api:
            probes = _probes(data, api, prometheus_services(api, settings)[:MAX_PROBED])
    except Refused:
        return _none(
            "You may not list Services across the cluster, so Prometheus was not found.",
            "Have an administrator grant `list` on services, and `get` on services/proxy in "
            f"Prometheus' namespace, or {_NAME_IT}",
        )
    except SourceError:  # The scheduler says why the cluster does not answer.
        return PrometheusSearch()
    if usable := [each for each in probes if each.has_gpus]:
        return _chosen(data, usable)
    if not probes:
        detail = "No Service is labelled as Prometheus, VictoriaMetrics or Thanos."
        return _none(detail, f"Install one, or {_NAME_IT}")
    outcome = _why_unusable(probes)
    assert outcome.check
    data.remarks.note_unmuted(f"{outcome.check.detail} `gputally doctor` has the remedy.")
    return outcome


def _probes(data: Dataset, api: Api, services: list[ProxiedService]) -> list[_Probe]:
    if not services:
        return []
    tables = Tables(data.config.section("telemetry", TelemetrySettings)).by_name
    names = [name for name, (_, metric) in tables.items() if metric.reading in _USUAL]
    with ThreadPoolExecutor(len(services)) as pool:
        return list(pool.map(partial(_probe, data, api, names), services))


def _probe(data: Dataset, api: Api, names: list[str], service: ProxiedService) -> _Probe:
    settings = replace(_telemetry_settings(data), retries=0)
    server = _through_proxy(api, service, settings, data.settings.timeout or _PROBE_SECONDS)
    query = f"count({server.selector('', {'__name__': any_of(names)})})"
    lately = Window(data.now - data.settings.days * SECONDS_PER_DAY, data.now)
    try:
        counts = [each.samples[-1][1] for each in server.evaluate(query, data.now).series()]
        count = int(counts[0]) if counts and 0 < counts[0] < 2**32 else 0
        return _Probe(service, count, bool(count or server.present(names, lately)))
    except SourceError as error:
        return _Probe(service, error=error)


def _chosen(data: Dataset, usable: list[_Probe]) -> PrometheusSearch:
    """A team's own server has only its own cards, so the most series win."""
    service = max(usable, key=lambda each: each.series_now).service
    detail = f"Use is read from the Service {service}, which was found by its labels."
    if others := [str(each.service) for each in usable if each.service != service]:
        detail += f" GPU series are also in {some_of(others)}."
    remedy = (
        "Collecting, serving, mailing and stopping use only a server that is named. If you trust "
        f"this one, add to the config: `prometheus: {service.url}`"
    )
    data.remarks.note_unmuted(f"{detail} {remedy}")
    return PrometheusSearch(service.url, Check(_CHECK, Status.WARNING, detail, remedy))


def _why_unusable(probes: list[_Probe]) -> PrometheusSearch:
    errors = [each.error for each in probes if each.error]
    if forbidden := [each for each in errors if isinstance(each, ProxyForbiddenError)]:
        return _none(forbidden[0].cause, f"{forbidden[0].remedy} Or {_NAME_IT}")
    if errors:
        silent = some_of(str(each.service) for each in probes if each.error)
        return _none(f"Prometheus may be at {silent}, which gave no answer.", str(errors[0]))
    detail = f"There are no GPU series in {some_of(str(each.service) for each in probes)}."
    return _none(detail, f"Have it scrape the GPU exporter, or {_NAME_IT}")


def _none(detail: str, remedy: str) -> PrometheusSearch:
    return PrometheusSearch(check=Check(_CHECK, Status.WARNING, detail, remedy))
