"""Every token is counted once: from saved samples, and from a store that was filled in passes."""

import json
from contextlib import redirect_stdout
from itertools import pairwise

import pytest

from gputally.cli.main import run
from tests.labs.prometheus import exposition
from tests.labs.web import alone_in
from tests.simulated_servers import CONFIG, Servers
from tests.simulated_site import HOUR, MINUTE, SLURM, T0, Node, Run, Site

LWS = "leaderworkerset.sigs.k8s.io"
STEPS = 120  # In the two hours.
DELIVERED = ("requests", "input_tokens", "output_tokens")
USUAL = (STEPS, 100 * STEPS, 10 * STEPS)
MODEL = {"model_name": "m"}
# Each engine's requests, tokens in and out, running, waiting and cache, and its own labels.
VLLM = (
    "request_success_total prompt_tokens_total generation_tokens_total num_requests_running "
    "num_requests_waiting"
)
ENGINES = {
    "vllm-new": ("vllm:", f"{VLLM} kv_cache_usage_perc", MODEL),
    "vllm-old": ("vllm:", f"{VLLM} gpu_cache_usage_perc", MODEL),
    "vllm-ray": ("ray_vllm_", f"{VLLM} kv_cache_usage_perc", MODEL),
    "nim": ("", f"{VLLM} gpu_cache_usage_perc", MODEL),
    "sglang": (
        "sglang:",
        "num_requests_total prompt_tokens_total generation_tokens_total num_running_reqs "
        "num_queue_reqs token_usage",
        MODEL,
    ),
    "tgi": (
        "tgi_",
        "request_success request_input_length_sum request_generated_tokens_sum "
        "batch_current_size queue_size -",
        {},
    ),
    "llama.cpp": (
        "llamacpp:",
        "- prompt_tokens_total tokens_predicted_total requests_processing requests_deferred -",
        {},
    ),
}


def site_of_traps():
    site = Servers()
    for name, (prefix, names, own) in ENGINES.items():
        labels = site.pod(f"{name}-0", f"Deployment/{name}") | own
        for place, (metric, value) in enumerate(
            zip(names.split(), (1, 100, 10, 2, 0.5, 0.25), strict=True)
        ):
            if metric != "-":
                (site.counter if place < 3 else site.add)(prefix + metric, labels, value)
    triton(site)
    restarts(site)
    copies(site)
    relabelled(site)
    spread_and_split(site)
    silences(site)
    return site


def triton(site):
    pod = site.pod("triton-0", "Deployment/triton")
    for stage in ("ensemble", "preprocessing", "tensorrt_llm", "postprocessing"):
        site.counter("nv_inference_request_success", pod | {"model": stage, "version": "1"}, 1)
    labels = pod | {"model": "tensorrt_llm", "version": "1"}
    site.counter("nv_llm_input_token_len_sum", labels, 100)
    site.counter("nv_llm_output_token_len_sum", labels, 10)
    site.counter("nv_inference_first_response_histogram_ms_sum", labels, 250)
    site.counter("nv_inference_first_response_histogram_ms_count", labels, 1)
    for kind, value in {"active": 2, "waiting": 0.5, "max": 64}.items():
        site.add("nv_trt_llm_request_metrics", labels | {"request_type": kind}, value)
    for kind, value in {"fraction": 0.25, "max": 9000}.items():
        site.add("nv_trt_llm_kv_cache_block_metrics", labels | {"kv_cache_block_type": kind}, value)


def restarts(site):
    out = "vllm:generation_tokens_total"
    # One of two engines restarts on the hour, and has made 4 tokens by its next sample.
    pod = site.pod("restart-0", "Deployment/restart")
    site.add(
        out,
        pod | {"engine": "0"},
        [500 + 10 * n for n in range(61)] + [4 + 10 * n for n in range(60)],
    )
    site.counter(out, pod | {"engine": "1"}, 1000)
    for engine, cache in (("0", 0.2), ("1", 0.6)):
        site.add("vllm:kv_cache_usage_perc", pod | {"engine": engine}, cache)
        site.add("vllm:num_requests_waiting", pod | {"engine": engine}, 0.75)
    # A pod takes over after an hour, and has made 70 tokens when it is first scraped.
    old = site.pod("rolled-0", "Deployment/rolled", ended=T0 + HOUR)
    site.add(out, old, [9000 + 10 * n for n in range(61)])
    new = site.pod("rolled-1", "Deployment/rolled", started=T0 + HOUR)
    site.add(out, new, [None] * 63 + [70 + 10 * n for n in range(58)])
    # SGLang has no counter until its first request ends.
    pod = site.pod("late-0", "Deployment/late")
    site.add("sglang:generation_tokens_total", pod, [None] * 100 + [33] * 21)
    for rank in "01":
        site.add("sglang:num_queue_reqs", pod | {"tp_rank": rank}, 0)
        site.add(
            "sglang:num_running_reqs",
            pod | {"tp_rank": rank},
            lambda at: 5 * (at == T0 + 99 * MINUTE),
        )


def copies(site):
    pod = site.pod("copies-0", "Deployment/copies")
    for job, late_seconds in (("pods", 0), ("services", -17)):
        before = len(site.series)
        site.vllm(pod | {"job": job}, cache=0.3)
        site.add(
            "vllm:gpu_cache_usage_perc",
            pod | {"job": job, "model_name": "llama", "engine": "0"},
            0.3,
        )
        for _, samples in site.series[before:]:
            samples[:] = [(at + late_seconds, value) for at, value in samples]
    # A label that no table knows splits a counter, and an application has a name of NIM's.
    pod = site.pod("split-0", "Deployment/split")
    for tenant, growth in (("a", 3), ("b", 7)):
        site.counter("sglang:generation_tokens_total", pod | {"tenant": tenant}, growth)
    site.counter("prompt_tokens_total", site.pod("app-0", "Deployment/app"), 5)


def relabelled(site):
    """Each of these has made 10 tokens a step."""
    out, counts = "vllm:generation_tokens_total", [5000 + 10 * n for n in range(STEPS + 1)]

    def pod(name, **more):
        return site.pod(f"{name}-0", f"Deployment/{name}", **more) | MODEL

    # One scraper copies the pod's labels, and one of those is changed.
    own = pod("pod-labels")
    copied = own | {"job": "pods", "model": "big", "engine": "vllm", "exported_engine": "1"}
    site.add(out, own | {"job": "monitor", "engine": "1"}, counts)
    site.add(out, copied | {"version": "v1"}, counts[:50])
    site.add(out, copied | {"version": "v2"}, [None] * 50 + counts[50:])
    # A collector hands on what it scraped a while ago, twice as often as it scrapes.
    own = pod("collector")
    site.add(out, own | {"job": "direct"}, counts)
    through = {"job": "otel", "instance": "otel:8889", "exported_instance": own["instance"]}
    samples = [(T0 + n * MINUTE + s, counts[n - 1]) for n in range(1, STEPS) for s in (20, 50)]
    site.series.append(({"__name__": "vllm_generation_tokens_total", **own, **through}, samples))
    own = pod("mesh")
    site.add(out, own | {"job": "monitor"}, counts)
    site.add(out, own | {"job": "pods", "instance": "mesh-0:15020"}, counts)
    for name, jobs, firsts in (("two-ports", "aa", (900, 900)), ("two-jobs", "ab", (0, 9000))):
        own = pod(name)
        for port, job, first in zip("01", jobs, firsts, strict=True):
            site.counter(out, own | {"job": job, "instance": f"{name}-0:800{port}"}, 5, first)
    own = pod("plain-too")
    site.add(out, own | {"engine": "0"}, counts)
    site.add("generation_tokens_total", own, counts)
    # Its model took long to load, or it was not scraped at first.
    site.add(out, pod("slow", started=T0), [None] * 70 + [10 * n for n in range(70, STEPS + 1)])
    # Prometheus dropped its counter for the first hour.
    own = pod("undropped")
    site.add("vllm:num_requests_waiting", own, 0)
    site.add(out, own, [None] * 60 + [9e8 + 20 * n for n in range(61)])


def spread_and_split(site):
    ray = {"ray.io/cluster": "ray"}
    site.vllm(site.pod("ray-head-x7k2p", "RayCluster/ray", labels=ray, gpus=0))
    for number in "01":
        site.pod(f"ray-gpu-worker-{number}", "RayCluster/ray", labels=ray, gpus=2)
    for group in "01":
        labels = {f"{LWS}/name": "big", f"{LWS}/group-index": group}
        site.vllm(site.pod(f"big-{group}", "LeaderWorkerSet/big", labels=labels, gpus=int(group)))
        site.pod(f"big-{group}-1", "LeaderWorkerSet/big", labels=labels, gpus=2)
    for role, name in (("prefill", "p"), ("decode", "d")):
        pod = site.pod(f"{name}-0", f"Deployment/{name}", labels={"llm-d.ai/role": role})
        site.vllm(pod | {"model_name": "apart"})
        pod = site.pod(f"both-{name}", "StatefulSet/both") | {"engine_type": role}
        site.counter("sglang:prompt_tokens_total", pod | {"model_name": "together"}, 100)
    # Nothing names these two's roles.
    first, second = (site.pod(f"{n}-0", f"Deployment/{n}") | {"model_name": "x"} for n in "ab")
    site.vllm(second)
    site.counter(
        "vllm:prompt_tokens_by_source_total", second | {"source": "external_kv_transfer"}, 100
    )
    for name, growth in (("request_success", 1), ("generation_tokens", 1), ("prompt_tokens", 100)):
        site.counter(f"vllm:{name}_total", first, growth)


def silences(site):
    out = "vllm:generation_tokens_total"
    gap = [5] * 31 + [None] * 59
    site.add(out, site.pod("gap-0", "Deployment/gap"), gap + [905] * 31)
    site.add(out, site.pod("half-0", "Deployment/half"), [5] * 61)
    site.vllm(site.pod("idle-0", "Deployment/idle"), requests=0, cache=0, running=0)
    site.vllm(site.pod("partly-0", "Deployment/partly"), requests=0, cache=0, running=0)
    site.pod("partly-1", "Deployment/partly")
    site.vllm({"namespace": "web", "pod": "on-cpu"})


@pytest.fixture(scope="module", params=["files", "store"])
def report(request, tmp_path_factory):
    """The store is filled from the middle: forwards twice, and then in both directions."""
    folder, site = tmp_path_factory.mktemp("servers"), site_of_traps()
    (folder / "config.yaml").write_text(CONFIG)
    config, store = ["--config", "config.yaml"], ["--store", str(folder / "store.db")]
    passes = [(64, 0, 77), (64, 78, 101), (0, 0, 120)] if request.param == "store" else []
    with alone_in(folder), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for since, first, last in passes:
            files = site.save(folder, T0 + first * MINUTE - 30, T0 + last * MINUTE)
            window = ["--since", str(T0 + since * MINUTE), "--until", str(T0 + last * MINUTE)]
            assert run(["collect", *files, *window, *store, *config]) == 0
        source = store if passes else site.save(folder)
        found = {}
        for command in ("inference", "workloads"):
            with (folder / "out").open("w") as file, redirect_stdout(file):
                assert run([command, *source, *site.window, *config, "-o", "json"]) == 0
            found |= json.loads((folder / "out").read_text())["tables"]
    return found


@pytest.fixture
def servers(report):
    return {row["id"].rpartition("/")[2]: row for row in report["servers"]["rows"]}


def delivered(row):
    return tuple(row[name] for name in DELIVERED)


@pytest.mark.parametrize("name", [*ENGINES, "triton"])
def test_each_engine_is_read(servers, name):
    row = servers[name]
    assert row["engine"] == name.partition("-")[0]
    assert delivered(row) == ((None, *USUAL[1:]) if name == "llama.cpp" else USUAL)
    assert (row["running_mean"], row["waiting_peak"]) == (2, 0.5)
    assert row["cache_pct_peak"] == (None if name in ("tgi", "llama.cpp") else 25)
    assert row["first_token_mean_seconds"] == (0.25 if name == "triton" else None)
    assert row["cost_per_million_tokens"] == pytest.approx(6 / 13_200 * 1e6)
    assert row["cost_per_million_output_tokens"] == pytest.approx(6 / 1_200 * 1e6)


def test_costs_are_those_of_workloads(report):
    costs = {row["id"]: row["cost"] for row in report["workloads"]["rows"]}
    del costs["ml/Deployment/app"]
    assert {row["id"]: row["cost"] for row in report["servers"]["rows"]} == costs


def test_counters_that_begin_again_lose_nothing(servers):
    assert servers["restart"]["output_tokens"] == 600 + 4 + 590 + 1000 * STEPS
    assert servers["rolled"]["output_tokens"] == 600 + 70 + 570
    assert servers["rolled"]["replicas"] == 1
    assert servers["late"]["output_tokens"] == 33


def test_engines_queues_add_up_and_ranks_do_not(servers):
    assert (servers["restart"]["waiting_mean"], servers["restart"]["cache_pct_mean"]) == (1.5, 60)
    assert servers["late"]["running_peak"] == 1  # 5, in one of five samples.


def test_two_names_and_two_scrapers_count_once(servers):
    assert delivered(servers["copies"]) == USUAL
    assert servers["copies"]["cache_pct_peak"] == 30
    assert servers["copies"]["first_token_mean_seconds"] == 0.2
    assert servers["split"]["output_tokens"] == 10 * STEPS


def test_other_labels_and_late_copies_add_no_token(servers):
    names = "pod-labels collector mesh two-ports two-jobs plain-too slow undropped".split()
    assert {name: servers[name]["output_tokens"] for name in names} == dict.fromkeys(names, 1200)


def test_a_replica_over_several_pods_is_one(servers):
    ray = servers["ray"]
    assert (ray["replicas"], delivered(ray), ray["cost"]) == (1, USUAL, 4 * 6)
    big = servers["big"]
    assert (big["replicas"], big["requests"], big["cost"]) == (2, 2 * STEPS, 5 * 6)
    assert (big["coverage_pct"], big["replicas_needed"]) == (100, 1)


def test_prefill_is_paid_for_and_its_tokens_count_once(servers):
    for prefill, decode in ("pd", "ab"):
        assert (delivered(servers[prefill]), delivered(servers[decode])) == ((None,) * 3, USUAL)
        assert servers[prefill]["role"] == "prefill"
        both = servers[decode]["cost_per_million_tokens_with_prefill"]
        assert both == pytest.approx(12 / 13_200 * 1e6)
    assert (servers["both"]["input_tokens"], servers["both"]["cost"]) == (100 * STEPS, 12)


def test_time_without_metrics_is_not_time_without_requests(servers):
    found = {
        name: tuple(servers[name][each] for each in ("hours_without_request", "coverage_pct"))
        for name in ("idle", "half", "gap", "partly", "vllm-new")
    }
    assert found == {
        "idle": (2, 100),
        "half": (1, 50),
        "gap": (None, 50),
        "partly": (None, 50),
        "vllm-new": (0, 100),
    }
    assert servers["gap"]["output_tokens"] == 900
    assert servers["partly"]["replicas_needed"] is None
    assert servers["idle"]["cost_per_million_tokens"] is None


def test_a_server_without_gpus_is_listed_apart(report):
    [row] = report["unmatched"]["rows"]
    assert (row["id"], delivered(row)) == ("web/on-cpu", USUAL)


def test_adjoining_windows_add_up_and_collecting_again_changes_nothing(ask, tmp_path):
    site = Servers()
    site.deployment("chat", 2)
    files, store = site.save(tmp_path), ["--store", "store.db"]
    for _ in range(2):
        assert ask("collect", *files, *store, *site.window, config=CONFIG).status == 0
    edges = [str(T0 + minutes * MINUTE) for minutes in (0, 35, 71, 120)]
    for source, counts in ((files, [70, 72, 98]), (store, [70, 70, 100])):
        parts = (
            ask("inference", *source, "--since", since, "--until", until, config=CONFIG)
            for since, until in pairwise(edges)
        )
        assert [each.total("servers")["requests"] for each in parts] == counts


def test_the_counts_outlast_retention_a_merge_and_a_backup(ask, tmp_path, store_location):
    site, store = Servers(hours=72, step=300), ["--store", store_location]
    site.deployment("chat", 1)
    config = "collect: {keep-five-minutes: 1}\nkubernetes: {cluster-name: %s}"
    for name, first, last in (("old", 0, 48), ("new", 46.5, 60), ("new", 46.5, 72)):
        since, until = (T0 + round(hours * HOUR) for hours in (first, last))
        files = [*site.save(tmp_path, since, until), "--since", str(since), "--until", str(until)]
        assert ask("collect", *files, *store, config=config % name).status == 0
        if name == "old":  # Or the cluster would be known again, by its pod and its node.
            site.objects[0]["metadata"]["name"] = site.objects[1]["spec"]["nodeName"] = "n2"
            site.objects[1]["metadata"]["uid"] = "another"
    assert ask("store", "repair", "--merge", "old=new", "--apply", *store).status == 0
    assert ask("store", "backup", "copy.db", *store).status == 0
    outcome = ask("inference", "--store", "copy.db", *site.window)
    assert [row["requests"] for row in outcome.rows("servers")] == [72 * 12]


def test_a_slurm_job_is_a_server_where_a_series_names_it(ask, tmp_path):
    nodes = [Node(name, SLURM, "gpu", "a100", 2) for name in ("a1", "a2")]
    jobs = [
        Run(name, [node.devices[n] for node in nodes], T0, T0 + 2 * HOUR, 80)
        for n, name in enumerate("78")
    ]
    files = Site(nodes, jobs, T0, T0 + 2 * HOUR).save(tmp_path / "site")
    site = Servers()
    site.vllm({"slurm_job_id": "7", "instance": "a1:8000"})
    files += site.save(tmp_path)[2:]
    assert ask("collect", *files, "--store", "s.db", *site.window).status == 0
    for source in (files, ["--store", "s.db"]):
        [row] = ask("inference", *source, *site.window, config="prices: {a100: 2}").rows("servers")
        assert (row["id"], row["owner"], row["cost"], delivered(row)) == ("7", "ann", 8, USUAL)
        assert (row["replicas"], row["coverage_pct"]) == (1, 100)  # One of its two nodes exports.


def test_doctor_names_the_servers_and_those_without_metrics(ask, tmp_path):
    def check():
        outcome = ask("doctor", *site.save(tmp_path), *site.window)
        [row] = [each for each in outcome.rows("checks") if each["check"] == "model-servers"]
        return row["status"], row["detail"], "--enable-metrics" in (row["remedy"] or "")

    site, seen = Servers(step=300), "Metrics of 1 server: ml/Deployment/chat (vllm)."
    site.deployment("chat", 1)
    site.pod("train-0", "Job/train-llm")
    site.pod("loading-0", "Deployment/vllm-loading", started=site.end - MINUTE)
    assert check() == ("ok", seen, False)
    site.pod("chat-1", "Deployment/chat")
    site.pod("mute-0", "Deployment/sglang")
    site.pod("desktop-0", "Deployment/desktop")
    site.vllm({"instance": "10.0.0.9:8000"})
    assert check() == (
        "warning",
        f"{seen} Metrics of no known GPU workload: 10.0.0.9:8000. "
        "Without metrics: ml/Deployment/sglang. "
        "With metrics of only some pods, or part of the time: ml/Deployment/chat. "
        "Without metrics, but perhaps no model server: ml/Deployment/desktop.",
        True,
    )


def test_doctor_outlasts_a_scheduler_that_fails_beside_a_servers_metrics(ask, tmp_path, exporter):
    metrics = exposition([("vllm:generation_tokens_total", MODEL, 5)])
    exporter.text = lambda request: metrics if request.path == "/metrics" else (404, "")
    cluster = {"name": "c", "cluster": {"server": exporter.base}}
    context = {"name": "c", "context": {"cluster": "c"}}
    config = {"current-context": "c", "contexts": [context], "clusters": [cluster]}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    outcome = ask("doctor", "--kubeconfig", str(tmp_path / "kubeconfig"), "--scrape", exporter.url)
    found = {each["check"]: each["status"] for each in outcome.rows("checks")}
    assert (found["kubernetes-api"], found["model-servers"]) == ("failed", "skipped")


def test_a_total_cost_per_token_is_of_the_servers_that_count_those_tokens(ask, tmp_path):
    site = Servers(step=1200)
    site.deployment("chat", 1)
    site.counter("vllm:generation_tokens_total", site.pod("out-0", "Deployment/out"), 30)
    total = ask("inference", *site.save(tmp_path), *site.window, config=CONFIG).total("servers")
    assert total["cost_per_million_tokens"] == pytest.approx(6 / 660 * 1e6)
    assert total["cost_per_million_output_tokens"] == pytest.approx(12 / (60 + 180) * 1e6)


def test_one_scrape_gives_gauges_and_no_growth(ask):
    lines = [("vllm:generation_tokens_total", MODEL, 70), ("vllm:num_requests_waiting", MODEL, 3)]
    outcome = ask(
        "inference", saved=[exposition([*lines, ("vllm:kv_cache_usage_perc", MODEL, "NaN")])]
    )
    [row] = outcome.rows("servers")
    assert (outcome.status, row["model"], row["waiting_peak"]) == (0, "m", 3)
    assert (row["output_tokens"], row["cache_pct_peak"], row["replicas_needed"]) == (None,) * 3


def test_without_such_metrics_it_says_how_to_get_them(ask, tmp_path):
    site = Servers()
    site.pod("chat-0")
    outcome = ask("inference", *site.save(tmp_path, samples=False))
    assert (outcome.status, outcome.rows("servers")) == (0, [])
    assert "--enable-metrics" in " ".join(outcome.json["notes"])


@pytest.mark.parametrize(
    "command", ["inference", "alerts unused-model-server", "rightsize", "collect"]
)
def test_a_site_without_servers_is_asked_for_no_sample_of_one(ask, tmp_path, exporter, command):
    site = Servers()
    site.pod("web-0")
    exporter.text = '{"status": "success", "data": ["up"]}'
    words = [*command.split(), "--prometheus", exporter.base, *site.window]
    store = ["--store", "s.db"] if command == "collect" else []
    ask(*words, *store, *site.save(tmp_path, samples=False))
    asked = [each.path + each.body for each in exporter.requests]
    assert asked
    assert [each for each in asked if "tokens" in each] == []
