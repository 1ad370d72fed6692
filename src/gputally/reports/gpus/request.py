from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.request import Names, NodeLists, Option, Request, hosts_in, names_in


class GpusRequest(Request, frozen=True):
    """What each GPU is doing now, and for whom.

    With no telemetry named, it reads this machine's own cards.

    \b
    gputally gpus --prometheus http://localhost:9090 -w a[01-04]
    gputally gpus --scrape a01:9400 --watch
    """

    own_cards_first = True
    watchable = True

    nodelist: NodeLists = ()
    model: Annotated[Names, Option("Only this model: a100, mig.", "M")] = ()

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.gpus.report import gpus_report

        return gpus_report(data, hosts_in(self.nodelist), names_in(self.model))
