"""The quantities that rules judge, as expressions over the table of runs."""

import polars as pl

from gputally.model.purpose import Purpose
from gputally.model.units import SECONDS_PER_HOUR, SECONDS_PER_MINUTE
from gputally.rules.conditions import Quantity


def rounded(value: pl.Expr, decimals: int = 0) -> pl.Expr:
    return value.round(decimals, mode="half_to_even")


def hours_of(amount: pl.Expr) -> pl.Expr:
    """Summed in seconds, which are exact, so that a sum equal to a threshold meets it."""
    return (amount * pl.col("seconds")).sum().round(6) / SECONDS_PER_HOUR


def median(values: pl.Expr) -> pl.Expr:
    """Halfway between the middle two, to the last bit, which can decide how it is rounded."""
    return (values.quantile(0.5, "lower") + values.quantile(0.5, "higher")) / 2


def _util(figure: str) -> Quantity:
    """A figure counts only if it is of all the run's GPUs, and of nobody else's work."""
    own = pl.when(pl.col("util_devices") == pl.col("devices"), ~pl.col("whole_card"))
    return Quantity(own.then(figure), "utilisation was not measured on each of its GPUs")


def _memory(figure: str | pl.Expr) -> Quantity:
    own = pl.when(pl.col("mem_devices") == pl.col("devices"), ~SHARED_CARD)
    return Quantity(own.then(figure), "memory was not measured on each of its GPUs")


IS_POD = pl.col("container").is_not_null()
SERVES = pl.col("purpose").eq_missing(Purpose.SERVING.value)
SHARED_CARD = pl.col("whole_card") | pl.col("mem_whole_card")
HOURS = pl.col("seconds") / SECONDS_PER_HOUR
GPU_HOURS = pl.col("gpus") * pl.col("seconds") / SECONDS_PER_HOUR

ID = Quantity(pl.col("id"), "its id is not known").called("id")
CLUSTER = Quantity(pl.col("cluster"), "its cluster is not known (name it with --cluster)").called(
    "cluster"
)
POOL = Quantity(pl.col("pool"), "its pool is not known").called("pool")
QOS = Quantity(pl.col("qos"), "its QOS is not known").called("QOS or priority class")
OWNER = Quantity(pl.col("owner"), "its owner is not known").called("owner")
GROUP = Quantity(pl.col("group"), "its group is not known").called("group")
LABELS = Quantity(pl.col("labels").str.strip_chars(","), "its labels are not known").called(
    "list of labels"
)
NODES = Quantity(pl.col("nodes"), "its nodes are not known").called("list of nodes")
NODE_COUNT = Quantity(pl.col("node_count"), "the number of its nodes is not known").called(
    "number of nodes"
)
STATE = Quantity(
    pl.col("state"), "it is still running, and the rule judges only ended jobs"
).called("state")
PURPOSE = Quantity(pl.col("purpose"), "its name is not known").called("kind of work")
ELAPSED_MINUTES = Quantity(
    pl.col("elapsed_seconds") / SECONDS_PER_MINUTE, "its run time is not known", "minutes"
).called("run time", "minutes")
MINUTES = Quantity(
    pl.when(IS_POD).then("elapsed_seconds").otherwise("seconds") / SECONDS_PER_MINUTE,
    ELAPSED_MINUTES.if_unknown,
    "minutes",
).called("run time", "minutes")
GPUS = Quantity(pl.col("gpus"), "the number of its GPUs is not recorded").called("number of GPUs")
CPUS = Quantity(pl.col("cpus"), "the number of its CPUs is not known").called("number of CPUs")
CPUS_PER_GPU = Quantity(pl.col("cpus") / pl.col("gpus"), "its CPUs per GPU are not known").called(
    "number of CPUs per GPU"
)

UTIL_PCT = _util("util_pct").called("GPU utilisation", "%")
UTIL_LOW_PCT = _util("util_low_pct").called("idlest GPU's utilisation", "%")
# Idle as in model/idle.py. All of a run's GPUs are idle if its busiest is at or under a threshold.
UTIL_HIGH_PCT = _util("util_high_pct").called("busiest GPU's utilisation", "%")
IDLE_GPUS = _util("idle_devices").called("number of wholly idle GPUs")
COVERAGE_PCT = Quantity(100 * pl.col("coverage"), "too little of its run was measured").called(
    "measured time", "%"
)
GPU_MEM_GIB = _memory("mem_peak_gib").called("peak of GPU memory", "GiB")
GPU_MEM_FILL_PCT = _memory("mem_fill_pct").called("peak of GPU memory", "%")
GPU_MEM_HELD_GIB = _memory(pl.coalesce("mem_mean_gib", "mem_peak_gib")).called(
    "GPU memory in use", "GiB"
)  # A summary has no mean.

CPU_PCT = Quantity(pl.col("cpu_pct"), "its CPU use was not measured").called("CPU use", "%")
# A pod may use more CPUs than it asked for. A job cannot, so there that is a wrong reading.
SOUND_CPU_PCT = Quantity(
    pl.when(IS_POD | (pl.col("cpu_pct") <= 100)).then("cpu_pct"),
    "its CPU use was not measured, or reads above its allocation",
).called("CPU use", "%")
IDLE_NODES = Quantity(
    pl.col("idle_hosts"), "its CPU use was not measured on each of its nodes"
).called("number of idle nodes")
HOST_MEM_GIB = Quantity(
    pl.when(~(pl.col("host_mem_peak_gib") > pl.col("host_mem_total_gib")).fill_null(False)).then(
        "host_mem_peak_gib"
    ),
    "its host memory was not measured, or reads above its allocation",
).called("peak of host memory", "GiB")
HOST_MEM_TOTAL_GIB = Quantity(
    pl.col("host_mem_total_gib"), "its host memory was not measured"
).called("allocated host memory", "GiB")

# Job Defense Shield rounds these before it compares them. So do we, to find the same jobs.
CPU_TENTHS_PCT = SOUND_CPU_PCT.made(lambda pct: rounded(pct, 1))
MEM_USED = HOST_MEM_GIB.made(rounded)
MEM_ALLOCATED = HOST_MEM_TOTAL_GIB.made(rounded)
MEM_RATIO = MEM_USED.made(
    lambda used: pl.when(MEM_ALLOCATED.value > 0).then(used / MEM_ALLOCATED.value)
).called("used part of its host memory")

HAS_GPUS = GPUS.above("has_gpus", 0)
NOT_OUT_OF_MEMORY = STATE.testing(
    "not_out_of_memory", "is not", "out of memory", ~pl.col("out_of_memory")
)


_OWNERS_NOUNS = {
    "rank": "rank",
    "gpu_hours": "sum of GPU-hours",
    "idle_gpu_hours": "sum of idle GPU-hours",
    "efficiency_pct": "efficiency",
    "proportion_pct": "share of all the hours",
    "failed_share_pct": "share of failed jobs",
    **{
        f"{each}_ratio": f"{each} used part of what was asked for"
        for each in ("overall", "mean", "median")
    },
}


def of_owner(column: str) -> Quantity:
    """A column of the owners' frame: see Rule.owner_values."""
    return Quantity(pl.col(column), "none of its owner's jobs could be counted").called(
        _OWNERS_NOUNS.get(column, f"sum of {column.replace('_', ' ')}"),
        "%" * column.endswith("_pct"),
    )
