"""The Services that are labelled as Prometheus, VictoriaMetrics or Thanos.

Any tenant can label a Service, so these are only candidates.
"""

import re
from contextlib import suppress
from typing import Self

from msgspec import Struct, field

from gputally.sources.kubernetes.access.api import Api, Refused
from gputally.sources.kubernetes.fetch import list_path
from gputally.sources.kubernetes.inventory import parse_page
from gputally.sources.kubernetes.objects import ApiStruct, Object
from gputally.sources.kubernetes.settings import KubernetesSettings

# A pattern for `NAME/COMPONENT`, as the usual charts and operators label their Services, and the
# path of the query API. Those that tend to keep the longest history come first.
_KINDS = (
    (r"(vmsingle|victoria-metrics-single)/.*", ""),
    (r"vmselect/.*|.*/vmselect", "/select/0/prometheus"),
    (r"thanos/query|thanos-quer(y|ier)/.*", ""),
    (r"(.*-)?prometheus(-server)?/(server|prometheus)?", ""),
)
_USUAL_PORTS = (9090, 10902, 8428, 8429, 8481, 80)
_NOT_HTTP = ("grpc", "reloader")
# Where to look for somebody who may not list the Services of the whole cluster.
_USUAL_NAMESPACES = ("monitoring", "prometheus", "observability", "cattle-monitoring-system")
_PROXIED = re.compile(
    r"(?P<api>https?://[^?#]+?)/api/v1/namespaces/(?P<namespace>[a-z0-9-]+)/services/"
    r"(?:(?P<scheme>https?):)?(?P<name>[a-z0-9-]+):(?P<port>[a-z0-9-]+)/proxy(?P<path>/.*)?"
)


class ProxiedService(Struct, frozen=True, kw_only=True):
    """A port of a Service, as the API server's proxy reaches it."""

    api: str  # The API server's URL.
    namespace: str
    name: str
    port: str
    scheme: str = ""
    path: str = ""

    @classmethod
    def at(cls, url: str) -> Self | None:
        match = _PROXIED.fullmatch(url)
        return cls(**match.groupdict("")) if match else None

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def resource_name(self) -> str:
        """As a role must name it."""
        return ":".join(filter(None, (self.scheme, self.name, self.port)))

    @property
    def url(self) -> str:
        services = list_path("v1", "services", self.namespace)
        return f"{self.api}{services}/{self.resource_name}/proxy{self.path}"

    @property
    def url_in_cluster(self) -> str | None:
        """For a pod, which needs no proxy. None if the port is known only by its name."""
        host = f"{self.name}.{self.namespace}.svc:{self.port}"
        return f"{self.scheme or 'http'}://{host}{self.path}" if self.port.isdecimal() else None


class _Port(ApiStruct):
    name: str = ""
    port: int = 0


class _Spec(ApiStruct):
    ports: list[_Port] = field(default_factory=list)


class _Service(Object):
    spec: _Spec = field(default_factory=_Spec)


def prometheus_services(api: Api, settings: KubernetesSettings) -> list[ProxiedService]:
    """Likeliest first. Raises Refused if there is none among the few that may be listed."""
    try:
        return _candidates(api, _services(api, None))
    except Refused:
        services = []
        for namespace in {*_USUAL_NAMESPACES, *settings.namespaces, api.access.namespace}:
            with suppress(Refused):
                services += _services(api, namespace)
        if found := _candidates(api, services):
            return found
        raise


def _services(api: Api, namespace: str | None) -> list[_Service]:
    path = list_path("v1", "services", namespace)
    pages = api.list(path, lambda text: parse_page(text, _Service, []))
    return [each for page in pages for each in page]


def _candidates(api: Api, services: list[_Service]) -> list[ProxiedService]:
    found: dict[str, ProxiedService] = {}
    services.sort(key=lambda each: (each.metadata.namespace, each.metadata.name))
    for pattern, path in _KINDS:
        for service in (each for each in services if _is_labelled(each, pattern)):
            if port := _query_port(service):
                candidate = ProxiedService(
                    api=api.url,
                    namespace=service.metadata.namespace,
                    name=service.metadata.name,
                    port=str(port.port),
                    scheme="https" if "https" in port.name or port.port == 443 else "",
                    path=path,
                )
                found.setdefault(str(candidate), candidate)
    return list(found.values())


def _is_labelled(service: _Service, pattern: str) -> bool:
    labels = service.metadata.labels
    component = labels.get("app.kubernetes.io/component") or labels.get("component", "")
    names = [labels.get("app.kubernetes.io/name", ""), labels.get("app", "")]
    # The Prometheus Operator's own Service has no other label.
    names += ["prometheus"] if labels.get("operated-prometheus") == "true" else []
    return any(re.fullmatch(pattern, f"{name}/{component}") for name in names)


def _query_port(service: _Service) -> _Port | None:
    ports = [p for p in service.spec.ports if not any(word in p.name for word in _NOT_HTTP)]
    return min(ports, key=lambda p: [*_USUAL_PORTS, p.port].index(p.port), default=None)
