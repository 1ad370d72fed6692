"""Fills an Inventory from a live cluster: one list per kind of object, never a request per pod."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from msgspec import Struct, field
from msgspec.structs import replace

from gputally.model.errors import SourceError
from gputally.sources.kubernetes import quotas
from gputally.sources.kubernetes.access.api import Api, Refused
from gputally.sources.kubernetes.grants import may_want_gpus
from gputally.sources.kubernetes.inventory import TYPES, Inventory, parse_page
from gputally.sources.kubernetes.labels import OPENSHIFT_MACHINE
from gputally.sources.kubernetes.objects import Object, Pod, controller
from gputally.sources.kubernetes.owners import MAX_DEPTH
from gputally.sources.kubernetes.settings import KubernetesSettings
from gputally.sources.kubernetes.sharing import fractions

DRA = "resource.k8s.io"
KUEUE = "kueue.x-k8s.io"
_EARLY_DRA = ("v1alpha1", "v1alpha2", "v1alpha3")  # Up to Kubernetes 1.31, in other shapes.
_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
_FEW_NAMESPACES = 3
# Kinds of owner whose plural is known without asking.
_BUILT_IN = {
    "apps/v1": ("ReplicaSet", "Deployment", "StatefulSet", "DaemonSet"),
    "batch/v1": ("Job", "CronJob"),
}


class _Version(Struct, rename="camel"):
    group_version: str = ""


class _Group(Struct, rename="camel"):
    name: str
    preferred_version: _Version = field(default_factory=_Version)


class _Groups(Struct):
    groups: list[_Group]


class _Resource(Struct):
    name: str
    kind: str
    namespaced: bool = True


class _Resources(Struct):
    resources: list[_Resource]


def list_path(version: str, plural: str, namespace: str | None = None) -> str:
    """Every part is quoted: an owner's apiVersion is whatever a pod's author wrote."""
    scope = f"/namespaces/{_segment(namespace)}" if namespace else ""
    return f"{_root(version)}{scope}/{plural}"


def resource_name(version: str, plural: str) -> str:
    return ".".join(filter(None, (plural, version.rpartition("/")[0])))


def _root(version: str) -> str:
    parts = [_segment(part) for part in version.split("/", 1)]
    return "/".join(["/apis" if len(parts) > 1 else "/api", *parts])


def _segment(text: str) -> str:
    return quote(text, safe="") if text.strip(".") else "-"


def served_versions(api: Api) -> dict[str, str]:
    """By API group. Asking here needs no right, and tells a missing CRD from a refused one."""
    try:
        groups = api.get("/apis", _Groups).groups
    except Refused:
        return {}
    return {group.name: group.preferred_version.group_version for group in groups}


class Fetch:
    """One reading of one cluster."""

    def __init__(self, api: Api, settings: KubernetesSettings) -> None:
        self._api = api
        self._settings = settings
        self._inventory = Inventory(cluster=api.access.name, taken_at=time.time())
        self._refused: defaultdict[str, list[str]] = defaultdict(list)  # Kinds, by consequence.
        self.refused: list[str] = []  # The same, as kubectl names them.

    def inventory(self, *, finished: bool, namespace: str | None = None) -> Inventory:
        inventory, api = self._inventory, self._api
        inventory.only_namespaces = (namespace,) if namespace else self._settings.namespaces
        inventory.own_namespace = api.access.namespace
        versions = served_versions(api)
        with ThreadPoolExecutor(1) as beside:
            nodes = beside.submit(self._nodes)
            refusal = self._pods({} if finished else _UNFINISHED)
            inventory.nodes = nodes.result()
        if refusal and inventory.nodes is None:
            raise refusal
        if refusal:
            inventory.problems.append(str(refusal))
        inventory.namespaces = self._optional(
            "namespaces", "v1", "namespaces", "no owner is read from a namespace", scoped=False
        )
        if (version := versions.get(DRA, "")).endswith(_EARLY_DRA):
            inventory.notes.append(
                f"{api.access.name} has an early form of DRA ({version}), which is not read, so "
                "any GPUs that go through it are missing."
            )
        elif version:
            loss = "GPUs that go through DRA are missing"
            inventory.claims = self._optional("claims", version, "resourceclaims", loss)
            inventory.slices = self._optional("slices", version, "resourceslices", loss, False)
        if version := versions.get(KUEUE, ""):
            loss = "jobs that wait in Kueue are missing"
            inventory.queued = self._optional("queued", version, "workloads", loss)
            inventory.kueue_version = version
        self._quotas()
        inventory.owners = self._owners() + self._machines()
        self._reservations()
        self._explain(asked_for_one=namespace is not None)
        return inventory

    def _list(
        self,
        kind: str,
        version: str,
        plural: str,
        namespaces: tuple[str, ...] = (),
        selectors: Mapping[str, str] | None = None,
    ) -> list[Any]:
        item_type, problems = TYPES[kind], self._inventory.problems
        return [
            item
            for namespace in namespaces or (None,)
            for page in self._api.list(
                list_path(version, plural, namespace),
                lambda text: parse_page(text, item_type, problems),
                selectors=selectors,
                metadata_only=item_type is Object,
            )
            for item in page
        ]

    def _optional(
        self,
        kind: str,
        version: str,
        plural: str,
        loss: str,
        scoped: bool = True,
        among: Sequence[str] = (),
        selectors: Mapping[str, str] | None = None,
    ) -> list[Any] | None:
        """`among` has the only namespaces that matter. Where they are many, all are listed."""
        namespaces = self._inventory.only_namespaces if scoped else ()
        namespaces = tuple(among) if 0 < len(among) <= _FEW_NAMESPACES else namespaces
        try:
            return self._list(kind, version, plural, namespaces, selectors)
        except Refused:
            self._refused[loss].append(plural)
            self.refused.append(resource_name(version, plural))
        except SourceError as error:
            self._inventory.problems.append(f"{error} Without {plural}, {loss}.")
        return None

    def _nodes(self) -> list[Any] | None:
        try:
            return self._list("nodes", "v1", "nodes")
        except Refused:
            return None

    def _pods(self, selectors: Mapping[str, str]) -> SourceError | None:
        """Falls back to the context's namespace. Returns the refusal if no pods can be listed."""
        inventory, name = self._inventory, self._api.access.name
        if not inventory.only_namespaces:
            with suppress(Refused):
                inventory.pods = self._list("pods", "v1", "pods", (), selectors)
                return None
        allowed, refusals = [], []
        for namespace in inventory.only_namespaces or (self._api.access.namespace,):
            try:
                pods = self._list("pods", "v1", "pods", (namespace,), selectors)
                inventory.pods = (inventory.pods or []) + pods
                allowed.append(namespace)
            except Refused as error:
                refusals.append(str(error))
        if not allowed:
            return SourceError(
                f"{refusals[0]} Ask for the right to list pods, or name a namespace that you may "
                "read in kubernetes.namespaces (GPUTALLY_KUBERNETES_NAMESPACES)."
            )
        if not inventory.only_namespaces:
            refusals.append(
                f"In {name} you may not list the pods of all namespaces, so only the namespace "
                f"{allowed[0]} is shown. Ask for that right, or name your namespaces in "
                "kubernetes.namespaces (GPUTALLY_KUBERNETES_NAMESPACES)."
            )
        inventory.problems += refusals
        inventory.only_namespaces = tuple(allowed)
        return None

    def add_queues(self, inventory: Inventory) -> None:
        """Kueue's, to an inventory that was read before."""
        self._inventory, version = inventory, inventory.kueue_version
        loss = "the quotas of Kueue's queues are not known"
        inventory.local_queues = self._optional("local_queues", version, "localqueues", loss)
        inventory.cluster_queues = self._optional(
            "cluster_queues", version, "clusterqueues", loss, scoped=False
        )
        self._note_refusals()

    def add_autoscalers(self, inventory: Inventory) -> None:
        """To an inventory that was read before. Advice says so where they are refused."""
        self._inventory, loss = inventory, "advice on replicas cannot heed them"
        inventory.autoscalers = self._optional(
            "autoscalers", "autoscaling/v2", "horizontalpodautoscalers", loss
        )

    def _quotas(self) -> None:
        """Controllers are read only under a quota, and events only where one lacks pods."""
        inventory, loss = (
            self._inventory,
            "workloads that a quota keeps without pods may be missing",
        )
        inventory.quotas = self._optional("quotas", "v1", "resourcequotas", loss)
        if not (at_risk := quotas.namespaces_at_risk(inventory)):
            return
        inventory.controllers = [
            replace(each, kind=kind)
            for kind, version in quotas.CONTROLLERS.items()
            for each in self._optional(
                "controllers", version, f"{kind.lower()}s", loss, among=at_risk
            )
            or ()
        ]
        short = quotas.short_of_pods(inventory, self._settings)
        if among := sorted({each.metadata.namespace for each, _ in short}.intersection(at_risk)):
            refusals = {"fieldSelector": "reason=FailedCreate"}
            inventory.events = self._optional("events", "v1", "events", loss, True, among, refusals)
        quotas.add_refused_workloads(inventory, self._settings)

    def _owners(self) -> list[Object]:
        """Level by level, each kind that owns a GPU pod is listed once, as metadata alone."""
        inventory = self._inventory
        pods = inventory.pods or []
        known: dict[str, Object] = {pod.metadata.uid: pod for pod in pods}
        level = [pod.metadata for pod in pods if may_want_gpus(pod, self._settings)]
        level += (each.metadata for each in inventory.queued or ())
        listed = {("v1", "Pod")}
        owners: dict[str, Object] = {}
        for _ in range(MAX_DEPTH):
            references = [reference for each in level if (reference := controller(each))]
            for version, kind in sorted({(r.api_version, r.kind) for r in references} - listed):
                listed.add((version, kind))
                known.update((each.metadata.uid, each) for each in self._of_kind(version, kind))
            found = {
                r.uid: known[r.uid] for r in references if r.uid in known and r.uid not in owners
            }
            owners |= found
            level = [each.metadata for each in found.values()]
        return [each for each in owners.values() if not isinstance(each, Pod)]

    def _of_kind(self, version: str, kind: str) -> list[Object]:
        resources = [_Resource(f"{each.lower()}s", each) for each in _BUILT_IN.get(version, ())]
        if not resources:
            with suppress(SourceError):  # Its CRD is gone, so the owner is too.
                resources = self._api.get(_root(version), _Resources).resources
        loss = "workloads are found from their pods' labels"
        for resource in resources:
            # A pod's author chooses its owner's kind, and must not make us ask for secrets.
            if resource.kind == kind and "/" not in resource.name and resource.name != "secrets":
                owners = self._optional("owners", version, resource.name, loss, resource.namespaced)
                return owners or []
        return []

    def _machines(self) -> list[Object]:
        nodes = self._inventory.nodes or ()
        if not any(OPENSHIFT_MACHINE in node.metadata.annotations for node in nodes):
            return []
        version, loss = "machine.openshift.io/v1beta1", "nodes are not grouped by machine set"
        return self._optional("owners", version, "machines", loss, scoped=False) or []

    def _reservations(self) -> None:
        """The card under a fraction is named only by a pod in another namespace."""
        inventory = self._inventory
        pods = inventory.pods or []
        if inventory.only_namespaces and any(fractions.groups_of(pod.metadata) for pod in pods):
            unread = set(self._settings.reservation_namespaces) - set(inventory.only_namespaces)
            for namespace in unread:
                with suppress(Refused):
                    pods += self._list("pods", "v1", "pods", (namespace,), _UNFINISHED)

    def _note_refusals(self) -> None:
        if self._refused:
            losses = (f"{', '.join(kinds)}, so {loss}" for loss, kinds in self._refused.items())
            name = self._api.access.name
            self._inventory.notes.append(f"In {name} you may not list: {'; '.join(losses)}.")

    def _explain(self, *, asked_for_one: bool) -> None:
        inventory, name = self._inventory, self._api.access.name
        if inventory.nodes is None and not (asked_for_one or self._settings.namespaces):
            inventory.problems.append(
                f"In {name} you may not list nodes, so capacity, node groups and sharing are not "
                "known. Ask for that right."
            )
        elif inventory.nodes is None:
            self._refused["capacity and node groups are not known"].append("nodes")
        self._note_refusals()
        if self._settings.namespaces and not asked_for_one:
            inventory.notes.append(
                f"Only these namespaces of {name} are read: {', '.join(inventory.only_namespaces)}."
            )
            existing = {each.metadata.name for each in inventory.namespaces or ()}
            inventory.problems += (
                f"{name} has no namespace {missing}. Mend kubernetes.namespaces."
                for missing in inventory.only_namespaces
                if existing and missing not in existing
            )
