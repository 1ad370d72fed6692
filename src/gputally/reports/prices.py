"""The site's prices."""

from gputally.model.prices import PriceList
from gputally.reports.site import Site


def price_list(site: Site) -> PriceList:
    settings = site.settings
    return PriceList(
        settings.prices,
        settings.price_overrides,
        settings.currency,
        list_prices=settings.list_prices,
    )
