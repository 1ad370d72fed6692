from typing import Annotated

from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.model.progress import Progress, silent
from gputally.model.report import Report
from gputally.reports.request import Names, Option, Request, names_in


class StatementRequest(Request, frozen=True):
    """What each group owes for a month, by owner, model and rate.

    \b
    gputally statement --month 2026-11 --group physics -o html > physics.html
    """

    month: Annotated[str | None, Option("Or this-month; last-month by default.", "YYYY-MM")] = None
    group: Annotated[Names, Option("Only this account's or namespace's.", "NAME")] = ()

    @property
    def is_about_asker(self) -> bool:
        return True

    def open_dataset(self, config: Config, progress: Progress = silent) -> Dataset:
        from gputally.dataset.statements import open_for_statements

        return open_for_statements(config, progress)

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.statement.report import statement_report

        return statement_report(data, self.month, names_in(self.group))
