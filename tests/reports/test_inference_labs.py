"""A real llama.cpp server, a real Prometheus and a real Kubernetes. Only the GPU is simulated."""

import shlex
import time

import pytest

from tests.labs import kube as objects
from tests.labs.support import wait_until
from tests.simulated_servers import Servers, autoscaler
from tests.simulated_site import HOUR

CONFIG = "prices: {h100: 3}\n"
PROMPTS = [("one two three four", 7), ("one two three four", 5), ("something else", 11)]


def tokens_of(outcome):
    assert outcome.status == 0, outcome.json["problems"]
    [row] = outcome.rows("servers")
    assert (row["id"], row["engine"], row["replicas"]) == ("ml/Deployment/chat", "llama.cpp", 1)
    return row["input_tokens"], row["output_tokens"]


@pytest.fixture
def scraping(kube, llama, start_prometheus):
    """A Prometheus that scrapes the server, as the pod of a Deployment."""
    kube.create(objects.node("n1"))
    kube.create(objects.controller("Deployment", "chat", [objects.container({objects.GPU: 1})]))
    [pod] = kube.run_pods(1, started=time.time() - HOUR)
    name = pod["metadata"]["name"]
    kube.patch(f"/api/v1/namespaces/ml/pods/{name}/status", {"status": {"podIP": "127.0.0.1"}})
    target = {"targets": [llama.address], "labels": {"namespace": "ml", "pod": name}}
    return start_prometheus(scrape=[{"job_name": "llama", "static_configs": [target]}])


def test_the_tokens_are_those_of_a_real_servers_replies(kube, llama, scraping, ask):
    cluster = ["--kubeconfig", kube.kubeconfig, "--since", "10m"]
    live, scrape = [*cluster, "--prometheus", scraping.url], [*cluster, "--scrape", llama.address]
    replies = []

    def scraped(tokens):
        query = f"llamacpp:tokens_predicted_total == {tokens}"
        wait_until(lambda: scraping.query(query), f"a scrape of {tokens} tokens")

    def collect():
        assert ask("collect", "--once", *live, "--store", "live.db").status == 0
        assert ask("collect", "--once", *scrape, "--store", "scraped.db").status == 0

    for prompts in (PROMPTS, PROMPTS[2:]):
        if replies:
            llama.stop()
            llama.start()
        scraped(0)
        collect()
        replies += [llama.complete(*each) for each in prompts]
        scraped(sum(tokens for _, tokens in prompts))
        collect()

    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in replies)
    prompted = sum(each["prompt_tokens"] for each in replies)
    said = prompted - cached, sum(each["completion_tokens"] for each in replies)
    assert cached > 0
    assert said[1] == 7 + 5 + 11 + 11
    assert ask("record", "fleet.json", *live).status in (0, 3)  # It has no GPU samples.
    for source in (
        live,
        ["--from", "fleet.json"],
        ["--store", "live.db"],
        ["--store", "scraped.db"],
    ):
        assert tokens_of(ask("inference", *source, config=CONFIG)) == said, source


def test_a_long_read_in_parts_and_a_recording_without_names(kube, prometheus, ask):
    start = int(time.time()) // HOUR * HOUR - 6 * HOUR
    kube.create(
        objects.node("n1"), objects.pod("secret", {objects.GPU: 1}, "n1", started=start - HOUR)
    )
    site = Servers(hours=5)
    site.vllm({"namespace": "ml", "pod": "secret", "model_name": "private"})
    shift = start - site.times[0]
    prometheus.load((labels, [(at + shift, v) for at, v in own]) for labels, own in site.series)
    live = ["--kubeconfig", kube.kubeconfig, "--prometheus", prometheus.url]
    window = ["--since", str(start), "--until", str(start + 5 * HOUR)]
    ask("record", "fleet.json", "--anonymize", *live, *window)
    ask("collect", "--once", *live, "--store", "s.db", "--since", str(start + 2 * HOUR + 70))
    ask("collect", "--once", *live, "--store", "s.db", "--since", str(start))
    for source in (live, ["--store", "s.db"], ["--from", "fleet.json"]):
        outcome = ask("inference", *source, *window, config=CONFIG)
        [row] = outcome.rows("servers")
        assert (row["requests"], row["output_tokens"], row["coverage_pct"]) == (300, 3000, 100)
        assert (row["cost"], row["cache_pct_mean"]) == (pytest.approx(15), 5)
    assert "secret" not in outcome.stdout
    assert "private" not in outcome.stdout


def test_a_real_api_server_takes_the_patches(kube, prometheus, ask):
    site, start = Servers(), int(time.time()) // 60 * 60 - 2 * HOUR
    kube.create(objects.node("n1"), autoscaler("scaled", 2, 5))
    for name in ("fixed", "scaled"):
        containers = [objects.container({objects.GPU: 1})]
        kube.create(objects.controller("Deployment", name, containers, replicas=2))
    for pod in kube.run_pods(4, started=start):
        site.vllm({"namespace": "ml", "pod": pod["metadata"]["name"]})
    shift = start - site.times[0]
    prometheus.load((labels, [(at + shift, v) for at, v in own]) for labels, own in site.series)
    live = ["--kubeconfig", kube.kubeconfig, "--prometheus", prometheus.url, "--since", "3h"]
    for row in ask("rightsize", *live, config=CONFIG).rows("advice"):
        kube.kubectl(*shlex.split(row["change"])[1:])
    assert (
        kube.request("GET", "/apis/apps/v1/namespaces/ml/deployments/fixed")["spec"]["replicas"]
        == 1
    )
    [scaler] = kube.request("GET", "/apis/autoscaling/v2/horizontalpodautoscalers")["items"]
    assert (scaler["spec"]["minReplicas"], scaler["spec"]["maxReplicas"]) == (1, 5)
