"""The tables of `reliability`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from gputally.model.amounts import sum_if_known
from gputally.model.capacity import PastNode
from gputally.model.failures import Attempt, Failure, Outage, Place
from gputally.model.health import Mark, MarkState
from gputally.model.hostlist import fold_hosts, natural_key
from gputally.model.node_names import NodeNames
from gputally.model.prices import card_of
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.runs import Ending, Run
from gputally.model.units import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    SECONDS_PER_MINUTE,
    counted,
    duration_text,
    some_of,
    whole_if_exact,
)
from gputally.model.window import Window
from gputally.reports.reliability.rates import checkpoint_interval, count_interval
from gputally.reports.reliability.suspects import busy_seconds, peers_of, verdicts

ENOUGH_FAILURES = 5  # With fewer, a size's own time to failure is not known to a factor of three.
_NODES_SHOWN, _FAILURES_SHOWN = 15, 10
_HOURS = [
    Column("interrupted_hours", Kind.DECIMAL, "GPU-h lost"),
    Column("lost_hours", Kind.DECIMAL, "To card faults", shown=False),
]
_NODES = [
    Column("cluster", shown=False),
    Column("node"),
    Column("model", shown=False),
    Column("suspect", Kind.FLAG),
    Column("failures", Kind.COUNT),
    Column("located", Kind.COUNT, shown=False),
    Column("node_days", Kind.DECIMAL, "Node-days"),
    Column("failures_per_node_day", Kind.DECIMAL, shown=False),
    Column("failures_per_1000_node_days", Kind.DECIMAL, "Per 1,000"),
    *_HOURS,
    *(Column(name, Kind.COUNT, shown=False) for name in ("jobs", "crashes", "requeues")),
    Column("outages", Kind.COUNT, spare=1),
    Column("repaired_at", Kind.TIME, "Repaired", optional=True, spare=2),
    Column("why", Kind.PROSE, optional=True),
]
_SIZES = [
    Column("size", label="GPUs"),
    Column("jobs", Kind.COUNT),
    Column("mean_nodes", Kind.DECIMAL, shown=False),
    Column("job_days", Kind.DECIMAL, shown=False),
    Column("failures", Kind.COUNT, "Failed"),
    Column("mttf_seconds", Kind.SECONDS, "MTTF"),
    Column("mttf_low_seconds", Kind.SECONDS, "At least"),
    Column("mttf_high_seconds", Kind.SECONDS, "At most"),
    Column("projected_mttf_seconds", Kind.SECONDS, "Projected", spare=1),
    Column("checkpoint_seconds", Kind.SECONDS, "Checkpoint"),
    Column("checkpoint_basis", shown=False),
    Column("interrupted_hours", Kind.DECIMAL, shown=False),
]
_FAILURES = [
    Column("at", Kind.TIME, "Time"),
    Column("cluster", shown=False),
    Column("node"),
    Column("cause"),
    Column("widespread", Kind.FLAG, shown=False),
    *_HOURS,
    Column("holders", Kind.HOLDERS, "Ended"),
    Column("detail", Kind.PROSE, optional=True),
]


class ReliabilityTables:
    def __init__(
        self,
        attempts: Sequence[Attempt],
        failures: Sequence[Failure],
        past: Mapping[str | None, Sequence[PastNode]],
        outages: Mapping[Place, Sequence[Outage]],
        *,
        has_readings: bool,
    ) -> None:
        self._attempts, self._failures, self._outages = attempts, failures, outages
        self._has_readings = has_readings
        self._seconds = busy_seconds(attempts)
        self._models = {
            place: card_of(grant.model)
            for each in attempts
            for grant in each.runs[0].grants[:1]
            if grant.model
            for place in each.places
        }
        listed = {(cluster, each.node.name): each for cluster in past for each in past[cluster]}
        for place, each in listed.items():
            self._models[place] = next((card_of(s.model) for s in each.node.stocks), None)
        self._listed = listed.keys()
        self._observed = {cluster for cluster in past if not all(n.assumed for n in past[cluster])}
        peers = peers_of({place: self._models.get(place) for place in self._seconds})
        self._verdicts = verdicts(attempts, failures, self._seconds, peers)
        self._blamed = {f: [place] for place, v in self._verdicts.items() for f in v.blamed}

    def headline(self) -> str:
        count, days = len(self._failures), sum(self._seconds.values()) / SECONDS_PER_DAY
        if not days:
            return "No job ran on a GPU in this window."
        low, high = (_rounded(1000 * each / days) for each in count_interval(count))
        text = (
            f"{counted(count, 'failure')} in {counted(float(f'{days:.3g}'), 'node-day')} of work: "
        )
        if count:
            text += f"{_rounded(1000 * count / days)} per 1,000 (95%: {low} to {high})."
        else:
            text += f"the rate is probably under {high} per 1,000."
        suspects = sorted(name for (_, name), each in self._verdicts.items() if each.suspect)
        return f"{text} {f'Suspect: {some_of(suspects)}' if suspects else 'No node is suspect'}."

    def nodes(self, window: Window, marks: Sequence[Mark]) -> Table:
        shares: defaultdict[Place, list[tuple[Failure, float]]] = defaultdict(list)
        for each in self._failures:
            for place in (places := self._blamed.get(each) or each.places):
                shares[place].append((each, 1 / len(places)))
        endings = Counter((place, a.ending) for a in self._attempts for place in a.places)
        endings.subtract((p, a.ending) for a in self._attempts if a.interrupted for p in a.places)
        jobs = Counter(place for each in self._attempts for place in each.places)
        requeued = self._requeued()
        requeues = Counter(place for each in requeued for place in each.places)
        everywhere = {*self._seconds, *self._listed}
        repairs = _repairs(marks, [*everywhere])
        began = Counter(
            p for p in self._outages for o in self._outages[p] if o.start > window.start
        )
        # Where nodes are only assumed, no outage at all may mean that there is no record of any.
        recorded = self._observed | {cluster for cluster, _ in began}
        rows: list[Row] = []
        for place in everywhere:
            verdict = self._verdicts.get(place)
            rows.append(
                {"cluster": place[0], "node": place[1], "model": self._models.get(place)}
                | self._sums(shares[place], self._seconds.get(place, 0))
                | {
                    "suspect": bool(verdict and verdict.suspect),
                    "why": verdict and verdict.why,
                    "located": sum(len(each.places) == 1 for each, _ in shares[place]),
                    "jobs": jobs[place],
                    "crashes": endings[place, Ending.CRASHED],
                    "requeues": requeues[place],
                    "outages": began[place] if place[0] in recorded else None,
                    "repaired_at": repairs.get(place),
                }
            )
        rows.sort(key=_worst_first)
        total = self._sums([(each, 1) for each in self._failures], sum(self._seconds.values())) | {
            "located": sum(row["located"] for row in rows),
            "jobs": len(self._attempts),
            "crashes": sum(
                a.ending is Ending.CRASHED and not a.interrupted for a in self._attempts
            ),
            "requeues": len(requeued),
            "outages": began.total() if recorded else None,
        }
        brief = ([row for row in rows if row["failures"] or row["why"]] or rows)[:_NODES_SHOWN]
        return Table(
            name="nodes",
            title="Nodes",
            columns=_NODES,
            rows=rows,
            total=total,
            brief=brief,
            brief_caption=f"--table nodes lists all {len(rows):,}."
            if len(brief) < len(rows)
            else None,
        )

    def sizes(self, checkpoint_minutes: float) -> Table:
        by_size = defaultdict(list)
        for each in self._attempts:
            if each.gpus:
                by_size[math.ceil(math.log2(max(1, round(each.gpus, 6))))].append(each)
        rows, write_seconds = [], checkpoint_minutes * SECONDS_PER_MINUTE
        for power, own in sorted(by_size.items()):
            seconds = sum(each.end - each.start for each in own)
            node_seconds = sum(len(each.places) * (each.end - each.start) for each in own)
            if not seconds:
                continue
            hit = [each for each in own if each.interrupted]
            fewest, most = count_interval(len(hit))
            measured = seconds / len(hit) if hit else None
            projected = None
            if self._failures:
                of_one_node = sum(self._seconds.values()) / len(self._failures)
                projected = of_one_node * seconds / node_seconds
            is_measured = len(hit) >= ENOUGH_FAILURES
            low, high = seconds / most, seconds / fewest if hit else None
            # Where the size's own record rules the projection out, its nearest bound stands in.
            likely = projected and min(max(projected, low), high or math.inf)
            mttf = measured if is_measured else likely
            rows.append(
                {
                    "size": f"{2 ** (power - 1) + 1}-{2**power}" if power > 1 else str(2**power),
                    "jobs": len(own),
                    "mean_nodes": node_seconds / seconds,
                    "job_days": seconds / SECONDS_PER_DAY,
                    "failures": len(hit),
                    "mttf_seconds": measured,
                    "mttf_low_seconds": low,
                    "mttf_high_seconds": high,
                    "projected_mttf_seconds": projected,
                    "checkpoint_seconds": mttf and checkpoint_interval(write_seconds, mttf),
                    "checkpoint_basis": mttf and ("measured" if is_measured else "projected"),
                    "interrupted_hours": sum_if_known(map(_hours, hit)),
                }
            )
        took = duration_text(write_seconds)
        title = f"Mean time to failure, and when to checkpoint if that takes {took}"
        return Table(name="sizes", title=title, columns=_SIZES, rows=rows)

    def failures(self) -> Table:
        rows = [
            {
                "at": each.at,
                "cluster": each.attempts[0].runs[0].cluster,
                "node": fold_hosts([name for _, name in each.places]),
                "cause": str(each.cause),
                "widespread": each.widespread,
                "holders": [
                    {"id": one.runs[0].id, "owner": one.owner, "gpus": one.gpus or None}
                    for one in each.attempts
                ],
                "detail": each.losses[0].detail if each.losses else None,
            }
            | self._hours_of([(each, 1)])
            for each in reversed(self._failures)
        ]
        table = Table(name="failures", title="Failures", columns=_FAILURES, rows=rows)
        return table.shortened(_FAILURES_SHOWN)

    def _sums(self, shares: Sequence[tuple[Failure, float]], seconds: float) -> Row:
        count, days = math.fsum(share for _, share in shares), seconds / SECONDS_PER_DAY
        return self._hours_of(shares) | {
            "failures": whole_if_exact(round(count, 6)),
            "node_days": days,
            "failures_per_node_day": count / days if days else None,
            "failures_per_1000_node_days": 1000 * count / days if days else None,
        }

    def _hours_of(self, shares: Sequence[tuple[Failure, float]]) -> Row:
        hours = ((_hours(one), share) for each, share in shares for one in each.attempts)
        lost = sum(share * loss.seconds for each, share in shares for loss in each.losses)
        return {
            "interrupted_hours": sum_if_known(own and own * share for own, share in hours),
            "lost_hours": lost / SECONDS_PER_HOUR if self._has_readings else None,
        }

    def _requeued(self) -> list[Attempt]:
        """After a node's failure the lost attempt keeps that state, and only the next one tells."""
        latest = {_job(each.runs[0]): each for each in self._attempts}
        return [
            each
            for each in self._attempts
            if each.ending is Ending.REQUEUED or latest[_job(each.runs[0])] is not each
            if each.runs[0].state != "RESIZING"  # It ran on, under a new record.
        ]


def _job(run: Run) -> tuple[str | None, ...]:
    return run.cluster, run.raw_id, run.owner, run.name


def _hours(attempt: Attempt) -> float | None:
    """All its card-hours, from its start, as the ledger counts those of a loss."""
    seconds = sum_if_known(
        run.cards
        and run.cards * ((run.ended_at or attempt.end) - (run.started_at or attempt.start))
        for run in attempt.runs
    )
    return seconds and max(0, seconds) / SECONDS_PER_HOUR


def _repairs(marks: Sequence[Mark], places: Sequence[Place]) -> dict[Place, float]:
    """The latest of each node. A mark has telemetry's names for the node and its cluster."""
    names = NodeNames({name for _, name in places})
    found: dict[Place, float] = {}
    for mark in sorted((m for m in marks if m.state is MarkState.REPAIRED), key=lambda m: m.at):
        name = names.find(mark.node)
        alike = [place for place in places if place[1] == name]
        found |= {p: mark.at for p in alike if len(alike) == 1 or p[0] == mark.cluster}
    return found


def _worst_first(row: Row) -> tuple[object, ...]:
    place = row["cluster"] or "", natural_key(row["node"])
    return not row["suspect"], not row["why"], -row["failures"], *place


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.1f}"
