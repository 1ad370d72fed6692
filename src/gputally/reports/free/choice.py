"""What `free` was asked about."""

from msgspec import Struct

from gputally.model.catalogue import names_match
from gputally.model.fleet import FitRequest
from gputally.model.hostlist import natural_key
from gputally.model.quotas import Requester
from gputally.model.runs import Run
from gputally.reports.free.availability import Availability, Standing


class FreeFilter(Struct, frozen=True, kw_only=True):
    pools: tuple[str, ...] = ()
    nodes: frozenset[str] = frozenset()
    models: tuple[str, ...] = ()
    request: FitRequest | None = None
    requester: Requester = Requester()  # What is set here replaces the viewer's own.
    every_node: bool = False
    quotas: bool = False
    check: bool = False  # The config's telemetry is read too.

    def has_model(self, model: str | None) -> bool:
        return not self.models or any(names_match(wanted, model) for wanted in self.models)

    def has_run(self, run: Run) -> bool:
        """One that names no model may be given any."""
        return (
            (not self.pools or not set(self.pools).isdisjoint(run.pools))
            and (not self.nodes or not self.nodes.isdisjoint(run.nodes))
            and any(grant.model is None or self.has_model(grant.model) for grant in run.grants)
        )

    def standings(self, availability: Availability) -> list[Standing]:
        return [
            availability.standing(node, stock, self.pools)
            for node in sorted(availability.snapshot.nodes, key=lambda node: natural_key(node.name))
            if not self.nodes or node.name in self.nodes
            if not self.pools or not set(self.pools).isdisjoint(node.pools)
            for stock in node.stocks
            if self.has_model(stock.model)
        ]
