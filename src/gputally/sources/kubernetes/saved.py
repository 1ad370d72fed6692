"""Recognizes saved `kubectl get` output, in JSON or YAML, and sorts its objects by kind."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from gputally.model.errors import SourceError
from gputally.model.scheduler import Reply

_YAML_MARK = re.compile(r"^(?:- )?apiVersion: ", re.MULTILINE)
_KINDS = {
    ("", "Pod"): "pods",
    ("", "Node"): "nodes",
    ("", "Namespace"): "namespaces",
    ("resource.k8s.io", "ResourceClaim"): "claims",
    ("resource.k8s.io", "ResourceSlice"): "slices",
    ("kueue.x-k8s.io", "Workload"): "queued",
    ("kueue.x-k8s.io", "ClusterQueue"): "cluster_queues",
    ("kueue.x-k8s.io", "LocalQueue"): "local_queues",
    ("", "ResourceQuota"): "quotas",
    ("", "Event"): "events",
    ("autoscaling", "HorizontalPodAutoscaler"): "autoscalers",
    **dict.fromkeys(
        [("batch", "Job"), ("apps", "Deployment"), ("apps", "StatefulSet")], "controllers"
    ),
}


def recognize(text: str, origin: str) -> list[Reply]:
    is_json = text[:1000].lstrip().startswith("{")
    if not ('"apiVersion"' in text if is_json else _YAML_MARK.search(text)):
        return []
    from gputally.sources.kubernetes.documents import parse_documents

    lists: defaultdict[str, list[Any]] = defaultdict(list)
    tokens = {}
    try:
        for document in parse_documents(text):
            for kind, items, token in _sorted_out(document):
                lists[kind] += items
                tokens[kind] = token
                if kind == "controllers":  # They own pods too.
                    lists["owners"] += items
    except (ValueError, RecursionError) as error:
        raise SourceError(
            f"{origin} looks like Kubernetes objects, but cannot be read ({error}). Save it again "
            "with `kubectl get nodes,pods -A -o json`."
        ) from None
    return [
        Reply(
            source="kubernetes",
            kind=kind,
            origin=origin,
            text=msgspec.json.encode({"items": items, "metadata": tokens.get(kind, {})}).decode(),
        )
        for kind, items in lists.items()
    ]


def _sorted_out(document: Any) -> Iterator[tuple[str, list[Any], dict[str, str]]]:
    if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
        raise ValueError("an object has no kind; the file may be cut short")
    if document["kind"] in ("Status", "Config", "Table"):
        raise ValueError(f"it is a {document['kind']}, not a list of objects")
    if not document["kind"].endswith("List"):
        yield _kind_of(document, {}), [document], {}
        return
    items, metadata = document.get("items", []), document.get("metadata")
    if not isinstance(items, list):
        raise ValueError("its items are not a list")
    token = metadata.get("continue") if isinstance(metadata, dict) else None
    paging = {"continue": str(token)} if token else {}
    # The API's own lists name the kind once, for all items.
    shared = document | {"kind": document["kind"].removesuffix("List")}
    if not items:
        # kubectl's empty list does not name its kind. Pods are the likeliest.
        yield _kind_of(shared, {}) if shared["kind"] else "pods", [], paging
    for item in items:
        own = {"kind": shared["kind"]} | item if isinstance(item, dict) else None
        yield _kind_of(own or {}, shared), [own or item], paging


def _kind_of(item: dict[str, Any], shared: dict[str, Any]) -> str:
    version, kind = (str(item.get(key) or shared.get(key, "")) for key in ("apiVersion", "kind"))
    return _KINDS.get((version.rpartition("/")[0], kind), "owners")
