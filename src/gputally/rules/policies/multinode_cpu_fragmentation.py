from collections.abc import Sequence
from statistics import multimode
from typing import ClassVar

import polars as pl

from gputally.rules import columns, frame
from gputally.rules.columns import Finding, NoticeColumn, column
from gputally.rules.rule import Columns, Conditions, Count, Fraction, Positive, Rule

_NODES = frame.NODE_COUNT.value
_CPUS_EACH = frame.CPUS.made(lambda cpus: frame.rounded(cpus / _NODES, 1)).called(
    "number of CPUs per node"
)
_MEM_EACH = frame.MEM_USED.made(lambda gib: frame.rounded(gib / _NODES)).called(
    "host memory per node", "GiB"
)
_CORES = column("Cores-per-Node", "cpus_per_node", columns.trimmed)
_MEMORY = column("Mem-per-Node", "host_mem_per_node_gib", lambda gib: f"{gib:.0f} GB")


def _needed(heading: str) -> NoticeColumn:
    return NoticeColumn(
        heading, lambda job: str(round(job["nodes_needed"] or 0) or "N/A"), "", True
    )


class MultinodeCpuFragmentation(Rule, frozen=True, kw_only=True):
    """Jobs without GPUs that took a few CPUs on each of many nodes."""

    ALIASES: ClassVar = Rule.ALIASES | {"safety_frac": "safety_fraction"}
    JOBS_ONLY: ClassVar = True
    TITLE: ClassVar = "Multinode CPU Jobs with Fragmentation"
    SUBJECT: ClassVar = TITLE
    SAW: ClassVar = "<NUM-JOBS> of your jobs on <CLUSTER> took few CPUs on each of several nodes:"
    COST: ClassVar = "{node_hours:,.0f} node-hours in which those nodes could not be had whole"
    CHANGE: ClassVar = (
        "Put the same tasks on fewer nodes: lower --nodes and raise --ntasks-per-node. Tasks on "
        "one node also exchange data faster than they do over the network."
    )
    RANK_BY: ClassVar = "node_hours"
    MAIL_COLUMNS: ClassVar = (
        *(columns.JOB_ID, columns.CLUSTER, columns.NODES),
        *(_MEMORY, _CORES, columns.HOURS),
    )
    LOG_COLUMNS: ClassVar = (
        *(columns.JOB_ID, columns.PARTITION, columns.NODES),
        *(_CORES, _MEMORY, columns.HOURS, _needed("Nodes-Needed")),
    )
    TABLE_COLUMNS: ClassVar = (
        *(columns.JOB_ID, columns.USER, columns.NODES, columns.CORES),
        *(NoticeColumn("Mem-per-Node-Used", _MEMORY.text), _CORES, columns.HOURS),
        _needed("Min-Nodes"),
    )
    TABLE_ORDER: ClassVar = ("owner", "row")

    min_nodes_thres: Count = 2  # The fewest nodes.
    cores_per_node_thres: Positive | None = None  # Flag fewer CPUs a node. Or set the next four.
    cores_per_node: Positive | None = None  # How many CPUs a node has.
    cores_fraction: Fraction | None = None  # A job must take less than this share of them.
    mem_per_node: Positive | None = None  # How many GB a node has.
    safety_fraction: Fraction | None = None  # The share of that which must stay free.

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = (self.cores_per_node, self.cores_fraction, self.mem_per_node, self.safety_fraction)
        if self.cores_per_node_thres is None and None in shape:
            raise ValueError(
                "it has no threshold. Set cores_per_node_thres, or all of cores_per_node, "
                "cores_fraction, mem_per_node and safety_fraction"
            )

    def conditions(self) -> Conditions:
        few = [_CPUS_EACH.below("cores_per_node_thres", self.cores_per_node_thres)]
        if self.cores_per_node_thres is None:
            spare = _MEM_EACH.made(lambda _: _NODES - self._nodes_needed()).called(
                "number of needless nodes"
            )
            cpus = (self.cores_fraction or 0) * (self.cores_per_node or 0)
            few = [
                _CPUS_EACH.below("cores_fraction", cpus),
                _MEM_EACH.below("safety_fraction", self._safe_gib()),
                spare.above("nodes_beyond_need", 0),
            ]
        return [
            self.long_enough(),
            frame.NODE_COUNT.at_least("min_nodes_thres", self.min_nodes_thres),
            frame.GPUS.at_most("has_no_gpus", 0),
            frame.NOT_OUT_OF_MEMORY,
            frame.IDLE_NODES.at_most("idle_nodes", 0),
            _MEM_EACH.known("memory_was_measured"),
            *few,
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {
            "cpus_per_node": _CPUS_EACH.value,
            "host_mem_per_node_gib": _MEM_EACH.value,
            "nodes_needed": pl.lit(None) if self.cores_per_node_thres else self._nodes_needed(),
        }

    def owner_values(self) -> dict[str, pl.Expr]:
        return {"node_hours": frame.hours_of(_NODES)}

    def mail_columns(self) -> Columns:
        return self.MAIL_COLUMNS + (() if self.cores_per_node_thres else (_needed("Nodes-Needed"),))

    def placeholders(self) -> dict[str, object]:
        return {"CPN": self.cores_per_node, "MPN": self.mem_per_node}

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        if self.cores_per_node_thres or not self.cores_per_node:
            return {"NUM-CORES": None, "SBATCH": None}
        nodes = round(min(multimode(job["nodes_needed"] for job in findings)))
        options = (f"--nodes={nodes}", f"--ntasks-per-node={self.cores_per_node:g}")
        return {
            "NUM-CORES": nodes * self.cores_per_node,
            "SBATCH": "\n".join(f"{' ' * self.MAIL_INDENT}#SBATCH {each}" for each in options),
        }

    def _safe_gib(self) -> float:
        return (1 - (self.safety_fraction or 0)) * (self.mem_per_node or 0)

    def _nodes_needed(self) -> pl.Expr:
        for_cpus = pl.col("cpus") / self.cores_per_node
        return pl.max_horizontal(for_cpus, _NODES * _MEM_EACH.value / self._safe_gib()).ceil()


RULE = MultinodeCpuFragmentation
