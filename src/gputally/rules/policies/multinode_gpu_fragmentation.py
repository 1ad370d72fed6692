from typing import ClassVar

import polars as pl

from gputally.rules import columns, frame
from gputally.rules.columns import column
from gputally.rules.rule import Conditions, Positive, Rule

_SPREAD = (columns.NODES, column("GPUs-per-Node", "gpus_per_node", columns.trimmed), columns.HOURS)
_EFFICIENCY = column("GPU-Eff", "util_rounded_pct", round, "%")


class MultinodeGpuFragmentation(Rule, frozen=True, kw_only=True):
    """Jobs that spread their GPUs over more nodes than it takes to hold them."""

    JOBS_ONLY: ClassVar = True
    TITLE: ClassVar = "Multinode GPU Jobs with Fragmentation"
    SUBJECT: ClassVar = TITLE
    SAW: ClassVar = (
        "<NUM-JOBS> of your jobs on <CLUSTER> spread their GPUs over more nodes than they needed. "
        "A node has <GPUS-PER-NODE> GPUs."
    )
    COST: ClassVar = "{gpu_hours:,.1f} GPU-hours scattered over nodes that larger jobs need whole"
    CHANGE: ClassVar = (
        "Fill one node before you take the next: lower --nodes and raise --gpus-per-node. GPUs in "
        "one node also exchange data faster than they do over the network."
    )
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, columns.USER, columns.GPUS, *_SPREAD, _EFFICIENCY)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_SPREAD)
    TABLE_COLUMNS: ClassVar = MAIL_COLUMNS
    TABLE_ORDER: ClassVar = ("row",)

    gpus_per_node: Positive  # How many GPUs a node has.

    def conditions(self) -> Conditions:
        needed = (pl.col("gpus") / self.gpus_per_node).ceil()
        spare = frame.NODE_COUNT.made(lambda nodes: nodes - needed).called(
            "number of needless nodes"
        )
        return [
            self.long_enough(),
            frame.HAS_GPUS,
            spare.above("nodes_beyond_need", 0),
            frame.UTIL_PCT.known("gpu_was_measured"),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {"gpus_per_node": pl.col("gpus") / pl.col("node_count")}

    def placeholders(self) -> dict[str, object]:
        return {"GPUS-PER-NODE": self.gpus_per_node}


RULE = MultinodeGpuFragmentation
