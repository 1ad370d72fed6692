from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.request import Option, Request


class CardRequest(Request, frozen=True):
    """One card over time: load, memory, power, clocks, heat, slices and faults.

    CARD is NODE/INDEX or the card's UUID.

    \b
    gputally card a01/3 --prometheus http://localhost:9090 --since 6h
    """

    own_cards_first = True
    watchable = True

    card: Annotated[str, Option(positional=True, alias="name")]

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.card.report import card_report

        return card_report(data, self.card)
