from typing import Annotated

from gputally.cli.frame import command_for
from gputally.dataset.base import Dataset
from gputally.model.errors import UsageError
from gputally.model.report import Report
from gputally.reports.request import Option, names_in
from gputally.reports.statement.request import StatementRequest


# It is declared here, where neither the Python functions nor a GET can reach it.
class BillRequest(StatementRequest, frozen=True):
    """What each group owes for a month, by owner, model and rate.

    \b
    gputally statement --month 2026-11 --group physics -o html > physics.html
    gputally statement --month 2026-11 --close --send
    """

    close: Annotated[bool, Option("Freeze it in the store, for good.")] = False
    force: Annotated[bool, Option("Close it despite gaps, list prices or no prices.")] = False
    send: Annotated[bool, Option("Mail a closed month to each group's contacts, once.")] = False

    @property
    def is_dry_run(self) -> bool:
        return not (self.close or self.send)

    def answer(self, data: Dataset) -> Report:
        if self.force and not self.close:
            raise UsageError("--force only goes with --close. Add that, or leave it out.")
        if self.is_dry_run:
            return super().answer(data)
        from gputally.actions.billing import bill

        month, groups = self.month, names_in(self.group)
        return bill(data, month, groups, close=self.close, send=self.send, force=self.force)


command = command_for("statement", BillRequest)
