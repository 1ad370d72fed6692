"""--server: the report of the running command, from a `gputally serve`.

It uses urllib, since importing httpx would take longer than the answer.
"""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode, urlsplit

import click
from click.core import ParameterSource

from gputally.config.settings import Settings
from gputally.model.errors import GputallyError, SourceError, UsageError
from gputally.model.report import Report
from gputally.model.window import parse_instant
from gputally.web import wire
from gputally.web.questions import public_name
from gputally.web.refusal import BAD_REQUEST, NOT_SIGNED_IN
from gputally.web.settings import LOOPBACK_NAMES

MAX_REPLY_BYTES = 2**30
_USUAL_TIMEOUT_SECONDS = 120
# These are the client's own, or are sent from the settings.
_LOCAL = {"config", "server", "timeout", "output", "table", "sort", "watch", "interval"}
_SCOPE = {"since", "until", "cluster"}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the token to wherever it leads."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


def fetch_report(settings: Settings) -> Report:
    context = click.get_current_context()
    name = "-".join(context.command_path.split()[1:])
    base, host = _checked(settings.server or "")
    query = urlencode([*_scope(settings), *_options(context)], errors="replace")
    headers = {"Accept": wire.MEDIA_TYPE}
    if token := (settings.server_token or "").strip():
        if not (token.isascii() and token.isprintable()):
            raise UsageError("server-token is no token. `gputally token create` makes one.")
        headers["Authorization"] = f"Bearer {token}"
    direct = [urllib.request.ProxyHandler({})] if host in LOOPBACK_NAMES else []
    request = urllib.request.Request(f"{base}/api/v1/{name}?{query}", headers=headers)
    opener = urllib.request.build_opener(_NoRedirects, *direct)
    try:
        with opener.open(request, timeout=settings.timeout or _USUAL_TIMEOUT_SECONDS) as reply:
            return wire.decode_report(_body(reply, base))
    except urllib.error.HTTPError as error:
        raise _refusal(base, error) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise SourceError(
            f"Cannot reach {base}: {cause}. Check --server, and that `gputally serve` runs there."
        ) from None
    except ValueError:
        raise SourceError(f"{base} did not answer as gputally does. Check --server.") from None


def _body(reply: http.client.HTTPResponse, base: str) -> bytes:
    body = bytearray()
    while part := reply.read(2**20):
        body += part
        if len(body) > MAX_REPLY_BYTES:
            raise SourceError(f"{base} sent over {MAX_REPLY_BYTES:,} bytes. Ask for less.")
    return bytes(body)


def _checked(server: str) -> tuple[str, str]:
    try:
        url = urlsplit(server if "://" in server else f"http://{server}")
        plain = not (url.query or url.fragment) and url.port != 0
        plain = plain and "@" not in server and server.isprintable()
        if url.scheme in ("http", "https") and url.hostname and plain:
            return url.geturl().rstrip("/"), url.hostname
    except ValueError:
        pass
    # The text is not repeated, as it may hold a token.
    raise UsageError(
        "--server: write it like https://gputally.example.org, and put any token in "
        "GPUTALLY_SERVER_TOKEN."
    )


def _scope(settings: Settings) -> Iterator[tuple[str, str]]:
    for name, text in (("since", settings.since), ("until", settings.until)):
        if text:
            try:
                one, other = (parse_instant(text, counting_back_from=at) for at in (3e9, 4e9))
            except ValueError as error:
                raise UsageError(f"--{name}: {error}.") from None
            # A date is meant in this machine's zone. A duration counts from the server's now.
            yield name, f"{one:013.3f}" if one == other else text
    yield from (("cluster", name) for name in settings.cluster)


def _options(context: click.Context) -> Iterator[tuple[str, str]]:
    """All that were typed. The server refuses, by name, those that a request may not set."""
    for parameter in context.command.params:
        key, name = parameter.name or "", public_name(parameter)
        typed = context.get_parameter_source(key) is ParameterSource.COMMANDLINE
        if typed and name not in _LOCAL | _SCOPE:
            value = context.params[key]
            if name in ("store", "prometheus", "scrape"):  # A URL may hold a password.
                raise UsageError(f"--{name} and --server each say where to read. Keep one.")
            yield from ((name, str(each)) for each in (value if type(value) is tuple else [value]))


def _refusal(base: str, error: urllib.error.HTTPError) -> GputallyError:
    try:
        message = str(json.loads(error.read(100_000))["error"])
    except (ValueError, KeyError, TypeError, OSError):
        return SourceError(f"{base} answered {error.code} {error.reason}. Check --server.")
    if error.code == NOT_SIGNED_IN:
        return SourceError(
            f"{base} wants a valid token. Put one in GPUTALLY_SERVER_TOKEN; its administrator "
            "makes them with `gputally token create`."
        )
    return (UsageError if error.code == BAD_REQUEST else SourceError)(f"{base}: {message}")
