"""Where every route gets its reports: made or cached, and then filtered for the viewer."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.config.load import Config
from gputally.dataset.marks import mark_file
from gputally.model.asker import Asker
from gputally.model.errors import GputallyError, UnknownWorkload
from gputally.model.remarks import Problem
from gputally.model.report import Report
from gputally.reports.alerts.exemptions import exemption_file
from gputally.web import access
from gputally.web.answers import Answer, answer_to
from gputally.web.cache import MOST_UNDER_WAY, Cache, Overloaded
from gputally.web.questions import Endpoint, Pairs, Question
from gputally.web.refusal import BAD_REQUEST, NOT_FOUND, UNAVAILABLE, Refusal
from gputally.web.settings import ServeSettings
from gputally.web.viewers import Viewer
from gputally.web.views import VIEWS
from gputally.web.workers import Workers

T = TypeVar("T")

_VIEWERS_KEPT = 32
_REMAKE_SECONDS = 300  # As often as a collector adds to the store.


class ReportService:
    def __init__(self, config: Config, settings: ServeSettings) -> None:
        self.config, self.settings = config, settings
        self.endpoints = {name: Endpoint(view) for name, view in VIEWS.items()}
        self.systems: dict[str, str] = {}  # The scheduler of each cluster.
        self.simulated = False
        self.collected: dict[str, float] = {}  # With a store: how far each cluster has got.
        self.collector_problems: dict[str, list[Problem]] = {}
        self.only_simulated = False  # Nobody signs in, so real data must never be shown.
        self.is_demo = False  # Its pages do not warn that the store is old.
        self.closings = 0  # Of months, from its pages. Each outdates the statements that it keeps.
        self.workers: Workers | None = None  # Without them, reports are made in this process.
        self._cache = Cache(self._make, _weight, settings.refresh)

    @property
    def clusters(self) -> list[str]:
        return sorted(filter(None, self.systems))

    @property
    def collected_at(self) -> float | None:
        return max(self.collected.values(), default=None)

    def admit(self, viewer: Viewer, name: str) -> None:
        access.admit(self.settings, viewer, VIEWS[name])

    async def question(self, name: str, pairs: Pairs) -> Question:
        return await self._on_known_clusters(self.endpoints[name].question(pairs))

    def run(self, task: Callable[[], T]) -> T:
        return self.workers.run(task) if self.workers else task()

    async def report(
        self,
        viewer: Viewer,
        name: str,
        pairs: Pairs = (),
        *,
        stale: bool = False,
        own: bool = False,
    ) -> Report:
        endpoint = self.endpoints[name]
        self.admit(viewer, name)
        question = await self.question(name, pairs)
        if question.request.is_about_asker:
            asker = Asker(viewer.user, viewer.namespaces, not viewer.admin, viewer.accounts)
            question = replace(question, asker=asker)
        try:
            answer = await asyncio.wrap_future(self._cache.get(self._dated(question), stale=stale))
        except Refusal as refusal:
            raise refusal.with_traceback(None) from None  # It is raised anew for each reader.
        except Overloaded:
            message = f"{MOST_UNDER_WAY} other reports are waiting to be made. Try again soon."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message) from None
        except UnknownWorkload as error:
            message = str(error) if viewer.admin else access.NO_SUCH_WORKLOAD
            raise Refusal(NOT_FOUND, message, "id") from None
        except GputallyError as error:
            message = str(error) if viewer.admin else f"The data: {access.SOURCE_FAILED}"
            raise Refusal(UNAVAILABLE, message) from None
        if (seen := answer.seen.get((viewer, own))) is None:
            if len(answer.seen) >= _VIEWERS_KEPT:
                answer.seen.clear()
            made = (viewer, endpoint.view, answer.report, answer.directory)
            seen = (access.own_rows if own else access.seen_by)(*made, picked=question.picked)
            answer.seen[viewer, own] = seen
        return seen

    def keep_ready(self, names: Sequence[str], stop: threading.Event) -> None:
        """Makes the front pages' reports before anybody asks, one at a time, until `stop`."""
        while not stop.is_set():
            for name in names:
                if not stop.is_set():
                    self.make_ready(name)
            stop.wait(30)

    def make_ready(self, name: str) -> None:
        question = self._dated(self.endpoints[name].question(()))
        with suppress(Overloaded):
            self._cache.get(question, older_than=_REMAKE_SECONDS).exception()

    async def learn_clusters(self) -> None:
        with suppress(GputallyError, Overloaded):
            everything = self.endpoints["free"].question(())
            await asyncio.wrap_future(self._cache.get(everything, stale=True))

    async def _on_known_clusters(self, question: Question) -> Question:
        """A request narrows what the server reads. It never leads to another cluster."""
        if not set(question.clusters) <= set(self.clusters):
            await self.learn_clusters()
        for name in set(question.clusters) - set(self.clusters):
            hint = nearest(name, self.clusters) if self.clusters else "It knows none by name."
            raise Refusal(BAD_REQUEST, f"the server reads no {name!r}. {hint}", "cluster")
        return replace(question, clusters=()) if len(self.clusters) == 1 else question

    def _dated(self, question: Question) -> Question:
        marks = mark_file(self.config.settings)
        question = replace(question, marks_changed_at=marks.changed_at())
        if question.name == "statement":
            return replace(question, closings=self.closings)
        if not VIEWS[question.name].heeds_exemptions:
            return question
        changed_at = exemption_file(self.config.settings).changed_at()
        return replace(question, exemptions_changed_at=changed_at)

    def _make(self, question: Question) -> Answer:
        answer = self.run(partial(answer_to, question, self.config, self.only_simulated))
        self.systems = self.systems | answer.systems
        self.collector_problems = self.collector_problems | answer.collector_problems
        if not question.request.live:
            self.simulated = answer.report.simulated
        for name, reached_at in answer.collected.items():
            self.collected = self.collected | {name: max(reached_at, self.collected.get(name, 0))}
        return answer


def _weight(answer: Answer) -> int:
    """In rows. An id in the directory takes about a tenth of a row's memory."""
    rows = sum(len(table.rows) for table in answer.report.tables)
    return rows + len(answer.directory.by_id) // 10
