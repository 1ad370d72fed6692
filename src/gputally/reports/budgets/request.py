from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.request import Names, Option, Request, names_in


class BudgetsRequest(Request, frozen=True):
    """What each budget has spent, its forecast, and the day it runs out.

    \b
    gputally budgets
    gputally budgets --until 2026-12-01    # as they stood then
    """

    prefers_store = True

    name: Annotated[Names, Option("Only this budget.", "NAME")] = ()

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.budgets.report import budgets_report
        from gputally.reports.budgets.standing import standings

        return budgets_report(data, standings(data, names_in(self.name)))
