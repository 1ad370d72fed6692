"""Saved input with as few series and labels as can show each case. All of it is made up."""

import json
import time

import pytest

from gputally.model.window import iso_utc
from tests.slurm_text import node, shown_job

UTIL, TEMP = "DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_GPU_TEMP"
A, B = "GPU-a", "GPU-b"
NOW = int(time.time())
HOUR_AGO = NOW - 3600


def series(name, values, **labels):
    """A sample a minute over the last hour; None is a missing one."""
    samples = [[HOUR_AGO + 60 * n, str(each)] for n, each in enumerate(values) if each is not None]
    return {"metric": {"__name__": name, **labels}, "values": samples}


def reply(*result):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def objects(*items):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def kube_node(name="n1", gpus=2, allocatable=None):
    capacity = {"cpu": "8", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": str(gpus)}
    status = {
        "capacity": capacity,
        "allocatable": capacity | {"nvidia.com/gpu": str(allocatable or gpus)},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}


def pod(name, namespace="ns", on="n1"):
    container = {"name": "main", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "uid": f"{namespace}-{name}"},
        "spec": {"nodeName": on, "containers": [container]},
        "status": {"phase": "Running", "startTime": iso_utc(HOUR_AGO)},
    }


def rows(outcome, table):
    assert outcome.status == 0, outcome
    return outcome.rows(table)


def column(outcome, table, name):
    return [row[name] for row in rows(outcome, table)]


@pytest.mark.parametrize(
    ("labels", "zeros", "expected"),
    [({"GPU_I_ID": "10"}, 50, []), ({"GPU_I_ID": "10"}, 10, [A]), ({}, 50, [A])],
    ids=["partitioned", "partitioned and then lost", "whole"],
)
def test_a_partitioned_card_at_zero_degrees_is_still_reporting(ask, labels, zeros, expected):
    readings = reply(
        series(TEMP, [27] * 10, UUID=A, Hostname="n1"),
        series(TEMP, [None] * 10 + [0] * zeros, UUID=A, Hostname="n1", **labels),
        series(TEMP, [30] * 60, UUID=B, Hostname="n1"),
    )
    assert column(ask("health", saved=[readings]), "findings", "uuid") == expected
    assert column(ask("gpus", saved=[readings]), "cards", "temp_c") == [None, 30]


def test_a_card_that_fell_silent_does_not_keep_its_last_value(ask):
    readings = reply(
        series(UTIL, [50] * 60, UUID=A, Hostname="n1"),
        series(UTIL, [0] * 30, UUID=B, Hostname="n1"),
    )
    assert column(ask("gpus", saved=[readings]), "cards", "util_pct") == [50, None]


def test_a_pod_label_needs_no_namespace_or_node(ask):
    cluster = objects(kube_node(), kube_node("n2"), pod("train"))
    readings = reply(
        series(UTIL, [80] * 60, UUID=A, pod="dcgm-exporter-x", exported_pod="train"),
        series(UTIL, [0] * 60, UUID=B, pod="dcgm-exporter-x"),
    )
    assert column(ask("job", "ns/train", saved=[cluster, readings]), "job", "util_pct") == [80]
    cards = rows(ask("gpus", saved=[cluster, readings]), "cards")
    holders = {card["uuid"]: card["holders"] for card in cards}
    assert holders == {A: [{"id": "ns/train", "owner": "ns", "gpus": 1}], B: []}


def test_a_pod_name_that_two_namespaces_use_ties_nothing(ask):
    cluster = objects(kube_node(), kube_node("n2"), pod("train"), pod("train", "other", "n2"))
    readings = reply(series(UTIL, [80] * 60, UUID=A, pod="train"))
    outcome = ask("workloads", saved=[cluster, readings])
    assert column(outcome, "workloads", "util_pct") == [None, None]


@pytest.mark.parametrize(("more", "expected"), [([], 95), ([node("n2")], None)])
def test_series_without_a_node_are_placed_only_where_there_is_one(ask, more, expected):
    started = f"StartTime={iso_utc(HOUR_AGO)[:-1]}"
    job = shown_job(1, "gres/gpu=1", [("n1", "gpu:1(IDX:0)")], more=started)
    readings = reply(
        series("nvidia_gpu_duty_cycle", [95] * 60, ordinal="6", minor_number="0"),
        series("nvidia_gpu_duty_cycle", [0] * 60, ordinal="0", minor_number="4"),
    )
    assert column(ask("job", "1", saved=[job, readings, *more]), "job", "util_pct") == [expected]


def test_a_card_in_use_but_not_allocated_is_not_free(ask):
    scrape = f'{UTIL}{{UUID="{A}",pod=""}} 85\n{UTIL}{{UUID="{B}",pod=""}} 0\n'
    outcome = ask("free", saved=[objects(kube_node()), objects(), scrape])
    [row] = rows(outcome, "nodes")
    assert (row["total"], row["allocated"], row["free"], row["unavailable"]) == (2, 0, 1, 1)
    assert row["reason"] == "1 in use, not allocated"
    assert column(outcome, "partitions", "free") == [1]


def test_a_withdrawn_card_is_named_even_without_the_pods(ask):
    outcome = ask("free", saved=[objects(kube_node(gpus=8, allocatable=7))])
    assert column(outcome, "nodes", "reason") == ["its use is not known; 1 withdrawn as unhealthy"]


ONE_BUSY_CARD = reply(
    series(UTIL, [0] * 60, UUID=A, gpu="0", Hostname="n1"),
    series(UTIL, [90] * 60, UUID=B, gpu="1", Hostname="n1"),
)
JOBS = "JobID|User|State|Start|End|NodeList|AllocTRES\n"


@pytest.mark.parametrize(
    ("private", "others", "expected"),
    [
        ("none", "", 90),
        ("jobs,usage", "", None),
        ("jobs", f"2|bob|COMPLETED|{HOUR_AGO}|{NOW - 60}|n2|gres/gpu=1\n", 90),
    ],
    ids=["public", "private", "private, as an operator"],
)
def test_private_jobs_make_nobody_a_sole_tenant(ask, private, others, expected):
    jobs = f"{JOBS}1|ann|COMPLETED|{HOUR_AGO}|{NOW - 60}|n1|gres/gpu=1\n{others}"
    config = (
        "Configuration data as of 2026-01-01T00:00:00\nPrivateData = none\n\n"
        f"SlurmDBD configuration:\nPrivateData = {private}\n"
    )
    outcome = ask("job", "1", saved=[jobs, config, ONE_BUSY_CARD])
    assert column(outcome, "job", "util_pct") == [expected]


@pytest.mark.parametrize(("allocated", "expected"), [(1, 90), (2, None)])
def test_gpus_allocated_to_nobody_visible_show_a_hidden_neighbour(ask, allocated, expected):
    jobs = f"{JOBS}1|ann|RUNNING|{HOUR_AGO}|Unknown|n1|gres/gpu=1\n"
    nodes = node(gres="gpu:a100:2", used=f"gpu:a100:{allocated}")
    outcome = ask("job", "1", saved=[jobs, nodes, ONE_BUSY_CARD])
    assert column(outcome, "job", "util_pct") == [expected]


def test_without_a_scheduler_a_virtual_gpu_is_a_part_of_unknown_size(ask):
    text = (
        f'{UTIL}{{UUID="{A}"}} 60\n'
        f'vGPU_device_memory_usage_in_bytes{{podname="p",podnamespace="ns",deviceuuid="{A}"}} 4e9\n'
    )
    (card,) = ask("gpus", "--scheduler", "none", saved=[text]).rows("cards")
    assert [(each["id"], each["gpus"]) for each in card["holders"]] == [("ns/p", None)]
