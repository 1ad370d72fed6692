"""`free` from a recording of 2,000 nodes and of 20,000: time and memory grow as the data does."""

import json
import resource
import sys
import tempfile
from pathlib import Path

from bench.timing import GPUTALLY, run_once, verdict

SIZES = (2_000, 20_000)
NODES_IN_PARTITION = 200
ROUNDS = 3
_NOW = 1_798_000_000
_QUEUE = (
    "JobID,UserName,Partition,State,Reason,NodeList,StartTime,TimeLimit,tres-alloc,Name,NumNodes"
)


def recording(count: int) -> str:
    """Each node has 8 GPUs, 6 of them held by 2 jobs. As many jobs wait as there are nodes.

    Partitions and reservations grow with the cluster too.
    """
    nodes, queue, details = [], [], []
    for n in range(count):
        pool = f"p{n // NODES_IN_PARTITION}"
        nodes.append(
            f"NodeName=n{n} Gres=gpu:h100:8 GresUsed=gpu:h100:6(IDX:0-5) State=MIXED "
            f"Partitions=all,{pool} CPUEfctv=96 CPUAlloc=48 RealMemory=1000000 AllocMem={n}\n"
        )
        for job, indexes in ((3 * n + 1, "0-2"), (3 * n + 2, "3-5")):
            queue.append(
                f"{job}|u{n % 997}|{pool}|RUNNING|None|n{n}|{_NOW - n}|1-00:00:00|"
                f"cpu=24,mem={n}M,gres/gpu=3|lr={job}|1\n"
            )
            gres = f"gpu:h100:3(IDX:{indexes})"
            details.append(f"JobId={job}\n     Nodes=n{n} CPU_IDs= Mem= GRES={gres}\n")
        queue.append(f"{3 * n + 3}|u1|{pool}|PENDING|Priority||N/A|1:00:00|gres/gpu=4|x|1\n")
    starts = range(0, count, NODES_IN_PARTITION)
    texts = {
        "nodes": nodes,
        "queue": queue,
        "details": details,
        "partitions": [
            f"PartitionName=p{place} State=UP Nodes=n[{n}-{n + NODES_IN_PARTITION - 1}]\n"
            for place, n in enumerate(starts)
        ],
        "reservations": [f"ReservationName=r{n} Nodes=n{n} Users=x State=ACTIVE\n" for n in starts],
    }
    layout = {"fields": _QUEUE, "delimiter": "|", "exact": "1"}
    replies = [
        {"source": "slurm", "kind": kind, "text": "".join(lines), "taken_at": _NOW}
        | ({"details": layout} if kind == "queue" else {})
        for kind, lines in texts.items()
    ]
    return json.dumps({"gputally_recording": 1, "taken_at": _NOW, "replies": replies})


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(count: int, folder: Path, options: list[str]) -> tuple[float, float]:
    """The least CPU seconds of a few runs, and the peak MiB."""
    file = folder / f"{count}.json"
    file.write_text(recording(count))
    command = [GPUTALLY, "free", "--from", str(file), *options]
    seconds = []
    for _ in range(ROUNDS):
        before = _children_cpu_seconds()
        timing = run_once(command, {"HOME": str(folder)}, None)
        seconds.append(_children_cpu_seconds() - before)
    if options == ["-o", "json"]:
        total = json.loads(timing.stdout)["tables"]["nodes"]["total"]
        reserved = count // NODES_IN_PARTITION
        assert (total["allocated"], total["free"]) == (6 * count, 2 * (count - reserved)), total
    print(
        f"  {f'{count:,} nodes':<44} {min(seconds):8.3f} s {timing.peak_mib:7.0f} MiB", flush=True
    )
    return min(seconds), timing.peak_mib


def main() -> bool:
    met = []
    growth = SIZES[1] / SIZES[0]
    with tempfile.TemporaryDirectory() as folder:
        for options in ([], ["-o", "json"], ["--fit", "gpus=2"]):
            print(" ".join(["free --from RECORDING", *options]))
            small, large = (measure(count, Path(folder), options) for count in SIZES)
            met.append(verdict("growth of CPU time", large[0] / small[0], at_most=growth))
            met.append(verdict("growth of memory", large[1] / small[1], at_most=growth))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
