"""Job records into Runs, whether they came from sacct, squeue, scontrol or JSON."""

import re
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from gputally.model.hostlist import MAX_HOSTS
from gputally.model.remarks import Remarks
from gputally.model.runs import Grant, Phase, Run
from gputally.sources.slurm import values
from gputally.sources.slurm.gres import Gres, Tres, gpus_in, grants_of, parse_gres, parse_tres
from gputally.sources.slurm.records import Records
from gputally.sources.slurm.tabular import JOB_ID

_SHORT_STATES = {
    "PD": "PENDING",
    "R": "RUNNING",
    "S": "SUSPENDED",
    "ST": "STOPPED",
    "CG": "COMPLETING",
    "CF": "CONFIGURING",
    "CD": "COMPLETED",
    "CA": "CANCELLED",
    "F": "FAILED",
    "TO": "TIMEOUT",
    "NF": "NODE_FAIL",
    "PR": "PREEMPTED",
    "OOM": "OUT_OF_MEMORY",
    "RQ": "REQUEUED",
    "RH": "REQUEUE_HOLD",
    "OUT_OF_ME": "OUT_OF_MEMORY",  # As sacct cuts it without -P.
}
# A suspended job gives up its CPUs but keeps its GPUs.
_HOLDING = (
    "RUNNING",
    "SUSPENDED",
    "STOPPED",
    "COMPLETING",
    "CONFIGURING",
    "SIGNALING",
    "STAGE_OUT",
)
_WAITING = ("PENDING", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD")
_PHASES = dict.fromkeys(_HOLDING, Phase.HOLDING) | dict.fromkeys(_WAITING, Phase.WAITING)
_WAITS_FOR_HARDWARE = ("Resources", "Priority", "ReqNodeNotAvail", "Nodes required", "NodeDown")
_TASK_RANGE = re.compile(r"(\d+)(?:-(\d+)(?::(\d+))?)?")
_NO_TRES = Tres()


def parse_jobs(records: Records, cluster: str | None, remarks: Remarks) -> list[Run]:
    """The records must be allocations, not steps. A TRES list without GPUs reads as no GPUs."""
    ids, raw_ids = _ids(records)
    names: Sequence[str | None] = records.text("name") if "name" in records else [None] * len(ids)
    rows = zip(
        ids,
        raw_ids,
        records.parsed("cluster", lambda text: values.word(text) or cluster),
        names,
        records.parsed("user", values.word),
        records.parsed("account", values.word),
        records.parsed("partition", values.words),
        records.parsed("qos", values.word),
        records.parsed("state", _state),
        records.instants("submit"),
        records.instants("start"),
        records.instants("end"),
        records.parsed("elapsedraw", values.whole)
        if "elapsedraw" in records
        else records.parsed("elapsed", values.duration_seconds),
        records.parsed("timelimitraw", values.minutes_as_seconds)
        if "timelimitraw" in records
        else records.parsed("timelimit", values.duration_seconds),
        records.parsed("nodelist", values.hosts),
        records.parsed("cpus", values.least_count),
        records.parsed("alloctres", _allocation),
        records.text("admincomment"),
        strict=True,
    )
    runs = [
        Run(
            system="slurm",
            scheduler="slurm",
            cluster=its_cluster,
            id=job_id,
            raw_id=raw_id,
            workload=job_id,
            kind="job",
            name=name,
            owner=user,
            group=account,
            pools=pools,
            qos=qos,
            phase=_PHASES.get(state, Phase.ENDED) if state else _phase_from_times(start, end),
            state=state,
            out_of_memory=state == "OUT_OF_MEMORY",
            submitted_at=submit,
            started_at=start,
            ended_at=end,
            elapsed_seconds=elapsed,
            limit_seconds=limit,
            nodes=nodes,
            node_count=tres.nodes,
            cpus=tres.cpus or cpus,
            host_mem_gib=tres.mem_gib,
            gpus=gpus,
            grants=grants_of(tres.gres, nodes[0]) if grants and len(nodes) == 1 else grants,
            summary=summary or None,
        )
        for job_id, raw_id, its_cluster, name, user, account, pools, qos, state, submit, start, end,
        elapsed, limit, nodes, cpus, (tres, grants, gpus), summary in rows
    ]  # fmt: skip
    _finish(runs, records)
    return records.sound(runs, [f"job {each}" for each in ids] if records.damaged else (), remarks)


def _ids(records: Records) -> tuple[Sequence[str], Sequence[str]]:
    """What people type (16_0), and the number that Slurm keys on (17)."""
    ids = records.text("jobid" if "jobid" in records else "jobidraw")
    if "jobarrayid" in records:  # A header does not say which of squeue's two ids is which.
        pairs = zip(ids, records.text("jobarrayid"), strict=True)
        ordered = [sorted(filter(None, pair), key=str.isdecimal) or [""] for pair in pairs]
        return [pair[0] for pair in ordered], [pair[-1] for pair in ordered]
    return ids, records.columns.get("jobidraw", ids)


def _state(text: str) -> str | None:
    """`CANCELLED by 9` is CANCELLED."""
    first = text.partition(" ")[0].rstrip("+").upper()
    if first and not first.replace("_", "").isalpha():
        raise ValueError(f"{text[:40]!r} is not a state")
    return _SHORT_STATES.get(first, first) or None


def _phase_from_times(start: float | None, end: float | None) -> Phase:
    return Phase.HOLDING if start and not end else Phase.ENDED


def _allocation(text: str) -> tuple[Tres, tuple[Grant, ...], float | None]:
    tres = parse_tres(text)
    if tres is None:
        return _NO_TRES, (), None
    grants = grants_of(tres.gres, None)
    return tres, grants, gpus_in(grants)


def _finish(runs: list[Run], records: Records) -> None:
    """What only some records need: array ids, waiting jobs' requests, forecast times."""
    restarts = records.parsed("restarts", values.whole)
    eligible = records.instants("eligible")
    node_counts = records.parsed("nodes", values.least_count)
    for row, run in enumerate(runs):
        run.restarts, run.eligible_at = restarts[row] or 0, eligible[row]
        run.node_count = run.node_count or len(run.nodes) or node_counts[row]
        try:
            if not run.id.isdecimal():
                _read_id(run)
            if run.phase is Phase.WAITING:
                _read_request(run, records, row)
            elif run.phase is Phase.HOLDING:
                _read_expiry(run)
            elif not run.elapsed_seconds:
                _read_empty_run(run, records, row)
        except ValueError as error:
            records.damaged[row] = str(error)


def _read_id(run: Run) -> None:
    if not JOB_ID.fullmatch(run.id):
        raise ValueError("that is not a job id")
    run.workload, is_array, tasks = run.id.partition("_")
    if is_array:
        run.kind = "array"
        run.copies = sum(map(len, task_ranges(tasks)))
    else:
        run.workload = run.id.partition("+")[0]


@cache
def task_ranges(tasks: str) -> list[range]:
    """`[1-9:2,20%4]`: the number after % is a throttle, not a task."""
    spans = _TASK_RANGE.findall(tasks.partition("%")[0])
    ranges = [range(int(a), int(b or a) + 1, int(step or 1) or 1) for a, b, step in spans]
    if any(each.stop > 100 * MAX_HOSTS for each in ranges):
        raise ValueError("its array is larger than Slurm allows")
    return ranges


def _read_empty_run(run: Run, records: Records, row: int) -> None:
    if "start" in records and not run.nodes and run.started_at in (None, run.ended_at):
        if "reqtres" in records and (tres := parse_tres(records.columns["reqtres"][row])):
            run.asked = grants_of(tres.gres, None)
        run.gpus, run.grants, run.elapsed_seconds = 0, (), 0  # Cancelled as it waited.
    elif run.elapsed_seconds is None and run.started_at and run.ended_at:
        if run.ended_at < run.started_at:
            raise ValueError("it ends before it starts")
        run.elapsed_seconds = run.ended_at - run.started_at


def _read_expiry(run: Run) -> None:
    # For a job that runs, squeue's EndTime is when its limit runs out.
    if run.state == "RUNNING" and run.limit_seconds is not None:
        run.expires_at = run.ended_at or (run.started_at and run.started_at + run.limit_seconds)
    run.ended_at = None


def _read_request(run: Run, records: Records, row: int) -> None:
    def text(name: str) -> str:
        return records.columns[name][row] if name in records else ""

    run.started_at = run.ended_at = None  # Forecasts, if anything.
    run.elapsed_seconds = 0
    reason = text("reason") or text("nodelist").strip("()")
    run.reason = None if values.is_unset(reason) else reason
    run.held_back = bool(run.reason) and not reason.startswith(_WAITS_FOR_HARDWARE)
    tres = parse_tres(text("reqtres")) or parse_tres(text("alloctres"))
    nodes = values.least_count(text("nodes")) or 1
    tasks = values.least_count(text("tasks")) or 1
    options = (
        parse_gres(text("tresperjob"))
        or _times(parse_gres(text("trespernode")), nodes)
        or _times(parse_gres(text("trespertask")), tasks)
    )
    asked = tres.gres if tres and tres.gres else options
    if len(asked) == len(options) == 1 and asked[0].model is None:
        asked = (replace(asked[0], model=options[0].model),)  # A type that TRES does not track.
    if tres:
        run.cpus, run.host_mem_gib = tres.cpus or run.cpus, tres.mem_gib
        run.node_count = tres.nodes or run.node_count
    if tres or asked:
        run.grants = grants_of(asked, None)
        run.gpus = gpus_in(run.grants)


def _times(entries: tuple[Gres, ...], factor: int) -> tuple[Gres, ...]:
    return tuple(replace(each, count=each.count * factor) for each in entries)


def matches(run: Run, wanted: str) -> bool:
    """An array's or a heterogeneous job's own number means all of its parts."""
    if wanted in (run.id, run.raw_id, run.workload):
        return True
    array, _, task = wanted.partition("_")
    if array != run.workload or not task.isdecimal() or "[" not in run.id:
        return False
    return any(int(task) in each for each in task_ranges(run.id.partition("_")[2]))
