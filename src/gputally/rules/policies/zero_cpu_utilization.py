from typing import ClassVar

import polars as pl

from gputally.model.units import Hours
from gputally.rules import columns, frame
from gputally.rules.frame import of_owner
from gputally.rules.rule import Conditions, Rule

_SMALL_CPUS = 4
_NODES = (columns.NODES, columns.number("Nodes-Unused", "idle_nodes"))
_FIGURES = (*_NODES, columns.fixed("CPU-Util-Unused", "0%"), columns.CORES, columns.HOURS)


class ZeroCpuUtilization(Rule, frozen=True, kw_only=True):
    """Jobs that used no CPU time at all on one or more of their nodes."""

    TITLE: ClassVar = "Jobs with Zero CPU Utilization"
    SUBJECT: ClassVar = TITLE
    SAW: ClassVar = "<NUM-JOBS> of your jobs on <CLUSTER> ran nothing on some of their nodes:"
    COST: ClassVar = "{idle_cpu_hours:,.0f} CPU-hours on nodes that did nothing"
    CHANGE: ClassVar = (
        "A program reaches a second node only if it is written for that (with MPI, say) and is "
        "started by srun or mpirun. Otherwise ask for one node."
    )
    RANK_BY: ClassVar = "idle_cpu_hours"
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, columns.CLUSTER, *_FIGURES)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_NODES, columns.HOURS)
    TABLE_COLUMNS: ClassVar = (columns.JOB_ID, columns.USER, columns.PARTITION, *_FIGURES)
    TABLE_ORDER: ClassVar = ("owner", "id")

    cpu_hours_threshold: Hours = 0  # An owner needs at least this many CPU-hours on idle nodes.

    def conditions(self) -> Conditions:
        return [self.long_enough(), frame.IDLE_NODES.above("idle_nodes", 0)]

    def values(self) -> dict[str, pl.Expr]:
        return {"idle_nodes": frame.IDLE_NODES.value}

    def owner_values(self) -> dict[str, pl.Expr]:
        cpus, nodes = pl.col("cpus"), pl.col("node_count")
        return {
            "idle_cpu_hours": frame.hours_of(cpus / nodes * pl.col("idle_nodes")),
            "one_small_job": (pl.len() == 1) & ((nodes == 1) & (cpus < _SMALL_CPUS)).all(),
        }

    def owner_conditions(self) -> Conditions:
        return [
            of_owner("idle_cpu_hours").at_least("cpu_hours_threshold", self.cpu_hours_threshold)
        ]

    def notice_conditions(self) -> Conditions:
        small = of_owner("one_small_job").called("work being one small job")
        return [
            *self.owner_conditions(),
            small.testing("only_one_small_job", "is", False, ~small.value),
        ]


RULE = ZeroCpuUtilization
