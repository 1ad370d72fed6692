"""`job` on a waiting job: why it waits, what is ahead of it, and when it should start."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from gputally.dataset.base import Dataset
from gputally.model.amounts import times, total
from gputally.model.fleet import Snapshot
from gputally.model.hostlist import natural_key
from gputally.model.quotas import Quota, requester_of
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import RunQuery
from gputally.model.units import counted
from gputally.model.waits import Cause, WaitReason
from gputally.reports.free.availability import Availability, gpu_sum
from gputally.reports.free.pools import competing
from gputally.reports.free.quotas import Quotas, quotas_table, taken
from gputally.reports.free.starts import when_text
from gputally.reports.waits.estimate import Estimator, read_estimator, waiting_request
from gputally.reports.waits.history import cards_of, model_of
from gputally.sources.schedulers import SYSTEMS

MOST_EXPLAINED = 100  # Of one workload's waiting runs: each is compared with the whole queue.
BRIEF_AHEAD = 8
_IN_LINE = (Cause.HARDWARE, Cause.QUEUE)
_NO_TIME = {
    Cause.LIMIT: "past waits for hardware do not tell when a limit lifts",
    Cause.DELAY: "the scheduler has no plan for it",
    Cause.HOLD: "it is not in line until then",
    Cause.NEVER: "it cannot start as it is",
}


def explain_waiting(
    data: Dataset, runs: Sequence[Run], tables: list[Table]
) -> tuple[list[Table], str]:
    """The tables with the start times and three more, and the lines for the headline."""
    waiting = [run for run in runs if run.phase is Phase.WAITING]
    if len(waiting) > MOST_EXPLAINED:
        data.remarks.note(f"Start times are given for the first {MOST_EXPLAINED} that wait.")
    queues = _Queues(data)
    outlooks = [_Outlook(queues, run) for run in waiting[:MOST_EXPLAINED]]
    rows = {(each.row["id"], each.row["container"]): each.row for each in outlooks}
    job = next(table for table in tables if table.name == "job")
    for row in (*job.rows, *(job.brief or ())):
        if (own := rows.get((row["id"], row["container"]))) and not row["started_at"]:
            row |= {name: own[name] for name in ("explanation", "expected_start_at", "start_by_at")}
    first = min(outlooks, key=lambda each: each.row["expected_start_at"] or math.inf)
    if first.quotas.why_hidden and first.reason.cause in _IN_LINE:
        data.remarks.note(f"{first.quotas.why_hidden}, so what is ahead of it may be missing.")
    more = [
        _waiting_table(list(rows.values())),
        _ahead_table(first.ahead),
        quotas_table(data, list(first.quotas.rows(requester_of(first.run)))),
    ]
    return [*tables, *more], first.text


class _Queues:
    """What all the waiting runs of a report share."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        with data.remarks.muted() as aside:  # Faults of other people's work are not this job's.
            self._snapshots = data.ask_if_known(lambda each: each.snapshots(quotas=True))
        for note in aside.notes:
            data.remarks.note(note)
        self._quotas = [Quotas(Availability(each)) for each in self._snapshots]

    def of(self, run: Run) -> tuple[Snapshot, Quotas]:
        for snapshot, quotas in zip(self._snapshots, self._quotas, strict=True):
            clusters = (snapshot.cluster, run.cluster)
            if snapshot.system == run.system and (None in clusters or len(set(clusters)) == 1):
                return snapshot, quotas
        data, runs = self.data, None
        if data.offline:  # Saved accounting lists the waiting jobs too.
            listed = data.history(RunQuery(window=None), required=False)
            runs = [r for r in listed if (r.system, r.cluster) == (run.system, run.cluster)]
        made = Snapshot(system=run.system, cluster=run.cluster, taken_at=data.now, runs=runs)
        self._snapshots.append(made)
        self._quotas.append(Quotas(Availability(made)))
        return made, self._quotas[-1]

    @cached_property
    def estimator(self) -> Estimator:
        return read_estimator(self.data)


class _Outlook:
    def __init__(self, queues: _Queues, run: Run) -> None:
        self._queues = queues
        self._snapshot, self.quotas = queues.of(run)
        # A store keeps the plan and the priority, which change often, only in its snapshot.
        listed = (r for r in self._snapshot.runs or () if r.phase is Phase.WAITING)
        self.run = next((r for r in listed if (r.id, r.container) == (run.id, run.container)), run)
        self._now = run.last_seen(queues.data.now)
        self._system = SYSTEMS[run.system]

    @cached_property
    def reason(self) -> WaitReason:
        reason = self._system.why_waiting(self.run)
        if reason.cause in (Cause.HOLD, Cause.NEVER):
            return reason
        if lasting := self._too_large_for_quota() or self._too_large_for_nodes():
            return WaitReason(Cause.NEVER, lasting)
        if reason.cause in (Cause.LIMIT, Cause.QUEUE) and (full := next(self._full_quotas(), None)):
            return WaitReason(reason.cause, f"{reason.text} {_sentence(full.text)}")
        return reason

    @cached_property
    def ahead(self) -> list[Run]:
        """By priority where that is known, and then by age."""
        run, cause = self.run, self.reason.cause
        if cause not in _IN_LINE:
            return []
        others = competing(
            self._snapshot.runs or (), () if cause is Cause.QUEUE else run.pools, model_of(run)
        )
        others = [each for each in others if self._system.why_waiting(each).cause is cause]
        if cause is Cause.QUEUE:
            shared = [quota for quota in self._binding if quota.queues]
            others = [
                each
                for each in others
                if (each.group, each.queue) == (run.group, run.queue)
                or any(quota.covers(requester_of(each)) for quota in shared)
            ]
        own = _turn(run)
        return sorted((each for each in others if _turn(each) < own), key=_turn)

    @cached_property
    def row(self) -> Row:
        run = self.run
        likely, bound, basis = self._estimate()
        row: Row = {
            "id": run.id,
            "container": run.container,
            "cause": self.reason.cause.name.lower(),
            "explanation": self.reason.text,
            "expected_start_at": likely,
            "start_by_at": bound,
            "planned_start_at": run.planned_start_at,
            "basis": basis,
        }
        if self.reason.cause in _IN_LINE:
            is_known = self.ahead or not self.quotas.why_hidden
            row["runs_ahead"] = sum(each.copies for each in self.ahead) if is_known else None
            gpus = gpu_sum(times(each.gpus, each.copies) for each in self.ahead)
            row["gpus_ahead"] = gpus if is_known else None
        return row

    @property
    def text(self) -> str:
        row, noun = self.row, self._system.TRAITS.run_noun
        lines = [self.reason.text]
        if count := row.get("runs_ahead"):
            gpus = f", asking for {counted(row['gpus_ahead'], 'GPU')}" if row["gpus_ahead"] else ""
            lines.append(f"Ahead of it: {counted(count, f'waiting {noun}')}{gpus}.")
        elif count == 0:
            lines.append(f"No {noun} that waits for the same GPUs is seen ahead of it.")
        if likely := row["expected_start_at"]:
            lines.append(f"It {when_text(likely, row['start_by_at'], self._now)} ({row['basis']}).")
        else:
            lines.append(f"No start time: {row['basis']}.")
        return "\n".join(lines)

    def _estimate(self) -> tuple[float | None, float | None, str]:
        run, cause = self.run, self.reason.cause
        planned = run.planned_start_at if (run.planned_start_at or 0) >= self._now else None
        if cause in _IN_LINE and run.gpus != 0:
            request = waiting_request(run, self._now, planned)
            if not self.quotas.why_hidden:
                cards = total(times(cards_of(each), each.copies) for each in self.ahead)
                request = replace(request, cards_ahead=cards if self.ahead else 0)
            found = self._queues.estimator.estimate(request, self._now)
            return found.expected_start_at, found.start_by_at, found.basis
        if planned and cause not in (Cause.HOLD, Cause.NEVER):
            return planned, None, "the scheduler's plan"
        return None, None, _NO_TIME.get(cause, _NO_TIME[Cause.DELAY])

    @cached_property
    def _binding(self) -> list[Quota]:
        return self.quotas.binding(requester_of(self.run))

    def _needs(self, quota: Quota) -> float:
        """A queue admits all of a job's pods at once."""
        return taken(quota, self.run) * (self.run.copies if quota.queues else 1)

    def _full_quotas(self) -> Iterator[Quota]:
        for quota in self._binding:
            needs = self._needs(quota)
            if needs and needs + self.quotas.used(quota, requester_of(self.run)) > quota.limit:
                yield quota

    def _too_large_for_quota(self) -> str | None:
        """Only where the scheduler says that a quota holds it: a pod that exists is past one."""
        if self._system.why_waiting(self.run).cause in (Cause.HARDWARE, Cause.DELAY):
            return None
        counting = [quota for quota in self._binding if self._needs(quota)]
        over = [q for q in counting if q.ceiling is not None and self._needs(q) > q.ceiling]
        flavors = [quota for quota in counting if quota.flavor]
        if not all(quota in over for quota in flavors):
            over = [quota for quota in over if not quota.flavor]
        return f"It asks for more than its quota: {over[0].text}." if over else None

    def _too_large_for_nodes(self) -> str | None:
        run, snapshot = self.run, self._snapshot
        if not (run.gpus and snapshot.nodes and snapshot.gpus_listed):
            return None
        model = model_of(run)
        nodes = [
            n
            for n in snapshot.nodes
            if not run.pools or not n.pools or set(run.pools) & set(n.pools)
        ]
        sizes = {
            node.name: sum(
                stock.total
                for stock in node.stocks
                if model in (None, stock.model) or not stock.model
            )
            for node in nodes
        }
        if self._system.TRAITS.runs_span_nodes:
            # Saved input may list only some of the nodes, so the scheduler's plan stands.
            most = sum(sizes.values())
            if not nodes or run.planned_start_at or run.gpus <= most:
                return None
            return f"It asks for {counted(run.gpus, 'GPU')}, and its nodes have {most} in all."
        fits = (
            sizes[node.name] >= run.gpus
            and (run.cpus or 0) <= (node.cpus or math.inf)
            and (run.host_mem_gib or 0) <= (node.mem_gib or math.inf)
            for node in nodes
        )
        if any(fits):
            return None
        return "None of today's nodes is large enough for it, even when empty."


def _turn(run: Run) -> tuple[object, ...]:
    return -(run.priority or 0), run.submitted_at or 0, natural_key(run.id)


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _waiting_table(rows: list[Row]) -> Table:
    """The headline says all of it where only one run waits."""
    columns = [
        Column("id"),
        Column("container", shown=False),
        Column("cause", shown=False),
        Column("runs_ahead", Kind.COUNT, "Ahead", optional=True),
        Column("gpus_ahead", Kind.COUNT, shown=False),
        Column("expected_start_at", Kind.TIME, "Likely"),
        Column("start_by_at", Kind.TIME, "9 in 10 by", optional=True),
        Column("planned_start_at", Kind.TIME, shown=False),
        Column("basis", shown=False),
        Column("explanation", Kind.PROSE, "Why"),
    ]
    table = Table(name="waiting", title="Waiting", columns=columns, rows=rows, shown=len(rows) > 1)
    return table.shortened(BRIEF_AHEAD)


def _ahead_table(runs: list[Run]) -> Table:
    columns = [
        Column("id"),
        Column("owner"),
        Column("model", optional=True),
        Column("gpus", Kind.COUNT),
        Column("limit_seconds", Kind.SECONDS, "Time limit", optional=True),
        Column("submitted_at", Kind.TIME, "Since", optional=True, spare=1),
        Column("planned_start_at", Kind.TIME, "Planned", optional=True),
    ]
    rows: list[Row] = [
        {"id": run.id, "owner": run.owner, "model": model_of(run)}
        | {"gpus": gpu_sum([times(run.gpus, run.copies)])}
        | {each.name: getattr(run, each.name) for each in columns[4:]}
        for run in runs
    ]
    return Table(name="ahead", title="Ahead of it", columns=columns, rows=rows).shortened(
        BRIEF_AHEAD
    )
