"""A first config, for the cluster that is found."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Sequence

from gputally.dataset.base import Dataset
from gputally.dataset.connect.telemetry import prometheus_to_suggest
from gputally.model.fleet import Node, Snapshot
from gputally.model.runs import Sharing
from gputally.model.units import counted
from gputally.reports.alerts.entries import DEFAULTS_FILE
from gputally.rules.policies.cancel_zero_gpu_jobs import SAFE_ENTRY
from gputally.sources.schedulers import SYSTEMS, leading

_OVER_SHARE = 1.5  # A job may take this many times its GPUs' share of a node before it is told.
_MAIL = """\
# To mail people, fill these in. `gputally alerts --preview` shows the mails, and `--send` sends
# them, for every entry below that does not say `enabled: false`.
# sender: hpc@example.org
# reply-to: help@example.org
# email-domain-name: "@example.org"
# smtp-server: localhost
"""
_LOGS = "# violation-logs-path: /var/lib/gputally/violations\n"


def initial_config(data: Dataset) -> str:
    snapshots = data.snapshots(required=False)
    return config_text(snapshots, _sources(data, snapshots), "config init")


def public_prometheus(data: Dataset) -> str | None:
    """Anybody may read a config, and a URL's user or query may hold a secret."""
    url = data.settings.prometheus
    return url if url and not {"@", "?"} & set(url) else None


def config_text(snapshots: Sequence[Snapshot], own_settings: str, command: str) -> str:
    systems = {snapshot.system for snapshot in snapshots}
    found = [line for snapshot in snapshots for line in _described(snapshot)]
    parts = [
        _comment(
            f"Written by `gputally {command}`. Check changes with `gputally config check`.",
            *(found or ["No cluster was found, so these are only the defaults."]),
        ),
        own_settings,
        _MAIL + ("" if "violation-logs-path" in own_settings else _LOGS),
        *(SYSTEMS[system].TRAITS.config_template for system in sorted(systems)),
        _comment(
            "Each key below is an entry of the rule that it names; the manual lists them all. Any "
            "entry can be narrowed with cluster, partitions, groups (accounts or namespaces), "
            "selector (pod labels) and excluded_users, and copied to admin_emails."
        ),
        DEFAULTS_FILE.read_text(),
        *(entry for snapshot in snapshots for entry in _shape_entries(snapshot)),
        SAFE_ENTRY,
    ]
    return "\n".join(filter(None, parts))


def _comment(*paragraphs: str) -> str:
    lines = (line for each in paragraphs for line in textwrap.wrap(each, 96))
    return "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in lines)


def _described(snapshot: Snapshot) -> list[str]:
    models: Counter[str] = Counter()
    for stock in (stock for node in snapshot.nodes for stock in node.stocks):
        models[stock.model or "untyped"] += stock.total
    offer = ", ".join(f"{count:,} {model}" for model, count in models.most_common()) or "no GPUs"
    nodes = counted(sum(bool(node.stocks) for node in snapshot.nodes), "node")
    return [f"Found {snapshot.cluster or 'a cluster'} ({snapshot.system}): {offer} on {nodes}."]


def _sources(data: Dataset, snapshots: list[Snapshot]) -> str:
    settings = data.settings
    lines = [f"cluster: {json.dumps(settings.cluster)}"] if settings.cluster else []
    lines += [f"kubeconfig: {json.dumps(settings.kubeconfig)}"] if settings.kubeconfig else []
    if url := public_prometheus(data):
        return "\n".join([*lines, f"prometheus: {json.dumps(url)}", ""])
    # The system that can do least without it has the last word.
    traits = [SYSTEMS[snapshot.system].TRAITS for snapshot in snapshots] or [leading(set()).TRAITS]
    without = min(traits, key=lambda each: each.has_accounting).without_telemetry
    lines.append(f"# Without Prometheus, {without}.")
    if found := prometheus_to_suggest(data):
        lines.append("# This one was found by its labels, which any tenant can set.")
    lines.append(f"# prometheus: {found or 'http://prometheus:9090'}")
    return "\n".join([*lines, ""])


def _shape_entries(snapshot: Snapshot) -> list[str]:
    """The rules whose thresholds follow from a node's size, for each pool of like nodes."""
    shapes: dict[str, set[tuple[float, float, float] | None]] = {}
    for node in (node for node in snapshot.nodes if node.stocks):
        for pool in node.pools:
            shapes.setdefault(pool, set()).add(_shape(node))
    pools: dict[tuple[float, float, float], list[str]] = {}
    for pool, own in shapes.items():
        if len(own) == 1 and (shape := next(iter(own))):
            pools.setdefault(shape, []).append(pool)
    entries = []
    for (gpus, cpus, gib), names in pools.items():
        where = [f"cluster: {json.dumps(snapshot.cluster)}"] if snapshot.cluster else []
        where += [f"partitions: {json.dumps(names)}", "min_run_time: 1h"]
        cores, memory = max(1, int(cpus / gpus)), max(1, int(gib / gpus))
        rules = {
            "too-many-cores-per-gpu": [
                f"cores_per_gpu_target: {cores}",
                f"cores_per_gpu_limit: {cores * _OVER_SHARE:g}",
                "gpu_hours_threshold: 24",
            ],
            "too-much-cpu-mem-per-gpu": [
                f"cpu_mem_per_gpu_target: {memory}",
                f"cpu_mem_per_gpu_limit: {memory * _OVER_SHARE:g}",
                "mem_eff_thres: 0.8",
                "gpu_hours_threshold: 24",
            ],
        }
        if SYSTEMS[snapshot.system].TRAITS.runs_span_nodes:
            rules["multinode-gpu-fragmentation"] = [f"gpus_per_node: {gpus:g}"]
        suffix = re.sub(r"[^\w.-]", "-", "-".join(filter(None, (snapshot.cluster, names[0]))))
        entries.append(
            _comment(
                f"A node of {', '.join(names)} has {gpus:g} GPUs, {cpus:g} CPUs, {gib:.0f} GiB."
            )
            + "".join(
                f"{rule}-{suffix}:\n" + "".join(f"  {line}\n" for line in where + keys)
                for rule, keys in rules.items()
            )
        )
    return entries


def _shape(node: Node) -> tuple[float, float, float] | None:
    """None where a share says nothing: a node with one GPU, or with cards that are divided."""
    gpus = sum(stock.total for stock in node.stocks)
    whole = all(stock.sharing is Sharing.NONE for stock in node.stocks)
    if not (whole and gpus > 1 and node.cpus and node.mem_gib):
        return None
    return gpus, node.cpus, round(node.mem_gib)
