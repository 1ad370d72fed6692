"""Raw samples from any server with Prometheus' query API.

Prometheus itself is asked in the shortest way. Other servers and proxies refuse parts of that,
and each refusal has a plainer way behind it.
"""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TypeVar

import httpx

from gputally.model.errors import RefusedError, SourceError, TooLargeError, TooLongError
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.sources.http import shown_url
from gputally.sources.promql import any_of, halves, selector
from gputally.sources.telemetry.client import Client, DeniedError, ServerFailedError, credentials
from gputally.sources.telemetry.settings import TelemetrySettings
from gputally.sources.telemetry.wire import Batch, end_to_end, open_envelope, parse_reply

T = TypeVar("T")
Form = Mapping[str, str | list[str]]

SHORTEST_SPLIT_SECONDS = 30
_LONGEST_GET_BYTES = 2000
_NO_SUCH_METHOD = (404, 405, 501)
_URL_TOO_LONG = (400, 413, 414, 431)  # Proxies do not agree on one.
_RESOLUTION = "max_source_resolution"
# What a URL has beyond the server's own, if it was copied from a browser or from a request.
_API_PATH = re.compile(r"/api/v1(/query(_range)?)?/*$")
_PAGE_PATH = re.compile(r"((/classic)?/graph|/vmui)?/*$")
_COPIED_PARAMETER = re.compile(r"g\d+\..*|query|time|start|end|step|limit|stats")


class Prometheus:
    def __init__(self, url: httpx.URL, client: Client, settings: TelemetrySettings) -> None:
        self._names_api = bool(_API_PATH.search(url.path))
        own = [
            each for each in url.params.multi_items() if not _COPIED_PARAMETER.fullmatch(each[0])
        ]
        path = (_API_PATH if self._names_api else _PAGE_PATH).sub("", url.path, count=1)
        self._url = url.copy_with(path=path, params=tuple(own), fragment=None)
        self.url = shown_url(str(self._url))
        self.origin = f"Prometheus at {self.url}"
        self.clock_ahead_seconds: float | None = None
        self._client = client
        self._matchers = settings.matchers
        self._headers, self._auth = credentials(settings)
        # These are learnt from the server's refusals.
        self._longest_seconds: dict[str, float] = {}  # By metric.
        self._get_only: set[str] = set()  # Paths.
        self._takes_resolution = True

    def selector(self, metric: str, matching: Mapping[str, str]) -> str:
        return selector(metric, matching, self._matchers)

    def evaluate(self, expression: str, at: float) -> Batch:
        form = {"query": expression, "time": f"{at:.3f}"}
        if self._takes_resolution:
            try:  # Thanos would otherwise be free to answer from downsampled blocks.
                return parse_reply(self._ask("query", form | {_RESOLUTION: "0s"}), self.origin)
            except (TooLargeError, TooLongError) as error:
                if _RESOLUTION not in str(error):
                    raise
            except RefusedError:
                pass  # Google refuses any parameter that it does not know.
        batch = parse_reply(self._ask("query", form), self.origin)
        self._takes_resolution = False
        return batch

    def samples(self, metric: str, matching: Mapping[str, str], window: Window) -> Batch:
        """Stored samples with their own times; query_range would fill gaps and skip peaks."""
        if window.seconds <= self._longest_seconds.get(metric, math.inf):
            # One second more, since Prometheus 3 leaves out the left edge.
            seconds = math.ceil(window.seconds) + 1
            try:
                return self.evaluate(f"{self.selector(metric, matching)}[{seconds}s]", window.end)
            except TooLongError:
                if not (shorter := halves(matching)):
                    raise
                return end_to_end([self.samples(metric, each, window) for each in shorter])
            except TooLargeError:
                if window.seconds < 2 * SHORTEST_SPLIT_SECONDS:
                    raise
                self._longest_seconds[metric] = 0.75 * window.seconds
        return end_to_end([self.samples(metric, matching, half) for half in window.halves()])

    def count_samples(self, metric: str, matching: Mapping[str, str], window: Window) -> float:
        samples = f"{self.selector(metric, matching)}[{math.ceil(window.seconds)}s]"
        counted = self.evaluate(f"sum(count_over_time({samples}))", window.end)
        return float(counted.frame["value"].sum())

    def present(self, names: list[str], window: Window) -> list[str]:
        """Those of the metrics that the server may have in the window."""
        listed = self._list("label/__name__/values", _between(window), list[str])
        known = set(self._current(names, window.end) if listed is None else listed)
        return [name for name in names if name in known]

    def first_day(self, names: list[str], window: Window) -> float | None:
        """Up to a day before its first sample in the window. None where it cannot tell."""

        def has_any(start: float, end: float) -> bool:
            listed = self._list("label/__name__/values", _between(Window(start, end)), list[str])
            return listed is None or not set(names).isdisjoint(listed)

        if has_any(SECONDS_PER_DAY, 2 * SECONDS_PER_DAY):  # In 1970, so it ignores the times.
            return None
        start, end = window.start, window.end
        while end - start > SECONDS_PER_DAY:
            middle = (start + end) // 2
            start, end = (start, middle) if has_any(start, middle) else (middle, end)
        return start

    def _current(self, names: list[str], at: float) -> list[str]:
        """For a server that only answers queries."""
        series = self.selector("", {"__name__": any_of(names)})
        try:
            found = self.evaluate(f"count by (__name__) ({series})", at)
        except RefusedError:  # Google takes no pattern for a metric's name.
            return [n for n in names if self.evaluate(f"count({self.selector(n, {})})", at).labels]
        return [labels.get("__name__", "") for labels in found.labels]

    def targets(self, selectors: list[str], window: Window) -> set[str] | None:
        """The `instance` labels of the series that match any selector; None if that is unknown."""
        found = {each.get("instance") for each in self.series(selectors, window) or ()}
        return {each for each in found if each} if found and None not in found else None

    def series(self, selectors: list[str], window: Window) -> list[dict[str, str]] | None:
        form: Form = {"match[]": selectors, **_between(window)}
        try:
            return self._list("series", form, list[dict[str, str]])
        except TooLongError:
            middle = len(selectors) // 2
            first = self.series(selectors[:middle], window) if middle else None
            second = None if first is None else self.series(selectors[middle:], window)
            return None if first is None or second is None else first + second

    def _list(self, path: str, form: Form, kind: type[T]) -> T | None:
        """None if the server refuses, or lists only a part."""
        try:
            data, doubts = open_envelope(self._ask(path, form), self.origin, kind)
        except DeniedError:  # If queries are denied too, the first of them says so.
            return None
        except (ServerFailedError, TooLongError):
            raise
        except SourceError:
            return None
        return None if doubts else data

    def _ask(self, path: str, form: Form) -> bytes:
        """GET passes every proxy, so POST is kept for what is too long for a URL."""
        url = self._url.copy_with(path=f"{self._prefix}/api/v1/{path}")
        if len(str(httpx.QueryParams(form))) <= _LONGEST_GET_BYTES:
            return self._fetch(url.copy_merge_params(form))
        if path not in self._get_only:
            try:
                return self._fetch(url, form)
            except (RefusedError, DeniedError) as error:
                if isinstance(error, RefusedError) and error.status not in _NO_SUCH_METHOD:
                    raise
                self._get_only.add(path)
        remedy = "Let any proxy in between pass POST, or longer URLs."
        try:
            return self._fetch(url.copy_merge_params(form))
        except httpx.InvalidURL:  # It has a longest URL of its own.
            raise TooLongError(f"{self.origin} takes no POST. {remedy}") from None
        except RefusedError as error:
            if error.status not in _URL_TOO_LONG or _is_about_the_query(error):
                raise
            raise TooLongError(f"{error} {remedy}", error.status) from None

    def _fetch(self, url: httpx.URL, form: Form | None = None) -> bytes:
        answer = self._client.fetch(
            url, self.origin, form=form, headers=self._headers, auth=self._auth
        )
        self.clock_ahead_seconds = answer.clock_ahead_seconds
        return answer.body

    @cached_property
    def _prefix(self) -> str:
        """/query is the page of Prometheus 3, unless a site has made it the API's prefix."""
        path = self._url.path.rstrip("/")
        if self._names_api or not path.endswith("/query"):
            return path
        probe = self._url.copy_with(path=f"{path}/api/v1/query").copy_merge_params({"query": "1"})
        try:
            parse_reply(self._fetch(probe), self.origin)
        except SourceError as error:
            if type(error) is ServerFailedError:
                raise
            return path.removesuffix("/query")
        return path


def _is_about_the_query(error: RefusedError) -> bool:
    """Mimir refuses a long window with the status with which HAProxy refuses a long URL."""
    return isinstance(error, TooLargeError) and error.status == httpx.codes.BAD_REQUEST


def _between(window: Window) -> dict[str, str]:
    return {"start": str(max(0, math.floor(window.start))), "end": str(math.ceil(window.end))}
