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


class ApiStruct(Struct, rename="camel", omit_defaults=True, gc=False):
    pass


class OwnerReference(ApiStruct):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(ApiStruct):
    name: str
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[OwnerReference] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Object(ApiStruct):
    """Of a namespace or of a pod's owner, the metadata is all that we need."""

    metadata: Metadata


class StatusCondition(ApiStruct):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Name(ApiStruct):
    name: str = ""
    request: str = ""


class Resources(ApiStruct):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: list[Name] = []


class Port(ApiStruct):
    name: str = ""
    container_port: int = 0


class Container(ApiStruct):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    ports: list[Port] = []


class PodClaim(ApiStruct):
    name: str = ""
    resource_claim_name: str = ""


class Requirement(ApiStruct):
    key: str = ""
    operator: str = ""
    values: list[str] = []


class Term(ApiStruct):
    match_expressions: list[Requirement] = []
    match_fields: list[Requirement] = []


class NodeSelector(ApiStruct):
    node_selector_terms: list[Term] = []


class NodeAffinity(ApiStruct):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class Affinity(ApiStruct):
    node_affinity: NodeAffinity | None = None


class PodSpec(ApiStruct):
    containers: list[Container] = []
    init_containers: list[Container] = []
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    scheduler_name: str = ""
    scheduling_gates: list[Name] = []
    priority_class_name: str = ""
    priority: int | None = None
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


class StateDetail(ApiStruct):
    reason: str = ""
    finished_at: datetime | None = None


class ContainerState(ApiStruct):
    waiting: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(ApiStruct):
    name: str = ""
    restart_count: int = 0
    state: ContainerState | None = None
    last_state: ContainerState | None = None
    allocated_resources: dict[str, Quantity] | None = None


class RequestMapping(ApiStruct):
    container_name: str = ""
    resource_name: str = ""
    request_name: str = ""


class ExtendedClaim(ApiStruct):
    """A claim that serves a plain limit."""

    resource_claim_name: str = ""
    request_mappings: list[RequestMapping] = []


class PodStatus(ApiStruct):
    phase: str = "Pending"
    reason: str = ""
    pod_ip: str = field(default="", name="podIP")
    start_time: datetime | None = None
    conditions: list[StatusCondition] = []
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


class Taint(ApiStruct):
    key: str = ""
    effect: str = ""


class NodeSpec(ApiStruct):
    unschedulable: bool = False
    taints: list[Taint] = []


class Address(ApiStruct):
    type: str = ""
    address: str = ""


class NodeStatus(ApiStruct):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: list[StatusCondition] = []
    addresses: list[Address] = []


class NodeObject(Object):
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Attribute(ApiStruct):
    string: str = ""


class Capacity(ApiStruct):
    value: Quantity = ""


class SliceDevice(ApiStruct):
    name: str = ""
    node_name: str = ""
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    taints: list[Taint] = []
    consumes_counters: list[Name] = []
    basic: "SliceDevice | None" = None  # v1beta1 nests everything but the name here.


class DevicePool(ApiStruct):
    name: str = ""
    generation: int = 0


class SliceSpec(ApiStruct):
    driver: str = ""
    node_name: str = ""
    pool: DevicePool = field(default_factory=DevicePool)
    devices: list[SliceDevice] = []


class ResourceSlice(Object):
    spec: SliceSpec = field(default_factory=SliceSpec)


class DeviceRequest(ApiStruct):
    name: str = ""
    device_class_name: str = ""
    allocation_mode: str = ""
    count: int = 1
    admin_access: bool = False
    exactly: "DeviceRequest | None" = None  # v1 nests everything but the name here.
    first_available: "list[DeviceRequest]" = []


class DeviceRequests(ApiStruct):
    requests: list[DeviceRequest] = []


class ClaimSpec(ApiStruct):
    devices: DeviceRequests = field(default_factory=DeviceRequests)


class DeviceResult(ApiStruct):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, Quantity] = {}


class OpaqueConfig(ApiStruct):
    parameters: dict[str, Any] = {}


class DeviceConfig(ApiStruct):
    opaque: OpaqueConfig | None = None


class DeviceResults(ApiStruct):
    results: list[DeviceResult] = []
    config: list[DeviceConfig] = []


class ClaimAllocation(ApiStruct):
    devices: DeviceResults = field(default_factory=DeviceResults)


class ClaimStatus(ApiStruct):
    allocation: ClaimAllocation | None = None
    reserved_for: list[OwnerReference] = []


class ResourceClaim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)


class TemplateMetadata(ApiStruct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(ApiStruct):
    metadata: TemplateMetadata = field(default_factory=TemplateMetadata)
    spec: PodSpec = field(default_factory=PodSpec)


class PodSet(ApiStruct):
    name: str = "main"
    count: int = 1
    template: PodTemplate = field(default_factory=PodTemplate)


class QueuedSpec(ApiStruct):
    queue_name: str = ""
    active: bool = True
    pod_sets: list[PodSet] = []
    priority: int | None = None


class QueuedStatus(ApiStruct):
    conditions: list[StatusCondition] = []


class Queued(Object):
    """Kueue's Workload."""

    spec: QueuedSpec = field(default_factory=QueuedSpec)
    status: QueuedStatus = field(default_factory=QueuedStatus)


class FlavorResource(ApiStruct):
    name: str = ""
    nominal_quota: Quantity | None = None
    borrowing_limit: Quantity | None = None
    total: Quantity = 0  # In a status.


class Flavor(ApiStruct):
    name: str = ""
    resources: list[FlavorResource] = []


class ResourceGroup(ApiStruct):
    flavors: list[Flavor] = []


class ClusterQueueSpec(ApiStruct):
    resource_groups: list[ResourceGroup] = []
    cohort: str = ""  # In v1beta1.
    cohort_name: str = ""


class ClusterQueueStatus(ApiStruct):
    flavors_reservation: list[Flavor] = []
    flavors_usage: list[Flavor] = []


class ClusterQueue(Object):
    spec: ClusterQueueSpec = field(default_factory=ClusterQueueSpec)
    status: ClusterQueueStatus = field(default_factory=ClusterQueueStatus)


class LocalQueueSpec(ApiStruct):
    cluster_queue: str = ""


class LocalQueue(Object):
    spec: LocalQueueSpec = field(default_factory=LocalQueueSpec)


class QuotaSpec(ApiStruct):
    hard: dict[str, Quantity] = {}
    scopes: list[str] = []
    scope_selector: Name | None = None  # Only whether it has one matters.

    @property
    def is_scoped(self) -> bool:
        return bool(self.scopes) or self.scope_selector is not None


class QuotaStatus(ApiStruct):
    hard: dict[str, Quantity] = {}
    used: dict[str, Quantity] = {}


class ResourceQuota(Object):
    spec: QuotaSpec = field(default_factory=QuotaSpec)
    status: QuotaStatus = field(default_factory=QuotaStatus)


class ControllerSpec(ApiStruct):
    template: PodTemplate = field(default_factory=PodTemplate)
    replicas: int = 1
    parallelism: int = 1
    completions: int | None = None
    suspend: bool = False


class ControllerStatus(ApiStruct):
    replicas: int = 0
    active: int = 0
    succeeded: int = 0
    conditions: list[StatusCondition] = []


class Controller(Object):
    """A Job, a Deployment or a StatefulSet."""

    kind: str = ""
    spec: ControllerSpec = field(default_factory=ControllerSpec)
    status: ControllerStatus = field(default_factory=ControllerStatus)


class AutoscalerSpec(ApiStruct):
    scale_target_ref: OwnerReference = field(default_factory=OwnerReference)
    min_replicas: int = 1
    max_replicas: int | None = None


class HorizontalPodAutoscaler(Object):
    spec: AutoscalerSpec = field(default_factory=AutoscalerSpec)


class Event(Object):
    involved_object: OwnerReference = field(default_factory=OwnerReference)
    message: str = ""
    first_timestamp: datetime | None = None


def condition(conditions: list[StatusCondition], wanted: str) -> StatusCondition | None:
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
