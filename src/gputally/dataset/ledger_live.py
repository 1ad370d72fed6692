"""The ledger straight from the schedulers and from telemetry."""

from collections.abc import Callable, Iterator

from gputally.dataset.base import Dataset
from gputally.dataset.hangs_live import live_hangs
from gputally.dataset.ledger_doubts import gaps_in, without_capacity
from gputally.dataset.live_clusters import compute_live, every_cluster
from gputally.dataset.saved_input import extent_of, input_ends, input_spans
from gputally.model.calendar import Calendar
from gputally.model.errors import SourceError
from gputally.model.input_span import days_of, span_text
from gputally.model.ledger import Account, Detail, LedgerEntries, Loss
from gputally.model.line_details import add_labels
from gputally.model.telemetry import Query, Telemetry
from gputally.model.window import Window, joined, without
from gputally.pipeline.cluster_facts import Wanted, widened
from gputally.pipeline.cluster_input import ClusterInput
from gputally.pipeline.health.detection import detect
from gputally.pipeline.health.detectors import READINGS
from gputally.pipeline.health.limits import Limits
from gputally.pipeline.ledger.hung import hung_lines
from gputally.pipeline.ledger.losses import around_end, failed_in, losses_in
from gputally.pipeline.ledger.nodes import on_nodes
from gputally.pipeline.ledger.parts import NodeModels

MAX_EMPTY_DAYS = 1830


def live_account(
    data: Dataset, edges_of: Callable[[Window, Calendar], list[float]], detail: Detail | None
) -> Account:
    window = data.window
    clusters = every_cluster(data, window)
    runs = [run for each in clusters for run in each.runs]
    if window is None or window.start == 0:
        window = extent_of(runs, window, data.now)
    elif window.start >= data.now:
        raise SourceError("The window lies in the future. Check --since and --until.")
    known = Window(window.start, min(window.end, data.now))
    asked, window = window, data.without_empty_start(known, runs, MAX_EMPTY_DAYS)
    calendar, wanted = data.calendar, Wanted(ledger=True, spins=True)
    edges, hours = edges_of(window, calendar), calendar.edges(window, "hour")
    unseen = {each.name: each.why_unseen(window.end) for each in clusters}
    around = Window(widened(window).start, min(widened(window).end, data.now + 1))
    computed = compute_live(
        data, clusters, edges, wanted, Query(readings=wanted.readings), [around]
    )
    entries = LedgerEntries()
    for facts in computed:
        assert facts.ledger
        own = facts.ledger.entries(facts.held, hours, data.stored_usage, data.remarks)
        if data.telemetry:
            limits = data.config.section("health", Limits)
            own.losses += _losses(window, facts.inputs, data.telemetry, limits)
        if detail and detail.labels:
            add_labels([*own.lines, *own.losses], facts.inputs.runs, detail.labels)
        if detail and detail.node:
            own.lines = on_nodes(own.lines, facts.hours(), edges)
        entries.extend(own)
    entries.lines += hung_lines(live_hangs(data, clusters, computed, window), entries.lines, edges)
    inputs = [facts.inputs for facts in computed]
    without_nodes = {
        each.cluster for each in inputs if not (each.surroundings.nodes or each.capacity)
    }
    as_given = {each.name for each in clusters if data.offline and each.state.traits.has_accounting}
    unanswered = {each.system for each in data.schedulers} - {each.system for each in clusters}
    gaps, spans = {}, input_spans(data, runs)
    for cluster, own_input in zip(clusters, inputs, strict=True):
        until = input_ends(cluster.runs, asked, data.now) if data.offline else data.now
        is_whole = data.offline or cluster.state.traits.has_accounting
        unwatched = () if is_whole else own_input.capacity
        gaps[cluster.name] = gaps_in(asked, data.recorded_window or Window(0, until), unwatched)
    return Account(
        entries=entries,
        window=window,
        edges=edges,
        calendar=calendar,
        without_nodes=without_capacity(without_nodes, unseen, as_given, data.remarks),
        has_readings=any(facts.has_readings for facts in computed),
        asked=asked,
        gaps=gaps,
        hides_runs=any(why for name, why in unseen.items() if name not in as_given)
        or any(each.source in unanswered for each in data.remarks.problems),
        beyond_input={
            each.name: without([asked], days_of(spans[each.system], calendar))
            for each in clusters
            if each.system in spans
        },
        assumptions=[
            f"The saved input{f' of {system}' * (len(spans) > 1)} has {span_text(span, calendar)}."
            + " Those days are assumed to be complete, and no other counts as collected."
            * bool(span)
            for system, span in spans.items()
        ],
    )


def _losses(
    window: Window, inputs: ClusterInput, telemetry: Telemetry, limits: Limits
) -> Iterator[Loss]:
    """Only the nodes of the runs that failed are read, and only around the runs' ends."""
    if failed := [each for each in inputs.allocations.values() if failed_in(window, each)]:
        windows = joined(around_end(each.end, limits) for each in failed)
        nodes = tuple({node for each in failed for node in each.run.nodes})
        chunks = telemetry.history(Query(readings=READINGS, nodes=nodes), windows)
        [tables] = detect(chunks, [windows[0].start, windows[-1].end], limits)
        holdings = [each for own in failed for each in inputs.attribution.of(own)]
        yield from losses_in(
            window, holdings, tables, NodeModels(inputs.cluster, inputs.capacity), limits
        )
