"""From a pod to what a person calls the workload, and to that person."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_MINUTE
from gputally.sources.kubernetes.inventory import Inventory
from gputally.sources.kubernetes.objects import Metadata, OwnerReference, controller

MAX_DEPTH = 12
USER = "user"  # KAI and Run:ai, on the pod.
NAMESPACE_OWNER = "owner"  # A Kubeflow profile, on the namespace.
ARGO_EMAIL = "workflows.argoproj.io/creator-email"
JUPYTER_USER = "hub.jupyter.org/username"
PERSON_KEYS = (
    JUPYTER_USER,
    "notebooks.kubeflow.org/creator",
    "workflows.argoproj.io/creator-preferred-username",
    ARGO_EMAIL,
    "workflows.argoproj.io/creator",
)
QUEUE_LABELS = (
    "kueue.x-k8s.io/local-queue-name",
    "kueue.x-k8s.io/queue-name",
    "kai.scheduler/queue",
    "runai/queue",
    "volcano.sh/queue-name",
)
# Where the next owner cannot be read: a pod label, the kind that it names, and the kinds that
# lie between the pod and that one.
SHORTCUTS = (
    (
        "serving.kserve.io/inferenceservice",
        "InferenceService",
        ("ReplicaSet", "Deployment", "Revision", "Configuration", "Service"),
    ),
    ("leaderworkerset.sigs.k8s.io/name", "LeaderWorkerSet", ("StatefulSet", "Pod")),
    ("jobset.sigs.k8s.io/jobset-name", "JobSet", ("Job",)),
    ("training.kubeflow.org/job-name", "MPIJob", ("Job",)),
    ("notebook-name", "Notebook", ("StatefulSet",)),
)
HASH_LABELS = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
_SHORT_KINDS = {
    "deploy": "deployment",
    "sts": "statefulset",
    "ds": "daemonset",
    "rs": "replicaset",
    "cj": "cronjob",
    "po": "pod",
    "vcjob": "volcanojob",
    "isvc": "inferenceservice",
    "lws": "leaderworkerset",
    "wf": "workflow",
}


class Lineage(Struct, kw_only=True):
    steps: list[tuple[str, str]]  # Kind and name, from the pod up to the workload.
    read: list[Metadata]  # Those of them that could be read.
    fault: str | None = None

    def includes(self, kind: str, name: str) -> bool:
        """`kind` as kubectl takes it: in any case, plural, short, or with its group."""
        wanted = kind.lower().partition(".")[0]
        wanted = _SHORT_KINDS.get(wanted, wanted)
        return any(
            own_name == name and wanted in (own_kind.lower(), f"{own_kind.lower()}s")
            for own_kind, own_name in self.steps
        )


def kind_of(reference: OwnerReference) -> str:
    """Volcano's Job would otherwise share its ids with Kubernetes' own."""
    is_volcano = reference.kind == "Job" and reference.api_version.startswith("batch.volcano.sh/")
    return "VolcanoJob" if is_volcano else reference.kind


class Owners:
    def __init__(self, inventory: Inventory, owner_keys: tuple[str, ...]) -> None:
        objects = (*(inventory.owners or ()), *(inventory.pods or ()))
        self._by_uid = {each.metadata.uid: each.metadata for each in objects if each.metadata.uid}
        self._namespaces = {
            each.metadata.name: each.metadata for each in inventory.namespaces or ()
        }
        self._owner_keys = owner_keys

    def lineage(self, metadata: Metadata, kind: str = "Pod") -> Lineage:
        steps, read = [(kind, metadata.name)], [metadata]
        while reference := controller(read[-1]):
            if len(steps) > MAX_DEPTH or any(reference.uid == each.uid != "" for each in read):
                chain = ", ".join(f"{kind}/{name}" for kind, name in steps[1:]) or "itself"
                fault = f"its owners form a loop ({chain}), so it counts as a workload of its own"
                return Lineage(steps=steps[:1], read=read[:1], fault=fault)
            steps.append((kind_of(reference), reference.name))
            if (owner := self._by_uid.get(reference.uid)) is None:
                steps += _from_labels(metadata, *steps[-1])
                break
            read.append(owner)
        return Lineage(steps=steps, read=read)

    def person(self, lineage: Lineage) -> str | None:
        """Kubernetes stores no creator, so this is whatever the workload's author wrote."""
        pod = lineage.read[0]
        namespace = [found] if (found := self._namespaces.get(pod.namespace)) else []
        return (
            _named(self._owner_keys, lineage.read + namespace)
            or _named(PERSON_KEYS, lineage.read)
            or _named((USER,), [pod])
            or (namespace[0].annotations.get(NAMESPACE_OWNER) if namespace else None)
        )


def _named(keys: Iterable[str], objects: list[Metadata]) -> str | None:
    for key in keys:
        for metadata in objects:
            # The annotation first: JupyterHub's label of the same name is a slug.
            if name := metadata.annotations.get(key) or metadata.labels.get(key):
                return name.replace(".at.", "@") if key == ARGO_EMAIL else name
    return None


def _from_labels(pod: Metadata, kind: str, name: str) -> list[tuple[str, str]]:
    for label, top_kind, between in SHORTCUTS:
        if kind in between and (top_name := pod.labels.get(label)):
            return [(top_kind, top_name)]
    if kind == "ReplicaSet":
        return _deployment(pod.labels, name)
    # A CronJob's Job ends in the minute for which it was scheduled.
    if kind == "Job" and pod.creation_timestamp and (match := re.fullmatch(r"(.+)-(\d{8})", name)):
        age = pod.creation_timestamp.timestamp() - int(match[2]) * SECONDS_PER_MINUTE
        if 0 <= age < SECONDS_PER_DAY:
            return [("CronJob", match[1])]
    return []


def _deployment(labels: Mapping[str, str], replica_set: str) -> list[tuple[str, str]]:
    return [
        (kind, replica_set.removesuffix(f"-{labels[label]}"))
        for label, kind in HASH_LABELS.items()
        if label in labels and replica_set.endswith(f"-{labels[label]}")
    ][:1]
