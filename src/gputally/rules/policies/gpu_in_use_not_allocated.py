from typing import ClassVar

import polars as pl

from gputally.model.units import Minutes, Percent
from gputally.rules import columns
from gputally.rules.columns import column
from gputally.rules.conditions import Quantity
from gputally.rules.rule import Conditions, Judged, Rule

_UTIL = Quantity(pl.col("card_util_pct"), "its utilisation was not measured").called(
    "utilisation", "%"
)
_VACANT = Quantity(pl.col("vacant_minutes"), "the node's past jobs could not be read").called(
    "time without a holder", "minutes"
)
_COLUMNS = (
    *(column("GPU", "id"), column("Model", "name"), columns.GPU_UTIL),
    column("GPU-Mem", "mem_peak_gib", round, " GB"),
)


class GpuInUseNotAllocated(Rule, frozen=True, kw_only=True):
    """GPUs that are computing or hold memory now, though the scheduler gave them to nobody.

    It needs telemetry. Nobody owns such a finding, so it goes to `admin_emails`.
    """

    JUDGES: ClassVar = Judged.CARDS
    TITLE: ClassVar = "GPUs in Use but Not Allocated"
    SUBJECT: ClassVar = TITLE
    SAW: ClassVar = "These GPUs on <CLUSTER> are in use, but no job or pod was given them:"
    COST: ClassVar = "{jobs} of the GPUs that count as free would be shared with their next holder"
    CHANGE: ClassVar = (
        "Find the process with `gputally gpus` on the node. On Slurm, ConstrainDevices=yes and "
        "pam_slurm_adopt keep strays out. On Kubernetes, look for a pod that is privileged or sets "
        "NVIDIA_VISIBLE_DEVICES without asking for a GPU."
    )
    MAIL_COLUMNS: ClassVar = _COLUMNS
    LOG_COLUMNS: ClassVar = _COLUMNS
    NEWS_COLUMN: ClassVar = "GPU"
    TABLE_COLUMNS: ClassVar = _COLUMNS
    TABLE_ORDER: ClassVar = ("row",)

    min_util: Percent = 0  # The least utilisation. At 0, holding memory is enough.
    grace_minutes: Minutes = 5  # Readings lag, so a node is left alone this long after a job ends.

    def conditions(self) -> Conditions:
        return [
            _UTIL.at_least("min_util", self.min_util) if self.min_util else None,
            _VACANT.at_least("grace_minutes", self.grace_minutes) if self.grace_minutes else None,
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {"util_pct": _UTIL.value, "mem_peak_gib": pl.col("card_mem_gib")}


RULE = GpuInUseNotAllocated
