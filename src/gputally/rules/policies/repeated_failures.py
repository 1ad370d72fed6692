from collections.abc import Sequence
from typing import ClassVar

import polars as pl

from gputally.model.purpose import GENERIC_NAMES, Purpose
from gputally.model.runs import Phase
from gputally.model.units import Hours, Percent
from gputally.rules import columns, frame
from gputally.rules.columns import Finding, column
from gputally.rules.conditions import Quantity
from gputally.rules.frame import of_owner
from gputally.rules.policies._gpu_hours import EnoughGpuHours
from gputally.rules.rule import Conditions, Count

_SHELLS = ["bash", "sh", "zsh", "tcsh"]  # A shell ends with the status of its last command.
_NAME, _STATE = pl.col("name"), pl.col("state")
_ENDED = pl.col("phase") == Phase.ENDED.value
# An array's tasks fail together, before their owner can have seen the first.
_SUBMISSION = pl.col("id").str.replace(r"^(\d+)[_+].*", "$1")
_NEW_JOB = _SUBMISSION.is_first_distinct().over("cluster") & ~_NAME.is_in(sorted(GENERIC_NAMES))
# So do the pods of a workload that run side by side.
_WORKLOAD = ("cluster", "owner", "group", "name")
_EARLIER_END = pl.col("ended_at").cum_max().shift().over(_WORKLOAD, order_by="started_at")
_NEW_POD = (pl.col("started_at") >= _EARLIER_END).fill_null(True)
_FIGURES = (column("Name", "name"), column("State", "state"), columns.GPUS, columns.HOURS)


class RepeatedFailures(EnoughGpuHours, frozen=True, kw_only=True):
    """Owners who lose much of their GPU time to a job that fails again and again.

    It needs no readings. A job counts as the same while its name is, unless a tool gave that name,
    such as `wrap`. An array counts once, and so do a workload's pods that ran side by side.
    Interactive jobs and servers are left out. A job that saves checkpoints may have kept some of
    its work, which is why `TIMEOUT` counts only if it is added to `states`.
    """

    TITLE: ClassVar = "Jobs That Fail Again and Again"
    SUBJECT: ClassVar = "Your GPU jobs keep failing"
    SAW: ClassVar = (
        "<NUM-JOBS> of your jobs on <CLUSTER> failed, one of them <REPEATS> times under the same "
        "name. They took <SHARE>% of the GPU-hours of your jobs that have ended:"
    )
    COST: ClassVar = "{gpu_hours:,.1f} GPU-hours in jobs that failed"
    CHANGE: ClassVar = (
        "Find the cause in the last job's output before you submit it again, and try the fix on a "
        "short run. Save checkpoints, so that a failure loses only the last few minutes."
    )
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_FIGURES)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_FIGURES[1:])

    states: tuple[str, ...] = ("FAILED", "OUT_OF_MEMORY")  # The endings that count, in any case.
    min_repeats: Count = 3  # An owner needs this many failures under one name.
    failed_share_pct: Percent = 25  # And this share of the GPU-hours of their ended jobs.
    gpu_hours_threshold: Hours = 24

    def conditions(self) -> Conditions:
        states = [each.upper() for each in self.states]
        failed = _STATE.str.to_uppercase().is_in(states)
        batch = (pl.col("purpose") == Purpose.BATCH.value) & ~_NAME.is_in(_SHELLS)
        return [
            frame.STATE.testing("ended", "is", "ended", _ENDED),
            self.long_enough(),
            frame.HAS_GPUS,
            Quantity(_STATE, "how it ended is not known")
            .called("outcome")
            .testing("states", "in", states, failed),
            frame.PURPOSE.testing("batch", "is", "batch, and not a shell", batch),
        ]

    def values(self) -> dict[str, pl.Expr]:
        attempt = pl.when(frame.IS_POD).then(_NEW_POD).otherwise(_NEW_JOB)
        return {"name": _NAME, "state": _STATE, "_new_attempt": attempt}

    def owner_values(self) -> dict[str, pl.Expr]:
        return {"repeats": _NAME.filter("_new_attempt").unique_counts().max().fill_null(0)}

    def among_others(self, owners: pl.DataFrame, started: pl.LazyFrame) -> pl.DataFrame:
        ended = started.filter(_ENDED).group_by("owner")
        hours = ended.agg(ended_hours=frame.hours_of(pl.col("gpus"))).collect()
        share = (100 * pl.col("gpu_hours") / pl.col("ended_hours")).fill_nan(None).round(6)
        return owners.join(hours, on="owner", how="left").with_columns(failed_share_pct=share)

    def owner_conditions(self) -> Conditions:
        return [
            of_owner("repeats").at_least("min_repeats", self.min_repeats),
            of_owner("failed_share_pct").at_least("failed_share_pct", self.failed_share_pct),
            *super().owner_conditions(),
        ]

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        return {"REPEATS": totals["repeats"], "SHARE": round(totals["failed_share_pct"])}


RULE = RepeatedFailures
