from typing import ClassVar

import polars as pl

from gputally.model.units import Percent
from gputally.rules import columns, frame
from gputally.rules.columns import column, trimmed
from gputally.rules.conditions import Quantity
from gputally.rules.policies._gpu_hours import EnoughGpuHours
from gputally.rules.rule import Conditions, Fraction

_DEVICES, _LOW = pl.col("devices"), frame.UTIL_LOW_PCT.value
_OTHERS = frame.UTIL_PCT.made(
    lambda mean: pl.when(_DEVICES > 1).then(((mean * _DEVICES - _LOW) / (_DEVICES - 1)).round(6))
).called("other GPUs' mean utilisation", "%")
_RATIO = _OTHERS.made(lambda others: pl.when(others > 0).then(_LOW / others)).called(
    "idlest GPU's use against the others'"
)
_FIGURES = (
    *(columns.GPUS, column("Least-Busy", "least_busy")),
    *(
        column("Its-Util", "util_low_pct", trimmed, "%"),
        column("Others", "util_others_pct", trimmed, "%"),
    ),
    columns.HOURS,
)


class LaggingGpu(EnoughGpuHours, frozen=True, kw_only=True):
    """Jobs on several GPUs of which one did far less than the others.

    On Kubernetes the GPUs of one container are compared. `gputally health` compares the clocks of
    the cards across a job's pods.
    """

    TITLE: ClassVar = "One GPU of a Job Lagging"
    SUBJECT: ClassVar = "One GPU of your job does much less than the others"
    SAW: ClassVar = "<NUM-JOBS> of your jobs on <CLUSTER> left one GPU far less busy than the rest:"
    COST: ClassVar = "{lost_gpu_hours:,.1f} GPU-hours of work that the lagging GPUs did not do"
    CHANGE: ClassVar = (
        "Check that every GPU gets a process and an equal share of the data or the layers, or ask "
        "for one GPU fewer. If it is always the same card, tell the operators."
    )
    RANK_BY: ClassVar = "lost_gpu_hours"
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_FIGURES)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_FIGURES)

    lag_ratio: Fraction = 0.5  # The most for the least busy GPU over the mean of the others.
    others_util_thres: Percent = 40  # The least mean utilisation of the others.

    def conditions(self) -> Conditions:
        return [
            self.long_enough(),
            frame.GPUS.above("several_gpus", 1),
            Quantity(_DEVICES, frame.GPUS.if_unknown)
            .called("number of cards")
            .above("several_cards", 1),
            _OTHERS.at_least("others_util_thres", self.others_util_thres),
            _RATIO.at_most("lag_ratio", self.lag_ratio),
            self.well_measured(),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {
            "least_busy": pl.col("least_busy"),
            "util_low_pct": _LOW,
            "util_others_pct": _OTHERS.value,
        }

    def owner_values(self) -> dict[str, pl.Expr]:
        return {"lost_gpu_hours": frame.hours_of((pl.col("util_others_pct") - _LOW) / 100)}


RULE = LaggingGpu
