"""`workloads` on a real API server and Prometheus, against just fetching what it fetches.

    python -m bench.kubernetes [NODES]

The nodes have 8 simulated GPUs, each held by a pod of its own for the last hour.
"""

import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from bench.timing import GPUTALLY, compare, run_once, verdict
from tests.labs.kube import GPU, container, features, node, pod, running_lab, stamp, thing
from tests.labs.prometheus import Exporter, Prometheus, card, series

HOUR = 3600
REPLICAS = 8
NAMESPACES = 20

# The floor: each request once, following pages, with the bodies read but not decoded.
FETCH = """
import httpx, json, re, ssl, sys
plan = json.load(open(sys.argv[1]))
with httpx.Client(verify=ssl.create_default_context(cafile=plan["ca"]), timeout=120) as http:
    for method, url, headers, body in plan["requests"]:
        more = {}
        while True:
            answer = http.request(method, httpx.URL(url).copy_merge_params(more), headers=headers,
                                  content=body).raise_for_status()
            if not (token := re.search(rb'"continue":"([^"]+)"', answer.content[:1000])):
                break
            more = {"continue": token[1].decode()}
"""


def add_node(lab, number, started):
    """A node, and a Deployment whose pods fill it. They carry what real pods carry."""
    name, app, namespace = f"gpu-{number}", f"model-{number}", f"team-{number % NAMESPACES}"
    labels = {"app": app, "pod-template-hash": "5d9c7"}
    env = [{"name": f"SETTING_{n}", "value": f"value-{n}"} for n in range(10)]
    containers = [container({GPU: 1, "cpu": 6, "memory": "48Gi"}, env=env, args=["serve", app])]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"replicas": REPLICAS, "selector": {"matchLabels": labels}, "template": template}
    lab.create(node(name, labels=features() | {"karpenter.sh/nodepool": f"pool-{number % 10}"}))
    owner = lab.create(thing("apps/v1", "Deployment", app, namespace, spec=spec))
    owner = lab.create(
        thing("apps/v1", "ReplicaSet", f"{app}-5d9c7", namespace, owner=owner, spec=spec)
    )
    running = {"name": "main", "image": "none", "imageID": "none", "ready": True, "restartCount": 0}
    status = {
        "containerStatuses": [running | {"state": {"running": {"startedAt": stamp(started)}}}],
        "conditions": [
            {"type": each, "status": "True", "lastTransitionTime": stamp(started)}
            for each in ("PodScheduled", "Initialized", "ContainersReady", "Ready")
        ],
    }
    details = {"namespace": namespace, "labels": labels, "owner": owner, "status": status}
    for index in range(REPLICAS):
        lab.create(
            pod(f"{app}-{index}", on=name, started=started, containers=containers, **details)
        )


def readings(nodes, started):
    """A node's pods are 5, 15, ... 75 % busy, give or take 5: a mean of 40 %."""
    noise = random.Random(0)
    for number in range(nodes):
        for index in range(REPLICAS):
            holder = {"pod": f"model-{number}-{index}", "namespace": f"team-{number % NAMESPACES}"}
            labels = card(
                f"gpu-{number}", index, "NVIDIA H100 80GB HBM3", container="main", **holder
            )
            busy = [10 * index + 5 + noise.randint(-5, 5) for _ in range(HOUR // 30)]
            for metric, values in {
                "DEV_GPU_UTIL": busy,
                "PROF_GR_ENGINE_ACTIVE": [each / 100 for each in busy],
                "DEV_FB_USED": [30_000 + each for each in busy],
                "DEV_FB_FREE": [51_000 - each for each in busy],
                "DEV_POWER_USAGE": [100 + 5 * each for each in busy],
            }.items():
                yield series(f"DCGM_FI_{metric}", labels, started, values)


def requests_of(lab, prometheus, folder, env):
    """What one run asks, seen through a relay before each server."""
    seen = []

    def relay(client, base, secret):
        def forward(request):
            kept = ("Accept", "Accept-Encoding", "Content-Type")
            headers = {key: request.headers[key] for key in kept if key in request.headers} | secret
            seen.append([request.command, base + request.path, headers, request.body])
            answer = client.request(*seen[-1][:2], headers=headers, content=request.body)
            return answer.status_code, answer.text

        return Exporter(forward)

    with (
        httpx.Client(timeout=120, trust_env=False) as plain,
        relay(lab.http, lab.url, {"Authorization": f"Bearer {lab.token}"}) as api,
        relay(plain, prometheus.url, {}) as metrics,
    ):
        config = lab.write_config(folder / "relayed", cluster={"server": api.base})
        run_once(
            [GPUTALLY, "workloads", "--kubeconfig", config, "--prometheus", metrics.base], env, None
        )
    return seen


def measure(lab, prometheus, folder, nodes):
    env = {"HOME": str(folder), "PATH": str(folder)}
    requests = requests_of(lab, prometheus, folder, env)
    first_pages = [each for each in requests if "continue=" not in each[1]]
    plan = folder / "plan.json"
    plan.write_text(json.dumps({"ca": str(lab.folder / "tls.crt"), "requests": first_pages}))
    sources = ["--kubeconfig", lab.kubeconfig, "--prometheus", prometheus.url]
    timings = compare(
        {
            "fetching the same lists and samples": [sys.executable, "-c", FETCH, plan],
            "gputally workloads -o json": [GPUTALLY, "workloads", "-o", "json", *sources],
        },
        env=env,
    )
    floor, ours = timings.values()
    tables = json.loads(ours.stdout)["tables"]
    rows = tables["workloads"]["rows"]
    assert (len(rows), len(tables["containers"]["rows"])) == (nodes, REPLICAS * nodes)
    assert all(row["gpus"] == REPLICAS and abs(row["util_pct"] - 40) < 1 for row in rows)
    asked = sum(lab.url in each[1] for each in requests)
    print(f"  {asked} requests to the API server, {len(requests) - asked} to Prometheus")
    return all(
        [
            verdict("time, over that of fetching", ours.seconds / floor.seconds, at_most=2),
            verdict("peak memory in MiB", ours.peak_mib, at_most=1024),
            verdict(
                "requests for each 100 pods", 100 * len(requests) / REPLICAS / nodes, at_most=1
            ),
        ]
    )


def fill(lab, prometheus, nodes):
    started = int(time.time()) - HOUR
    for number in range(NAMESPACES):
        lab.namespace(f"team-{number}")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add_node(lab, number, started), range(nodes)))
    prometheus.load(readings(nodes, started))


def main(nodes=1250):
    print(f"workloads: {REPLICAS * nodes:,} GPUs and pods on {nodes:,} nodes", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_lab(Path(scratch, "lab"), bare=True) as lab,
        Prometheus() as prometheus,
    ):
        fill(lab, prometheus, nodes)
        return 0 if measure(lab, prometheus, Path(scratch), nodes) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
