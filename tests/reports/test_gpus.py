"""`gpus`, through the real command. Expected values are those published with the captures."""

import json
import os
import time

import pytest

from tests.labs.kube import GPU, as_list, features, node, pod
from tests.labs.nvml import Gpu
from tests.labs.prometheus import card, exposition
from tests.labs.support import free_port

POD = "dynamo-workload/vllm-agg-0-vllmdecodeworker-s65j5"
SINGLE_CARDS = {
    "l4-full-scrape.prom": {
        "model": "NVIDIA L4",
        "util_pct": 0,
        "power_watts": 16.365,
        "temp_c": 31,
        "energy_joules_total": 4742.776,
        "mem_total_gib": 23033 / 1024,
        "mem_temp_c": None,
    },
    "l40s-full-scrape.prom": {
        "util_pct": 0,
        "power_watts": 35.686,
        "temp_c": 32,
        "mem_total_gib": 46067 / 1024,
        "energy_joules_total": 5551899.580,
        "dram_active_pct": 0.0131,
    },
    "t4-no-help.prom": {
        "node": "cp-bm14r7",
        "util_pct": 91,
        "engine_active_pct": 15.6205,
        "power_watts": 68.244,
        "temp_c": 74,
        "mem_used_gib": 5,
        "mem_total_gib": 15358 / 1024,
        "status": "in use, holder unknown",
    },
    "t4-victoriametrics.query.json": {"node": "cp-bm14r7", "util_pct": None, "status": None},
    "grid-a100-vgpu.prom": {
        "model": "GRID A100-10C",
        "util_pct": 0,
        "mem_total_gib": 10239 / 1024,
        **dict.fromkeys(("temp_c", "power_watts", "energy_joules_total", "engine_active_pct")),
    },
    "smi-h100-load.prom": {
        "model": "NVIDIA H100 80GB HBM3",
        "util_pct": 100,
        "power_watts": 631.95,
        "temp_c": 59,
        "mem_used_gib": 19818 / 1024,
        "mem_total_gib": 81559 / 1024,
    },
    "smi-h200-mig-load.prom": {
        "util_pct": None,
        "power_watts": 295.01,
        "temp_c": 36,
        "mem_used_gib": 16959 / 1024,
        "mem_total_gib": 143771 / 1024,
    },
}


@pytest.fixture
def captured(gputally, real):
    def run(*names):
        files = [word for name in names for word in ("--from", real / "dcgm" / name)]
        outcome = gputally("gpus", "-o", "json", *files)
        assert (outcome.status, outcome.rows("instances")) == (0, [])
        return outcome

    return run


def held(rows):
    return {
        (r["node"], r["index"]): [each["id"] for each in r["holders"]] for r in rows if r["holders"]
    }


@pytest.mark.parametrize("name", SINGLE_CARDS)
def test_captures_of_one_card(captured, name):
    outcome, expected = captured(name), SINGLE_CARDS[name]
    [row] = outcome.rows("cards")
    assert {column: row[column] for column in expected} == pytest.approx(expected, abs=1e-3)
    assert row["holders"] == []
    assert len(outcome.rows("processes")) == (3 if name.startswith("smi") else 0)


def test_eight_cards_and_one_pod(captured):
    outcome = captured("h100x8-one-pod.prom")
    rows = outcome.rows("cards")
    assert held(rows) == {("gpu-node-1", 0): [POD]}
    assert (len(rows), rows[0]["util_pct"], rows[0]["power_watts"]) == (8, 0, 113.611)
    assert outcome.total("cards")["power_watts"] == pytest.approx(583.767)
    assert max(row["temp_c"] for row in rows) == 30
    assert {row["mem_used_gib"] for row in rows} == {None}


@pytest.mark.parametrize("more", [(), ("h100x8-one-pod.prom",)])
def test_free_cards_that_carry_the_exporters_pod(captured, more):
    rows = captured("h100x16-fb-used.query.json", *more).rows("cards")
    assert held(rows) == {("gpu-node-1", 0): [POD]}
    assert [row["mem_used_gib"] for row in rows] == pytest.approx(
        [74166 / 1024] + [0] * 15, abs=1e-3
    )


def test_power_alone_does_not_prove_use(captured):
    outcome = captured("unnamed-x4-lowercase-hostname.prom")
    rows = outcome.rows("cards")
    assert [(row["index"], row["util_pct"], row["status"]) for row in rows] == [
        (n, 0, None) for n in range(4)
    ]
    assert len({row["node"] for row in rows} - {None}) == 1
    assert outcome.total("cards")["power_watts"] == pytest.approx(1642.970)


@pytest.fixture
def cluster(tmp_path):
    nodes = [node(name, {GPU: 2}, features(count=2)) for name in ("n1", "n2")]
    trainer = pod("train", {GPU: 1}, "n1", started=time.time() - 600)
    (tmp_path / "cluster.json").write_text(as_list(*nodes, trainer))
    return "--from", "cluster.json"


def test_a_scrape_beside_a_scheduler(gputally, exporter, cluster):
    trainer = card("n1", 0, pod="train", namespace="ml", container="main")
    exporter.text = exposition(
        [("DCGM_FI_DEV_GPU_UTIL", trainer, 70), ("DCGM_FI_DEV_GPU_UTIL", card("n1", 1), 85)]
    )
    outcome = gputally("gpus", *cluster, "--scrape", exporter.url, "-o", "json")
    assert [(row["status"], row["holders"]) for row in outcome.rows("cards")] == [
        ("allocated", [{"id": "ml/train", "owner": "ml", "gpus": 1}]),
        ("in use, not allocated", []),
    ]
    assert [(row["node"], row["unseen"]) for row in outcome.rows("unseen")] == [("n2", 2)]
    assert (
        "1 in use but not allocated" in gputally("gpus", *cluster, "--scrape", exporter.url).stdout
    )
    chosen = gputally("gpus", *cluster, "--scrape", exporter.url, "-w", "n2", "-o", "json")
    assert (chosen.rows("cards"), len(chosen.rows("unseen"))) == ([], 1)


def test_without_prometheus_the_rest_of_the_report_stands(gputally, cluster):
    dead = "--prometheus", f"http://127.0.0.1:{free_port()}", "-o", "json"
    outcome = gputally("gpus", *cluster, *dead)
    assert (outcome.status, outcome.json["problems"][0]["source"]) == (3, "prometheus")
    assert outcome.rows("unseen")[0]["holders"][0]["id"] == "ml/train"
    outcome = gputally("job", "ml/train", *cluster, *dead)
    [row] = outcome.rows("job")
    assert (outcome.status, row["gpus"], row["util_pct"]) == (3, 1, None)


def test_a_scrape_is_recorded_without_a_scheduler(gputally, exporter):
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 70)])
    assert gputally("record", "saved.json", "--scrape", exporter.url).status == 0
    replayed = gputally("gpus", "--from", "saved.json", "-o", "json")
    assert [row["util_pct"] for row in replayed.rows("cards")] == [70]


def test_settings_come_from_the_config_and_secrets_from_the_environment(
    gputally, exporter, tmp_path
):
    (tmp_path / "site.yaml").write_text(
        f"prometheus: {exporter.base}\ntelemetry: {{tenant: lab}}\n"
    )
    exporter.text = json.dumps({"status": "success", "data": []})
    outcome = gputally("gpus", "--config", "site.yaml", env={"GPUTALLY_TELEMETRY_TOKEN": "s3cret"})
    headers = exporter.requests[0].headers
    assert (headers["Authorization"], headers["X-Scope-OrgID"]) == ("Bearer s3cret", "lab")
    assert "s3cret" not in outcome.stdout + outcome.stderr


def test_with_nothing_to_read_it_says_what_to_name(gputally, cluster):
    outcome = gputally("gpus", *cluster)
    assert outcome.status == 1
    assert "--prometheus" in outcome.stderr
    assert gputally("gpus", "--prometheus", "ftp://x").status == 2


def test_with_nothing_named_it_reads_this_machines_cards(gputally, nvml):
    nvml.show(Gpu(card("n1", 0)["UUID"], util=80, processes=[(os.getpid(), 4096)]))
    outcome = gputally("gpus", "-o", "json", env=nvml.env)
    [row] = outcome.rows("cards")
    assert (row["util_pct"], row["mem_used_gib"], row["mem_total_gib"]) == (80, 4, 80)
    assert [each["mem_used_gib"] for each in outcome.rows("processes")] == [4]
