"""KAI's and Run:ai's fractions. They are annotations; a reservation pod holds each shared card."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gputally.model.units import BYTES_PER_GIB, MIB_PER_GIB
from gputally.sources.kubernetes.objects import Metadata, Pod
from gputally.sources.kubernetes.quantities import parse_quantity
from gputally.sources.kubernetes.settings import KubernetesSettings
from gputally.sources.kubernetes.sharing.virtual import MOST_DEVICES, Slice

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
DEVICES = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
PER_CONTAINER = "nvidia.com/container."
GROUP = "runai-gpu-group"
RESERVED_UUID = "run.ai/reserve_for_gpu_index"  # It holds a UUID, despite its name.

_CONTAINER_MEMORY = re.compile(r"nvidia\.com/container\.(.+)\.gpu-memory\.(request|limit)")


def asks_for_fraction(annotations: Mapping[str, str]) -> bool:
    if FRACTION in annotations or MEMORY in annotations:
        return True
    return any(key.startswith(PER_CONTAINER) for key in annotations)


def is_reservation(metadata: Metadata, settings: KubernetesSettings) -> bool:
    """By namespace alone: anybody could escape their bill by copying a label."""
    return metadata.namespace in settings.reservation_namespaces


def groups_of(metadata: Metadata) -> list[str]:
    """The ids of the shared cards that a pod is on."""
    labels = metadata.labels
    found = [labels[GROUP]] if labels.get(GROUP) else []
    found += (key.partition("/")[2] for key in labels if key.startswith(f"{GROUP}/"))
    return list(dict.fromkeys(found))


def reserved_uuids(reservations: Iterable[Pod]) -> dict[str, str]:
    return {
        group: uuid
        for pod in reservations
        if (uuid := pod.metadata.annotations.get(RESERVED_UUID, "")).startswith("GPU-")
        for group in groups_of(pod.metadata)
    }


def requested_slices(pod: Pod) -> dict[str, Slice]:
    """By container name. Raise ValueError if an annotation is malformed."""
    annotations = pod.metadata.annotations
    names = [each.name for each in (*pod.spec.containers, *pod.spec.init_containers)]
    slices = _per_container(annotations)
    if not slices and (FRACTION in annotations or MEMORY in annotations):
        slices[annotations.get(CONTAINER) or next(iter(names), "")] = _whole_pod(annotations)
    if strangers := [name for name in slices if name not in names]:
        raise ValueError(f"its GPU fraction is for the container {strangers[0][:63]!r}, not in it")
    devices = _positive(annotations, DEVICES) if DEVICES in annotations else 1
    if devices != int(devices) or devices > MOST_DEVICES:
        raise ValueError(f"its annotation {DEVICES} is not a number of cards on one node")
    return {name: replace(each, devices=int(devices)) for name, each in slices.items()}


def assigned_uuids(metadata: Metadata, container: str) -> list[str]:
    listed = metadata.annotations.get(f"{PER_CONTAINER}{container}.gpus.devices", "")
    return [uuid for each in listed.split(",") if (uuid := each.strip()).startswith("GPU-")]


def _per_container(annotations: Mapping[str, str]) -> dict[str, Slice]:
    # Sorted, so that a request comes after its limit and replaces it.
    matches = filter(None, map(_CONTAINER_MEMORY.fullmatch, sorted(annotations)))
    return {
        match[1]: Slice(mem_gib=_positive(annotations, match[0]) / BYTES_PER_GIB)
        for match in matches
    }


def _whole_pod(annotations: Mapping[str, str]) -> Slice:
    key = FRACTION if FRACTION in annotations else MEMORY
    amount = _positive(annotations, key)
    if key == MEMORY and annotations[key].strip().isdecimal():
        return Slice(mem_gib=amount / MIB_PER_GIB)
    if key == FRACTION and amount <= 1:
        return Slice(mem_share=amount)
    expected = "a number between 0 and 1" if key == FRACTION else "a whole number of MiB"
    raise ValueError(f"its annotation {key} is {annotations[key][:40]!r}, not {expected}")


def _positive(annotations: Mapping[str, str], key: str) -> float:
    try:
        if amount := parse_quantity(annotations[key]):
            return amount
    except ValueError:
        pass
    raise ValueError(f"its annotation {key} is {annotations[key][:40]!r}, not a positive number")
