"""An inventory as replies for a recording.

Only the fields in `objects` and the annotations in `keys` are written, so environment
values, commands and kubectl's copy of the manifest are never in one.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from gputally.model.pseudonyms import Pseudonyms
from gputally.model.quiet import ANNOTATION as QUIET
from gputally.model.scheduler import Reply
from gputally.sources.kubernetes import keys
from gputally.sources.kubernetes.cluster import KubeCluster
from gputally.sources.kubernetes.grants import may_want_gpus
from gputally.sources.kubernetes.inventory import SOURCE, TYPES, Inventory
from gputally.sources.kubernetes.labels import OPENSHIFT_SET, first
from gputally.sources.kubernetes.objects import (
    SOME_LABELS,
    Metadata,
    OwnerReference,
    Pod,
    PodSpec,
    Queued,
    ResourceClaim,
)
from gputally.sources.kubernetes.owners import QUEUE_LABELS, USER, person
from gputally.sources.kubernetes.settings import KubernetesSettings


def replies_of(
    cluster: KubeCluster, settings: KubernetesSettings, pseudonyms: Pseudonyms | None
) -> list[Reply]:
    # A copy, since what follows changes it in place.
    inventory = msgspec.json.decode(msgspec.json.encode(cluster.inventory), type=Inventory)
    _drop_other_pods(inventory, cluster, settings)
    if pseudonyms:
        _Anonymizer(cluster, settings, pseudonyms).apply(inventory)
    _keep_known_keys(inventory, settings)
    _drop_driver_parameters(inventory)
    only = ",".join(inventory.only_namespaces)
    return [
        Reply(
            source=SOURCE,
            kind=kind,
            text=msgspec.json.encode({"items": items}).decode(),
            origin=f"the recording of {inventory.cluster or 'Kubernetes'}",
            cluster=inventory.cluster,
            taken_at=inventory.taken_at,
            details={"namespaces": only} if only else {},
        )
        for kind in TYPES
        if (items := getattr(inventory, kind)) is not None
    ]


def _drop_other_pods(
    inventory: Inventory, cluster: KubeCluster, settings: KubernetesSettings
) -> None:
    """Other pods matter only for the CPUs and memory that they take on GPU nodes, or as owners."""
    gpu_nodes = {offer.name for offer in cluster.gpu_nodes}
    needed = {
        metadata.uid
        for pod in inventory.pods or ()
        if may_want_gpus(pod, settings)
        for metadata in cluster.owners.lineage(pod.metadata).read
    }
    inventory.pods = inventory.pods and [
        pod
        for pod in inventory.pods
        if pod.metadata.uid in needed or (pod.holds and pod.spec.node_name in gpu_nodes)
    ]
    for pod in inventory.pods or ():
        pod.status.pod_ip = ""
    used = {pod.metadata.namespace for pod in inventory.pods or ()}
    inventory.namespaces = inventory.namespaces and [
        each for each in inventory.namespaces if each.metadata.name in used
    ]
    inventory.autoscalers = inventory.autoscalers and [
        each for each in inventory.autoscalers if each.metadata.namespace in used
    ]


def _specs(inventory: Inventory) -> Iterator[PodSpec]:
    yield from (pod.spec for pod in inventory.pods or ())
    for queued in inventory.queued or ():
        yield from (pod_set.template.spec for pod_set in queued.spec.pod_sets)


def _selected_keys(inventory: Inventory) -> set[str]:
    """The node labels by which pods say where they may run."""
    selected: set[str] = set()
    for spec in _specs(inventory):
        selected.update(spec.node_selector)
        selected.update(each.key for term in spec.node_terms for each in term.match_expressions)
    return selected


def _keep_known_keys(inventory: Inventory, settings: KubernetesSettings) -> None:
    wanted = {*keys.NODE_LABELS, *keys.NODE_ANNOTATIONS, *keys.SHARING, *keys.OWNERSHIP}
    wanted.update([SOME_LABELS, QUIET], settings.owner_keys, settings.group_labels)
    selected = _selected_keys(inventory)

    def keep(metadata: Any, also: set[str], *, all_labels: bool = False) -> None:
        for part in [metadata.annotations] + [metadata.labels] * (not all_labels):
            for key in [key for key in part if key not in wanted and key not in also]:
                if not key.startswith(keys.PREFIXES):
                    del part[key]

    for kind in TYPES:
        for each in getattr(inventory, kind) or ():
            also = selected if kind.endswith("nodes") else set()
            keep(each.metadata, also, all_labels=kind == "pods")  # Rules select pods by label.
    for queued in inventory.queued or ():
        for pod_set in queued.spec.pod_sets:
            keep(pod_set.template.metadata, set())


def _drop_driver_parameters(inventory: Inventory) -> None:
    """A driver's parameters can hold any text, so all but `sharing` are dropped."""
    for claim in inventory.claims or ():
        for config in claim.status.allocation.devices.config if claim.status.allocation else ():
            if config.opaque:
                parameters = config.opaque.parameters.items()
                config.opaque.parameters = {k: v for k, v in parameters if k == "sharing"}


class _Anonymizer:
    """Owners are resolved first, since the names from which they are found will not survive."""

    def __init__(
        self, cluster: KubeCluster, settings: KubernetesSettings, pseudonyms: Pseudonyms
    ) -> None:
        self._owners = cluster.owners
        self._of = pseudonyms.of
        self._own_namespaces = {*settings.reservation_namespaces, *settings.placeholder_namespaces}

    def apply(self, inventory: Inventory) -> None:
        for pod in inventory.pods or ():
            self._pod(pod)
        for queued in inventory.queued or ():
            self._queued(queued)
        for claim in inventory.claims or ():
            self._claim(claim)
        self._quotas(inventory)
        for spec in _specs(inventory):
            for use in spec.resource_claims:
                use.resource_claim_name = self._of("claim", use.resource_claim_name)
        for each in inventory.slices or ():
            each.metadata = Metadata(each.metadata.name, uid=each.metadata.uid)
        inventory.owners = inventory.owners and [
            each for each in inventory.owners if OPENSHIFT_SET in each.metadata.labels
        ]
        inventory.namespaces = inventory.autoscalers = None
        inventory.only_namespaces = tuple(map(self._namespace, inventory.only_namespaces))

    def _namespace(self, name: str) -> str:
        return name if name in self._own_namespaces else self._of("namespace", name)

    def _metadata(self, metadata: Metadata, kind: str) -> Metadata:
        lineage = self._owners.lineage(metadata, kind)
        labels = _sharing_entries(metadata.labels)
        annotations = _sharing_entries(metadata.annotations)
        if queue := first(metadata.labels, QUEUE_LABELS):
            labels[QUEUE_LABELS[0]] = self._of("queue", queue)
        if name := person(metadata, self._owners.labelling(lineage)):
            annotations[USER] = self._of("user", name)
        if quiet := lineage.quiet:
            annotations[QUIET] = quiet.as_written("hidden")
        top_kind, top_name = lineage.steps[-1]
        top = OwnerReference(
            kind=top_kind,
            name=self._of("pod" if top_kind == "Pod" else "job", top_name),
            controller=True,
        )
        # Keeps the link by which a gated pod and its Kueue Workload are counted once.
        gated = [
            OwnerReference(kind="Pod") for each in metadata.owner_references if each.kind == "Pod"
        ]
        return replace(
            metadata,
            name=self._of("pod", metadata.name),
            namespace=self._namespace(metadata.namespace),
            labels=labels,
            annotations=annotations | {SOME_LABELS: ""},
            owner_references=[top] * (len(lineage.steps) > 1) + gated[:1],
        )

    def _pod(self, pod: Pod) -> None:
        pod.metadata = self._metadata(pod.metadata, "Pod")
        for condition in pod.status.conditions:
            condition.message = ""
        for claim in pod.status.resource_claim_statuses:
            claim.resource_claim_name = self._of("claim", claim.resource_claim_name)
        if extended := pod.status.extended_resource_claim_status:
            extended.resource_claim_name = self._of("claim", extended.resource_claim_name)

    def _queued(self, queued: Queued) -> None:
        queued.metadata = self._metadata(queued.metadata, "Workload")
        queued.spec.queue_name = self._of("queue", queued.spec.queue_name)
        for condition in queued.status.conditions:
            condition.message = ""
        for pod_set in queued.spec.pod_sets:
            template = pod_set.template.metadata
            name = template.annotations.get(USER) or template.labels.get(USER)
            template.labels = _sharing_entries(template.labels)
            template.annotations = _sharing_entries(template.annotations)
            if named := queued.metadata.annotations.get(USER) or (name and self._of("user", name)):
                template.annotations[USER] = named

    def _quotas(self, inventory: Inventory) -> None:
        def renamed(old: Metadata, kind: str) -> Metadata:
            return Metadata(self._of(kind, old.name), self._namespace(old.namespace), old.uid)

        for quota in inventory.quotas or ():
            quota.metadata = renamed(quota.metadata, "quota")
        for local in inventory.local_queues or ():
            local.metadata = renamed(local.metadata, "queue")
            local.spec.cluster_queue = self._of("queue", local.spec.cluster_queue)
        for queue in inventory.cluster_queues or ():
            queue.metadata, spec = renamed(queue.metadata, "queue"), queue.spec
            spec.cohort_name, spec.cohort = self._of("cohort", spec.cohort_name or spec.cohort), ""

    def _claim(self, claim: ResourceClaim) -> None:
        old = claim.metadata
        claim.metadata = Metadata(
            self._of("claim", old.name), self._namespace(old.namespace), old.uid
        )
        claim.status.reserved_for = [OwnerReference() for _ in claim.status.reserved_for]


def _sharing_entries(entries: dict[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in entries.items()
        if key in keys.SHARING or key.startswith(keys.PREFIXES)
    }
