"""Advice as a patch for the object that owns the pods. It is only ever shown."""

import json
import math
import shlex
import textwrap
from collections.abc import Sequence
from typing import Any

import yaml

from gputally.model.advice import Change, NodeLayout, Offer
from gputally.model.fleet import Snapshot, Stock
from gputally.model.runs import Run, Sharing
from gputally.model.units import MIB_PER_GIB
from gputally.sources.kubernetes import labels
from gputally.sources.kubernetes.scaling import own_autoscaler as own_autoscaler
from gputally.sources.kubernetes.scaling import scaling_text as scaling_text
from gputally.sources.kubernetes.sharing import fractions, slices, virtual
from gputally.sources.kubernetes.sharing.plugins import NVIDIA

HOW_TO_APPLY = (
    "A kubectl patch restarts the workload's pods. Make the same change in its chart or manifest, "
    "or the next deployment undoes it."
)

_TEMPLATE = ("spec", "template")
_TEMPLATES = {
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), _TEMPLATE),
    "CronJob": ("spec", "jobTemplate", *_TEMPLATE),
}
_FIXED_TEMPLATES = {"Job": _TEMPLATE, "Pod": ()}  # The server refuses to change these.
_API_VERSIONS = {"Pod": "v1", "Job": "batch/v1", "CronJob": "batch/v1"}  # The others are in apps.
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_XGPU = "xgpu"
_ANNOTATING = ("kai-scheduler", "runai-scheduler")
_BY_SCHEDULER = {scheme.scheduler: scheme for scheme in virtual.SCHEMES}
_PINS = ("kubernetes.io/hostname", *labels.INSTANCE_TYPE[:1])

Fields = dict[str, Any]


def fraction_schemes(snapshot: Snapshot, stock: Stock) -> list[str]:
    """HAMi and Volcano show on the node. The others show only in pods that use them."""
    if stock.resource == virtual.VOLCANO.number:
        return [virtual.VOLCANO.scheduler]
    if stock.resource == NVIDIA and stock.uuids:
        return [virtual.HAMI.scheduler]
    found = set()
    for run in snapshot.runs or () if stock.resource == NVIDIA else ():
        for grant in run.grants:
            if grant.sharing is Sharing.FRACTION and run.scheduler in _ANNOTATING:
                found.add(run.scheduler)
            elif grant.sharing is Sharing.VGPU and grant.model == stock.model and not grant.uuids:
                found |= {_XGPU} if run.scheduler == virtual.VOLCANO.scheduler else set()
    return sorted(found)


def change_text(change: Change) -> str:
    namespace, kind, name = change.run.workload.split("/", 2)
    if _changes_claim(change):
        return _claim_text(change)
    text = json.dumps(_patch_of(kind, change), separators=(",", ":"))
    if kind not in _TEMPLATES | _FIXED_TEMPLATES:
        return f"# Merge this into the pod template of the {kind}; null removes a key.\n{text}"
    if kind in _FIXED_TEMPLATES:
        command = ["kubectl", "patch", "--local", "-f", "manifest.yaml", "-o", "yaml", "-p", text]
        return f"# A {kind} cannot be changed. This rewrites its manifest.\n{shlex.join(command)}"
    return shlex.join(["kubectl", "-n", namespace, "patch", kind.lower(), name, "-p", text])


def overlay(change: Change) -> str | None:
    """For Kustomize, which can merge containers by name only in Kubernetes' own kinds."""
    _, kind, name = change.run.workload.split("/", 2)
    if kind not in _TEMPLATES | _FIXED_TEMPLATES or _changes_claim(change):
        return None
    patch = _patch_of(kind, change)
    metadata = {"name": name} | patch.pop("metadata", {})
    head = {"apiVersion": _API_VERSIONS.get(kind, "apps/v1"), "kind": kind, "metadata": metadata}
    text = yaml.dump(head | patch, Dumper=_DUMPER, sort_keys=False)
    # With a target, it applies whether or not the manifest names its namespace.
    target = json.dumps({"kind": kind, "name": name.replace(".", "[.]")})
    lines = ["# Or add this to its kustomization.yaml:", "patches:", f"- target: {target}"]
    return "\n".join([*lines, "  patch: |-", textwrap.indent(text.rstrip(), "    ")])


def _changes_claim(change: Change) -> bool:
    resources = [grant.resource for grant in change.run.grants]
    resources += [change.offer.resource] if change.offer else []
    return change.gpus is not None and any(each in slices.CLASSES for each in resources)


def _patch_of(kind: str, change: Change) -> Fields:
    """Of the pod template alone, where it is not known where the kind keeps that."""
    patch = pod_patch(change)
    for key in reversed((_TEMPLATES | _FIXED_TEMPLATES).get(kind, ())):
        patch = {key: patch}
    return patch


def pod_patch(change: Change) -> Fields:
    """A strategic merge patch of a pod or a pod template."""
    run = change.run
    gpus: Fields = {}
    spec: Fields = {}
    metadata: Fields = {}
    if change.gpus is not None:
        gpus, annotations = _released(run)
        if change.offer:
            _ask(change.offer, change, gpus, spec, annotations)
        elif change.gpus:
            gpus[run.grants[0].resource or NVIDIA] = change.gpus
        if change.offer or not change.gpus:
            spec |= _placement(change)
        metadata = {"metadata": {"annotations": annotations}} if annotations else {}
    # Only requests are lowered: a limit that stays is room for a burst.
    host = {"cpu": change.cpus, "memory": change.host_mem_gib and f"{change.host_mem_gib}Gi"}
    resources = {"limits": gpus, "requests": gpus | {k: v for k, v in host.items() if v}}
    container = {"name": run.container, "resources": {k: v for k, v in resources.items() if v}}
    spec["initContainers" if run.role else "containers"] = [container]
    if change.limit_seconds:
        spec["activeDeadlineSeconds"] = round(change.limit_seconds)
    return metadata | {"spec": spec}


def _released(run: Run) -> tuple[Fields, Fields]:
    """The resources and annotations by which it asks now, each set to null."""
    names = {grant.resource or NVIDIA for grant in run.grants}
    sharings = {grant.sharing for grant in run.grants}
    if sharings & {Sharing.VGPU, Sharing.FRACTION}:
        names |= virtual.RESOURCES
    annotated = Sharing.FRACTION in sharings
    keys = (fractions.FRACTION, fractions.MEMORY, fractions.DEVICES) if annotated else ()
    return dict.fromkeys(sorted(names)), dict.fromkeys(keys)


def _ask(offer: Offer, change: Change, gpus: Fields, spec: Fields, annotations: Fields) -> None:
    percent = 100 // offer.sharers
    if offer.scheme in _ANNOTATING:
        annotations[fractions.FRACTION] = f"{1 / offer.sharers:g}"
        annotations[fractions.CONTAINER] = change.run.container
    elif offer.scheme == _XGPU:
        units = offer.mem_gib * MIB_PER_GIB / virtual.XGPU_UNIT_MIB
        gpus[virtual.XGPU_MEMORY] = math.floor(units)
    elif scheme := _BY_SCHEDULER.get(offer.scheme or ""):
        gpus |= {scheme.number: 1, scheme.memory_percent: percent}
    else:
        gpus[offer.resource or NVIDIA] = change.gpus
    if offer.scheme == _XGPU or offer.resource.startswith("volcano.sh/"):
        spec["schedulerName"] = virtual.VOLCANO.scheduler
    elif offer.scheme:
        spec["schedulerName"] = offer.scheme


def _placement(change: Change) -> Fields:
    origin, node = change.origin, change.offer and change.offer.node
    wanted = node.selector if node else {}
    if origin and origin.selector == wanted:
        return {}
    dropped = dict.fromkeys((*(origin.selector if origin else ()), *_PINS))
    fields: Fields = {"nodeSelector": dropped | wanted}
    tolerated = origin.taints if origin else ()
    # A patch replaces the whole list, so it is touched only where it must be.
    if node and not set(node.taints) <= set(tolerated):
        keys = dict.fromkeys((*tolerated, *node.taints))
        fields["tolerations"] = [{"key": key, "operator": "Exists"} for key in keys]
    return fields


def _claim_text(change: Change) -> str:
    """A claim's template cannot be patched, and its name is not ours to choose."""
    offer = change.offer
    if not change.gpus:
        return "# Remove the GPU from the pod's resourceClaims and the container's claims."
    resource = offer.resource if offer else change.run.grants[0].resource
    if resource not in slices.CLASSES:
        return f"# Remove the GPU's resource claim, and set the limit {resource}: {change.gpus}."
    request: Fields = {"deviceClassName": resource, "count": change.gpus}
    if offer and offer.hardware.profile:
        profile = offer.hardware.profile.name
        test = f"device.attributes['gpu.nvidia.com'].profile == '{profile}'"
        request["selectors"] = [{"cel": {"expression": test}}]
    devices = {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}
    lines = ["# Give the pod a ResourceClaimTemplate with this spec.spec:", json.dumps(devices)]
    if placement := _placement(change) if offer else None:
        lines += ["# and merge this into the pod's spec:", json.dumps(placement)]
    return "\n".join(lines)


def layout_text(layouts: Sequence[NodeLayout]) -> str:
    """The GPU Operator's MIG manager applies the config that a node's label names."""
    lines = [
        "# Add the configs to the MIG manager's ConfigMap (migManager.config.name), and set",
        "# mig.strategy to mixed. Then, with no GPU pod left on the node:",
    ]
    for layout in layouts:
        node, label = layout.node.name, f"nvidia.com/mig.config={layout.config_name}"
        lines.append(shlex.join(["kubectl", "label", "node", node, label, "--overwrite"]))
    return "\n".join(lines)
