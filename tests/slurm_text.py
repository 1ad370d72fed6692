"""Slurm's output, written out for tests. The jobs and their figures are made up."""

import base64
import gzip
import json
import time

GIB = 2**30
HOUR = 3600
NOW = int(time.time())
COLUMNS = (
    "JobID|JobIDRaw|Cluster|User|Partition|QOS|State|Start|End|ElapsedRaw|TimelimitRaw|NodeList|"
    "AllocTRES|AdminComment|JobName"
)
PAGE_ENTRY = """\
gpu-model-too-powerful:
  clusters: della
  partitions:
    - gpu
  min_run_time:          61  # minutes
  gpu_util_threshold:    20  # percent
  gpu_mem_usage_max:     10  # GB
  num_cores_per_gpu:     12  # count
  cpu_mem_usage_per_gpu: 32  # GB
  gpu_hours_threshold:   24  # gpu-hours
  gpu_util_target:       50  # percent
  email_file: "gpu_model_too_powerful.txt"
  admin_emails:
    - admin@example.org
"""


def node(name="n1", gres="gpu:a100:4", used="gpu:a100:0(IDX:N/A)", state="MIXED", more="", **keys):
    fields = {"CPUAlloc": 1, "CPUEfctv": 16, "RealMemory": 64000, "AllocMem": 1000} | keys
    pairs = " ".join(f"{key}={value}" for key, value in fields.items())
    used_line = f"   GresUsed={used}\n" if used else ""
    return f"NodeName={name} {pairs}\n   Gres={gres}\n{used_line}   State={state}\n   {more}\n\n"


def shown_job(job_id, tres="", lines=(), state="RUNNING", nodes="n1", name="x", more=""):
    details = "".join(f"     Nodes={h} CPU_IDs=0 Mem=1000 GRES={gres}\n" for h, gres in lines)
    return (
        f"JobId={job_id} JobName={name}\n   UserId=ann(1) GroupId=lab(1)\n   JobState={state}\n"
        f"   Partition=gpu NodeList={nodes} NumNodes=1\n   TRES=cpu=1{tres and ','}{tres}\n"
        f"   {more}\n{details}\n"
    )


def pack(document):
    return "JS1:" + base64.b64encode(gzip.compress(json.dumps(document).encode())).decode()


def js1(utils=(10,), mems=None, host_gib=8, cpu_pct=50, cpus=4, seconds=30 * HOUR, without=()):
    mems = mems or [4] * len(utils)
    figures = {
        "cpus": cpus,
        "total_time": cpu_pct / 100 * cpus * seconds,
        "total_memory": 128 * GIB,
        "used_memory": host_gib * GIB,
        "gpu_total_memory": {str(i): 80 * GIB for i in range(len(utils))},
        "gpu_used_memory": {str(i): gib * GIB for i, gib in enumerate(mems)},
        "gpu_utilization": {str(i): util for i, util in enumerate(utils) if util is not None},
    }
    kept = {key: value for key, value in figures.items() if key not in without}
    return pack({"gpus": len(utils), "total_time": seconds, "nodes": {"n1": kept}})


def row(job_id, user="ann", *, gpus=None, cpus=4, seconds=30 * HOUR, columns=None, **figures):
    """A job that the page's entry flags, unless the arguments say otherwise."""
    gpus = len(figures.get("utils", [0])) if gpus is None else gpus
    values = {
        "JobID": job_id,
        "JobIDRaw": str(job_id).replace("_", ""),
        "Cluster": "della",
        "User": user,
        "Partition": "gpu",
        "QOS": "normal",
        "State": "COMPLETED",
        "Start": NOW - HOUR - seconds,
        "End": NOW - HOUR,
        "ElapsedRaw": seconds,
        "TimelimitRaw": 4320,
        "NodeList": "n1",
        "AllocTRES": f"cpu={cpus},mem=128G,node=1" + (f",gres/gpu={gpus}" if gpus else ""),
        "AdminComment": js1(cpus=cpus, seconds=seconds, **figures),
        "JobName": "train",
    } | (columns or {})
    return "|".join(str(values[name]) for name in COLUMNS.split("|"))


def sacct(*rows):
    return "\n".join([COLUMNS, *rows]) + "\n"


def spread(job_id, user="ann", *, nodes=2, cpus=4, gib=16, used_gib=4, **more):
    """A job of ten hours with the same allocation on each node. `busy` and `utils` are by node."""
    seconds, utils = more.get("seconds", 10 * HOUR), more.get("utils", [()] * nodes)
    hosts = {}
    for place, pct in enumerate(more.get("busy", [90] * nodes)):
        figures = {"cpus": cpus, "total_time": pct / 100 * cpus * seconds}
        figures |= {"total_memory": gib * GIB, "used_memory": used_gib * GIB}
        if own := {str(index): util for index, util in enumerate(utils[place])}:
            figures |= {"gpu_utilization": own, "gpu_used_memory": dict.fromkeys(own, 4 * GIB)}
            figures |= {"gpu_total_memory": dict.fromkeys(own, 80 * GIB)}
        hosts[f"n{place + 1}"] = figures
    gpus = sum(map(len, utils))
    columns = {"NodeList": f"n[1-{nodes}]", "AdminComment": pack({"gpus": gpus, "nodes": hosts})}
    columns |= more.get("columns", {})
    return row(job_id, user, gpus=gpus, cpus=nodes * cpus, seconds=seconds, columns=columns)
