"""A real Prometheus behind the lab's API server, found by a kubeconfig. The GPUs are simulated."""

import gzip
import re
import shlex
import time
from typing import Annotated

import pytest

from gputally.dispatch.answer import answer
from gputally.dispatch.config import read_config
from gputally.reports.request import Option
from gputally.reports.workloads.request import WorkloadsRequest
from gputally.sources.kubernetes.access.api import Api
from gputally.sources.kubernetes.access.kubeconfig import Kubeconfig
from gputally.sources.kubernetes.prometheus_services import ProxiedService, prometheus_services
from gputally.sources.kubernetes.settings import KubernetesSettings
from tests.labs.kube import GPU, features, node, pod, thing
from tests.labs.nvml import Gpu
from tests.labs.prometheus import Exporter, Prometheus, VictoriaMetrics, card, series
from tests.labs.support import wait_until
from tests.labs.web import CONFIG, as_user

STACK = {"app": "kube-prometheus-stack-prometheus"}
MAIN = "monitoring/prometheus"
POD = {"namespace": "ml", "pod": "train", "container": "main"}
READER = {"": ["pods", "nodes", "namespaces", "services"]}
BUDGET = "budgets: [{name: ml, group: ml, hours: 1000, from: 2020-01-01, every: month}]\n"
RULE = (
    "gpu-model-too-powerful:\n"
    "  {gpu_util_threshold: 20, gpu_mem_usage_max: 10, gpu_hours_threshold: 0.1}\n"
)


def load(server, *utils):
    """Card 0 is the pod's. The samples go on for an hour, so that they outlast a slow run."""
    start = time.time() - 3600
    server.load(
        series(f"DCGM_FI_DEV_{name}", card("n", n, **({} if n else POD)), start, [value] * 240)
        for n, util in enumerate(utils)
        for name, value in {"GPU_UTIL": util, "FB_USED": 4096, "FB_FREE": 77824}.items()
    )


@pytest.fixture(scope="module")
def main(own_address):
    with Prometheus(host=own_address) as server:
        load(server, 12, 0)
        yield server


@pytest.fixture(scope="module")
def team(own_address):
    with VictoriaMetrics(host=own_address) as server:
        yield server


@pytest.fixture
def cluster(own_address, kube, ask, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kube.kubeconfig))
    kube.create(
        node("n", {GPU: 2}, features(count=2)),
        pod("train", {GPU: 1}, "n", started=time.time() - 3000, labels={"owner": "ann"}),
    )
    yield kube
    kube.clear()  # Before the address goes.


def util(outcome):
    [row] = outcome.rows("workloads")
    return row["util_pct"]


def search(outcome):
    return next(row for row in outcome.rows("checks") if row["check"] == "prometheus-search")


def line_to_add(outcome):
    return re.search("`(prometheus: .*?)`", " ".join(outcome.json["notes"]))[1] + "\n"


def test_workloads_shows_use_with_only_a_kubeconfig(cluster, ask, main):
    assert util(ask("workloads")) is None
    assert "No Service is labelled" in search(ask("doctor"))["detail"]
    cluster.expose(MAIN, main, STACK)
    found = ask("workloads")
    assert (found.status, util(found)) == (0, 12)
    assert any(f"from the Service {MAIN}," in note for note in found.json["notes"])
    assert util(ask("workloads", "--since", "30m")) == 12
    assert line_to_add(found).strip() in search(ask("doctor"))["remedy"]
    assert util(ask("workloads", config="kubernetes: {find-prometheus: false}")) is None


def test_model_servers_are_read_from_it_too(cluster, ask, main):
    cluster.expose(MAIN, main, STACK)
    start = time.time() // 1 - 1500
    tokens = [0] * 10 + [500] * 10 + [700] * 60
    main.load([series("vllm:generation_tokens_total", POD | {"model_name": "m"}, start, tokens)])
    [row] = ask("inference", "--since", "30m").rows("servers")
    assert (row["id"], row["output_tokens"]) == ("ml/Pod/train", 700)


def test_of_several_the_one_with_most_gpu_series_is_chosen(cluster, ask, main, team):
    with Exporter("<html>", host=main.host) as other:
        cluster.expose("a/vm", team, {"app.kubernetes.io/name": "vmsingle"}, 8429, "http")
        assert "no GPU series in a/vm" in search(ask("doctor"))["detail"]
        cluster.expose("b/query", other, {"app": "thanos-query"})
        load(team, 77)
        assert util(ask("workloads")) == 77
        cluster.expose(MAIN, main, {"operated-prometheus": "true"})
        found = ask("workloads")
    assert util(found) == 12
    assert any("GPU series are also in a/vm." in note for note in found.json["notes"])


def test_the_usual_charts_services_are_known_and_their_neighbours_are_not(kube, tmp_path):
    name, part = "app.kubernetes.io/name", "app.kubernetes.io/component"
    services = {
        "chart": ({name: "prometheus", part: "server"}, {"http": 80}),
        "k8s": ({name: "prometheus", part: "prometheus"}, {"reloader-web": 8080, "web": 9090}),
        "secure": ({"app": "rancher-monitoring-prometheus"}, {"https": 9091}),
        "thanos": ({name: "thanos", part: "query"}, {"grpc": 10901, "http": 10902}),
        "select": ({"app": "vmselect"}, {"http": 8481}),
        "alertmanager": ({"app": "prometheus", "component": "alertmanager"}, {"http": 80}),
        "exporter": ({name: "prometheus-node-exporter"}, {"metrics": 9100}),
        "store": ({name: "thanos", part: "storegateway"}, {"http": 10902}),
    }
    for service, (labels, ports) in services.items():
        spec = {"clusterIP": "None", "ports": [{"name": n, "port": p} for n, p in ports.items()]}
        kube.create(thing("v1", "Service", service, "monitoring", labels=labels, spec=spec))
    token = kube.account("only-monitoring", {"": ["services"]}, "monitoring")
    access = Kubeconfig([kube.write_config(tmp_path / "config", {"token": token})]).access("lab")
    with Api(access, timeout=None, page_size=3) as api:
        found = prometheus_services(api, KubernetesSettings())
    assert [each.url.partition("/services/")[2] for each in found] == [
        "select:8481/proxy/select/0/prometheus",
        "thanos:10902/proxy",
        "chart:80/proxy",
        "k8s:9090/proxy",
        "https:secure:9091/proxy",
    ]
    assert [ProxiedService.at(each.url) for each in found] == found


def test_doctor_says_what_to_grant(cluster, ask, main, tmp_path, monkeypatch):
    cluster.expose(MAIN, main, STACK)

    def become(name, rules):
        user = {"token": cluster.account(name, rules)}
        monkeypatch.setenv("KUBECONFIG", str(cluster.write_config(tmp_path / name, user)))

    become("no-services", {"": ["pods", "nodes"]})
    assert "grant `list` on services" in search(ask("doctor"))["remedy"]
    become("no-proxy", READER)
    refused = ask("workloads")
    assert (refused.status, util(refused)) == (0, None)
    assert any(f"may not reach {MAIN}" in note for note in refused.json["notes"])
    commands = re.findall("`kubectl (.*?)`", search(ask("doctor"))["remedy"])
    assert len(commands) == 2
    for command in commands:
        cluster.kubectl(*shlex.split(command))
    try:
        wait_until(lambda: util(ask("workloads")) == 12, "the role to count")
        # For one node the request is so long that it is first sent as a POST, which is not granted.
        narrow = ask("gpus", "-w", "n", "--cluster", "lab")
        assert (narrow.status, len(narrow.rows("cards"))) == (0, 2)
    finally:
        cluster.kubectl("-n", "monitoring", "delete", "role,rolebinding", "gputally-prometheus")


def test_what_acts_or_stores_needs_the_server_named(cluster, ask, main, smtp, tmp_path):
    cluster.expose(MAIN, main, STACK)
    config = smtp.config + RULE + "kubernetes: {owner-keys: [owner]}\n"
    dry = ask("alerts", config=config)
    assert [row["owner"] for row in dry.rows("findings")] == ["ann"]

    def results(config, store):
        ask("alerts", "--send", config=config)
        ask("collect", "--once", "--since", "40m", "--store", store, config=config)
        ask("record", "saved.gz", "--since", "10m", config=config)
        stored = ask("workloads", "--since", "30m", "--store", store)
        recorded = b"DCGM_FI_DEV_GPU_UTIL" in gzip.decompress((tmp_path / "saved.gz").read_bytes())
        return smtp.recipients, util(stored), recorded

    assert results(config, "found.db") == ([], None, False)
    assert results(config + line_to_add(dry), "named.db") == (["ann@example.org"], 12, True)


def test_nothing_else_even_asks_a_found_server(cluster, ask, own_address, smtp, serve):
    class ClosingRequest(WorkloadsRequest, frozen=True):
        """A command whose author has never heard of finding Prometheus."""

        close: Annotated[bool, Option()] = False

    stopping = "cancel-zero-gpu-jobs: {sampling_period_minutes: 15, cancel_minutes: 30}\n"
    secrets = "telemetry: {token: s3cret, tenant: s3cret, headers: {X-Key: s3cret}}\n"
    lab = ("--kubeconfig", cluster.kubeconfig)
    with Exporter("", host=own_address) as tenants:
        cluster.expose("ml/prometheus", tenants, STACK)
        enforced = ask("alerts", "--enforce", *lab, config=smtp.config + stopping)
        assert "Set `prometheus` in the config" in enforced.stderr
        ask("statement", "--close", "--force", *lab)
        ask("statement", "--send", *lab, config=smtp.config)
        assert ask("budgets", "--send", *lab, config=smtp.config + BUDGET).status == 0
        config = read_config(None, {"kubeconfig": str(cluster.kubeconfig)})
        answer("workloads", ClosingRequest(close=True), config)
        server = serve(CONFIG, kubeconfig=str(cluster.kubeconfig))
        served = server.get("/api/v1/workloads", headers=as_user("root")).json()
        assert len(served["tables"]["workloads"]["rows"]) == 1
        assert tenants.requests == []

        ask("budgets", *lab, config=secrets + BUDGET)
        sent = "".join(str(each.headers) for each in tenants.requests)
        assert "gputally/" in sent
        assert "s3cret" not in sent
        assert cluster.token not in sent


def test_it_is_not_looked_for_across_clusters(cluster, ask, main, tmp_path, monkeypatch):
    cluster.expose(MAIN, main, STACK)
    files = [cluster.write_config(tmp_path / name, name=name) for name in ("east", "west")]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, files)))
    assert search(ask("doctor", "--cluster", "all"))["status"] == "skipped"
    found = ask("workloads", "--cluster", "west")
    assert util(found) == 12
    # Once named, it is reached even where Kubernetes is not read.
    assert len(ask("gpus", "--scheduler", "none", config=line_to_add(found)).rows("cards")) == 2


def test_a_machine_with_cards_still_shows_its_own(cluster, gputally, main, nvml):
    cluster.expose(MAIN, main, STACK)
    nvml.show(Gpu("GPU-own", util=55))
    env = nvml.env | {"KUBECONFIG": str(cluster.kubeconfig)}
    assert len(gputally("gpus", "-o", "json", env=env).rows("cards")) == 1
    assert len(gputally("gpus", "-o", "json", "--cluster", "lab", env=env).rows("cards")) == 2
