"""Telemetry that comes whole: scrapes of exporters, and saved files."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx
from msgspec import Struct

from gputally.model.errors import SourceError
from gputally.model.scheduler import Reply
from gputally.sources.http import shown_url
from gputally.sources.telemetry import engines
from gputally.sources.telemetry.client import Client
from gputally.sources.telemetry.exporters import known_exporters
from gputally.sources.telemetry.saved import QUERY, TEXT
from gputally.sources.telemetry.wire import Batch, is_web_page, parse_reply, parse_text

MAX_SCRAPE_LINES = 1_000_000  # A line is at most one series.
_SCRAPES_AT_ONCE = 32


class Text(Struct):
    kind: str  # scrape or saved.
    origin: str
    reply: Reply | None = None
    error: str | None = None
    clock_ahead_seconds: float | None = None

    @property
    def is_about_kubernetes(self) -> bool:
        """kube-state-metrics has no GPU metrics, and is still worth reading."""
        return self.reply is not None and "kube_" in self.reply.text

    @property
    def may_be_of_server(self) -> bool:
        return self.reply is not None and any(stem in self.reply.text for stem in engines.STEMS)

    @property
    def is_of_server(self) -> bool:
        return self.may_be_of_server and bool(self.parse(engines.BY_NAME.__contains__).labels)

    def parse(self, wanted: Callable[[str], bool]) -> Batch:
        """The series of the wanted metrics."""
        reply = self.reply
        if reply is None:
            raise SourceError(self.error)
        if reply.kind == QUERY:
            batch = parse_reply(reply.text.encode(errors="replace"), self.origin)
            return batch.named(lambda labels: wanted(labels.get("__name__", "")))
        batch = parse_text(reply.text, self.origin, reply.taken_at or 0, wanted)
        if target := reply.details.get("instance"):
            batch.labels = [{"instance": target} | labels for labels in batch.labels]
        if reply.details.get("torn"):
            batch.doubts = [*batch.doubts, "its last line is cut off"]
        return batch


def scrape(client: Client, urls: Sequence[httpx.URL], now: float) -> list[Text]:
    def one(url: httpx.URL) -> Text:
        url = url.copy_with(path="/metrics") if url.path == "/" else url
        origin = shown_url(str(url))
        try:
            answer = client.fetch(url, f"the exporter at {origin}")
            if answer.body.count(b"\n") > MAX_SCRAPE_LINES:
                raise SourceError(
                    f"the exporter at {origin} sent more than {MAX_SCRAPE_LINES:,} lines. Have "
                    "Prometheus scrape it, and name that with --prometheus."
                )
        except SourceError as error:
            return Text("scrape", origin, error=str(error)[0].upper() + str(error)[1:])
        text = answer.body.decode(errors="replace")
        details = {"instance": url.netloc.decode()}
        if not _is_whole(text):
            text, details["torn"] = text.rpartition("\n")[0], "yes"
        reply = Reply(source="telemetry", kind=TEXT, text=text, taken_at=now, details=details)
        return Text("scrape", origin, reply, clock_ahead_seconds=answer.clock_ahead_seconds)

    with ThreadPoolExecutor(_SCRAPES_AT_ONCE) as pool:
        return list(pool.map(one, urls))


def _is_whole(text: str) -> bool:
    """The format ends in a line feed. Without one, a last value of 9 may have been 95."""
    if not text.strip() or text.endswith(("\n", "# EOF")) or is_web_page(text):
        return True
    lax = (each for each in known_exporters() if each.omits_last_newline)
    return any(f"\n{name}{{" in text for each in lax for name in each.metrics)
