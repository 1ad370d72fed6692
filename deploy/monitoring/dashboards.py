"""Every panel of every dashboard."""

import promql as q
from grafana import bars, dashboard, graph, row, stack, stat, variable

CLUSTER = 'cluster=~"$cluster"'
CARDS = 'UUID=~"$card"'
MIG = f'GPU_I_ID!="", {CLUSTER}'
GPU = "GPU {{gpu}}"
SLICE = "{{host}} {{gpu}}.{{GPU_I_ID}} ({{GPU_I_PROFILE}})"
HELD = "{{space}} {{holder}} on {{host}} {{gpu}} {{GPU_I_PROFILE}}"
SHARED = "On a shared card this is the whole card's, unless the exporter has per-pod figures."
MEASURED = "Cards whose use is unknown are left out, not counted as idle."


def ours(metric: str, by: str = "", where: str = "") -> str:
    """A sum of gputally's own series. Every replica of the server gives the same ones."""
    series = f"gputally_{metric}{{{', '.join(filter(None, [CLUSTER, where]))}}}"
    return f"sum by ({by}) (max without (instance, pod) ({series}))"


def hours(state: str, by: str = "") -> str:
    return ours("last_day_card_seconds", by, f'state=~"{state}"') + " / 3600"


def cost(state: str, by: str = "currency") -> str:
    return ours("last_day_cost", by, f'state="{state}"')


def hami(new: str, old: str) -> str:
    series = q.first_of(f"{new}{{{CLUSTER}}} or {old}{{{CLUSTER}}}", "holder", *_HAMI_POD)
    series = q.first_of(series, "space", "podnamespace", "exported_namespace", "namespace")
    series = q.first_of(series, "part", "ctrname", "exported_container", "container")
    series = q.first_of(series, "slice", "vdeviceid", "vdevice_index")
    return f"max by (cluster, space, holder, part, slice) ({series})"


def xgpu(title: str, by: str, legend: str) -> list[dict]:
    def total(name: str) -> str:
        # A slice's gpu_index is CARD|SLICE.
        series = f'label_replace(xgpu_{name}{{{CLUSTER}}}, "card", "$1", "gpu_index", "([0-9]+).*")'
        return f"sum by ({by}) ({series})"

    memory = {f"{legend} given": total("memory_total"), f"{legend} used": total("memory_used")}
    compute = {f"{legend} given": total("core_percentage_total")}
    compute[f"{legend} used"] = total("core_percentage_used")
    return [
        graph(f"xGPU memory by {title}", "bytes", memory),
        graph(f"xGPU compute by {title}", "percent", compute, "100% is one card."),
    ]


_HAMI_POD = ("podname", "exported_pod", "pod")
_VGPU = "{{space}}/{{holder}} {{part}} {{slice}}"
_XGPU = f"xgpu_memory_total{{{CLUSTER}}}"
_CCE_CARD = f'{{gpu_index!~".*[|].*", {CLUSTER}}}'
_SEEN = q.on_host("last_over_time(DCGM_FI_DEV_FB_USED[$__range]) or DCGM_FI_DEV_FB_USED_BYTES")
# Google Managed Prometheus takes no pattern for a metric's name.
_ANY = "gputally_gpus or DCGM_FI_DEV_FB_USED or DCGM_FI_DEV_FB_USED_BYTES or xgpu_memory_total"
_CLUSTERS = variable(
    "cluster", f"group by (cluster) ({_ANY})", '/cluster="([^"]+)"/', several=True, all_value=".*"
)
_NODE = variable("node", f"group by (host) ({_SEEN})", '/host="([^"]+)"/', several=False)
_CARD = variable(
    "card",
    f"group by (UUID, gpu) ({_SEEN} and on (host) {q.constant(1, 'host', '$node')})",
    '/UUID="(?<value>[^"]+)".*gpu="(?<text>[^"]+)"/',
    several=True,
)

FLEET = [
    stat("GPUs", "short", ours("gpus"), "As users ask for them: a MIG instance is one."),
    stat("Free", "short", ours("gpus", where='state="free"')),
    stat("Cards held", "short", ours("cluster_requested_cards")),
    stat("Cards at work", "short", ours("cluster_used_cards"), MEASURED),
    stat("Cards reporting", "short", f"count({q.memory_used(CLUSTER)})"),
    stat("Power", "watt", f"sum({q.per_card(q.POWER, CLUSTER)})"),
    stack("GPUs by state", "short", {"{{state}}": ours("gpus", "state")}),
    bars("Free by model", "short", {"{{model}}": ours("gpus", "model", 'state="free"')}),
    graph(
        *("Cards: owned, held, measured and at work", "short"),
        {n: ours(f"cluster_{n}_cards") for n in ("capacity", "requested", "measured", "used")},
        MEASURED,
    ),
    graph(
        *("GPU memory", "bytes"),
        {n: ours(f"cluster_memory_{n}_bytes") for n in ("capacity", "requested", "used")},
    ),
    graph(
        "GPUs waited for",
        "short",
        {"{{cluster}} {{pool}}": ours("pool_pending_gpus", "cluster, pool")},
    ),
    bars(
        *("Health findings", "short"),
        {
            "{{node}}: {{check}} ({{severity}})": ours(
                "health_findings", "cluster, node, check, severity"
            )
        },
    ),
]

NODE = [
    stat("Cards", "short", f"count({q.memory_used(CARDS)})"),
    stat("Mean utilisation", "percentunit", f"avg({q.utilisation(CARDS)})"),
    stat("Hottest card", "celsius", f"max({q.per_card(q.HEAT, CARDS)})"),
    stat("Mean temperature", "celsius", f"avg({q.per_card(q.HEAT, CARDS)})"),
    stat("Total power", "watt", f"sum({q.per_card(q.POWER, CARDS)})"),
    stat("Power limit", "watt", f"sum({q.per_card(q.LIMIT, CARDS)})"),
    graph("Utilisation", "percentunit", {GPU: q.utilisation(CARDS)}),
    graph(
        *("Memory", "bytes"),
        {GPU: q.memory_used(CARDS), f"{GPU} size": f"sum by ({q.CARD}) {q.capacity(CARDS)}"},
    ),
    graph("SM activity", "percentunit", {GPU: q.activity(q.SM, CARDS)}),
    graph("Tensor core activity", "percentunit", {GPU: q.activity(q.TENSOR, CARDS)}),
    graph("Temperature", "celsius", {GPU: q.per_card(q.HEAT, CARDS)}),
    graph("Power", "watt", {GPU: q.per_card(q.POWER, CARDS)}),
    graph("SM clock", "hertz", {GPU: q.per_card(q.CLOCK, CARDS)}),
    graph(
        *("Why the clock is low", "bool_yes_no"),
        {
            f"{GPU} heat or hardware": q.slowed(CARDS),
            f"{GPU} power cap": f"floor({q.per_card(q.REASONS, CARDS)} / 4) % 2",
        },
    ),
    graph("Last XID", "none", {GPU: q.per_card(q.XID, CARDS)}, "A code, not a count. 0 is none."),
    graph(
        *("ECC errors since the last reset", "short"),
        {
            f"{GPU} corrected": q.per_card(q.CORRECTED, CARDS),
            f"{GPU} uncorrected": q.per_card(q.UNCORRECTED, CARDS),
        },
    ),
    graph("Holders' memory", "bytes", {HELD: q.per_holder(q.USED, CARDS)}, SHARED),
]

VIRTUAL = [
    bars(
        *("MIG instances by profile", "short"),
        {"{{GPU_I_PROFILE}}": f"count by (GPU_I_PROFILE) ({q.per_instance(q.USED, MIG)})"},
    ),
    graph(
        "MIG: compute used of what was given", "percentunit", {SLICE: q.per_instance(q.ENGINE, MIG)}
    ),
    graph(
        *("MIG: memory given and used", "bytes"),
        {f"{SLICE} given": q.capacity(MIG), f"{SLICE} used": q.per_instance(q.USED, MIG)},
    ),
    graph("MIG: utilisation of each card", "percentunit", {"{{host}} {{gpu}}": q.utilisation(MIG)}),
    row(
        "HAMi and Volcano vGPU",
        [
            graph(
                *("vGPU memory given and used", "bytes"),
                {
                    f"{_VGPU} given": hami(
                        "hami_vgpu_memory_limit_bytes", "vGPU_device_memory_limit_in_bytes"
                    ),
                    f"{_VGPU} used": hami(
                        "hami_vgpu_memory_used_bytes", "vGPU_device_memory_usage_in_bytes"
                    ),
                },
            ),
            graph(
                *("vGPU compute used", "percent"),
                {
                    _VGPU: hami(
                        "hami_container_device_utilization_ratio",
                        "Device_utilization_desc_of_container",
                    )
                },
                "100% is one card.",
            ),
        ],
    ),
    row(
        "Huawei CCE xGPU",
        [
            *xgpu("cluster", "cluster", "{{cluster}}"),
            *xgpu("node", "cluster, node", "{{node}}"),
            *xgpu("card", "cluster, node, card", "{{node}} {{card}}"),
            *xgpu("slice", "cluster, node, gpu_index", "{{node}} {{gpu_index}}"),
            graph("xGPUs by node", "short", {"{{node}}": f"count by (cluster, node) ({_XGPU})"}),
            graph(
                "Utilisation of CCE's cards",
                "percent",
                {"{{node}} {{gpu_index}}": f"cce_gpu_utilization{_CCE_CARD}"},
            ),
        ],
    ),
]

_BY_GROUP = {
    name: ours(f"group_{name}_cards", "cluster, group")
    for name in ("requested", "measured", "used")
}
_GROUP = "{{cluster}} {{group}}"
_HOLDERS = "cluster, space, holder"
_HOLDER = "{{space}} {{holder}}"
_BUSY = (
    f"avg by ({_HOLDERS}) ({q.per_holder(q.BUSY, CLUSTER)} or {q.per_holder(q.ENGINE, CLUSTER)})"
)
_MEMORY = f"sum by ({_HOLDERS}) ({q.per_holder(q.USED, CLUSTER)})"

WORKLOADS = [
    stack("Cards held by account or namespace", "short", {_GROUP: _BY_GROUP["requested"]}),
    graph(
        *("Utilisation by account or namespace", "percentunit"),
        {_GROUP: f"{_BY_GROUP['used']} / ({_BY_GROUP['measured']} > 0)"},
        MEASURED,
    ),
    bars(
        "The 20 idlest jobs and pods now",
        "percentunit",
        {_HOLDER: f"sort(bottomk(20, {_BUSY}))"},
        SHARED,
    ),
    bars(
        "The 20 with most GPU memory now",
        "bytes",
        {_HOLDER: f"sort_desc(topk(20, {_MEMORY}))"},
        SHARED,
    ),
    graph("Utilisation of each job's or pod's GPUs", "percentunit", {_HOLDER: _BUSY}, SHARED),
    graph("GPU memory of each job or pod", "bytes", {_HOLDER: _MEMORY}, SHARED),
]

COST = [
    stat("Cost of held GPUs, 24 h", "locale", cost("held"), legend="{{currency}}"),
    stat("Of that, unused", "locale", cost("unused"), legend="{{currency}}"),
    stat("Cost of free GPUs, 24 h", "locale", cost("free"), legend="{{currency}}"),
    stat("GPU-hours used, 24 h", "locale", hours("used")),
    stat("GPU-hours held and unused", "locale", hours("unused")),
    stat("GPU-hours unmeasured", "locale", hours("unmeasured"), "Held, and neither used nor idle."),
    graph(
        "GPU-hours of the 24 hours before",
        "short",
        {"{{state}}": hours(".+", "state")},
        "Borrowed time is part of used.",
    ),
    graph(
        "Unused cost of the 24 hours before",
        "locale",
        {"{{cluster}} {{currency}}": cost("unused", "cluster, currency")},
    ),
    bars(
        "Cards held and unused",
        "short",
        {_GROUP: f"sort_desc({_BY_GROUP['measured']} - {_BY_GROUP['used']})"},
        MEASURED,
    ),
    bars("Runs that break a rule", "short", {"{{rule}}": ours("alert_findings", "rule")}),
]

_REPLICAS = {n: ours("server_replicas", "server", f'state="{n}"') for n in ("running", "needed")}
_SERVER_COST = ours("server_last_day_cost", "server")
_SERVER_TOKENS = ours("server_last_day_tokens", "server")
SERVERS = [
    graph(
        "Cost of a million tokens, over the 24 hours before",
        "locale",
        {"{{server}}": f"1e6 * {_SERVER_COST} / ({_SERVER_TOKENS} > 0)"},
        "Input and output together. It is too high where the server's metrics have gaps.",
    ),
    graph("Tokens of the 24 hours before", "short", {"{{server}}": _SERVER_TOKENS}),
    graph(
        "Replicas, and those needed",
        "short",
        {f"{{{{server}}}} {name}": query for name, query in _REPLICAS.items()},
        "Needed at the busy times of the 24 hours before, by cache, batch and queue.",
    ),
    bars("Cost, 24 h", "locale", {"{{server}}": f"sort_desc({_SERVER_COST})"}),
    bars(
        "Time without a request, 24 h",
        "s",
        {"{{server}}": f"sort_desc({ours('server_last_day_quiet_seconds', 'server')})"},
        "Time without the server's metrics does not count.",
    ),
]

DASHBOARDS = {
    name: dashboard(name, *rest)
    for name, *rest in (
        ("fleet", "fleet", [_CLUSTERS], FLEET),
        ("node", "node and card", [_NODE, _CARD], NODE),
        ("virtual", "virtualised GPUs", [_CLUSTERS], VIRTUAL),
        ("workloads", "pods and jobs", [_CLUSTERS], WORKLOADS),
        ("cost", "cost and waste", [_CLUSTERS], COST),
        ("servers", "model servers", [_CLUSTERS], SERVERS),
    )
}
