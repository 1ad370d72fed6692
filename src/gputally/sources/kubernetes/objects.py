"""The fields that we read of each API object.

A recording is these structs written out again, so a field that is not here, such as a container's
environment or command, can never be in one.
"""

from datetime import datetime
from typing import Any

from msgspec import Struct, field

from gputally.sources.kubernetes.quantities import Quantity

SOME_LABELS = "gputally/some-labels"  # Our annotation on a pod whose other labels are lost.
UNKNOWN_SCHEDULER = "-"  # Of a pod from history. No real scheduler can have this name.


class Part(Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class OwnerReference(Part):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Part):
    name: str
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Object(Part):
    """Of a namespace or of a pod's owner, the metadata is all that we need."""

    metadata: Metadata


class Condition(Part):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Name(Part):
    name: str = ""
    request: str = ""


class Resources(Part):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: list[Name] = []


class Port(Part):
    name: str = ""
    container_port: int = 0


class Container(Part):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    ports: list[Port] = []


class PodClaim(Part):
    name: str = ""
    resource_claim_name: str = ""


class Requirement(Part):
    key: str = ""
    operator: str = ""
    values: list[str] = []


class Term(Part):
    match_expressions: list[Requirement] = []
    match_fields: list[Requirement] = []


class NodeSelector(Part):
    node_selector_terms: list[Term] = []


class NodeAffinity(Part):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class Affinity(Part):
    node_affinity: NodeAffinity | None = None


class PodSpec(Part):
    containers: list[Container] = []
    init_containers: list[Container] = []
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    scheduler_name: str = ""
    scheduling_gates: list[Name] = []
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None
    overhead: dict[str, Quantity] = {}
    resources: Resources | None = None
    resource_claims: list[PodClaim] = []

    @property
    def node_terms(self) -> list[Term]:
        """A node must meet one of these, if there are any."""
        affinity = self.affinity and self.affinity.node_affinity
        required = affinity and affinity.required_during_scheduling_ignored_during_execution
        return required.node_selector_terms if required else []


class StateDetail(Part):
    reason: str = ""
    finished_at: datetime | None = None


class ContainerState(Part):
    waiting: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Part):
    name: str = ""
    restart_count: int = 0
    state: ContainerState | None = None
    last_state: ContainerState | None = None
    allocated_resources: dict[str, Quantity] | None = None


class RequestMapping(Part):
    container_name: str = ""
    resource_name: str = ""
    request_name: str = ""


class ExtendedClaim(Part):
    """A claim that serves a plain limit."""

    resource_claim_name: str = ""
    request_mappings: list[RequestMapping] = []


class PodStatus(Part):
    phase: str = "Pending"
    reason: str = ""
    pod_ip: str = field(default="", name="podIP")
    start_time: datetime | None = None
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    resource_claim_statuses: list[PodClaim] = []
    extended_resource_claim_status: ExtendedClaim | None = None


class Pod(Object):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def id(self) -> str:
        return f"{self.metadata.namespace or 'default'}/{self.metadata.name}"

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def holds(self) -> bool:
        """Bound pods that are still Pending hold, and so do terminating ones."""
        return bool(self.spec.node_name) and not self.finished


class Taint(Part):
    key: str = ""
    effect: str = ""


class NodeSpec(Part):
    unschedulable: bool = False
    taints: list[Taint] = []


class Address(Part):
    type: str = ""
    address: str = ""


class NodeStatus(Part):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: list[Condition] = []
    addresses: list[Address] = []


class Node(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Attribute(Part):
    string: str = ""


class Capacity(Part):
    value: Quantity = ""


class Device(Part):
    name: str = ""
    node_name: str = ""
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    taints: list[Taint] = []
    consumes_counters: list[Name] = []
    basic: "Device | None" = None  # v1beta1 nests everything but the name here.


class DevicePool(Part):
    name: str = ""
    generation: int = 0


class SliceSpec(Part):
    driver: str = ""
    node_name: str = ""
    pool: DevicePool = field(default_factory=DevicePool)
    devices: list[Device] = []


class ResourceSlice(Object):
    spec: SliceSpec = field(default_factory=SliceSpec)


class DeviceRequest(Part):
    name: str = ""
    device_class_name: str = ""
    allocation_mode: str = ""
    count: int = 1
    admin_access: bool = False
    exactly: "DeviceRequest | None" = None  # v1 nests everything but the name here.
    first_available: "list[DeviceRequest]" = []


class DeviceRequests(Part):
    requests: list[DeviceRequest] = []


class ClaimSpec(Part):
    devices: DeviceRequests = field(default_factory=DeviceRequests)


class DeviceResult(Part):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, Quantity] = {}


class OpaqueConfig(Part):
    parameters: dict[str, Any] = {}


class DeviceConfig(Part):
    opaque: OpaqueConfig | None = None


class DeviceResults(Part):
    results: list[DeviceResult] = []
    config: list[DeviceConfig] = []


class Allocation(Part):
    devices: DeviceResults = field(default_factory=DeviceResults)


class ClaimStatus(Part):
    allocation: Allocation | None = None
    reserved_for: list[OwnerReference] = []


class ResourceClaim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)


class TemplateMetadata(Part):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(Part):
    metadata: TemplateMetadata = field(default_factory=TemplateMetadata)
    spec: PodSpec = field(default_factory=PodSpec)


class PodSet(Part):
    name: str = "main"
    count: int = 1
    template: PodTemplate = field(default_factory=PodTemplate)


class QueuedSpec(Part):
    queue_name: str = ""
    active: bool = True
    pod_sets: list[PodSet] = []


class QueuedStatus(Part):
    conditions: list[Condition] = []


class Queued(Object):
    """Kueue's Workload."""

    spec: QueuedSpec = field(default_factory=QueuedSpec)
    status: QueuedStatus = field(default_factory=QueuedStatus)


def condition(conditions: list[Condition], wanted: str) -> Condition | None:
    for each in conditions:
        if each.type == wanted:
            return each
    return None


def controller(metadata: Metadata) -> OwnerReference | None:
    """A static pod's controller is its node, which is no workload."""
    for reference in metadata.owner_references:
        if reference.controller and reference.kind != "Node":
            return reference
    return None
