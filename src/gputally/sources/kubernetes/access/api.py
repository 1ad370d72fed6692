"""Talks to one API server: paging, expiry, overload and a credential that runs out."""

import ipaddress
import math
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec
from msgspec import Struct

from gputally import __version__
from gputally.model.errors import SourceError
from gputally.sources import http
from gputally.sources.kubernetes.access.credentials import (
    Credential,
    authority_of,
    impersonation_headers,
    obtain,
)
from gputally.sources.kubernetes.access.kubeconfig import Access, ClusterEntry
from gputally.sources.retry import TransientError, retry_after_seconds, with_retries

T = TypeVar("T")

DEFAULT_TIMEOUT_SECONDS = 60
CONNECT_SECONDS = 10
MAX_ATTEMPTS = 6
MAX_WAIT_SECONDS = 5
MAX_RESTARTS = 3
MAX_REPLY_BYTES = 256 * 2**20
# Kubernetes is made for 150,000 pods, which are some 2 GiB.
MAX_LIST_BYTES = 8 * 2**30
MAX_LIST_PAGES = 10_000
_JSON = "application/json"
_METADATA_ONLY = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{_JSON}"


class Refused(SourceError):
    """403 or 404: the cluster is there, but this part of it is not to be had."""


class _Expired(SourceError):
    """410: the list's snapshot was compacted away."""


class _Oversize(SourceError):
    """A smaller page may do."""


class _Status(Struct):
    message: str = ""


class Api:
    """Safe to use from several threads."""

    def __init__(self, access: Access, *, timeout: float | None, page_size: int) -> None:
        self.access = access
        self._timeout = timeout or DEFAULT_TIMEOUT_SECONDS
        self._page_size = page_size
        self._lock = threading.Lock()
        self._credential: Credential | None = None
        self._current: httpx.Client | None = None
        self._clients: list[httpx.Client] = []
        self._open_blocks = 0
        address = access.server.server.rstrip("/")
        self._base = address if "://" in address else f"https://{address}"

    @property
    def url(self) -> str:
        return http.shown_url(self._base)

    @property
    def place(self) -> str:
        return f"Kubernetes cluster {self.access.name} ({self.url})"

    def __enter__(self) -> "Api":
        self._open_blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        """The last closes the connections. The credential is kept, so a plugin asks only once."""
        self._open_blocks -= 1
        if self._open_blocks:
            return
        self._current = None
        while self._clients:
            self._clients.pop().close()

    def get(self, path: str, wanted: type[T], query: Mapping[str, str] | None = None) -> T:
        try:
            return msgspec.json.decode(self._request(path, query or {}, _JSON), type=wanted)
        except (ValueError, RecursionError):
            raise self._not_kubernetes(path) from None

    def list(
        self,
        path: str,
        parse_page: Callable[[bytes], tuple[T, str]],
        *,
        selectors: Mapping[str, str] | None = None,
        metadata_only: bool = False,
    ) -> list[T]:
        """`parse_page` gives a page's content and its continue token, or raises ValueError."""
        accept = _METADATA_ONLY if metadata_only else _JSON
        for _ in range(MAX_RESTARTS):
            try:
                return list(self._pages(path, parse_page, selectors or {}, accept))
            except _Expired:
                continue  # The token that a 410 offers would give an inconsistent remainder.
            except (ValueError, RecursionError):
                raise self._not_kubernetes(path) from None
        raise SourceError(
            f"{self.place}: the list {path} expired {MAX_RESTARTS} times before its last page. "
            "Raise kubernetes.page-size, or try again when the API server is less busy."
        )

    def _pages(
        self,
        path: str,
        parse_page: Callable[[bytes], tuple[T, str]],
        selectors: Mapping[str, str],
        accept: str,
    ) -> Iterator[T]:
        query, limit, size = dict(selectors), self._page_size, 0
        tokens: set[str] = set()
        while len(tokens) < MAX_LIST_PAGES and size <= MAX_LIST_BYTES:
            try:
                text = self._request(path, {"limit": str(limit), **query}, accept)
            except _Oversize:
                if limit == 1:
                    raise
                limit = max(1, limit // 8)  # A token holds for a page of any size.
                continue
            page, token = parse_page(text)
            yield page
            if not token:
                return
            if token in tokens:
                raise self._not_kubernetes(path)
            tokens.add(token)
            query["continue"], size = token, size + len(text)
        raise SourceError(
            f"{self.place}: the list {path} has not ended within {MAX_LIST_PAGES:,} pages and "
            f"{MAX_LIST_BYTES >> 30} GiB. Raise kubernetes.page-size, or name fewer namespaces in "
            "kubernetes.namespaces."
        )

    def send(
        self, method: str, path: str, body: object, content_type: str = _JSON
    ) -> httpx.Response:
        """Any status is returned. A write may have had its effect, so only a 401 is tried again."""
        content = None if body is None else msgspec.json.encode(body)
        headers = {"Accept": _JSON, "Content-Type": content_type}
        return self._authenticated(method, path, content=content, headers=headers)

    def relay(self, request: httpx.Request, *, seconds: float, max_bytes: int) -> httpx.Response:
        """Sends another client's request to this server. Raises what `http.exchange` raises."""
        url = httpx.URL(self._base).copy_with(raw_path=request.url.raw_path)
        timeout = httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
        parts: dict[str, Any] = {"content": request.read(), "headers": request.headers}

        def send(client: httpx.Client) -> httpx.Response:
            own = client.build_request(request.method, url, timeout=timeout, **parts)
            return http.exchange(client, own, seconds=seconds, max_bytes=max_bytes)

        return self._renewing(send)

    def _request(self, path: str, query: Mapping[str, str], accept: str) -> bytes:
        def attempt() -> bytes:
            response = self._authenticated("GET", path, params=query, headers={"Accept": accept})
            if response.status_code != httpx.codes.OK:
                raise self.failure(path, response)
            return response.content

        return with_retries(attempt, attempts=MAX_ATTEMPTS, max_pause_seconds=MAX_WAIT_SECONDS)

    def _authenticated(self, method: str, path: str, **parts: Any) -> httpx.Response:
        return self._renewing(lambda client: self._exchange(client, method, path, **parts))

    def _renewing(self, send: Callable[[httpx.Client], httpx.Response]) -> httpx.Response:
        """After a 401, the request is sent once more with a renewed credential."""
        client = self._client(refused=None)
        response = send(client)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            return send(self._client(refused=client))
        return response

    def _exchange(
        self, client: httpx.Client, method: str, path: str, **parts: Any
    ) -> httpx.Response:
        try:
            request = client.build_request(method, self._base + path, **parts)
            return http.exchange(client, request, seconds=self._timeout, max_bytes=MAX_REPLY_BYTES)
        except http.OversizeError:
            raise _Oversize(
                f"{self.place} answered {path} with more than {MAX_REPLY_BYTES >> 20} MiB. Check "
                "the server's address, and any proxy before it."
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self._unreachable(error) from None

    def _client(self, refused: httpx.Client | None) -> httpx.Client:
        with self._lock:
            credential = self._credential
            stale = credential and (credential.expires_at or math.inf) < time.time()
            try:
                if credential is None or stale or (refused and refused is self._current):
                    credential = obtain(self.access, after_refusal=refused is not None)
                    self._credential, self._current = credential, None
                if self._current is None:
                    self._current = self._open(credential)
                    self._clients.append(self._current)
            except SourceError as error:
                raise SourceError(f"{self.place}: {error}") from None
            return self._current

    def _open(self, credential: Credential) -> httpx.Client:
        server = self.access.server
        headers = [("User-Agent", f"gputally/{__version__}"), *impersonation_headers(self.access)]
        if credential.authorization:
            headers.append(("Authorization", credential.authorization))
        if server.disable_compression:
            headers.append(("Accept-Encoding", "identity"))
        try:
            return httpx.Client(
                headers=[(name.encode(), value.encode()) for name, value in headers],
                verify=_tls(server, credential),
                proxy=server.proxy_url or _proxy_from_environment(self._base),
                timeout=httpx.Timeout(self._timeout, connect=min(self._timeout, CONNECT_SECONDS)),
                trust_env=False,
            )
        except ssl.SSLError as error:
            raise SourceError(
                f"its certificates or key cannot be loaded ({error.reason or 'not PEM'}). "
                "Get a new kubeconfig."
            ) from None
        except (ValueError, httpx.InvalidURL):
            raise SourceError("its server or proxy is not a URL. Mend the kubeconfig.") from None

    def _unreachable(self, error: Exception) -> SourceError:
        cause = str(error).rstrip(".") or type(error).__name__
        remedy = "Check the network and that `kubectl get nodes` works."
        if isinstance(error, httpx.TimeoutException):
            cause, remedy = "it did not answer in time", "Check the network, or raise --timeout."
        elif isinstance(error, httpx.InvalidURL):  # Its text can quote a password.
            cause, remedy = "its server is not a URL", "Mend the kubeconfig."
        elif "CERTIFICATE_VERIFY_FAILED" in cause:
            remedy = "Check certificate-authority and tls-server-name in the kubeconfig."
        message = f"Cannot reach {self.place}: {cause}. {remedy}"
        dropped = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)  # As proxies do.
        return TransientError(message, pause_seconds=0) if dropped else SourceError(message)

    def _not_kubernetes(self, path: str) -> SourceError:
        return SourceError(
            f"{self.place}: the answer to {path} is not what Kubernetes sends. Check the server's "
            "address, and any proxy or login page before it."
        )

    def failure(self, path: str, response: httpx.Response) -> SourceError:
        status = response.status_code
        try:
            reason = msgspec.json.decode(response.content, type=_Status).message
        except (ValueError, RecursionError):
            reason = ""
        reason = http.without_credentials(reason, response.request)[:400] or response.reason_phrase
        message = f"{self.place} answered {path} with {status} ({reason})."
        if status in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND):
            return Refused(message)
        if status == httpx.codes.GONE:
            return _Expired(message)
        if status == httpx.codes.UNAUTHORIZED:
            return SourceError(f"{message} The credential is wrong or has expired: log in again.")
        message += " Try again, or ask who runs the cluster."
        overloaded = response.is_server_error and "Retry-After" in response.headers
        if overloaded or status == httpx.codes.TOO_MANY_REQUESTS:
            return TransientError(message, retry_after_seconds(response, default=1))
        return SourceError(message)


class _NamedContext(ssl.SSLContext):
    """Checks the certificate against tls-server-name. httpx's own way is lost behind a proxy."""

    server_name = ""

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        if self.server_name:
            options["server_hostname"] = self.server_name
        return super().wrap_socket(*arguments, **options)


def _tls(server: ClusterEntry, credential: Credential) -> ssl.SSLContext:
    context = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = server.tls_server_name
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go trusts an intermediate CA too.
    authority = authority_of(server)
    if server.insecure_skip_tls_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif authority:
        context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    else:
        context.load_default_certs()
    if credential.certificate:
        # ssl loads a key only from a file. This one is private, and gone at once.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "client.pem")
            file.write_bytes(credential.certificate + b"\n" + credential.key)
            context.load_cert_chain(file, password=lambda: b"")
    return context


def _proxy_from_environment(url: str) -> str | None:
    """As Go chooses it: never for loopback, and NO_PROXY may hold address ranges."""
    parts, proxies = urlsplit(url), getproxies()
    host = parts.hostname or ""
    if parts.scheme not in proxies or host == "localhost" or proxy_bypass(parts.netloc):
        return None
    for exempt in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        try:
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
        except ValueError:
            continue
    proxy = proxies[parts.scheme]
    return proxy if "://" in proxy else f"http://{proxy}"
