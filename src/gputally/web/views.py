"""The reports that the server gives. One line here makes a command an API route and a page."""

from msgspec import Struct


class View(Struct, frozen=True):
    """What is not listed is closed: other options are refused, and other tables are personal."""

    command: str
    # The long options, and the arguments in lower case, that a request may set. None may name a
    # file, a URL or a store, or make the command send, write or cancel anything.
    options: tuple[str, ...] = ()
    # Tables about hardware or totals. All viewers get every row, without other people's names.
    shared: tuple[str, ...] = ()
    # Tables that are shared, except when an option makes them list owners, groups or workloads.
    regrouped: tuple[str, ...] = ()
    # Options that pick people. Totals are then no longer everybody's, and may be withheld.
    picking: tuple[str, ...] = ()
    menu: str | None = None  # Its entry in the menu, where it has no page of its own in sitemap.py.
    admin_only: bool = False
    live: bool = False  # As the command declares it: a store never stands in for the systems.

    @property
    def name(self) -> str:
        return self.command.replace(" ", "-")


_VIEWS = (
    View("overview", shared=("groups", "memory", "ledger", "costs", "series", "sick", "health")),
    View(
        "ledger",
        ("by", "every"),
        shared=("demand", "demand_by_hour", "demand_trend"),
        regrouped=("ledger", "costs", "series"),
    ),
    View(
        "free",
        ("partition", "nodelist", "model", "fit", "all"),
        shared=("overview", "partitions", "nodes", "fits"),
    ),
    View(
        "workloads",
        ("group", "owner", "pool", "model", "sharing", "containers"),
        picking=("group", "owner"),
    ),
    View("job", ("id", "no-advice")),
    View("why", ("id", "rule")),
    View("nodes", ("group", "node"), shared=("groups", "nodes", "memory", "slices")),
    View("gpus", ("nodelist", "model"), shared=("cards", "instances", "unseen")),
    View(
        "card", ("card",), shared=("card", "panels", "slices", "faults", "slowdowns", "neighbours")
    ),
    View("health", ("nodelist",), shared=("findings", "checks", "cards", "commands")),
    View("alerts", ("rule",), shared=("reasons", "changes")),
    View("audit", ("rule", "owner", "id"), picking=("owner", "id"), live=True),
    View(
        "rightsize",
        ("id", "owner", "group", "model", "util", "mem-gib", "power", "mem-util"),
        shared=("options", "reasons"),
        picking=("owner", "group"),
        menu="Right-sizing",
    ),
    View("mig-plan", shared=("plan", "effect", "layouts", "changes"), menu="MIG plan"),
    View("backtest", ("rule", "set", "every"), admin_only=True, menu="Backtest"),
    View("impact", ("rule",), shared=("rules",), menu="Impact"),
    View("store status", admin_only=True, live=True),
    View("doctor", admin_only=True, live=True),
)
VIEWS = {view.name: view for view in _VIEWS}
