"""A small simulated Slurm cluster, as the text that Slurm's commands would print."""

import base64
import gzip
import json
import random

from gputally.model.scheduler import Reply
from gputally.model.units import BYTES_PER_GIB, SECONDS_PER_HOUR

CLUSTER = "simulated"
OVERSIZED_JOB = "4100"
CONFIG = f"""\
gpu-model-too-powerful:
  cluster: {CLUSTER}
  partitions: [gpu]
  min_run_time: 61
  gpu_util_threshold: 20
  gpu_mem_usage_max: 10
  gpu_hours_threshold: 24
"""

_CPUS, _MEM_MIB = 64, 512_000
# Node, partition, model, cards, and each job on it as (user, GPUs, CPUs).
_NODES = (
    ("a01", "gpu", "a100", 4, [("user1", 4, 32)]),
    ("a02", "gpu", "a100", 4, [("user2", 1, 8)]),
    ("a03", "gpu", "a100", 4, [("user3", 1, 64)]),
    ("a04", "gpu", "a100", 4, []),
    ("h01", "large", "h100", 8, [("user4", 6, 48), ("user1", 2, 16)]),
    ("m01", "mig", "a100_1g.10gb", 7, [("user5", 1, 2), ("user3", 1, 2)]),
)
_DRAINED = "a04"
# User, and the ranges of their jobs' utilisation and GPU memory in GiB.
_HABITS = (
    ("user2", (6, 16), (2, 7)),
    ("user1", (70, 97), (40, 76)),
    ("user3", (9, 30), (3, 12)),
    ("user4", (85, 99), (60, 78)),
)


def simulated_replies(now: float) -> list[Reply]:
    texts = {"nodes": _nodes(), "jobs": _jobs(int(now)), "history": _history(int(now))}
    fields = texts["history"].partition("\n")[0].replace("|", ",")
    table = {"fields": fields, "delimiter": "|", "skip": "1"}
    return [
        Reply(
            source="slurm",
            kind=kind,
            text=text,
            origin="the simulator",
            cluster=CLUSTER,
            taken_at=now,
            details=table if kind == "history" else {},
        )
        for kind, text in texts.items()
    ]


def _nodes() -> str:
    text = ""
    for name, partition, model, cards, jobs in _NODES:
        gpus, cpus = sum(job[1] for job in jobs), sum(job[2] for job in jobs)
        state = "ALLOCATED" if cpus == _CPUS else "MIXED" if jobs else "IDLE"
        drained = "+DRAIN\n   Reason=GPU 2: Xid 79" if name == _DRAINED else ""
        text += (
            f"NodeName={name} CPUAlloc={cpus} CPUEfctv={_CPUS} CPUTot={_CPUS}\n"
            f"   Gres=gpu:{model}:{cards}\n   GresUsed=gpu:{model}:{gpus}\n"
            f"   RealMemory={_MEM_MIB} AllocMem={cpus * 4000}\n"
            f"   Partitions={partition}\n   State={state}{drained}\n\n"
        )
    return text


def _jobs(now: int) -> str:
    text, number = "", 5000
    for name, partition, model, _, jobs in _NODES:
        first = 0
        for user, gpus, cpus in jobs:
            number += 1
            start = now - (number % 9 + 1) * SECONDS_PER_HOUR
            text += (
                f"JobId={number} JobName=train\n   UserId={user}(1) GroupId=lab(1)\n"
                f"   JobState=RUNNING TimeLimit=12:00:00 StartTime={start}\n"
                f"   RunTime={number % 9 + 1}:00:00\n"
                f"   Partition={partition} NodeList={name}\n"
                f"   AllocTRES=cpu={cpus},node=1,gres/gpu={gpus},gres/gpu:{model}={gpus}\n"
                f"     Nodes={name} CPU_IDs=0 Mem=4000 "
                f"GRES=gpu:{model}:{gpus}(IDX:{first}-{first + gpus - 1})\n\n"
            )
            first += gpus
    return text + (
        "JobId=5010 JobName=pretrain\n   UserId=user4(1) GroupId=lab(1)\n"
        "   JobState=PENDING Reason=Resources Partition=large\n"
        "   ReqTRES=cpu=64,node=1,gres/gpu=8\n"
    )


def _history(now: int) -> str:
    chance = random.Random(7)
    lines = ["JobID|JobName|User|Partition|State|Start|End|NodeList|AllocTRES|AdminComment"]
    for place in range(20):
        user, util_range, mem_range = _HABITS[place % len(_HABITS)]
        seconds = chance.randint(6, 20) * SECONDS_PER_HOUR
        end = now - (130 - 6 * place) * SECONDS_PER_HOUR
        summary = _summary(seconds, chance.uniform(*util_range), chance.uniform(*mem_range))
        summary = "JS1:None" if place == 6 else summary
        lines.append(
            f"{int(OVERSIZED_JOB) + place}|sweep|{user}|gpu|COMPLETED|{end - seconds}|{end}|a02|"
            f"cpu=8,mem=32G,node=1,gres/gpu=1,gres/gpu:a100=1|{summary}"
        )
    return "\n".join(lines) + "\n"


def _summary(seconds: int, util_pct: float, mem_gib: float) -> str:
    node = {
        "cpus": 8,
        "total_time": seconds * 1.6,
        "total_memory": 32 * BYTES_PER_GIB,
        "used_memory": 6 * BYTES_PER_GIB,
        "gpu_total_memory": {"1": 80 * BYTES_PER_GIB},
        "gpu_used_memory": {"1": round(mem_gib * BYTES_PER_GIB)},
        "gpu_utilization": {"1": round(util_pct, 1)},
    }
    document = json.dumps({"gpus": 1, "total_time": seconds, "nodes": {"a02": node}})
    return "JS1:" + base64.b64encode(gzip.compress(document.encode(), mtime=0)).decode()
