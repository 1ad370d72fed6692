from typing import Annotated, ClassVar

import polars as pl
from msgspec import Meta

from gputally.model.runs import Phase
from gputally.model.units import SECONDS_PER_DAY
from gputally.rules import columns, frame
from gputally.rules.conditions import Quantity
from gputally.rules.rule import Conditions, Rule

_DAYS = Quantity(
    (pl.col("idle_seconds") / SECONDS_PER_DAY).round(6),
    "its server's metrics do not cover all of its replicas up to now",
    "days",
).called("time without a request", "days")
_RAN_ON = (pl.col("age_seconds") < pl.col("elapsed_seconds")).fill_null(False)
_FIGURES = (columns.GPUS, columns.number("Days", "days_without_request", columns.trimmed))


class UnusedModelServer(Rule, frozen=True, kw_only=True):
    """Running [model servers](model-servers.md) of which no replica has had a request for days.

    Only the time that the server's own metrics cover counts.
    """

    TITLE: ClassVar = "Model Servers without Requests"
    SUBJECT: ClassVar = "Your model server has had no request for days"
    SAW: ClassVar = "these replicas on <CLUSTER> held GPUs while their server had no request:"
    CHANGE: ClassVar = (
        "Scale the server to zero, or delete it. `gputally rightsize ID` gives the patch."
    )
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_FIGURES)
    LOG_COLUMNS: ClassVar = (columns.JOB_ID, columns.PARTITION, *_FIGURES)

    idle_days: Annotated[float, Meta(gt=0, le=365)] = 2  # How long it must have had none.
    include_running_jobs: bool | None = True

    def pause_seconds(self) -> float:
        return self.idle_days * SECONDS_PER_DAY

    def conditions(self) -> Conditions:
        running = (pl.col("phase") == Phase.HOLDING.value) | _RAN_ON
        server = Quantity(pl.col("server"), "")
        return [
            frame.STATE.testing("is_running", "is", "running at the window's end", running),
            self.long_enough() if self.min_run_time else None,
            server.testing("is_a_server", "has", "a server's metrics", server.value.is_not_null()),
            _DAYS.at_least("idle_days", self.idle_days),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {"server": pl.col("server"), "days_without_request": _DAYS.value}


RULE = UnusedModelServer
