"""A query string, read as a request, within the limits that the server sets."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.model.asker import Asker
from gputally.model.errors import SourceError, UsageError
from gputally.model.hostlist import expand_hosts
from gputally.model.report import Report
from gputally.model.window import iso_utc, parse_instant
from gputally.reports.registry import request_type
from gputally.reports.request import Request
from gputally.web.refusal import BAD_REQUEST, Refusal, checking
from gputally.web.views import VIEWS, View

MOST_HOSTS = 1024
MOST_VALUES = 50
LONGEST_VALUE = 1000
# `backtest?set=` takes only numbers and flags: other settings of a rule name files and addresses.
_THRESHOLDS = re.compile(
    r"(?![\w-]*(file|path|url|mail))[\w-]+=((\d[\d.]*[a-z%]{0,7}|true|false)(,|$))+", re.IGNORECASE
)
SCOPE = {
    "since": "7d, 90m, an ISO date or time, or epoch seconds.",
    "until": "The same; now by default.",
    "cluster": "One of the clusters that the server reads.",
}

Pairs = Iterable[tuple[str, str]]


class Question(Struct, frozen=True):
    """All that a report depends on, whoever asks. It is the key of the cache."""

    name: str
    request: Request
    since: str | None = None
    until: str | None = None
    clusters: tuple[str, ...] = ()
    exemptions_changed_at: int | None = None
    marks_changed_at: int | None = None
    closings: int = 0
    asker: Asker = Asker(None)  # The viewer, only where the request is about "me".

    def applied_to(self, config: Config) -> Config:
        own = config.settings
        window = self if self.since or self.until else own
        settings = replace(
            own,
            since=window.since,
            until=window.until,
            cluster=self.clusters or own.cluster,
            table=None,
            sort=None,
        )
        return replace(config, settings=settings)

    @property
    def picked(self) -> list[tuple[str, str]]:
        """Each option that chose whose rows it has, with its value."""
        return [each for each in self.request.given() if each[0] in VIEWS[self.name].picking]


class Endpoint:
    """A type of request, as far as HTTP may reach it."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.request_type = request_type(view.command)
        self.help = self.request_type.help().partition("\b")[0].strip()
        self.parameters = {
            each.name: each for each in self.request_type.parameters() if each.served
        }
        self._names = {name: name for name in SCOPE} | {
            spelling: name for name, each in self.parameters.items() for spelling in each.names
        }

    def question(self, pairs: Pairs) -> Question:
        given = self._given(pairs)
        for name in ("since", "until"):
            with checking(name):
                parse_instant(given.get(name, ["now"])[-1], counting_back_from=0)
        if "nodelist" in given:
            with checking("nodelist"):
                expand_hosts(",".join(given["nodelist"]), most=MOST_HOSTS)
        if not all(map(may_be_tried, given.get("set", ()))):
            message = "a request can try only numbers, true and false, as in cancel_minutes=30,60."
            raise Refusal(BAD_REQUEST, message, "set")
        values = {
            each.field: given[name] if each.multiple else given[name][-1]
            for name, each in self.parameters.items()
            if name in given
        }
        try:
            request = self.request_type.parse(values)
        except UsageError as error:
            raise self._refusal(str(error)) from None
        return Question(
            self.view.name,
            request,
            given.get("since", [None])[-1],
            given.get("until", [None])[-1],
            tuple(sorted({name for each in given.get("cluster", ()) for name in each.split(",")})),
        )

    def answer(self, data: Dataset, question: Question) -> Report:
        try:
            data.window  # noqa: B018 - an empty window is refused even where it has no use
            return question.request.answer(data)
        except UsageError as error:
            raise self._refusal(str(error)) from None
        except SourceError:
            _check_collected(data)
            raise

    def _given(self, pairs: Pairs) -> dict[str, list[str]]:
        given: dict[str, list[str]] = {}
        for key, value in pairs:
            if not (name := self._names.get(key.replace("_", "-"))):
                hint = nearest(key[:40], [*self.parameters, *SCOPE])
                message = f"a request for {self.view.name} cannot set this. {hint}"
                raise Refusal(BAD_REQUEST, message, key[:40])
            if len(value) > LONGEST_VALUE or len(given.get(name, ())) >= MOST_VALUES:
                raise Refusal(BAD_REQUEST, "it is too long, or given too often.", name)
            if not value.isprintable():
                raise Refusal(BAD_REQUEST, "it holds a control character.", name)
            # A form sends its empty fields too. A bare flag is set.
            if value.strip() or getattr(self.parameters.get(name), "flag", False):
                given.setdefault(name, []).append(value.strip() or "true")
        return given

    def _refusal(self, message: str) -> Refusal:
        """A message about one parameter begins with its flag or its name."""
        flag = re.match(r"(?:--?([\w-]+):?|([\w-]+):) ", message)
        if flag and (name := self._names.get(flag[1] or flag[2])):
            return Refusal(BAD_REQUEST, message[flag.end() :], name)
        return Refusal(BAD_REQUEST, message)


def may_be_tried(change: str) -> bool:
    return bool(_THRESHOLDS.fullmatch(change))


def _check_collected(data: Dataset) -> None:
    """A report that fails for want of anything in its window is no fault of the server's."""
    held, window = data.collected, data.window
    if held and window and data.window_given and not window.overlap_seconds(held.start, held.end):
        message = f"the store holds only {iso_utc(held.start)} to {iso_utc(held.end)}."
        raise Refusal(BAD_REQUEST, message, "until" if window.end < held.end else "since")
