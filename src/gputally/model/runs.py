"""Who holds GPUs. None always means unknown, never zero."""

from enum import Enum, StrEnum, auto

from msgspec import Struct

from gputally.model.amounts import sum_if_known
from gputally.model.quiet import Quiet
from gputally.model.units import SECONDS_PER_HOUR


class Sharing(StrEnum):
    NONE = "none"
    MIG = "mig"
    TIME_SLICING = "time-slicing"
    MPS = "mps"
    FRACTION = "fraction"
    VGPU = "vgpu"
    SHARD = "shard"


class Phase(StrEnum):
    WAITING = "waiting"
    HOLDING = "holding"  # Suspended jobs and terminating pods too: they keep their GPUs.
    ENDED = "ended"


class Ending(Enum):
    """What a scheduler's state says of why a run ended."""

    FINISHED = auto()
    STOPPED = auto()  # On purpose: by a person, a limit, or work of a higher priority.
    CRASHED = auto()  # Its code may be at fault, or the hardware.
    NODE_FAILED = auto()
    REQUEUED = auto()
    REMOVED = auto()  # Nobody says why.


class Grant(Struct, frozen=True, kw_only=True, gc=False):
    """The part of one kind of GPU that a run holds or, while it waits, asks for."""

    node: str | None = None  # None where only the run's total is known.
    model: str | None = None  # Equal to the Stock.model that it comes out of.
    gpus: float | None  # In that stock's units: a MIG instance is 1, half a card is 0.5.
    cards: float | None  # In physical cards.
    sharing: Sharing = Sharing.NONE
    shares: int | None = None  # Shards or MPS units, where the scheduler counts in those.
    mem_gib: float | None = None  # GPU memory that the whole grant is entitled to.
    indexes: tuple[int, ...] = ()  # The scheduler's numbering, which need not be the driver's.
    uuids: tuple[str, ...] = ()
    resource: str = ""  # Equal to the Stock.resource that it comes out of, where that is named.
    device: str | None = None  # The scheduler's name for the one device that it is, or is part of.
    devices: int | None = None  # How many cards a fraction is spread over.


class Labelling(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """What a pod's owner is read from, besides `Run.labels`: labels and owner annotations."""

    pod: dict[str, str] = {}  # Its owner annotations; its labels too, where only some are known.
    controller: dict[str, str] = {}  # Of its controllers, nearest first, where the pod differs.
    namespace: dict[str, str] = {}
    unread: int = 0  # How many of its controllers and its namespace could not be read.
    owner_keys: tuple[str, ...] = ()  # Those with which `Run.owner` was found.
    default_owner: str | None = None  # Its person where no such key matches.


class RunStretch(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """The facts that a run had until one of them changed. See dating.py."""

    until: float
    owner: str | None = None
    labels: dict[str, str] | None = None
    labelling: Labelling | None = None
    pools: tuple[str, ...] = ()
    gpus: float | None = None
    grants: tuple[Grant, ...] = ()


class Run(Struct, kw_only=True, gc=False):
    """One allocation of hardware: an attempt of a job, or a container of a pod."""

    system: str  # Its key in sources/schedulers.py.
    cluster: str | None
    scheduler: str | None  # What placed it: slurm, default-scheduler, volcano, ...
    id: str  # What a person types: 16_0, 19+1, namespace/pod.
    raw_id: str  # What telemetry labels carry: the raw job id, the pod's UID.
    container: str | None = None
    role: str | None = None  # sidecar, or init: what an init container keeps beyond the others.

    workload: str  # The id of what a person calls "my job": 16, namespace/kind/name.
    kind: str  # job, array, Deployment, ...
    name: str | None = None
    owner: str | None = None
    group: str | None = None  # Account or namespace.
    pools: tuple[str, ...] = ()  # One, once it has started.
    qos: str | None = None  # Or a pod's priority class.
    queue: str | None = None  # Of Kueue, KAI or Volcano.
    labels: dict[str, str] | None = None  # A pod's, where all of them are known.
    labelling: Labelling | None = None  # None for a job, and in store format 1.
    earlier: tuple[RunStretch, ...] = ()  # Oldest first. Only a store has seen a run change.

    phase: Phase
    state: str | None = None  # The scheduler's own word.
    reason: str | None = None  # Why it waits.
    held_back: bool = False  # It waits for something other than hardware: a hold, a dependency.
    at_limit: bool = False  # It waits, or waited, on a limit of its owner, group or QOS.
    out_of_memory: bool = False  # It was killed for want of host memory.
    failed_node: str | None = None  # The one that the scheduler blames for its end.
    copies: int = 1  # The waiting tasks of an array are one run.
    restarts: int = 0
    priority: float | None = None  # While it waits. The highest goes first.

    submitted_at: float | None = None
    eligible_at: float | None = None  # From when no hold or dependency kept it. See waits.py.
    planned_start_at: float | None = None  # While it waits: the scheduler's own estimate.
    started_at: float | None = None
    ended_at: float | None = None
    elapsed_seconds: float | None = None
    limit_seconds: float | None = None
    expires_at: float | None = None  # When its time limit runs out.
    known_until: float | None = None  # Saved input only: the last time that it was seen unfinished.

    nodes: tuple[str, ...] = ()
    node_count: int | None = None  # Held or asked for.
    cpus: float | None = None
    host_mem_gib: float | None = None
    gpus: float | None = None  # The sum of its grants' `gpus`; 0 for a run without GPUs.
    grants: tuple[Grant, ...] = ()
    asked: tuple[Grant, ...] = ()  # What a run that ended without starting had waited for.
    any_model: bool = False  # It is on record that it asked for GPUs of no particular model.
    summary: str | None = None  # Usage stored with the run, still encoded: see Scheduler.
    quiet: Quiet | None = None  # As its owner declared it.
    address: str | None = None  # A pod's IP, by which a direct scrape of it is known.
    sluid: str | None = None  # Slurm's id for one attempt. From 26.05 its cgroup goes by that.

    @property
    def key(self) -> tuple[str | None, str, str | None, float | None]:
        """Ids come round again, so the start is part of a run's identity."""
        return self.cluster, self.raw_id, self.container, self.started_at

    @property
    def is_pod(self) -> bool:
        return self.container is not None

    def last_seen(self, now: float) -> float:
        """Up to when an unfinished run is known to have held its GPUs, or waited for them."""
        return now if self.known_until is None else min(now, self.known_until)

    @property
    def hours(self) -> float | None:
        return None if self.elapsed_seconds is None else self.elapsed_seconds / SECONDS_PER_HOUR

    @property
    def gpu_hours(self) -> float | None:
        hours = self.hours
        return None if hours is None or self.gpus is None else self.gpus * hours

    @property
    def cards(self) -> float | None:
        return None if self.gpus is None else sum_if_known(grant.cards for grant in self.grants)
