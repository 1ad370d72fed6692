"""What each run held, by model, and on which nodes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gputally.model.allocations import Allocation
from gputally.model.capacity import CapacityInterval, NodeCapacity
from gputally.model.card_parts import sole_model
from gputally.model.catalogue import mig_profile
from gputally.model.ledger import Key
from gputally.model.line_details import qos_of
from gputally.model.readings import Device, DeviceKind
from gputally.model.runs import Grant, Run, Sharing

Place = tuple[str, str | None]  # A node, and a model that it has.


class Part(Struct, gc=False):
    """The cards of one model in one run."""

    number: int
    allocation: Allocation
    key: Key
    cards: float
    grants: list[Grant]
    places: list[tuple[Place, float]]  # With its cards there.
    pools: tuple[str, ...]  # Through which others could have had those cards.


def _nodes_of(part: Part) -> set[str]:
    nodes = part.allocation.run.nodes
    return {node for each in part.grants for node in ((each.node,) if each.node else nodes)}


class NodeModels:
    """Every model that each node had in the window, and its latest pools."""

    def __init__(self, cluster: str | None, capacity: Iterable[CapacityInterval]) -> None:
        self.cluster = cluster
        self.supplies: dict[str, NodeCapacity] = {}
        self.models: defaultdict[str, dict[str | None, float]] = defaultdict(dict)
        for interval in sorted(capacity, key=lambda each: each.start):
            self.supplies[interval.node] = interval.supply
            self.models[interval.node] |= {each.model: each.total for each in interval.supply.cards}
        self._seen: defaultdict[str, set[tuple[str | None, str | None]]] = defaultdict(set)

    def see(self, node: str | None, device: Device) -> None:
        if node and device.hardware is DeviceKind.GPU and (device.model or device.instance):
            self._seen[node].add((device.model, device.instance))

    def unseen(self, parts: Iterable[Part]) -> set[str]:
        """The nodes that have GPUs of no type, and none that was seen."""
        nodes = {node for node, models in self.models.items() if None in models}
        nodes.update(node for part in parts if not part.key.model for node in _nodes_of(part))
        return nodes - self._seen.keys()

    def named(self, model: str | None, *nodes: str) -> str | None:
        """The scheduler's name or, where it has none, the one that was seen on all those nodes."""
        if model or not all(node in self._seen for node in nodes):
            return model
        return sole_model(each for node in nodes for each in self._seen[node])

    def key_of(self, part: Part) -> Key:
        """Ask once the readings are in."""
        if part.key.model:
            return part.key
        return replace(part.key, model=self.named(None, *_nodes_of(part)))

    def unheld_key(self, node: str, supply: NodeCapacity, model: str | None) -> Key:
        """A node in several partitions counts once, under the first."""
        pool = supply.pools[0] if supply.pools else None
        return Key(cluster=self.cluster, pool=pool, model=self.named(model, node), spot=supply.spot)

    def parts(self, allocations: Iterable[Allocation]) -> list[Part]:
        parts: list[Part] = []
        for allocation in allocations:
            run = allocation.run
            own: dict[str | None, Part] = {}
            for grant in run.grants:
                if not grant.cards:
                    continue
                places = self._places(grant, run)
                models = {model for (_, model), _ in places}
                model = grant.model or (models.pop() if len(models) == 1 else None)
                if model not in own:
                    own[model] = self._part(len(parts), allocation, model, places)
                    parts.append(own[model])
                own[model].cards += grant.cards
                own[model].grants.append(grant)
                own[model].places += places
        return parts

    def _part(
        self,
        number: int,
        allocation: Allocation,
        model: str | None,
        places: Sequence[tuple[Place, float]],
    ) -> Part:
        run = allocation.run
        supply = self.supplies[places[0][0][0]] if places else NodeCapacity(cards=())
        pools = supply.pools or run.pools
        key = Key(
            cluster=self.cluster,
            pool=next(iter(run.pools or pools), None),
            model=model,
            spot=supply.spot,
            group=run.group,
            owner=run.owner,
            owner_keys=run.labelling.owner_keys if run.labelling else None,
            stretch=len(run.earlier),
            qos=qos_of(run),
            has_qos=True,
            shared=any(grant.sharing is not Sharing.NONE for grant in run.grants),
        )
        return Part(number, allocation, key, 0.0, [], [], pools)

    def _places(self, grant: Grant, run: Run) -> list[tuple[Place, float]]:
        """Accounting keeps only a job's total, which is spread by the size of its nodes."""
        sizes = {
            (node, model): total
            for node in ((grant.node,) if grant.node else run.nodes)
            for model, total in self.models.get(node, {}).items()
            if grant.model in (None, model) or model is None
        }
        if grant.model is None and len(sizes) > 1:
            named = {each.model for each in run.grants}
            likely = {
                place: total
                for place, total in sizes.items()
                if not (place[1] and place[1] in named) and not mig_profile(place[1])
            }
            sizes = likely or sizes
        whole = sum(sizes.values())
        return [(place, (grant.cards or 0) * total / whole) for place, total in sizes.items()]
