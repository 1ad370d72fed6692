from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.request import NodeLists, Request, hosts_in


class HealthRequest(Request, frozen=True):
    """Which cards are sick, since when, and whose jobs it hit.

    It covers 7 days unless --since says otherwise, and never changes a card or a node.

    \b
    gputally health --prometheus http://prometheus:9090 --since 24h
    """

    own_cards_first = True
    watchable = True

    nodelist: NodeLists = ()

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.health.report import health_report

        return health_report(data, hosts_in(self.nodelist))
