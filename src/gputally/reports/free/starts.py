"""`free --fit`: what blocks a request, when it should start, and what would be done sooner."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import astuple, replace

from gputally.dataset.base import Dataset
from gputally.model.fleet import FitRequest
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.runs import Sharing
from gputally.model.scheduler import RunQuery
from gputally.model.units import SECONDS_PER_MINUTE, counted, duration_text
from gputally.model.waits import Cause
from gputally.reports.free.availability import Availability, Standing
from gputally.reports.free.choice import FreeFilter
from gputally.reports.free.fitting import fits_table
from gputally.reports.free.options import Option, Verdict, judge, options_of, smaller_requests
from gputally.reports.free.pools import competing
from gputally.reports.free.quotas import Quotas
from gputally.sources.schedulers import SYSTEMS, leading

if TYPE_CHECKING:
    from gputally.reports.waits.estimate import Estimator, StartRequest

FITS_NOW = "it fits now"
MOST_OFFERS = 5
BRIEF_ROWS = 12
# A request that is cut to less than this is another request.
_LEAST_PART, _LEAST_PART_OF_GPUS = 0.25, 0.5
_NO_TIME = {
    Cause.LIMIT: "it waits for the work under that quota to end",
    Cause.DELAY: "it is not known when the node or its pool comes back",
}


class Fit:
    def __init__(self, data: Dataset, clusters: list[Availability], choice: FreeFilter) -> None:
        assert choice.request
        self._data, self._clusters, self._choice = data, clusters, choice
        self._request = choice.request
        self._verdicts = [judge(option, self._request) for option in self._options(choice)]
        self._places = [place for verdict in self._verdicts for place in verdict.fitting]

    def fitting(self, standings: list[Standing]) -> list[Standing]:
        # Like nodes can share one Stock.
        places = {(id(place.node), id(place.stock)) for place in self._places}
        return [each for each in standings if (id(each.node), id(each.stock)) in places]

    def tables(self) -> list[Table]:
        fits = [(p.availability.snapshot, p.placement(self._request)) for p in self._places]
        starts, sooner = list(self._starts), []
        if self._verdicts and not fits:
            starts += self._sooner(self._on_other_models())
            sooner = self._sooner(self._with_less())
            self._note_what_is_hidden()
        if any(row["slowdown"] not in (None, 1) for row in (*starts, *sooner)):
            self._data.remarks.note(
                "A slowdown is the predictor's, for work that keeps its GPUs busy and scales with "
                "their number. `gputally rightsize` goes by a job's own readings."
            )
        return [
            fits_table(self._data, fits),
            self._blockers_table(),
            self._starts_table("starts", "When it should start", starts),
            self._starts_table("sooner", "Smaller requests that start sooner", sooner),
        ]

    def headline(self) -> str:
        if count := len({id(place.node) for place in self._places}):
            return f"The request fits on {counted(count, 'node')} now."
        if not self._knows_nodes:
            return "The input lists no GPU nodes, so it is not known whether the request fits."
        if not self._verdicts:
            what = " or ".join(self._choice.models) or "GPU"
            where = " there" if self._choice.pools or self._choice.nodes else ""
            return f"The request can never start: no node{where} has a {what}."
        if not any(verdict.ever for verdict in self._verdicts):
            return "The request can never start on one node, even an empty one."
        timed = [row for row in self._starts if row["expected_start_at"]]
        if not timed:
            return f"The request fits on no node now. No start time: {self._starts[0]['basis']}."
        first, now = timed[0], self._clusters[0].snapshot.taken_at
        where = " in ".join(filter(None, (first["model"], first["partition"])))
        when = when_text(first["expected_start_at"], first["start_by_at"], now)
        return f"The request fits on no node now. {f'On {where} it' if where else 'It'} {when}."

    def _options(self, choice: FreeFilter) -> list[Option]:
        as_viewer = not self._data.served
        return [o for each in self._clusters for o in options_of(each, choice, as_viewer=as_viewer)]

    @cached_property
    def _knows_nodes(self) -> bool:
        return any(each.snapshot.nodes and each.snapshot.gpus_listed for each in self._clusters)

    @cached_property
    def _estimator(self) -> "Estimator":
        from gputally.reports.waits.estimate import read_estimator

        return read_estimator(self._data)

    @cached_property
    def _starts(self) -> list[Row]:
        """Of the request as it is. One that fits somewhere does not wait for history."""
        if not self._knows_nodes:
            return self._without_nodes()
        wanted = (v for v in self._verdicts if (v.fitting if self._places else v.ever))
        rows = [(_is_of_parts(verdict), self._start(verdict)) for verdict in wanted]
        return [row for _, row in sorted(rows, key=lambda pair: (pair[0], _finish(pair[1])))]

    def _without_nodes(self) -> list[Row]:
        """Saved accounting alone still tells how long such requests have waited."""
        from gputally.reports.waits.estimate import StartRequest

        request, rows = self._request, []
        for pool in self._choice.pools or self._pools_of_history() or (None,):
            for model in self._choice.models or (None,):
                pools = (pool,) if pool else ()
                asked = _sized(StartRequest(pools=pools, model=model), request, 1)
                found = self._estimator.estimate(asked, self._data.now)
                row = _times(found.expected_start_at, found.start_by_at, found.basis, request)
                rows.append({"cluster": None, "partition": pool, "model": model, **row})
        return rows

    def _pools_of_history(self) -> list[str]:
        runs = (
            self._data.history(RunQuery(window=None), required=False) if self._data.offline else []
        )
        return sorted({name for run in runs if run.grants for name in run.pools})

    def _start(self, verdict: Verdict, slowdown: float | None = 1) -> Row:
        option, request = verdict.option, verdict.request
        place = verdict.fitting[0] if verdict.fitting else verdict.nearest
        placement = place.placement(request)
        placement.max_seconds = placement.max_seconds if verdict.fitting else None
        return {
            **_where(option),
            **_times(*self._estimate(verdict), request),
            "slowdown": slowdown and round(slowdown, 2),
            "room_at": verdict.room_at,
            "ask": SYSTEMS[option.snapshot.system].how_to_ask(placement),
        }

    def _estimate(self, verdict: Verdict) -> tuple[float | None, float | None, str]:
        option, now = verdict.option, verdict.option.snapshot.taken_at
        if verdict.fitting:
            if _others_wait(option):
                return now, None, "it fits; others wait"
            return now, now, FITS_NOW
        for each in verdict.blockers:
            if each.cause in _NO_TIME and not each.until:
                return None, None, _NO_TIME[each.cause]
        from gputally.reports.waits.estimate import StartRequest

        asked = StartRequest(
            cluster=option.snapshot.cluster,
            pools=(option.pool.name,) if option.pool else (),
            model=option.model,
            blocked=any(each.what != "unknown" for each in verdict.blockers),
        )
        asked = _sized(asked, verdict.request, verdict.nearest.stock.cards_each)
        found = self._estimator.estimate(asked, now)
        likely, bound = found.expected_start_at, found.start_by_at
        if likely and verdict.room_at and not _others_wait(option):
            likely = min(likely, max(now, verdict.room_at))
        # Past waits know nothing of today's reservations.
        if (opens_at := max(each.until or 0 for each in verdict.blockers)) > (likely or now):
            bound = bound if bound and bound > opens_at else None
            return opens_at, bound, "when the reservation ends"
        return likely, bound, found.basis

    def _on_other_models(self) -> Iterator[Row]:
        if not self._choice.models:
            return
        from gputally.reports.free.slowdowns import change_of_model

        asked = self._verdicts[0].nearest.stock
        for option in self._options(replace(self._choice, models=())):
            stock = option.places[0].stock
            if not self._choice.has_model(option.model) and (
                change := change_of_model(asked, stock, self._request.gpus)
            ):
                verdict = judge(option, _stretched(self._request, change.slowdown or 1))
                if verdict.ever:
                    yield self._start(verdict, change.slowdown) | {"change": change.text}

    def _with_less(self) -> Iterator[Row]:
        request = self._request
        never = not any(verdict.ever for verdict in self._verdicts)
        for verdict in self._verdicts:
            if _is_of_parts(verdict):
                continue
            found = dict.fromkeys(each for _, each in smaller_requests(verdict.option, request))
            nearest_first = sorted(found, key=lambda each: -math.prod(_parts(request, each)))
            # Where it can never start, any size that leaves its time limit is a help.
            of_use = (
                each
                for each in nearest_first
                if _is_near(request, each) or (never and each.seconds == request.seconds)
            )
            for smaller in of_use:
                slowdown = request.gpus / smaller.gpus
                # With fewer GPUs the same work needs a longer limit, which may not fit.
                is_cut = smaller.seconds != request.seconds
                offer = judge(verdict.option, _stretched(smaller, 1 if is_cut else slowdown))
                if offer.fitting:
                    row = self._start(offer, slowdown) | {"change": _change(request, smaller)}
                    yield row | {"done_at": None} if is_cut else row
                    break
            else:
                yield from self._shorter(verdict)

    def _shorter(self, verdict: Verdict) -> Iterator[Row]:
        """Backfill lets a short job into a gap. Only history tells whether that helps here."""
        request = verdict.request
        if not (request.seconds and verdict.ever):
            return
        half = replace(request, seconds=_whole_minutes(request.seconds / 2))
        now = verdict.option.snapshot.taken_at
        whole, row = self._start(verdict), self._start(judge(verdict.option, half))
        ends = ("expected_start_at", "start_by_at")
        if all(whole[at] and row[at] and row[at] - now < (whole[at] - now) / 2 for at in ends):
            yield row | {"change": _change(request, half), "done_at": None}

    def _sooner(self, offers: Iterator[Row]) -> list[Row]:
        """Those that start before the request itself and, if that is known, are done before it."""
        parts = {each.option.model for each in self._verdicts if _is_of_parts(each)}
        own = [row for row in self._starts if row["model"] not in parts] or self._starts

        def best(name: str) -> float:
            return min((row[name] for row in own if row[name]), default=math.inf)

        better = [
            row
            for row in offers
            if (row["expected_start_at"] or math.inf) < best("expected_start_at")
            and (row["done_at"] or 0) < best("done_at")
        ]
        return sorted(better, key=_finish)[:MOST_OFFERS]

    def _note_what_is_hidden(self) -> None:
        for each in self._clusters:
            if each.snapshot.runs is not None and (why := Quotas(each).why_hidden):
                self._data.remarks.note(f"{why}, so the queue ahead is not known.")

    def _place_columns(self) -> list[Column]:
        noun = leading({each.snapshot.system for each in self._clusters}).TRAITS.pool_noun
        return [
            Column("cluster", shown=len(self._clusters) > 1),
            Column("partition", label=noun, optional=True),
            Column("model", optional=True),
        ]

    def _blockers_table(self) -> Table:
        blocked = sorted((v for v in self._verdicts if not v.fitting), key=lambda v: not v.ever)
        rows: list[Row] = [
            _where(verdict.option)
            | {"reason": verdict.reason, "ever": verdict.ever}
            | {"blocked_by": list(dict.fromkeys(each.what for each in verdict.blockers))}
            for verdict in blocked
        ]
        if self._knows_nodes and not self._verdicts:
            absent = {"ever": False, "blocked_by": ["model"]}
            rows = [
                {"cluster": None, "partition": pool, "model": model, **absent}
                | {"reason": f"no node has a GPU of the model {model}"}
                for pool in self._choice.pools or (None,)
                for model in self._choice.models
            ]
        columns = [
            *self._place_columns(),
            Column("ever", Kind.FLAG, "Can ever fit"),
            Column("blocked_by", shown=False),
            Column("reason", Kind.PROSE),
        ]
        table = Table(name="blockers", title="What blocks it", columns=columns, rows=rows)
        table.shown = not self._places
        return table.shortened(BRIEF_ROWS)

    def _starts_table(self, name: str, title: str, rows: list[Row]) -> Table:
        changed = any(row.get("change") for row in rows)
        columns = [
            *self._place_columns(),
            Column("change", Kind.PROSE, optional=True),
            Column("expected_start_at", Kind.TIME, "Likely"),
            Column("start_by_at", Kind.TIME, "9 in 10 by", name == "starts", optional=True),
            Column("room_at", Kind.TIME, "Room by", optional=True, spare=2),
            Column("slowdown", Kind.DECIMAL, shown=changed),
            Column("done_at", Kind.TIME, optional=True),
            Column("basis", Kind.PROSE, spare=1),
            Column("ask", Kind.CODE, "Ask with", shown=changed),
        ]
        table = Table(name=name, title=title, columns=columns, rows=rows, shown=not self._places)
        return table.shortened(BRIEF_ROWS)


def when_text(likely: float, bound: float | None, now: float) -> str:
    def after(at: float) -> str:
        return duration_text(_whole_minutes(max(at - now, 1)))

    text = f"should start in about {after(likely)}"
    return f"{text}, and 9 in 10 such requests start within {after(bound)}" if bound else text


def _is_of_parts(verdict: Verdict) -> bool:
    """Several MIG instances or slices do not add up as cards do, so they are a poor answer."""
    place = verdict.fitting[0] if verdict.fitting else verdict.nearest
    return verdict.request.gpus > 1 and place.stock.sharing is not Sharing.NONE


def _where(option: Option) -> Row:
    return {
        "cluster": option.snapshot.cluster,
        "partition": option.pool_name,
        "model": option.model,
    }


def _times(likely: float | None, bound: float | None, basis: str, request: FitRequest) -> Row:
    done_at = likely and request.seconds and likely + request.seconds
    times = {"expected_start_at": likely, "start_by_at": bound, "done_at": done_at}
    return {**times, "basis": basis, "slowdown": 1}


def _finish(row: Row) -> tuple[float, ...]:
    times = (row.get(name) or math.inf for name in ("done_at", "expected_start_at", "room_at"))
    return *times, row["slowdown"] or math.inf


def _sized(asked: "StartRequest", request: FitRequest, cards_each: float | None) -> "StartRequest":
    return replace(
        asked,
        cards=cards_each and cards_each * request.gpus,
        cpus=request.cpus,
        mem_gib=request.mem_gib,
        limit_seconds=request.seconds,
    )


def _others_wait(option: Option) -> bool:
    pools = (option.pool.name,) if option.pool else ()
    return bool(competing(option.places[0].availability.waiting_in(pools), pools, option.model))


def _whole_minutes(seconds: float) -> float:
    return math.ceil(seconds / SECONDS_PER_MINUTE) * SECONDS_PER_MINUTE


def _stretched(request: FitRequest, slowdown: float) -> FitRequest:
    if not request.seconds or slowdown == 1:
        return request
    return replace(request, seconds=_whole_minutes(request.seconds * slowdown))


def _parts(request: FitRequest, smaller: FitRequest) -> list[float]:
    return [
        less / more for more, less in zip(astuple(request), astuple(smaller), strict=True) if more
    ]


def _is_near(request: FitRequest, smaller: FitRequest) -> bool:
    gpus, *others = _parts(request, smaller)
    return gpus >= _LEAST_PART_OF_GPUS and all(part * gpus >= _LEAST_PART for part in others)


def _change(request: FitRequest, smaller: FitRequest) -> str:
    texts = (
        counted(smaller.gpus, "GPU"),
        counted(smaller.cpus or 0, "CPU"),
        f"{smaller.mem_gib or 0:,.0f} GiB of memory",
        f"a time limit of {duration_text(smaller.seconds or 0)}",
    )
    amounts = zip(texts, astuple(request), astuple(smaller), strict=True)
    return ", ".join(text for text, more, less in amounts if more != less)
