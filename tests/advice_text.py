"""A made-up Slurm cluster and its jobs, for the tests of advice."""

from tests import slurm_text
from tests.slurm_text import COLUMNS, HOUR, NOW


def node(name, gres, partition):
    more = f"Partitions={partition}"
    return slurm_text.node(name, gres, "", more=more, CPUEfctv=64, RealMemory=512000)


WHOLE = node("n1", "gpu:a100:4", "gpu")
SLICED = node("m1", "gpu:a100_3g.40gb:1,gpu:a100_1g.10gb:4", "mig")
CPU_ONLY = node("c1", "(null)", "cpu")
PRICES = "prices: {a100: 2, h100: 6, t4: 0.3}\n"


def job(job_id, *, name="train", model="a100", start=None, hours=10, waited=0, more=(), **figures):
    """By default it used its cores and its host memory well."""
    start = NOW - HOUR - hours * HOUR if start is None else start
    gpus = len(figures.get("utils", [0]))
    cpus, seconds = figures.setdefault("cpus", 4), round(hours * HOUR)
    columns = {
        "JobName": name,
        "Start": start,
        "End": start + seconds,
        "TimelimitRaw": 720,
        "Partition": "mig" if "g." in model else "gpu",
        "AllocTRES": f"cpu={cpus},mem=128G,node=1,gres/gpu={gpus},gres/gpu:{model}={gpus}",
        **dict(more),
    }
    line = slurm_text.row(job_id, seconds=seconds, columns=columns, **{"host_gib": 90} | figures)
    return f"{start - waited}|{line}"


def sacct(*jobs):
    return "\n".join([f"Submit|{COLUMNS}", *jobs]) + "\n"
