"""Makes the report that a question asks for, and notes whose runs it was made from."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib import import_module

from gputally.config.load import Config
from gputally.model.errors import GputallyError
from gputally.model.fleet import Snapshot
from gputally.model.remarks import Problem
from gputally.model.report import Report
from gputally.model.runs import Run
from gputally.web import access
from gputally.web.questions import Endpoint, Question
from gputally.web.viewers import Viewer
from gputally.web.views import VIEWS


@dataclass
class Answer:
    report: Report
    directory: access.Directory
    systems: dict[str, str]  # The scheduler of each cluster that it saw. One may have no name.
    collected: dict[str, float]  # With a store: how far each cluster had got.
    collector_problems: dict[str, list[Problem]]
    seen: dict[tuple[Viewer, bool], Report] = field(default_factory=dict)


def answer_to(question: Question, config: Config, only_simulated: bool) -> Answer:
    request = question.request
    if only_simulated and question.name == "doctor":
        raise GputallyError("`doctor` tests this machine's real links, so a demo leaves it out.")
    directory, systems = access.Directory(), dict[str, str]()

    def note(found: Sequence[object], by_id: bool) -> None:
        directory.add((each for each in found if isinstance(each, Run)), looked_up=by_id)
        for snapshot in (each for each in found if isinstance(each, Snapshot)):
            directory.add(snapshot.runs or ())
            systems[snapshot.cluster or ""] = snapshot.system

    with closing(request.open_dataset(question.applied_to(config))) as data:
        data.on_read, data.served = note, True
        data.asker = question.asker  # Never the account that runs the server.
        data.simulated |= request.live and only_simulated
        report = Endpoint(VIEWS[question.name]).answer(data, question)
    if not request.is_about_one:
        directory.subjects.clear()
    if only_simulated and not report.simulated:
        raise GputallyError("The data is no longer simulated. Start `gputally serve` again.")
    return Answer(report, directory, systems, data.collected_until(), data.collector_problems())


def import_reports() -> None:
    """For a worker as it starts, so that no reader waits for these imports."""
    for name in ("free", "job", "workloads", "nodes", "ledger", "card"):
        import_module(f"gputally.reports.{name}.report")
    import_module("gputally.dataset.stored_facts")
