"""One clean sample of each kind of saved input, with the answer that it holds. All are made up."""

import json

import yaml

from tests.labs import kube
from tests.slurm_text import node, shown_job

NODES = node("a1", used="gpu:a100:1(IDX:0)") + node("a2", state="IDLE+DRAIN", more="Reason=défaut")
SINFO = (
    "NODELIST|STATE|GRES|GRES_USED|REASON\n"
    "a1|mixed|gpu:a100:4|gpu:a100:1(IDX:0)|none\n"
    "a2|drained|gpu:a100:4|gpu:a100:0(IDX:N/A)|défaut\n"
)
SINFO_ALIGNED = "".join(
    "".join(f"{cell:<20}" for cell in line.split("|")) + "\n" for line in SINFO.splitlines()
)
SLURM_NODES = [
    {"name": "a1", "state": ["MIXED"], "gres": "gpu:a100:4", "gres_used": "gpu:a100:1(IDX:0)"},
    {"name": "a2", "state": ["IDLE", "DRAIN"], "gres": "gpu:a100:4", "gres_used": "gpu:a100:0"},
]
NODES_JSON = json.dumps({"nodes": SLURM_NODES, "errors": []}, indent=2) + "\n"
KUBE_NODES = [
    kube.node("a1", {kube.GPU: 4}, kube.features(count=4)),
    kube.node("a2", {kube.GPU: 4}, kube.features(count=4), unschedulable=True),
]
KUBE_PODS = [kube.pod("p", {kube.GPU: 1}, "a1", annotations={"note": "défaut"})]


def kube_list(items):
    return {"apiVersion": "v1", "items": items, "kind": "List"}


KUBE_JSON = json.dumps(kube_list(KUBE_NODES + KUBE_PODS), indent=4, ensure_ascii=False) + "\n"
KUBE_YAML = yaml.safe_dump(kube_list(KUBE_NODES + KUBE_PODS), allow_unicode=True)
_REPLY = {"source": "slurm", "kind": "nodes", "text": NODES}
RECORDING = json.dumps(
    {"gputally_recording": 1, "taken_at": 1798000000, "replies": [_REPLY]}, ensure_ascii=False
)
FLEETS = {
    "scontrol": NODES,
    "sinfo": SINFO,
    "sinfo aligned": SINFO_ALIGNED,
    "slurm json": NODES_JSON,
    "kubectl json": KUBE_JSON,
    "kubectl yaml": KUBE_YAML,
    "recording": RECORDING + "\n",
}
FLEET = {"total": 8, "allocated": 1, "free": 3, "stranded": 0, "unavailable": 4, "unknown": 0}

SACCT = (
    "JobID|User|JobName|State|Start|ElapsedRaw|NodeList|AllocTRES\n"
    "6|bob|x|COMPLETED|2026-12-21T08:00:00|60|a1|cpu=1\n"
    "7|ann|café|RUNNING|2026-12-21T08:10:00|7200|a[1,2]|billing=4,cpu=4,gres/gpu=2,node=2\n"
)
SQUEUE = (
    "JOBID|USER|NAME|ST|START_TIME|TIME|NODELIST|TRES_ALLOC\n"
    "7|ann|café|R|2026-12-21T08:10:00|2:00:00|a[1,2]|cpu=4,gres/gpu=2\n"
)
SHOWN_JOBS = shown_job(
    7,
    "gres/gpu=2",
    [("a[1-2]", "gpu:1(IDX:0)")],
    nodes="a[1-2]",
    name="café",
    more="RunTime=02:00:00 StartTime=2026-12-21T08:10:00 Deadline=N/A",
)
JOB_LISTS = {"sacct": SACCT, "squeue": SQUEUE, "scontrol jobs": SHOWN_JOBS}
JOB = {"owner": "ann", "name": "café", "started_at": "2026-12-21T08:10:00Z", "gpu_hours": 4}

_CARD = '{gpu="0",UUID="GPU-1",modelName="NVIDIA A100",Hostname="a1"}'
EXPORTER = f"DCGM_FI_DEV_GPU_UTIL{_CARD} 95\nDCGM_FI_DEV_FB_USED{_CARD} 2048\n"
CARD = {"node": "a1", "util_pct": 95, "mem_used_gib": 2}
