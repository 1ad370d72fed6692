from typing import ClassVar

import polars as pl

from gputally.model.units import Percent
from gputally.rules import columns, frame
from gputally.rules.policies._efficiency import LowEfficiency, layouts
from gputally.rules.rule import Conditions

_MAIL, _LOG, _TABLE = layouts("CPU")


class LowCpuEfficiency(LowEfficiency, frozen=True, kw_only=True):
    """Of the owners with the most CPU-hours, those whose CPUs were least busy."""

    TITLE: ClassVar = "Low CPU Efficiencies"
    SUBJECT: ClassVar = "Jobs with Low CPU Efficiency"
    SAW: ClassVar = (
        "your jobs held <RANK> CPU-hours on <CLUSTER>, and kept the CPUs busy for <EFFICIENCY> of "
        "that time. We look for <TARGET> or more."
    )
    COST: ClassVar = "{held_hours:,.0f} CPU-hours at {efficiency_pct:.0f}% efficiency"
    CHANGE: ClassVar = (
        "Time one typical job on half as many CPUs. If it is not much slower, ask for that many "
        "from now on. If the CPUs wait for files, use faster storage."
    )
    MAIL_COLUMNS: ClassVar = (*_MAIL, columns.column("AvgCores", "mean_cpus", columns.trimmed))
    LOG_COLUMNS: ClassVar = _LOG
    TABLE_COLUMNS: ClassVar = _TABLE
    ASKED: ClassVar = pl.col("cpus")
    HELD: ClassVar = pl.col("host_cpus")
    BUSY_PCT: ClassVar = pl.col("cpu_pct")

    eff_target_pct: Percent = 90

    def conditions(self) -> Conditions:
        return [self.long_enough(), frame.SOUND_CPU_PCT.known("cpu_was_measured")]


RULE = LowCpuEfficiency
