"""Asks a Service through the API server's proxy, with the kubeconfig's credentials."""

import re
import shlex
import weakref

import httpx

from gputally.sources.kubernetes.access.api import Api
from gputally.sources.kubernetes.prometheus_services import ProxiedService
from gputally.sources.telemetry.client import MAX_BODY_BYTES, Client, DeniedError
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.sources.telemetry.wire import reason_in

_ROLE = "gputally-prometheus"
_FORBIDDEN = re.compile(r'User "([^"`]+)" cannot \w+ resource "services/proxy"')


class ProxyForbiddenError(DeniedError):
    def __init__(self, service: ProxiedService, user: str) -> None:
        kubectl = f"kubectl -n {service.namespace} create"
        self.cause = f"You may not reach {service} through the API server's proxy."
        self.remedy = (
            f"Have an administrator run `{kubectl} role {_ROLE} --verb=get "
            f"--resource=services/proxy --resource-name={service.resource_name}` and `{kubectl} "
            f"rolebinding {_ROLE} --role={_ROLE} --user={shlex.quote(user)}`."
        )
        super().__init__(f"{self.cause} {self.remedy}")


class ProxyClient(Client):
    def __init__(
        self, api: Api, service: ProxiedService, settings: TelemetrySettings, timeout: float
    ) -> None:
        super().__init__(settings, [], timeout)
        self._service = service
        self._api = api.__enter__()  # Its connections stay open for as long as this client lives.
        weakref.finalize(self, api.__exit__)

    def _exchange(self, request: httpx.Request, auth: httpx.Auth | None) -> httpx.Response:
        response = self._api.relay(request, seconds=self._timeout, max_bytes=MAX_BODY_BYTES)
        if response.status_code not in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            return response
        if forbidden := _FORBIDDEN.search(reason_in(response.content)):
            raise ProxyForbiddenError(self._service, forbidden[1])
        raise DeniedError(
            f"{self._service} or the API server wants other credentials "
            f"({response.status_code}). The proxy passes none on, so give --prometheus a URL that "
            "reaches the server itself."
        )
