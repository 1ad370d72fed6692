"""Makes the report that a question asks for, and notes whose runs it was made from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import click
from msgspec.structs import replace

from gputally.config.load import Config
from gputally.model.errors import GputallyError
from gputally.model.fleet import Snapshot
from gputally.model.report import Report
from gputally.model.runs import Run
from gputally.model.scheduler import Scheduler
from gputally.reports.site import Site
from gputally.web import access
from gputally.web.questions import Door, Question
from gputally.web.viewers import Viewer
from gputally.web.views import VIEWS

T = TypeVar("T")
Commands = Callable[[str], click.Command]


class UnknownWorkload(GputallyError):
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
            raise UnknownWorkload(str(error)) if self._answered else error from None
        self.directory.add(runs, looked_up=True)
        return runs


@dataclass
class Answer:
    report: Report
    directory: access.Directory
    clusters: set[str]  # Those that it saw.
    collected: dict[str, float]  # With a store: how far each cluster had got.
    seen: dict[tuple[Viewer, bool], Report] = field(default_factory=dict)


def answer_to(
    question: Question, config: Config, commands: Commands, only_simulated: bool
) -> Answer:
    own, view = config.settings, VIEWS[question.name]
    window = question if question.since or question.until else own
    settings = replace(
        own,
        since=window.since,
        until=window.until,
        cluster=question.clusters or own.cluster,
        table=None,
        sort=None,
    )
    if only_simulated and question.name == "doctor":
        raise GputallyError("`doctor` tests this machine's real links, so a demo leaves it out.")
    site = _WatchedSite(replace(config, settings=settings), live=view.live)
    site.simulated |= view.live and only_simulated
    try:
        report = Door(view, commands(view.command)).answer(site, question)
    finally:
        if site.stored:
            site.stored.store.database.close()
    if not question.about_one:
        site.directory.subjects.clear()
    if only_simulated and not report.simulated:
        raise GputallyError("The data is no longer simulated. Start `gputally serve` again.")
    stored = site.stored.clusters if site.stored else ()
    collected = {each.name or "": each.state.reached_at or 0 for each in stored}
    return Answer(report, site.directory, site.clusters_seen, collected)


def load_commands(commands: Commands) -> None:
    """So that no reader waits for their imports."""
    for view in VIEWS.values():
        commands(view.command)
    import gputally.reports.measure_telemetry
    import gputally.store.telemetry  # noqa: F401
