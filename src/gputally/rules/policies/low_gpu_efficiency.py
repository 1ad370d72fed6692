from typing import ClassVar

import polars as pl

from gputally.model.units import Percent
from gputally.rules import frame
from gputally.rules.conditions import Quantity
from gputally.rules.policies._efficiency import LowEfficiency, layouts
from gputally.rules.rule import Conditions

_MAIL, _LOG, _TABLE = layouts("GPU")
_FILL = frame.GPU_MEM_FILL_PCT.made(lambda pct: frame.rounded(pct, 1))
_SPARED = Quantity(_FILL.value, "it is left out, as it fills much of its GPU memory").called(
    "peak of GPU memory", "%"
)


class LowGpuEfficiency(LowEfficiency, frozen=True, kw_only=True):
    """Of the owners with the most GPU-hours, those whose GPUs were least busy."""

    ABOUT_IDLE_GPUS: ClassVar = True
    TITLE: ClassVar = "Low GPU Efficiencies"
    SUBJECT: ClassVar = "Jobs with Low GPU Efficiency"
    SAW: ClassVar = (
        "your jobs held <RANK> GPU-hours on <CLUSTER>, and kept the GPUs busy for <EFFICIENCY> of "
        "that time. We look for <TARGET> or more."
    )
    COST: ClassVar = "{held_hours:,.0f} GPU-hours at {efficiency_pct:.0f}% utilisation"
    CHANGE: ClassVar = (
        "A GPU usually waits for its input. Load data with more workers or from faster storage, "
        "use larger batches, and do preparation in a job without GPUs. If the work is simply "
        "small, ask for fewer or smaller GPUs."
    )
    MAIL_COLUMNS: ClassVar = _MAIL
    LOG_COLUMNS: ClassVar = _LOG
    TABLE_COLUMNS: ClassVar = _TABLE
    ASKED: ClassVar = pl.col("gpus")
    HELD: ClassVar = pl.col("gpus")
    BUSY_PCT: ClassVar = pl.col("util_pct")

    gpu_mem_eff_pct: Percent | None = None  # Jobs that fill more of their GPU memory are left out.

    def conditions(self) -> Conditions:
        measured = [frame.UTIL_PCT.known("gpu_was_measured"), self.well_measured()]
        if (most := self.gpu_mem_eff_pct) is not None:
            # Unknown and not false, so that the report counts what was left out.
            holds = pl.when(_FILL.value <= most).then(True)
            measured += [
                _FILL.known("gpu_memory_was_measured"),
                _SPARED.testing("gpu_mem_eff_pct", "<=", most, holds),
            ]
        return [self.long_enough(), frame.HAS_GPUS, *measured]

    def placeholders(self) -> dict[str, object]:
        return super().placeholders() | {"GPU-MEM-PCT": self.gpu_mem_eff_pct}


RULE = LowGpuEfficiency
