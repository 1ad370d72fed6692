"""`reliability`: reads the runs, outages and losses of the window, and says what they lack."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from gputally.dataset.base import Dataset
from gputally.dataset.marks import marks_of
from gputally.model.capacity import PastNode
from gputally.model.errors import SourceError
from gputally.model.failures import Attempt, Failure
from gputally.model.ledger import Loss
from gputally.model.report import Report
from gputally.model.runs import Run
from gputally.model.units import counted
from gputally.model.window import Window
from gputally.pipeline.failures import attempts_of, failures_of, outages_of
from gputally.reports.reliability.tables import ReliabilityTables
from gputally.reports.waits.history import read_runs
from gputally.sources.schedulers import SYSTEMS


def reliability_report(data: Dataset, checkpoint_minutes: float) -> Report:
    window = data.known_part(data.window or Window(0, data.now))
    window = Window(window.start, max(window.start, min(window.end, data.now)))
    runs = read_runs(data, window)
    traits = {system: SYSTEMS[system].TRAITS for system in {run.system for run in runs}}
    attempts = attempts_of(runs, window, data.now, traits)
    if attempts and not window.start:  # Saved input: all that it holds.
        window = Window(attempts[0].start - 1, max(each.end for each in attempts) + 1)
    past = _past_nodes(data, window, runs) if window.start else {}
    outages, losses = outages_of(past), _losses(data) if attempts else None
    failures = failures_of(attempts, outages, losses or (), window, traits)
    tables = ReliabilityTables(attempts, failures, past, outages, has_readings=losses is not None)
    for note in _doubts(data, runs, attempts, failures, past, losses):
        data.remarks.note(note)
    listed = [
        tables.nodes(window, marks_of(data)),
        tables.sizes(checkpoint_minutes),
        tables.failures(),
    ]
    shown = window if window.start else None
    return data.report(
        "reliability", "Reliability", listed, window=shown, headline=tables.headline()
    )


def _past_nodes(
    data: Dataset, window: Window, runs: Sequence[Run]
) -> dict[str | None, list[PastNode]]:
    """Under the cluster's name in its runs: saved input may give it only there."""
    past: dict[str | None, list[PastNode]] = {}
    # Saved jobs need not come with their nodes.
    failing = suppress(SourceError) if data.offline else data.remarks.tolerating("nodes")
    with failing:
        past = data.past_nodes(window)
    clusters = {run.cluster for run in runs}
    unmatched, unlisted = past.keys() - clusters, clusters - past.keys()
    if len(unmatched) == len(unlisted) == 1 and None in unmatched | unlisted:
        past[unlisted.pop()] = past.pop(unmatched.pop())
    return past


def _losses(data: Dataset) -> list[Loss] | None:
    """The ledger's. None where nothing is known of faults."""
    with data.remarks.tolerating("telemetry"):
        if data.telemetry:
            account = data.account(lambda window, _: [window.start, window.end])
            return account.entries.losses if account.has_readings else None
    return None


def _doubts(
    data: Dataset,
    runs: Sequence[Run],
    attempts: Sequence[Attempt],
    failures: Sequence[Failure],
    past: dict[str | None, list[PastNode]],
    losses: list[Loss] | None,
) -> Iterator[str]:
    if unplaced := sum(bool(run.gpus and run.started_at and not run.nodes) for run in runs):
        yield f"Not counted: {counted(unplaced, 'job')} without nodes. Give sacct NodeList."
    if not attempts:
        return
    if any(each.ending and not each.runs[0].state for each in attempts):
        yield "How jobs ended is not known, so failures are missing. Give sacct the field State."
    if losses is None:
        yield "There are no GPU readings, so a job that a card's fault ended is not counted."
    forgetful = {a.runs[0].cluster for a in attempts if a.runs[0].is_pod}
    if data.collected is None and any(all(n.assumed for n in past.get(c, ())) for c in forgetful):
        yield (
            "Kubernetes forgets deleted pods and past outages, so only failures that still show "
            "are counted. kube-state-metrics or a store remembers them."
        )
    if unknown := sum(len(each.places) > 1 for each in failures):
        yield (
            f"For {counted(unknown, 'failure')} the node is not known. Each is shared among its "
            "job's nodes, unless one of them is suspect."
        )
    if widespread := sum(each.widespread for each in failures):
        yield (
            f"{counted(widespread, 'failure')} came on several nodes at once, as when power or a "
            "switch fails. They are in the rates, but make no node suspect."
        )
