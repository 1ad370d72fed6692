"""The ledger straight from the schedulers and from telemetry."""

from collections.abc import Callable, Sequence

import polars as pl
from msgspec.structs import replace

from gputally.analysis.health.limits import Limits
from gputally.analysis.ledger.draw import Drawing, Facts, widened
from gputally.analysis.ledger.losses import losses_in
from gputally.analysis.ledger.use import READINGS
from gputally.collect.sightings import Sighting, Territory, histories, sight
from gputally.model.calendar import Calendar
from gputally.model.errors import SourceError
from gputally.model.ledger import Account, Books
from gputally.model.readings import Device
from gputally.model.runs import Run
from gputally.model.scheduler import Scheduler
from gputally.model.telemetry import Chunk, Query, Telemetry
from gputally.model.window import Window
from gputally.reports.connect.telemetry import connect
from gputally.reports.ledger_doubts import without_capacity
from gputally.reports.site import Site

Found = tuple[Sighting, list[Run]]


def live_account(site: Site, edges_of: Callable[[Window, Calendar], list[float]]) -> Account:
    window = site.window
    found = site.ask(lambda scheduler: _gather(site, scheduler, window))
    if window is None or window.start == 0:
        window = _extent(found, window, site.now)
    elif window.end > site.now:
        if window.start >= site.now:
            raise SourceError("The window lies in the future. Check --since and --until.")
        window = Window(window.start, site.now)
    calendar = Calendar()
    edges = edges_of(window, calendar)
    doubts = {each.name: _why_unseen(site, each, runs, window) for each, runs in found}
    facts = [
        Facts(
            cluster=sighting.name,
            now=max(site.now, window.end),
            runs=runs,
            spells=sighting.spells(window, site.remarks),
            nodes=sighting.snapshot.nodes if sighting.snapshot else [],
            stored_usage=sighting.scheduler.stored_usage,
            everybodys=not doubts[sighting.name],
        )
        for sighting, runs in found
    ]
    drawings = [Drawing(each, edges, site.remarks) for each in facts]
    books = Books()
    has_readings = False
    if telemetry := site.source(connect):
        has_readings = _read(telemetry, window, site.now, found, drawings)
        limits = site.config.section("health", Limits)
        books.losses = [
            loss for each in facts for loss in losses_in(window, each, telemetry, limits)
        ]
    for drawing in drawings:
        books.extend(drawing.finish(calendar.edges(window, "hour")))
    without_nodes = {each.cluster for each in facts if not each.nodes and not each.spells}
    # Saved accounting is taken as its user gave it, though one person's may be only a part.
    taken = {each.name for each, _ in found if site.offline and each.scheduler.system == "slurm"}
    for name in taken - without_nodes:
        if doubts[name]:
            site.remarks.note(f"Hours without a job in the input count as free. {doubts[name]}")
    unseen = {name: why for name, why in doubts.items() if name not in taken}
    return Account(
        books=books,
        window=window,
        edges=edges,
        calendar=calendar,
        without_nodes=without_capacity(without_nodes, unseen, site.remarks),
        has_readings=has_readings,
    )


def _gather(site: Site, scheduler: Scheduler, window: Window | None) -> list[Found]:
    sightings = {each.name: each for each in sight(scheduler, site.remarks)}
    around = window and Window(widened(window).start, min(widened(window).end, site.now))
    history = histories(scheduler, around if not site.offline else window, sightings)
    if site.settings.use_external_db:
        from gputally.reports.connect.jobstats import add_external_summaries

        add_external_summaries(site, [run for runs in history.values() for run in runs])
    for name in history.keys() - sightings.keys():
        sightings[name] = Sighting(scheduler, name, None)
    return [(each, each.runs(history.get(name, ()))) for name, each in sightings.items()]


def _why_unseen(site: Site, sighting: Sighting, runs: list[Run], window: Window) -> str | None:
    blame = f"Cluster {sighting.name}:"
    if sighting.snapshot and any(each.message.startswith(blame) for each in site.remarks.problems):
        return "Its history could not be read."
    return sighting.why_unseen(window.end, several_owners=len({run.owner for run in runs}) > 1)


def _extent(found: Sequence[Found], window: Window | None, now: float) -> Window:
    """Of saved input: from its first run's start to the last time that it tells of."""
    runs = [run for _, own in found for run in own if run.started_at]
    if not runs:
        raise SourceError(
            "The saved input holds no run that has started. Give --since and --until."
        )
    starts = [run.started_at or 0 for run in runs]
    ends = (
        run.ended_at or at + (run.elapsed_seconds or 0)
        for run, at in zip(runs, starts, strict=True)
    )
    return Window(min(starts), max(min(starts) + 1, min(window.end, now) if window else max(ends)))


def _read(
    telemetry: Telemetry,
    window: Window,
    now: float,
    found: Sequence[Found],
    drawings: Sequence[Drawing],
) -> bool:
    """Whether there was any reading."""
    territory = Territory(
        [
            (sighting.name, sighting.snapshot, {node for run in runs for node in run.nodes})
            for sighting, runs in found
        ]
    )
    around = Window(widened(window).start, min(widened(window).end, now + 1))
    any_read = False
    for chunk in telemetry.history(Query(readings=READINGS), [around]):
        any_read |= not chunk.spans.is_empty()
        places = territory.places(chunk.devices)
        for number, drawing in enumerate(drawings):
            drawing.add(_only(chunk, {each for each, at in places.items() if at in (number, None)}))
    return any_read


def _only(chunk: Chunk, devices: set[Device]) -> Chunk:
    if len(devices) == len(chunk.devices):
        return chunk
    keys = {each.key for each in devices}
    places = [place for place, each in enumerate(chunk.channels) if each.device.key in keys]
    return replace(
        chunk,
        devices=[each for each in chunk.devices if each in devices],
        spans=chunk.spans.filter(pl.col("channel").is_in(places)),
    )
