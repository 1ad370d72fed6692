"""Who may see what of each report. Every request in the registry is a route and a page."""

from msgspec import Struct
from msgspec.structs import replace

from gputally.reports.registry import REQUESTS


class View(Struct, frozen=True, kw_only=True):
    """A table that is not listed is personal: a viewer gets only their own rows of it."""

    command: str = ""
    # Tables about hardware or totals. All viewers get every row, without other people's names.
    shared: tuple[str, ...] = ()
    # Tables that are shared, except when an option makes them list owners, groups or workloads.
    regrouped: tuple[str, ...] = ()
    # Tables of mails. Only a row's `recipient` gets it, and no group lead.
    addressed: tuple[str, ...] = ()
    # In a report about one workload: tables about other people's, which are then unnamed.
    of_others: tuple[str, ...] = ()
    # Options that pick people. Totals are then no longer everybody's, and may be withheld.
    picking: tuple[str, ...] = ()
    # Its rows are so few that a sum over them may be one other team's own figure.
    few_rows: bool = False
    admin_only: bool = False
    heeds_exemptions: bool = False  # It is made anew as soon as one is given or ended.

    @property
    def name(self) -> str:
        return self.command.replace(" ", "-")


_BY_COMMAND = {
    "overview": View(shared=("groups", "memory", "ledger", "costs", "series", "sick", "health")),
    "ledger": View(
        shared=("demand", "demand_by_hour", "demand_trend"),
        regrouped=("ledger", "costs", "series", "changes"),
        picking=("group", "owner"),
    ),
    # It is made for each viewer, from the lines of the groups that they lead.
    "statement": View(shared=("totals", "lines", "changes", "period", "focus")),
    "free": View(
        shared=("overview", "partitions", "nodes", "fits", "blockers", "starts", "sooner")
    ),
    "job": View(of_others=("ahead", "quotas")),
    "waits": View(shared=("causes", "trend", "by_hour", "accuracy"), regrouped=("waits",)),
    "workloads": View(shared=("activities",), picking=("group", "owner")),
    "inference": View(picking=("group", "owner"), few_rows=True),
    "budgets": View(few_rows=True),
    "nodes": View(shared=("groups", "nodes", "memory", "slices")),
    "gpus": View(shared=("cards", "instances", "unseen")),
    "card": View(shared=("card", "panels", "slices", "faults", "marks", "slowdowns", "neighbours")),
    "health": View(shared=("findings", "checks", "cards", "commands", "repaired")),
    "reliability": View(shared=("nodes", "sizes", "failures")),
    "alerts": View(shared=("reasons", "changes"), heeds_exemptions=True),
    "why": View(heeds_exemptions=True),
    "audit": View(addressed=("mails",), picking=("owner", "id"), heeds_exemptions=True),
    "rightsize": View(shared=("options", "reasons", "spare_nodes"), picking=("owner", "group")),
    "mig-plan": View(shared=("plan", "effect", "layouts", "changes")),
    "whatif": View(shared=("scenarios", "changes", "curve"), heeds_exemptions=True),
    "backtest": View(admin_only=True, heeds_exemptions=True),
    "impact": View(shared=("rules",)),
    "store status": View(admin_only=True),
    "doctor": View(admin_only=True),
}
_VIEWS = (replace(_BY_COMMAND.get(command, View()), command=command) for command in REQUESTS)
VIEWS = {view.name: view for view in _VIEWS}
