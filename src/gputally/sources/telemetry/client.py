"""HTTP for Prometheus and exporters: credentials, TLS, limits, retries and plain failures."""

import os
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

import httpx
from msgspec import Struct

from gputally import __version__
from gputally.model.errors import RefusedError, SourceError, TooLargeError, UsageError
from gputally.sources import http
from gputally.sources.files import read_secret
from gputally.sources.retry import TransientError, retry_after_seconds, with_retries
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.sources.telemetry.wire import reason_in

MAX_BODY_BYTES = 128 * 2**20
_SLOW_LINK_BYTES = 2**20  # After this much, a timeout is put down to the answer's size.
_CONNECT_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 10
_TRANSIENT = (429, 500, 502, 503, 504)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TOO_LARGE = (
    "too many samples",
    "exceed",
    "limit",
    "timed out",
    "timeout",
    "deadline",
    "too large",
)
_REMEDIES = {
    401: "Set telemetry.token, or username and password; Mimir also wants telemetry.tenant.",
    403: "Check telemetry.token and telemetry.tenant, and their rights.",
    404: "Check the URL and its path prefix.",
}
# Neither cloud takes a lasting token. Each is known by its host, or by the words of its refusal.
_CLOUD_REMEDIES = {
    ("aps-workspaces", "missing authentication token", "aws secret access key", "aps:"): (
        "Amazon Managed Service for Prometheus takes only requests signed with SigV4: run "
        "aws-sigv4-proxy with `--name aps` under a role with AmazonPrometheusQueryAccess, and give "
        "--prometheus http://PROXY:8080/workspaces/ID."
    ),
    ("monitoring.googleapis.com", "expected oauth 2 access token", "monitoring.timeseries.list"): (
        "Google Managed Prometheus wants an account with roles/monitoring.viewer: keep the output "
        "of `gcloud auth print-access-token` fresh in telemetry.token-file, or give the URL of "
        "its frontend proxy."
    ),
}


class ServerFailedError(SourceError):
    """Other requests to this server would fail too."""


class DeniedError(ServerFailedError):
    """401 or 403. A proxy may deny only one path or one method."""


class HttpReply(Struct):
    body: bytes
    clock_ahead_seconds: float | None


def parse_url(text: str, option: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid:  # The text is not repeated, since it may hold a password.
        raise UsageError(f"{option} needs a URL such as http://host:9090 or https://host/prefix.")
    return url


def credentials(settings: TelemetrySettings) -> tuple[dict[str, str], httpx.Auth | None]:
    headers = dict(settings.headers)
    if token := settings.token or _read_secret(settings.token_file, "token-file"):
        headers["Authorization"] = f"Bearer {token.strip()}"
    if settings.tenant:
        headers[settings.tenant_header] = settings.tenant
    for name, value in headers.items():
        if not (name + value).isascii() or not (name + value).isprintable() or " " in name:
            raise UsageError(
                f"telemetry: the {name!r} header would hold a line break or a character outside "
                "ASCII. Check token, tenant and headers."
            )
    if not settings.username:
        return headers, None
    password = settings.password or _read_secret(settings.password_file, "password-file")
    return headers, httpx.BasicAuth(settings.username, password)


def _read_secret(path: str | None, key: str) -> str:
    try:
        return read_secret(path) if path else ""
    except OSError as error:
        raise UsageError(f"telemetry.{key}: cannot read {path}: {error.strerror}.") from None


def _tls(settings: TelemetrySettings) -> ssl.SSLContext:
    def path(name: str | None) -> str | None:
        return os.path.expanduser(name) if name else None

    key = "ca-file"
    try:
        context = ssl.create_default_context(cafile=path(settings.ca_file))
        key = "client-cert and client-key"
        if certificate := path(settings.client_cert):
            context.load_cert_chain(certificate, path(settings.client_key), password=lambda: "")
    except OSError as error:
        raise UsageError(
            f"telemetry.{key}: cannot be loaded ({error.strerror or error}). Name unencrypted PEM."
        ) from None
    if not settings.verify_tls:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Client:
    """Safe to use from several threads. Redirects are not followed: they could leak a header."""

    def __init__(self, settings: TelemetrySettings, urls: list[httpx.URL], timeout: float) -> None:
        self._retries = settings.retries
        self._timeout = timeout
        self._secrets = [each for url in urls for each in (url.password, *url.params.values())]
        near = bool(urls) and all(url.host in _LOOPBACK for url in urls)
        secure = any(url.scheme == "https" for url in urls)
        headers = {"User-Agent": f"gputally/{__version__}"}
        if near:  # Compression would only cost both sides time.
            headers["Accept-Encoding"] = "identity"
        self._http = httpx.Client(
            # Loading the system's certificates is slow, and plain HTTP needs none.
            verify=_tls(settings) if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            headers=headers,
            trust_env=not near,
        )

    def __del__(self) -> None:
        if hasattr(self, "_http"):
            self._http.close()

    def fetch(
        self,
        url: httpx.URL,
        origin: str,
        *,
        form: Mapping[str, str | list[str]] | None = None,
        headers: Mapping[str, str] | None = None,
        auth: httpx.Auth | None = None,
    ) -> HttpReply:
        """A POST if there is a form."""
        method = "GET" if form is None else "POST"
        request = self._http.build_request(method, url, data=form, headers=headers)
        try:
            return with_retries(
                lambda: self._send(request, origin, auth),
                attempts=1 + self._retries,
                max_pause_seconds=_LONGEST_PAUSE_SECONDS,
            )
        except TransientError as error:
            raise ServerFailedError(str(error)) from None

    def _send(self, request: httpx.Request, origin: str, auth: httpx.Auth | None) -> HttpReply:
        slow = f"{origin} did not answer within {self._timeout:g} s. Raise `timeout` if it is slow."
        try:
            response = self._exchange(request, auth)
        except http.OversizeError:
            raise TooLargeError(
                f"{origin} sent more than {MAX_BODY_BYTES >> 20} MiB. Check its URL, or have it "
                "send fewer series."
            ) from None
        except http.OverdueError as error:
            flowing = error.received_bytes >= _SLOW_LINK_BYTES
            raise (TooLargeError if flowing else ServerFailedError)(slow) from None
        except httpx.HTTPError as error:
            raise _transport_failure(error, origin) from None
        if not response.is_success:
            said = http.without_credentials(reason_in(response.content), request, self._secrets)
            raise _refusal(response, said, origin)
        return HttpReply(response.content, _clock_ahead_seconds(response))

    def _exchange(self, request: httpx.Request, auth: httpx.Auth | None) -> httpx.Response:
        return http.exchange(
            self._http, request, seconds=self._timeout, max_bytes=MAX_BODY_BYTES, auth=auth
        )


def _clock_ahead_seconds(response: httpx.Response) -> float | None:
    try:  # The header is cut to whole seconds.
        return parsedate_to_datetime(response.headers["Date"]).timestamp() + 0.5 - time.time()
    except (KeyError, ValueError, OverflowError):
        return None


def _transport_failure(error: httpx.HTTPError, origin: str) -> SourceError:
    reason = str(error) or type(error).__name__
    if "SSL" in reason or "CERTIFICATE" in reason:
        return ServerFailedError(
            f"No secure connection to {origin}: {reason}. Check that it speaks https, and "
            "telemetry.ca-file and client-cert."
        )
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        failure = ServerFailedError if isinstance(error, httpx.ConnectTimeout) else TransientError
        return failure(f"Cannot reach {origin}: {reason}. Check the URL and that it is running.")
    if isinstance(error, httpx.LocalProtocolError):
        return ServerFailedError(f"A header for {origin} is malformed. Check telemetry.headers.")
    return TransientError(f"{origin} broke off its answer: {reason}. Check its log.")


def _refusal(response: httpx.Response, said: str, origin: str) -> SourceError:
    status = response.status_code
    message = f"{origin} answered {status} {httpx.codes.get_reason_phrase(status)}"
    if status in (401, 403):  # The body may repeat the credentials.
        signs = f"{response.request.url.host} {said}".lower()
        own = (how for words, how in _CLOUD_REMEDIES.items() if any(w in signs for w in words))
        return DeniedError(f"{message}. {next(own, _REMEDIES[status])}")
    if response.has_redirect_location:
        place = http.shown_url(response.headers["Location"])[:200]
        return ServerFailedError(f"{message}, to {place}. Give that URL, or credentials.")
    # VictoriaMetrics repeats the whole query before it gives the cause.
    brief = said if len(said) <= 400 else f"{said[:100]} ... {said[-300:]}"
    message += f": {brief.rstrip('.')}." if said else "."
    if status in (400, 413, 422, 500, 503, 504) and any(
        word in said.lower() for word in _TOO_LARGE
    ):
        return TooLargeError(f"{message} Raise its limit, or narrow telemetry.selector.", status)
    if status in (413, 422):
        return TooLargeError(message, status)
    if status in _TRANSIENT:
        message += " Check its log, and any proxy in between."
        return TransientError(message, retry_after_seconds(response) or None)
    remedy = _REMEDIES.get(status, "Check the URL and telemetry.selector.")
    return RefusedError(f"{message} {remedy}", status)
