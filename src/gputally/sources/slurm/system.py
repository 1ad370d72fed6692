"""Slurm's traits and words: see model.scheduler.System."""

import shlex
from collections.abc import Mapping

from gputally.model.fleet import PastedRequest, Placement
from gputally.model.runs import Ending, Run
from gputally.model.scheduler import AdviceWriter, Traits
from gputally.model.units import MIB_PER_GIB
from gputally.model.waits import WaitReason

TRAITS = Traits(
    has_accounting=True,
    reaches_any_cluster=True,
    has_namespaces=False,
    lists_all_work=True,
    names_cards=True,
    runs_span_nodes=True,
    reserves_nodes=True,
    drains_on_faults=True,
    endings={
        "COMPLETED": Ending.FINISHED,
        **dict.fromkeys(("CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED"), Ending.STOPPED),
        **dict.fromkeys(("OUT_OF_MEMORY", "RESIZING"), Ending.STOPPED),
        "FAILED": Ending.CRASHED,
        **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL"), Ending.NODE_FAILED),
        "REQUEUED": Ending.REQUEUED,
    },
    usual_scheduler="slurm",
    run_noun="job",
    pool_noun="Partition",
    qos_noun="QOS",
    run_title="Job {}",
    id_doubt="other people's jobs may be private",
    how_to_count="`scontrol -a -d show node` does",
    without_telemetry="only ended jobs with a Jobstats summary are judged",
    without_labels="Their cards are assumed from Slurm's index, and unknown once they end.",
    how_to_label=(
        "Start dcgm-exporter with --hpc-job-mapping-dir DIR. Have the Prolog write the job's id to "
        "DIR/N for each of its GPUs, and the Epilog remove it."
    ),
    how_to_unlabel=(
        "Have the Epilog remove the job's files from dcgm-exporter's job mapping folder."
    ),
)


def how_to_ask(placement: Placement) -> str:
    from gputally.sources.slurm.values import duration_option

    request, pool, reservation = placement.request, placement.pool, placement.reservation
    seconds = request.seconds or placement.max_seconds
    options = {
        "partition": pool and pool.name,
        "account": (reservation and reservation.account) or (pool and pool.account),
        "qos": pool and pool.qos,
        "reservation": reservation and reservation.name,
        "gres": f"{placement.stock.resource}:{request.gpus}",
        "cpus-per-task": request.cpus,
        "mem": request.mem_gib and _memory_option(request.mem_gib),
        "time": seconds and duration_option(seconds),
    }
    return shlex.join(["sbatch", *(f"--{key}={value}" for key, value in options.items() if value)])


def read_request(text: str) -> PastedRequest | None:
    from gputally.sources.slurm.sbatch import read_options

    return read_options(text)


def _memory_option(mem_gib: float) -> str:
    return f"{mem_gib:.0f}G" if mem_gib == int(mem_gib) else f"{mem_gib * MIB_PER_GIB:.0f}M"


def why_waiting(run: Run) -> WaitReason:
    from gputally.sources.slurm.reasons import explain

    return explain(run.reason, held_back=run.held_back)


def how_to_close(cluster: str | None, node: str, reason: str) -> str:
    aim = [f"--clusters={cluster}"] if cluster else []
    change = [f"NodeName={node}", "State=DRAIN", f"Reason={reason}"]
    return shlex.join(["scontrol", *aim, "update", *change])


def how_to_end(cluster: str | None, workload: Mapping[str, str]) -> list[str]:
    return ["scancel", *(["-M", cluster] if cluster else []), workload["id"]]


how_to_release = how_to_end


def other_nodes_note(environment: Mapping[str, str]) -> str | None:
    nodes = environment.get("SLURM_JOB_NUM_NODES", "1")
    if nodes == "1" or "SLURM_STEP_ID" in environment:
        return None
    return (
        f"Only this node of the job's {nodes} was measured. "
        "For the others, write `srun gputally run -- COMMAND`."
    )


def advice_writer() -> AdviceWriter:
    from gputally.sources.slurm import changes

    return changes
