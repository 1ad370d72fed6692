"""The model servers' metrics: a table of names for each engine, and what their labels mean."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations

import polars as pl
from msgspec import Struct

from gputally.model.allocations import pod_of
from gputally.model.facts import stable_hash
from gputally.model.placeholders import unless_placeholder
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.runs import Run
from gputally.model.serving import (
    ADDRESS,
    DECODE,
    JOB,
    POD,
    PREFILL,
    RAY_CLUSTER,
    SERIES_SCHEMA,
    ServerSamples,
)
from gputally.sources.promql import any_of
from gputally.sources.telemetry.labels import first
from gputally.sources.telemetry.table import Labels
from gputally.sources.telemetry.wire import Batch


class Metric(Struct, frozen=True):
    quantity: str  # One of model.serving's COUNTERS or GAUGES.
    factor: float = 1
    only: tuple[str, str] | None = None  # A label, and the value that it must have.


class Engine(Struct, frozen=True, kw_only=True):
    name: str
    prefixes: tuple[str, ...]  # Ray and some gateways write `_` for `:`.
    metrics: tuple[tuple[str, Metric], ...]
    needs_label: str | None = None  # Its names are so plain that any program may use them.
    late_counters: bool = False  # They appear only with the first request.


_REQUESTS, _INPUT, _OUTPUT = map(Metric, ("requests", "input_tokens", "output_tokens"))
_RUNNING, _WAITING, _CACHE = Metric("running"), Metric("waiting"), Metric("cache_pct", 100)
_TOKENS = (
    ("prompt_tokens_total", _INPUT),
    ("generation_tokens_total", _OUTPUT),
    ("time_to_first_token_seconds_sum", Metric("first_token_seconds")),
    ("time_to_first_token_seconds_count", Metric("first_tokens")),
)
_VLLM_0_8 = (
    *_TOKENS,
    ("request_success_total", _REQUESTS),
    ("num_requests_running", _RUNNING),
    ("num_requests_waiting", _WAITING),
    ("gpu_cache_usage_perc", _CACHE),
)
ENGINES = (
    Engine(
        name="vllm",
        prefixes=("vllm:", "vllm_", "ray_vllm:", "ray_vllm_"),
        metrics=(
            *_VLLM_0_8,
            ("kv_cache_usage_perc", _CACHE),
            (
                "prompt_tokens_by_source_total",
                Metric("received_tokens", only=("source", "external_kv_transfer")),
            ),
        ),
    ),
    Engine(
        name="sglang",
        prefixes=("sglang:", "sglang_"),
        metrics=(
            *_TOKENS,
            ("num_requests_total", _REQUESTS),
            ("num_running_reqs", _RUNNING),
            ("num_queue_reqs", _WAITING),
            ("token_usage", _CACHE),
        ),
        late_counters=True,
    ),
    Engine(
        name="tgi",
        prefixes=("tgi_",),
        metrics=(
            ("request_success", _REQUESTS),
            ("request_success_total", _REQUESTS),
            ("request_input_length_sum", _INPUT),
            ("request_generated_tokens_sum", _OUTPUT),
            ("batch_current_size", _RUNNING),
            ("queue_size", _WAITING),
        ),
        late_counters=True,
    ),
    Engine(name="nim", prefixes=("",), metrics=_VLLM_0_8, needs_label="model_name"),
    Engine(
        name="triton",
        prefixes=("nv_",),
        metrics=(
            ("inference_request_success", _REQUESTS),
            ("llm_input_token_len_sum", _INPUT),
            ("llm_output_token_len_sum", _OUTPUT),
            ("inference_first_response_histogram_ms_sum", Metric("first_token_seconds", 1e-3)),
            ("inference_first_response_histogram_ms_count", Metric("first_tokens")),
            ("inference_pending_request_count", _WAITING),
            ("trt_llm_request_metrics", Metric("waiting", only=("request_type", "waiting"))),
            ("trt_llm_request_metrics", Metric("running", only=("request_type", "active"))),
            (
                "trt_llm_kv_cache_block_metrics",
                Metric("cache_pct", 100, ("kv_cache_block_type", "fraction")),
            ),
        ),
    ),
    Engine(
        name="llama.cpp",
        prefixes=("llamacpp:", "llamacpp_"),
        metrics=(
            ("prompt_tokens_total", _INPUT),
            ("tokens_predicted_total", _OUTPUT),
            ("requests_processing", _RUNNING),
            ("requests_deferred", _WAITING),
        ),
    ),
)
BY_NAME: dict[str, list[tuple[Engine, Metric]]] = {}
for _engine in ENGINES:
    for _prefix in _engine.prefixes:
        for _name, _metric in _engine.metrics:
            BY_NAME.setdefault(_prefix + _name, []).append((_engine, _metric))
# One of these is in any text that has such metrics. Searching is far quicker than parsing.
STEMS = ("_tokens_", "_requests_", "request_success", "sglang", "tgi_", "nv_", "_cache_usage_perc")

_MODEL = ("model_name", "model")
# These tell a process's counters apart. Others that differ within a scrape are summed; a gauge
# takes the highest, since each tensor-parallel rank repeats it.
_PARTS = (*_MODEL, *"version engine dp_rank finished_reason is_streaming ReplicaId".split())
_EXPORTED = "exported_"  # Prometheus puts it before a series' own label, if the target has one too.
# These tell apart two ways by which the same metric was scraped.
_COPIES = (
    *"__name__ job service endpoint prometheus replica prometheus_replica".split(),
    *("__replica__", "receive_replica"),
)
_CLUSTER = ("cluster", "k8s_cluster", "cluster_name")
_POD = ("exported_pod", "pod", "pod_name", "kubernetes_pod_name", "k8s_pod_name")
_NAMESPACE = ("exported_namespace", "namespace", "kubernetes_namespace", "k8s_namespace_name")
_ROLE = ("engine_type", "llm_d_ai_role", "role")
# In TensorRT-LLM's model repository, one request passes through these and the model itself.
_STAGES = frozenset({"ensemble", "tensorrt_llm_bls", "preprocessing", "postprocessing"})
_SIGNS_OF_WORK = ("requests", "input_tokens", "output_tokens")


def translate(batch: Batch, site_labels: Mapping[str, str]) -> ServerSamples:
    """`site_labels` are telemetry.labels."""
    every = _by_one_address(list(map(_as_exported, batch.labels)), batch.frame, site_labels)
    staged = {_endpoint(e, site_labels) for e in every if e.get("model") == "tensorrt_llm"}
    rows, factors = list[dict[str, object]](), list[float | None]()
    models: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for labels in every:
        meaning, endpoint = _meaning(labels), _endpoint(labels, site_labels)
        if meaning is None or (endpoint in staged and labels.get("model") in _STAGES):
            factors.append(None)
            rows.append({})
            continue
        engine, metric = meaning
        kind, holder = _holder(labels, site_labels)
        models[kind, holder].update(filter(None, [first(labels, _MODEL)]))
        factors.append(metric.factor)
        rows.append(
            {
                "cluster": first(labels, _CLUSTER),
                "kind": kind,
                "holder": holder,
                "engine": engine.name,
                "role": next(
                    (labels[n] for n in _ROLE if labels.get(n) in (PREFILL, DECODE)), None
                ),
                "quantity": metric.quantity,
                "key": _hash(endpoint, metric.quantity, *_part(engine, labels)),
                "copy": _hash(*map(labels.get, _COPIES)),
                "endpoint": endpoint,
                "shows_work": engine.late_counters or metric.quantity in _SIGNS_OF_WORK,
            }
        )
    for row in filter(None, rows):
        row["model"] = ",".join(sorted(models[str(row["kind"]), str(row["holder"])])) or None
    value = pl.col("value") * pl.lit(pl.Series(factors, dtype=pl.Float64)).gather("series")
    frame = batch.frame.with_columns(value).filter(pl.col("value").is_between(0, 1e18))
    return ServerSamples(pl.DataFrame(rows, SERIES_SCHEMA), frame)


def naming(runs: Sequence[Run], site_labels: Mapping[str, str]) -> dict[str, str]:
    """For each label that may name one of the runs, a pattern."""
    pods = any_of({pod_of(run) for run in runs if run.is_pod})
    if rays := any_of(filter(None, {(run.labels or {}).get(RAY_CLUSTER) for run in runs})):
        pods += f"|({rays})-head.*"
    jobs = any_of({name for run in runs if not run.is_pod for name in (run.id, run.raw_id)})
    hosts = any_of({run.address for run in runs if run.address})
    patterns = dict.fromkeys((site_labels.get("pod", ""), *_POD), pods)
    patterns |= dict.fromkeys((site_labels.get("job", ""), *Labels().job), jobs)
    address = hosts and rf"\[?({hosts})\]?(:\d+)?"
    patterns |= dict.fromkeys(("instance", f"{_EXPORTED}instance"), address)
    return {label: pattern for label, pattern in patterns.items() if label and pattern}


def anonymized(batch: Batch, site_labels: Mapping[str, str], pseudonyms: Pseudonyms) -> Batch:
    """Only the labels that `translate` reads, with no name of a pod or a model."""
    plain = {*_PARTS, *_COPIES, *_CLUSTER, "source", "request_type", "kv_cache_block_type"}
    cleaned = []
    for number, labels in enumerate(map(_as_exported, batch.labels)):
        new = {name: value for name, value in labels.items() if name in plain}
        for name in labels.keys() & {*_MODEL, "job", "service", "instance"}:
            is_usual = labels[name] in (*_STAGES, "tensorrt_llm")
            new[name] = labels[name] if is_usual else pseudonyms.of(name, labels[name])
        new |= {name: labels[name] for name in _ROLE if labels.get(name) in (PREFILL, DECODE)}
        kind, holder = _holder(labels, site_labels)
        if kind == POD:
            namespace, _, pod = holder.rpartition("/")
            new |= {"namespace": pseudonyms.of("namespace", namespace)} if namespace else {}
            new["pod"] = pseudonyms.of("pod", pod)
        elif kind == JOB:
            is_id = re.fullmatch(r"[\d_+]+", holder)
            new["hpc_job"] = holder if is_id else pseudonyms.of("job", holder)
        cleaned.append(new | {"series": str(number)})  # Those that differed still do.
    return Batch(cleaned, batch.frame, batch.doubts)


def _meaning(labels: Mapping[str, str]) -> tuple[Engine, Metric] | None:
    for engine, metric in BY_NAME.get(labels.get("__name__", ""), ()):
        is_chosen = metric.only is None or labels.get(metric.only[0]) == metric.only[1]
        if is_chosen and (engine.needs_label is None or engine.needs_label in labels):
            return engine, metric
    return None


def _as_exported(labels: Mapping[str, str]) -> Mapping[str, str]:
    """A collector's address, or a pod's label `engine`, hides the series' own of that name."""
    hidden = (name for name in (*_PARTS, "instance") if _EXPORTED + name in labels)
    return {**labels, **{name: labels[_EXPORTED + name] for name in hidden}}


def _by_one_address(
    every: list[Mapping[str, str]], frame: pl.DataFrame, site: Mapping[str, str]
) -> list[Mapping[str, str]]:
    """A mesh's sidecar repeats its pod's metrics at another port, and some jobs rename `instance`.

    Two addresses of a pod are one server if no job scrapes both, and their models and counts agree.
    """
    pods: defaultdict[object, dict[str, list[int]]] = defaultdict(dict)
    for place, labels in enumerate(every):
        if (holder := _holder(labels, site))[0] == POD:
            own = pods[first(labels, _CLUSTER), holder]
            own.setdefault(labels.get("instance", ""), []).append(place)
    if not (
        pairs := [two for own in pods.values() for two in combinations(sorted(own.items()), 2)]
    ):
        return every
    highest = dict(frame.group_by("series").agg(pl.col("value").max()).iter_rows())
    for (_, ours), (_, theirs) in pairs:
        jobs, models = (
            [{first(every[n], names) for n in places} for places in (ours, theirs)]
            for names in (["job"], ["model_name"])
        )
        low, high = sorted(max(highest.get(n, 0) for n in places) for places in (ours, theirs))
        if jobs[0].isdisjoint(jobs[1]) and models[0] == models[1] and high <= 2 * low:
            for place in theirs:
                every[place] = {**every[place], "instance": every[ours[0]].get("instance", "")}
    return every


def _part(engine: Engine, labels: Mapping[str, str]) -> tuple[str | None, ...]:
    """Only the engine's own labels, since a scraper may add the pod's, and those can change.

    `version` is Triton's, also on its vLLM backend's series. Ranks are numbers.
    """
    is_tritons = engine.name == "triton" or (
        engine.name == "vllm" and "model" in labels and "model_name" not in labels
    )
    return (
        first(labels, _MODEL),
        labels.get("version") if is_tritons else None,
        *(n if (n := labels.get(each, "")).isdecimal() else "0" for each in ("engine", "dp_rank")),
        *map(labels.get, ("finished_reason", "is_streaming", "ReplicaId")),
    )


def _holder(labels: Mapping[str, str], site: Mapping[str, str]) -> tuple[str, str]:
    if pod := first(labels, (site.get("pod", ""), *_POD)):
        namespace = first(labels, (site.get("namespace", ""), *_NAMESPACE))
        return POD, f"{namespace}/{pod}" if namespace else pod
    if job := unless_placeholder(first(labels, (site.get("job", ""), *Labels().job))):
        return JOB, job.strip()
    return ADDRESS, labels.get("instance", "(unnamed)")


def _endpoint(labels: Mapping[str, str], site: Mapping[str, str]) -> int:
    return _hash(first(labels, _CLUSTER), *_holder(labels, site), labels.get("instance") or None)


def _hash(*parts: object) -> int:
    return stable_hash(repr(parts))
