"""One cluster's objects, however they were got, and lists of them decoded."""

from collections.abc import Iterable
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, field

from gputally.model.scheduler import Reply
from gputally.sources.kubernetes.documents import without_nulls
from gputally.sources.kubernetes.objects import (
    ClusterQueue,
    Controller,
    Event,
    HorizontalPodAutoscaler,
    LocalQueue,
    NodeObject,
    Object,
    Pod,
    Queued,
    ResourceClaim,
    ResourceQuota,
    ResourceSlice,
)

SOURCE = "kubernetes"
T = TypeVar("T")

# A Reply's kind is one of these names, and its text is a list of such objects.
TYPES: dict[str, type[Object]] = {
    "pods": Pod,
    "nodes": NodeObject,
    "past_nodes": NodeObject,
    "namespaces": Object,
    "owners": Object,
    "claims": ResourceClaim,
    "slices": ResourceSlice,
    "queued": Queued,
    "quotas": ResourceQuota,
    "cluster_queues": ClusterQueue,
    "local_queues": LocalQueue,
    "controllers": Controller,
    "events": Event,
    "autoscalers": HorizontalPodAutoscaler,
}


class Inventory(Struct, kw_only=True):
    """None is a list that could not be had, which is not the same as an empty one."""

    cluster: str | None
    taken_at: float
    pods: list[Pod] | None = None
    nodes: list[NodeObject] | None = None
    past_nodes: list[NodeObject] | None = None  # Gone, but once under a pod that is remembered.
    namespaces: list[Object] | None = None
    owners: list[Object] | None = None
    claims: list[ResourceClaim] | None = None
    slices: list[ResourceSlice] | None = None
    queued: list[Queued] | None = None  # With what a quota refuses: see quotas.py.
    quotas: list[ResourceQuota] | None = None
    cluster_queues: list[ClusterQueue] | None = None
    local_queues: list[LocalQueue] | None = None
    controllers: list[Controller] | None = None
    events: list[Event] | None = None
    autoscalers: list[HorizontalPodAutoscaler] | None = None  # Read only for model servers.
    kueue_version: str = ""  # Of its API, in a live cluster that has it.
    own_namespace: str | None = None  # Of the kubeconfig's context.
    only_namespaces: tuple[str, ...] = ()  # If any: other namespaces' pods are missing.
    cut_short: bool = False  # A list lacks its later pages.
    known_until: dict[str, float] = {}  # By a saved pod's UID or name: its file's time.
    problems: list[str] = []
    notes: list[str] = []


class _Paging(Struct):
    token: str = field(default="", name="continue")


class _Page(Struct, Generic[T]):
    items: list[T] | None
    metadata: _Paging = field(default_factory=_Paging)


@cache
def _decoder(item_type: type) -> msgspec.json.Decoder[_Page[Any]]:
    return msgspec.json.Decoder(_Page[item_type], strict=False)  # type: ignore[valid-type]


def parse_page(text: bytes | str, item_type: type[T], problems: list[str]) -> tuple[list[T], str]:
    """A list's items and its continue token. Raise ValueError if the text is not a list."""
    try:
        page = _decoder(cast(type, item_type)).decode(text)
        return page.items or [], page.metadata.token
    except msgspec.ValidationError:
        page = _decoder(Raw).decode(text)
    items = []
    for raw in page.items or ():
        content = without_nulls(msgspec.json.decode(raw))
        try:
            items.append(msgspec.convert(content, item_type, strict=False))
        except msgspec.ValidationError as error:
            problems.append(f"{_name_of(content)} cannot be read, and is left out: {error}.")
    return items, page.metadata.token


def _name_of(content: Any) -> str:
    try:
        metadata = content["metadata"]
        return "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))
    except (TypeError, KeyError, AttributeError):
        return "An object without a name"


def inventories_of(replies: Iterable[Reply], name: str | None, now: float) -> list[Inventory]:
    """One per cluster. Saved objects name no cluster, and are called `name`."""
    inventories: dict[str | None, Inventory] = {}
    for reply in sorted(replies, key=lambda reply: reply.taken_at or now):
        cluster = reply.cluster or name
        inventory = inventories.setdefault(cluster, Inventory(cluster=cluster, taken_at=now))
        inventory.taken_at = reply.taken_at or now
        if only := reply.details.get("namespaces"):
            inventory.only_namespaces = tuple(only.split(","))
        if reply.kind in TYPES:
            _add(inventory, reply)
    return list(inventories.values())


def _add(inventory: Inventory, reply: Reply) -> None:
    try:
        items, token = parse_page(reply.text, TYPES[reply.kind], inventory.problems)
    except (ValueError, RecursionError) as error:
        inventory.problems.append(f"{reply.origin}: its {reply.kind} are damaged ({error}).")
        return
    if token:
        inventory.cut_short = True
        inventory.problems.append(
            f"{reply.origin} is one page of a longer list of {reply.kind}. Save it with "
            "`kubectl get`, which fetches them all."
        )
    if until := reply.known_until(reply.taken_at or inventory.taken_at):
        pods = (each for each in items if isinstance(each, Pod))
        inventory.known_until |= {pod.metadata.uid or pod.id: until for pod in pods}
    # The same object in two files counts once, as the later file has it.
    known: list[Object] = getattr(inventory, reply.kind) or []
    distinct = {
        each.metadata.uid or (each.metadata.namespace, each.metadata.name): each
        for each in (*known, *items)
    }
    setattr(inventory, reply.kind, list(distinct.values()))
