from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.model.window import local_time
from gputally.reports.request import ARGUMENT, Names, Option, Request


class BacktestRequest(Request, frozen=True):
    """What a rule would have done over the window. It sends and writes nothing.

    Each pass sees only what was known at the time. RULE need not be enabled, or in the config.

    \b
    gputally backtest cancel-zero-gpu-jobs --set cancel_minutes=30,60,120
    gputally backtest gpu-model-too-powerful --set gpu_util_threshold=10,20 --since 30d
    """

    rule: Annotated[str, ARGUMENT]
    set: Annotated[
        Names, Option("Try these values of a setting. Several give every combination.", "KEY=V1,V2")
    ] = ()
    every: Annotated[
        str | None,
        Option(
            "Between passes: 1d by default, 1h for hung-job, or sampling_period_minutes for a rule "
            "that stops jobs.",
            "T",
        ),
    ] = None

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.alerts.workdays import is_workday
        from gputally.reports.backtest.report import backtest_report

        def on_workday(now: float) -> bool:
            return is_workday(data.settings, local_time(now).date())

        return backtest_report(data, self.rule, self.set, self.every, on_workday)
