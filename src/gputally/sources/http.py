"""One HTTP request, bounded in time and size whatever the server does."""

import re
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import httpx

_PIECE_BYTES = 2**20
_ANY_HEADER = zlib.MAX_WBITS | 32  # gzip's or zlib's.
_SHORTEST_SECRET = 4
_PLAIN_HEADERS = ("accept", "host", "user-agent", "content-", "connection", "impersonate-")
_current = threading.local()


class OversizeError(Exception):
    pass


class OverdueError(httpx.TimeoutException):
    def __init__(self, received_bytes: int) -> None:
        super().__init__("timed out")
        self.received_bytes = received_bytes


def exchange(
    client: httpx.Client,
    request: httpx.Request,
    *,
    seconds: float,
    max_bytes: int,
    auth: httpx.Auth | None = None,
) -> httpx.Response:
    """httpx bounds only each wait, and unpacks without bound. Raises its errors, and ours."""
    if request.url.userinfo:  # httpx would log it.
        auth = auth or httpx.BasicAuth(request.url.username, request.url.password)
        request.url = request.url.copy_with(userinfo=b"")
    if request.headers.get("Accept-Encoding") != "identity":
        request.headers["Accept-Encoding"] = "gzip"
    request.extensions["trace"] = _bound_reads
    _current.deadline = time.monotonic() + seconds
    pieces, size = [], 0
    try:
        response = client.send(request, auth=auth, stream=True)
        try:
            for piece in _unpacked(response):
                pieces.append(piece)
                if (size := size + len(piece)) > max_bytes:
                    raise OversizeError
        finally:
            response.close()
    except httpx.ReadTimeout:
        raise OverdueError(size) from None
    except httpx.ProtocolError as error:  # It quotes the line, which may hold a credential.
        raise type(error)(re.split(r""":? (bytearray\()?b['"]""", str(error))[0]) from None
    body = b"".join(pieces)
    return httpx.Response(
        response.status_code, headers=response.headers, content=body, request=request
    )


def without_credentials(text: str, request: httpx.Request, more: Iterable[str] = ()) -> str:
    """Some servers and proxies quote the request in their errors."""
    sent = (v for name, v in request.headers.items() if not name.startswith(_PLAIN_HEADERS))
    for secret in (*(value.rpartition(" ")[2] for value in sent), *more):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def shown_url(url: str) -> str:
    """Up to the last `@` may be a password, even one whose `/` was not escaped."""
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    place = rest.partition("?")[0].partition("#")[0]
    in_query = "@" in rest and "@" not in place and "/" not in place and "=" not in rest
    return scheme + mark + (rest if in_query else place).rpartition("@")[2]


def _bound_reads(event: str, info: dict[str, Any]) -> None:
    """A connection outlives its request, so each read looks up its own thread's deadline."""
    if not event.endswith(("connect_tcp.complete", "start_tls.complete")):
        return
    stream = info["return_value"]
    read = stream.read

    def read_in_time(max_bytes: int, timeout: float | None = None) -> Any:
        if (left := _current.deadline - time.monotonic()) <= 0:
            raise httpx.ReadTimeout("timed out")
        return read(max_bytes, min(left, timeout or left))

    stream.read = read_in_time


def _unpacked(response: httpx.Response) -> Iterator[bytes]:
    encoding = response.headers.pop("Content-Encoding", "identity").lower()
    if encoding not in ("gzip", "x-gzip", "deflate"):
        yield from response.iter_raw()  # Anything else was not asked for, and will not parse.
        return
    unpacker, begun = zlib.decompressobj(_ANY_HEADER), False
    try:
        for packed in response.iter_raw():
            rest, begun = packed, True
            while rest:
                if unpacker.eof:  # A gzip body may have several members.
                    unpacker = zlib.decompressobj(_ANY_HEADER)
                yield unpacker.decompress(rest, _PIECE_BYTES)
                rest = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
        yield unpacker.flush()
    except zlib.error:
        raise httpx.DecodingError("its compressed body is damaged") from None
    if begun and not unpacker.eof:
        raise httpx.DecodingError("its compressed body is cut off")
