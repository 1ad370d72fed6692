"""Where every route gets its reports: asked, made or recalled, and filtered for the viewer."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeVar

import click
from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.config.load import Config
from gputally.model.errors import GputallyError
from gputally.model.fleet import Snapshot
from gputally.model.report import Report
from gputally.model.runs import Run
from gputally.model.scheduler import Scheduler
from gputally.reports.site import Site
from gputally.web import access
from gputally.web.cache import MOST_UNDER_WAY, Cache, Overloaded
from gputally.web.questions import Door, Pairs, Question
from gputally.web.refusal import BAD_REQUEST, NOT_FOUND, UNAVAILABLE, Refusal
from gputally.web.settings import ServeSettings
from gputally.web.viewers import Viewer
from gputally.web.views import VIEWS

T = TypeVar("T")
Commands = Callable[[str], click.Command]
_VIEWERS_KEPT = 32
_UNASKED_SECONDS = 300  # As often as a collector adds to the store.


class _UnknownWorkload(GputallyError):
    pass


class _WatchedSite(Site):
    """Notes whose runs, and which clusters, a report is made from."""

    def __init__(self, config: Config, *, live: bool) -> None:
        self.directory = access.Directory()
        self.clusters_seen: set[str] = set()
        self._answered = False
        super().__init__(config, live=live)

    def ask(self, question: Callable[[Scheduler], list[T]], *, required: bool = True) -> list[T]:
        self._answered = False
        answers = super().ask(question, required=required)
        self._answered = True
        self.directory.add(each for each in answers if isinstance(each, Run))
        for snapshot in (each for each in answers if isinstance(each, Snapshot)):
            self.directory.add(snapshot.runs or ())
            self.clusters_seen.update(filter(None, [snapshot.cluster]))
        return answers

    def find(self, run_id: str) -> list[Run]:
        try:
            runs = super().find(run_id)
        except GputallyError as error:
            raise _UnknownWorkload(str(error)) if self._answered else error from None
        self.directory.add(runs, looked_up=True)
        return runs


@dataclass
class _Answer:
    report: Report
    directory: access.Directory
    seen: dict[tuple[Viewer, bool], Report] = field(default_factory=dict)


class Desk:
    def __init__(self, config: Config, settings: ServeSettings, commands: Commands) -> None:
        self.config, self.settings = config, settings
        self.doors = {name: Door(view, commands(view.command)) for name, view in VIEWS.items()}
        self.clusters: list[str] = []
        self.simulated = False
        self.collected: dict[str, float] = {}  # With a store: how far each cluster has got.
        self.only_simulated = False  # Set where nobody signs in.
        self.is_demo = False  # Nobody expects a collector.
        self._cache = Cache(self._make, _weight, settings.refresh)

    @property
    def collected_at(self) -> float | None:
        return max(self.collected.values(), default=None)

    def admit(self, viewer: Viewer, name: str) -> None:
        access.admit(self.settings, viewer, VIEWS[name])

    async def report(
        self,
        viewer: Viewer,
        name: str,
        pairs: Pairs = (),
        *,
        stale: bool = False,
        own: bool = False,
    ) -> Report:
        door = self.doors[name]
        self.admit(viewer, name)
        question = await self._on_known_clusters(door.question(pairs))
        try:
            answer = await asyncio.wrap_future(self._cache.get(question, stale=stale))
        except Refusal as refusal:
            raise refusal.with_traceback(None) from None  # It is raised anew for each reader.
        except Overloaded:
            message = f"{MOST_UNDER_WAY} other reports are waiting to be made. Try again soon."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message) from None
        except _UnknownWorkload as error:
            message = str(error) if viewer.admin else access.NO_SUCH_WORKLOAD
            raise Refusal(NOT_FOUND, message, "id") from None
        except GputallyError as error:
            message = str(error) if viewer.admin else f"The data: {access.SOURCE_FAILED}"
            raise Refusal(UNAVAILABLE, message) from None
        if (seen := answer.seen.get((viewer, own))) is None:
            if len(answer.seen) >= _VIEWERS_KEPT:
                answer.seen.clear()
            made = (viewer, door.view, answer.report, answer.directory)
            seen = (access.own_rows if own else access.seen_by)(*made, picked=question.picked)
            answer.seen[viewer, own] = seen
        return seen

    def keep_ready(self, names: Iterable[str], stop: threading.Event) -> None:
        """Makes the front pages' reports before anybody asks, one at a time, until `stop`."""
        questions = [self.doors[name].question(()) for name in names]
        while not stop.is_set():
            for question in questions:
                with suppress(Overloaded):
                    if not stop.is_set():
                        self._cache.get(question, older_than=_UNASKED_SECONDS).exception()
            stop.wait(30)

    async def learn_clusters(self) -> None:
        with suppress(GputallyError, Overloaded):
            everything = self.doors["free"].question(())
            await asyncio.wrap_future(self._cache.get(everything, stale=True))

    async def _on_known_clusters(self, question: Question) -> Question:
        """A request narrows what the server reads. It never leads to another cluster."""
        if not set(question.clusters) <= set(self.clusters):
            await self.learn_clusters()
        for name in set(question.clusters) - set(self.clusters):
            hint = nearest(name, self.clusters) if self.clusters else "It knows none by name."
            raise Refusal(BAD_REQUEST, f"the server reads no {name!r}. {hint}", "cluster")
        return replace(question, clusters=()) if len(self.clusters) == 1 else question

    def _make(self, question: Question) -> _Answer:
        own = self.config.settings
        window = question if question.since or question.until else own
        settings = replace(
            own,
            since=window.since,
            until=window.until,
            cluster=question.clusters or own.cluster,
            table=None,
            sort=None,
        )
        door = self.doors[question.name]
        if self.only_simulated and question.name == "doctor":
            raise GputallyError(
                "`doctor` tests this machine's real links, so a demo leaves it out."
            )
        site = _WatchedSite(replace(self.config, settings=settings), live=door.view.live)
        site.simulated |= door.view.live and self.only_simulated
        try:
            report = door.answer(site, question)
        finally:
            if site.stored:
                site.stored.store.database.close()
        if not question.about_one:
            site.directory.subjects.clear()
        if self.only_simulated and not report.simulated:
            raise GputallyError("The data is no longer simulated. Start `gputally serve` again.")
        self.clusters = sorted({*self.clusters, *site.clusters_seen})
        self.simulated = self.simulated if door.view.live else report.simulated
        for cluster in site.stored.clusters if site.stored else ():
            name, reached_at = cluster.name or "", cluster.state.reached_at or 0
            self.collected = self.collected | {name: max(reached_at, self.collected.get(name, 0))}
        return _Answer(report, site.directory)


def _weight(answer: _Answer) -> int:
    """In rows. An id in the directory takes about a tenth of a row's memory."""
    rows = sum(len(table.rows) for table in answer.report.tables)
    return rows + len(answer.directory.by_id) // 10
