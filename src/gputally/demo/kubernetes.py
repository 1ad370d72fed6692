"""The Kubernetes cluster, as its API server would list it. Finished pods are still there."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from gputally.demo.fleet import Fleet
from gputally.demo.habits import SERVICES, Service, split_name
from gputally.demo.hardware import (
    KUBERNETES,
    ON_NODE,
    POOLS,
    SHARES_OF_A_CARD,
    DemoDevice,
    DemoPool,
    steady_uuid,
)
from gputally.demo.jobs import Job
from gputally.model.runs import Sharing
from gputally.model.scheduler import Reply
from gputally.model.window import iso_utc

Object = dict[str, Any]

_GPU = "nvidia.com/gpu"
_GROUP = "eks.amazonaws.com/nodegroup"
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_HAMI_SPLIT = 10
_SCHEDULERS = {Sharing.FRACTION: "kai-scheduler", Sharing.VGPU: "hami-scheduler"}


class PodName(Struct, frozen=True):
    namespace: str
    pod: str
    container: str
    uid: str


def pod_name(job: Job, rank: int) -> PodName:
    """Of the job's pod on its first, second or later node."""
    name, container = f"{_controller(job)[2]}-{_suffix(job.number)}", "main"
    if job.kind == "PyTorchJob":
        role = f"worker-{rank - 1}" if rank else "master-0"
        name, container = f"{_controller(job)[2]}-{role}", "pytorch"
    elif job.kind == "Pod":
        name, container = f"{job.name}-{job.owner}", "notebook"
    elif job.kind == "Notebook":
        name, container = f"{job.name}-0", "notebook"
    return PodName(job.group, name, container, steady_uuid(f"pod {job.number} {rank}"))


def vgpu_mib(job: Job) -> int:
    return job.ask.pool.model.mem_mib * job.ask.shares // SHARES_OF_A_CARD


def kubernetes_replies(fleet: Fleet) -> list[Reply]:
    jobs = fleet.jobs_of(KUBERNETES)
    pools = [pool for pool in POOLS.values() if pool.cluster == KUBERNETES]
    queued = [job for job in jobs if job.queue and job.started_at is None]
    # A pod that was deleted as it waited has left nothing behind.
    pods = [
        _pod(job, rank, fleet.now)
        for job in jobs
        for rank in range(0 if job.given_up_at or job in queued else job.ask.nodes)
    ]
    lists = {
        "nodes": [_node(pool, name) for pool in pools for name in pool.node_names],
        "pods": [*pods, *_reservations([job for job in jobs if not job.is_over(fleet.now)])],
        "claims": [],
        "autoscalers": [_autoscaler(e) for e in SERVICES if e.by_day and e.kind == "Deployment"],
        "queued": [_workload(job, fleet.now) for job in queued],
    }
    return [
        Reply(
            source="kubernetes",
            kind=kind,
            text=msgspec.json.encode({"metadata": {}, "items": items}).decode(),
            origin="the simulated Kubernetes",
            cluster=KUBERNETES,
            taken_at=fleet.now,
        )
        for kind, items in lists.items()
    ]


def _autoscaler(service: Service) -> Object:
    namespace, name = split_name(service.name)
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": service.kind, "name": name},
        "minReplicas": service.replicas,
        "maxReplicas": service.replicas + service.by_day,
    }
    return {"metadata": {"namespace": namespace, "name": name}, "spec": spec}


def _suffix(seed: object, length: int = 5) -> str:
    digest = hashlib.sha256(str(seed).encode()).digest()
    return "".join(_NAME_LETTERS[byte % len(_NAME_LETTERS)] for byte in digest[:length])


def _template_hash(job: Job) -> str:
    return _suffix((job.name, job.revision), 9)


def _controller(job: Job) -> tuple[str, str, str]:
    """The API version, kind and name of the pod's direct owner."""
    if job.kind == "Deployment":
        return "apps/v1", "ReplicaSet", f"{job.name}-{_template_hash(job)}"
    if job.kind == "InferenceService":
        return "apps/v1", "ReplicaSet", f"{job.name}-predictor-{_template_hash(job)}"
    if job.kind == "Notebook":
        return "apps/v1", "StatefulSet", job.name
    version = "batch/v1" if job.kind == "Job" else "kubeflow.org/v1"
    return version, job.kind, f"{job.name}-{job.number}"


def _node(pool: DemoPool, name: str) -> Object:
    model, devices = pool.model, ON_NODE[name]
    product = model.name.replace(" ", "-")
    sliced = pool.sharing is Sharing.TIME_SLICING
    labels = {
        "kubernetes.io/hostname": name,
        "node.kubernetes.io/instance-type": pool.instance_type,
        _GROUP: pool.name,
        "eks.amazonaws.com/capacityType": "SPOT" if pool.spot else "ON_DEMAND",
        f"{_GPU}.product": f"{product}-SHARED" if sliced else product,
        f"{_GPU}.count": str(pool.cards),
        f"{_GPU}.memory": str(model.mem_mib),
        f"{_GPU}.replicas": str(SHARES_OF_A_CARD if sliced else 1),
        f"{_GPU}.sharing-strategy": "time-slicing" if sliced else "none",
        "nvidia.com/mig.strategy": "mixed" if pool.partitioned else "none",
    }
    units = Counter(_resource(device.profile) for device in devices)
    units[_GPU] *= (
        SHARES_OF_A_CARD if sliced else _HAMI_SPLIT if pool.sharing is Sharing.VGPU else 1
    )
    for device in filter(lambda each: each.profile, devices):
        resource = _resource(device.profile)
        labels[f"{resource}.count"] = str(units[resource])
        labels[f"{resource}.memory"] = str(device.mem_mib)
        labels[f"{resource}.product"] = f"{product}-MIG-{device.profile}"
    annotations = {}
    if pool.sharing is Sharing.VGPU:
        card = {"count": _HAMI_SPLIT, "devmem": model.mem_mib, "devcore": 100, "health": True}
        cards = [{"id": d.uuid, "index": d.index, "type": model.name, **card} for d in devices]
        annotations["hami.io/node-nvidia-register"] = msgspec.json.encode(cards).decode()
    capacity = {"cpu": str(pool.cpus), "memory": f"{pool.mem_gib}Gi", "pods": "110"}
    capacity |= {resource: str(count) for resource, count in units.items()}
    metadata = {
        "name": name,
        "uid": steady_uuid(name),
        "labels": labels,
        "annotations": annotations,
    }
    ready = [{"type": "Ready", "status": "True"}]
    status = {"capacity": capacity, "allocatable": capacity, "conditions": ready}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {}, "status": status}


def _resource(profile: str | None) -> str:
    return f"nvidia.com/mig-{profile}" if profile else _GPU


def _pod(job: Job, rank: int, now: int) -> Object:
    ask, name = job.ask, pod_name(job, rank)
    metadata = _metadata(job, name)
    limits = {"memory": f"{ask.mem_gib}Gi"} | _share(job, name, metadata)
    resources = {"limits": limits, "requests": {"cpu": str(ask.cpus)} | limits}
    image = f"registry.example/{job.group}/{job.name}"
    spec = {
        "containers": [{"name": name.container, "image": image, "resources": resources}],
        "nodeSelector": {_GROUP: ask.pool_name},
        "schedulerName": _SCHEDULERS.get(ask.pool.sharing, "default-scheduler"),
    }
    if job.hold:
        spec["schedulingGates"] = [{"name": job.hold}]
    if job.devices:
        spec["nodeName"] = job.nodes[rank]
    status = _status(job, name.container, now)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def _workload(job: Job, now: int) -> Object:
    pod = _pod(job, 0, now)
    condition = {
        "type": "QuotaReserved",
        "status": "False",
        "reason": "Pending",
        "message": f"couldn't assign flavors to pod set main: insufficient unused quota for {_GPU} "
        f"in flavor {job.ask.pool_name}, {job.ask.gpus // 2} more needed",
    }
    template = {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}
    pod_set = {"name": "main", "count": job.ask.nodes, "template": template}
    return {
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": "Workload",
        "metadata": pod["metadata"] | {"name": f"{job.kind.lower()}-{_controller(job)[2]}"},
        "spec": {"queueName": job.queue, "podSets": [pod_set]},
        "status": {"conditions": [condition]},
    }


def _metadata(job: Job, name: PodName) -> Object:
    labels = {"app.kubernetes.io/name": job.name}
    metadata: Object = {
        "namespace": name.namespace,
        "name": name.pod,
        "uid": name.uid,
        "creationTimestamp": iso_utc(job.submitted_at),
        "labels": labels,
        "annotations": {"user": job.owner} if job.owner else {},
    }
    if job.kind == "Pod":
        labels["component"] = "singleuser-server"
        metadata["annotations"] = {"hub.jupyter.org/username": job.owner}
        return metadata
    version, kind, owner = _controller(job)
    reference = {"apiVersion": version, "kind": kind, "name": owner, "uid": steady_uuid(owner)}
    metadata["ownerReferences"] = [reference | {"controller": True}]
    if kind == "ReplicaSet":
        labels["pod-template-hash"] = _template_hash(job)
    if job.kind == "InferenceService":
        labels["serving.kserve.io/inferenceservice"] = job.name
    if job.kind == "Notebook":
        labels["notebook-name"] = job.name
    return metadata


def _share(job: Job, name: PodName, metadata: Object) -> dict[str, str]:
    """Its GPU limits. What its scheme keeps in labels and annotations goes into `metadata`."""
    ask, annotations = job.ask, metadata["annotations"]
    if ask.pool.sharing is Sharing.FRACTION:
        annotations["gpu-fraction"] = str(ask.shares / SHARES_OF_A_CARD)
        metadata["labels"]["kai.scheduler/queue"] = job.group
        for card in job.devices:
            metadata["labels"]["runai-gpu-group"] = _kai_group(card)
            annotations[f"nvidia.com/container.{name.container}.gpus.devices"] = card.uuid
        return {}
    if ask.pool.sharing is Sharing.VGPU:
        mib, cores = vgpu_mib(job), 100 * ask.shares // SHARES_OF_A_CARD
        for card in job.devices:
            annotations["hami.io/vgpu-devices-allocated"] = f"{card.uuid},NVIDIA,{mib},{cores}:;"
        return {_GPU: "1", "nvidia.com/gpumem": str(mib), "nvidia.com/gpucores": str(cores)}
    return {_resource(ask.profile): str(ask.gpus)}


def _status(job: Job, container: str, now: int) -> Object:
    if job.started_at is None:
        nodes = sum(pool.nodes for pool in POOLS.values() if pool.cluster == KUBERNETES)
        own = job.ask.pool.nodes
        condition = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable",
            "message": f"0/{nodes} nodes are available: {own} Insufficient "
            f"{_resource(job.ask.profile)}, {nodes - own} node(s) didn't match Pod's node "
            "affinity/selector.",
        }
        return {"phase": "Pending", "conditions": [condition]}
    started = iso_utc(job.started_at)
    phase, state = "Running", {"running": {"startedAt": started}}
    if job.is_over(now):
        failed = job.outcome != "COMPLETED"
        phase, ended = "Failed" if failed else "Succeeded", iso_utc(job.started_at + job.seconds)
        reason = "Error" if failed else "Completed"
        state = {"terminated": {"reason": reason, "startedAt": started, "finishedAt": ended}}
    return {
        "phase": phase,
        "startTime": started,
        "conditions": [{"type": "PodScheduled", "status": "True", "lastTransitionTime": started}],
        "containerStatuses": [{"name": container, "restartCount": 0, "state": state}],
    }


def _kai_group(card: DemoDevice) -> str:
    return steady_uuid(f"group {card.uuid}")


def _reservations(current: list[Job]) -> Iterator[Object]:
    """KAI holds each card that it shares with a pod of its own."""
    sharers = (job for job in current if job.ask.pool.sharing is Sharing.FRACTION)
    for card in dict.fromkeys(card for job in sharers for card in job.devices):
        name = f"gpu-reservation-{card.node}-{_suffix(card.uuid)}"
        container = {"name": "resource-reservation", "resources": {"limits": {_GPU: "1"}}}
        yield {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "namespace": "kai-resource-reservation",
                "name": name,
                "uid": steady_uuid(name),
                "labels": {"app": "kai-resource-reservation", "runai-gpu-group": _kai_group(card)},
                "annotations": {"run.ai/reserve_for_gpu_index": card.uuid},
            },
            "spec": {"nodeName": card.node, "containers": [container]},
            "status": {"phase": "Running"},
        }
