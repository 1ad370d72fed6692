"""What a cluster offers at one moment. None always means unknown, never zero."""

from msgspec import Struct

from gputally.model.card_parts import part_of_card
from gputally.model.quotas import Quota, Requester
from gputally.model.runs import Run, Sharing


class Stock(Struct, kw_only=True, gc=False):
    """One kind of GPU on a node, in the units that a user asks for.

    A MIG instance or a time slice is one unit. A card that carries shards or fractions is one
    unit, allocated as soon as any part of it is.
    """

    model: str | None  # As the scheduler names it; a MIG profile is a model of its own.
    total: int
    allocated: int | None
    withdrawn: int = 0  # Part of `total` that the scheduler will not hand out: unhealthy cards.
    sharing: Sharing = Sharing.NONE
    cards_each: float | None = 1.0  # Physical cards in one unit.
    mem_gib: float | None = None  # GPU memory behind one unit.
    shares_each: int | None = None  # Shards or MPS units on one card.
    spare_shares: int | None = None  # Those left on cards that already carry some.
    most_each: int | None = None  # The most that one run may ask for, if that is limited.
    resource: str = ""  # The name to request it by.
    uuids: tuple[str, ...] = ()
    consumable: bool = True  # False: the scheduler never counts its use.
    cordoned: int = 0  # Part of `withdrawn` that an administrator took out, and is not unhealthy.

    @property
    def devices_each(self) -> float | None:
        """The cards, instances or vGPUs in one unit: less than 1 for a time slice."""
        if self.sharing is Sharing.MIG:
            return 1
        return self.cards_each and self.cards_each / (part_of_card(self.model) or 1)


class Node(Struct, kw_only=True, gc=False):
    name: str
    state: str | None = None  # The scheduler's own words, with every flag.
    pools: tuple[str, ...] = ()
    stocks: tuple[Stock, ...] = ()
    cpus: float | None = None
    cpus_left: float | None = None  # Not allocated; what the OS sees as idle plays no part.
    mem_gib: float | None = None
    mem_left_gib: float | None = None
    closed_reason: str | None = None  # Why it takes no new work from anybody.
    down: bool = False  # It is closed because it stopped answering, and not only drained.
    down_since: float | None = None
    leaving: bool = False  # It is being removed or powered down on purpose, so silence is no fault.
    joined_at: float | None = None
    reserved: bool = False  # Under a reservation now, whether or not we know which.
    kept_for: str | None = None  # The only user who may have the rest of it.
    instance_type: str | None = None
    spot: bool | None = None
    address: str | None = None  # Where its exporters can be reached, if not by its name.
    cards: float | None = None  # Physical cards, where its stocks leave part of one unused.
    gpu_mem_gib: float | None = None  # Of those cards together.
    selector: dict[str, str] = {}  # Labels that pick it and the nodes like it.
    taints: tuple[str, ...] = ()  # Those that new work must tolerate.


class Pool(Struct, kw_only=True):
    """A partition or a node group."""

    name: str
    default: bool = False
    down_reason: str | None = None  # Why it starts nobody's work.
    barred_reason: str | None = None  # Why it is closed to the viewer.
    caveat: str | None = None  # A restriction that could not be checked for the viewer.
    account: str | None = None  # What the viewer must name to be let in, if not their default.
    qos: str | None = None
    requester: Requester | None = None  # As whom the viewer would run here, if that is known.
    max_seconds: float | None = None
    default_seconds: float | None = None
    default_mem_per_cpu_gib: float | None = None
    nodes: str | None = None  # As a host list.
    gpus: dict[str | None, int] | None = None  # By model; used where the nodes are not listed.


class ReservedPart(Struct, frozen=True):
    """What a reservation keeps on one node, beyond what its own jobs hold there."""

    cpus: float
    gpus: dict[str, int] = {}  # By Stock.resource.


class Reservation(Struct, kw_only=True):
    name: str
    nodes: frozenset[str]
    starts_at: float | None
    ends_at: float | None
    active: bool
    admits_viewer: bool  # False also where that is not known.
    account: str | None = None  # The account through which it admits them.
    parts: dict[str, ReservedPart] = {}  # By node. Empty where it takes its nodes whole.


class Snapshot(Struct, kw_only=True):
    system: str  # Its key in sources/schedulers.py.
    cluster: str | None
    taken_at: float
    viewer: str | None = None  # The user for whom reservations and pools were judged.
    nodes: list[Node] = []
    gpus_listed: bool = True  # False if the input names nodes, but has no word on their GPUs.
    scaled_to_zero: bool = False  # Its nodes were listed, and none of them has a GPU.
    node_notes: list[str] = []  # What was odd in reading them. A store tells it again.
    pools: list[Pool] = []
    reservations: list[Reservation] = []
    runs: list[Run] | None = None  # Those that hold or wait; None if they could not be listed.
    runs_hidden: str | None = None  # Why other people's runs are missing, if that is known.
    quotas: list[Quota] = []


class FitRequest(Struct, frozen=True, kw_only=True):
    """What somebody wants on one node."""

    gpus: int = 1
    cpus: int | None = None
    mem_gib: float | None = None
    seconds: float | None = None


class PastedRequest(Struct, frozen=True, kw_only=True):
    """A request as it was typed. In a scheduler's own form, it may also say where to run."""

    request: FitRequest
    pools: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    unheeded: tuple[str, ...] = ()  # Its options that the answer leaves out of account.


class Placement(Struct, kw_only=True):
    """Somewhere that a request fits now."""

    request: FitRequest
    node: Node
    stock: Stock
    pool: Pool | None
    reservation: Reservation | None = None  # It fits only by asking for this.
    max_seconds: float | None = None  # Longer than this runs into somebody's reservation.
