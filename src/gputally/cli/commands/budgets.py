from typing import Annotated

from gputally.cli.frame import command_for
from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.budgets.request import BudgetsRequest
from gputally.reports.request import Option, names_in


# It is declared here, where neither the Python functions nor the server can reach it.
class SendBudgetsRequest(BudgetsRequest, frozen=True):
    """What each budget has spent, its forecast, and the day it runs out.

    \b
    gputally budgets
    gputally budgets --until 2026-12-01    # as they stood then
    gputally budgets --send
    """

    send: Annotated[bool, Option("Send the notices that are due, each once.")] = False

    @property
    def is_dry_run(self) -> bool:
        return not self.send

    def answer(self, data: Dataset) -> Report:
        if self.is_dry_run:
            return super().answer(data)
        from gputally.actions.budget_notices import check_budget_notices, send_budget_notices
        from gputally.reports.budgets.report import budgets_report
        from gputally.reports.budgets.standing import standings

        check_budget_notices(data)
        found = standings(data, names_in(self.name))
        notices = send_budget_notices(data, found)
        report = budgets_report(data, found)
        report.tables.append(notices)
        return report


command = command_for("budgets", SendBudgetsRequest)
