"""Autoscalers, and advice on replicas as a patch. That is only ever shown."""

import json
import shlex
from collections.abc import Iterable
from typing import Any

import yaml

from gputally.model.autoscalers import Autoscaler, Scaling
from gputally.sources.kubernetes.objects import HorizontalPodAutoscaler, controller

_HPA, _KEDA = "HorizontalPodAutoscaler", "ScaledObject"
# The kinds that have spec.replicas.
_API_VERSIONS = {
    **dict.fromkeys(("Deployment", "StatefulSet", "ReplicaSet"), "apps/v1"),
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "Rollout": "argoproj.io/v1alpha1",
}
_KNATIVE = ("spec", "template", "metadata", "annotations")
_KNATIVE_BOUND = "autoscaling.knative.dev/{}-scale"
# For each kind that autoscales: its name for kubectl, and where its two bounds are.
_BOUNDS = {
    _HPA: ("hpa", ("spec",), "minReplicas", "maxReplicas"),
    _KEDA: ("scaledobject", ("spec",), "minReplicaCount", "maxReplicaCount"),
    "InferenceService": ("inferenceservice", ("spec", "predictor"), "minReplicas", "maxReplicas"),
    "Service": ("ksvc", _KNATIVE, _KNATIVE_BOUND.format("min"), _KNATIVE_BOUND.format("max")),
}


def autoscalers_of(objects: Iterable[HorizontalPodAutoscaler]) -> list[Autoscaler]:
    """KEDA would undo a change to the autoscaler that it makes, so its own object is named."""
    found = []
    for each in objects:
        metadata, target, owner = (
            each.metadata,
            each.spec.scale_target_ref,
            controller(each.metadata),
        )
        keda = owner.name if owner and owner.kind == _KEDA else None
        scaler = Autoscaler(
            workload=f"{metadata.namespace or 'default'}/{target.kind}/{target.name}",
            kind=_KEDA if keda else _HPA,
            name=keda or metadata.name,
            least=each.spec.min_replicas,
            most=each.spec.max_replicas,
            reaches_zero=bool(keda),
        )
        found.append(scaler)
    return found


def own_autoscaler(workload: str) -> Autoscaler | None:
    _, kind, name = workload.split("/", 2)
    own = Autoscaler(workload=workload, kind=kind, name=name, reaches_zero=True)
    return own if kind in _BOUNDS else None


def scaling_text(change: Scaling) -> str:
    namespace, kind, name = change.workload.split("/", 2)

    def patch(resource: str, named: str, path: Iterable[str], fields: dict[str, Any]) -> str:
        for key in reversed(list(path)):
            fields = {key: fields}
        text = json.dumps(fields, separators=(",", ":"))
        command = ["kubectl", "-n", namespace, "patch", resource, named, "--type=merge", "-p", text]
        return shlex.join(command)

    if scaler := change.autoscaler:
        resource, path, least, most = _BOUNDS[scaler.kind]
        bounds = (least, change.least), (most, change.most)
        written = str if path == _KNATIVE else int
        return patch(
            resource, scaler.name, path, {k: written(n) for k, n in bounds if n is not None}
        )
    if kind not in _API_VERSIONS:
        todo = f"Run {change.replicas} of" if change.replicas else "Stop"
        return f"# {todo} the {kind} {name}. How is not known for this kind."
    if (quiet := change.schedule) is None:
        return patch(kind.lower(), name, ["spec"], {"replicas": change.replicas})
    busy = {
        "timezone": "Etc/UTC",
        "start": f"0 {quiet.until_hour} * * *",
        "end": f"0 {quiet.from_hour} * * *",
        "desiredReplicas": str(change.replicas),
    }
    scaled = {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": _KEDA,
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "scaleTargetRef": {"apiVersion": _API_VERSIONS[kind], "kind": kind, "name": name},
            "minReplicaCount": quiet.replicas,
            "maxReplicaCount": change.replicas,
            "triggers": [{"type": "cron", "metadata": busy}],
        },
    }
    text = yaml.safe_dump(scaled, sort_keys=False)
    return f"# This needs KEDA.\nkubectl apply -f - <<'EOF'\n{text}EOF"
