"""A day worked out by hand on each real lab: live, from both stores, and with the lab shut down."""

import csv
import io
import json
import subprocess
import time
from unittest.mock import ANY

import pytest

from tests.labs import kube as k8s
from tests.labs.history.make_jobs import encode_js1
from tests.labs.prometheus import card, series
from tests.labs.slurm import running_slurm

HOUR = 3600
DAY = (int(time.time()) // 86400 - 2) * 86400
WINDOW = ("--since", str(DAY), "--until", str(DAY + 24 * HOUR))


def at(hour):
    return DAY + round(hour * HOUR)


def steady(name, labels, start, end, value):
    return series(f"DCGM_FI_DEV_{name}", labels, at(start), [value] * round((end - start) * 120))


def job(number, user, nodes, tres, start, end, *, util=None, queued=None, **more):
    """`util` is for each of its GPUs, in a JS1 summary."""
    utils = {str(index): each for index, each in enumerate(util or ())}
    summary = {"gpus": len(utils), "nodes": {nodes: {"gpu_utilization": utils}}}
    return {
        **dict.fromkeys(("submit", "eligible"), at(start if queued is None else queued)),
        **dict.fromkeys(("alloctres", "reqtres"), tres),
        **{"jobid": str(number), "jobidraw": number, "cluster": "lab", "jobname": "work"},
        **{"user": user, "uid": 5000 + number, "account": "physics", "partition": "gpu"},
        **{"qos": "normal", "state": "COMPLETED", "timelimitraw": 2880, "ncpus": 1, "nnodes": 1},
        **{"nodelist": nodes, "start": at(start), "end": at(end)},
        "admincomment": encode_js1(summary) if util else "",
        **more,
    }


def gpus(model, count):
    return f"cpu=2,mem=4G,gres/gpu={count},gres/gpu:{model}={count}"


def figures(row, *names):
    return [row[f"{name}_hours"] for name in names]


def ledgers(gputally, *options, env=None):
    """Every grouping, and a window that cuts hours and buckets."""
    cut = ("--since", str(at(7.21)), "--until", str(at(15.73)), "--by", "owner")
    asked = {by: (*WINDOW, "--by", by) for by in ("cluster", "pool", "model", "workload")}
    asked["fine"] = (*WINDOW, "--by", "node,qos,label:team")
    found = {}
    for name, each in (asked | {"cut": cut}).items():
        done = gputally("ledger", *each, *options, "--config", "site.yaml", "-o", "json", env=env)
        assert done.status == 0, done.stderr
        found[name] = done.json["tables"]
    return found


def by_node(found, other):
    return {(row["node"], row[other]): row["held_hours"] for row in found["fine"]["ledger"]["rows"]}


def assert_same(ours, theirs):
    for name, tables in theirs.items():
        for table, content in tables.items():
            rows = ours[name][table]["rows"]
            assert len(rows) == len(content["rows"]), (name, table)
            for row, expected in zip(rows, content["rows"], strict=True):
                assert row == pytest.approx(expected, abs=1e-5), (name, table)


def collect_into_both(gputally, tmp_path, postgres, *options, env=None):
    stores = [str(tmp_path / "store.db"), postgres.database()]
    for store in stores:
        since = ("--since", str(at(-1)))
        done = gputally("collect", "--once", *since, "--store", store, *options, env=env)
        assert done.status == 0, done.stderr
    return stores


def test_a_day_on_slurm(gputally, prometheus, postgres, tmp_path):
    (tmp_path / "site.yaml").write_text("prices: {a100: 2, h100: 4}\nco2-kg-per-kwh: 0.5")
    jobs = [
        job(101, "ann", "a01", gpus("a100", 2), 2, 12),
        job(102, "bob", "h01", gpus("h100", 4), -6, 6, util=[25] * 4, partition="short"),
        job(103, "cat", "mig01", "cpu=1,mem=1G,gres/gpu=1,gres/gpu:a100_3g.40gb=1", 10, 17),
        job(104, "bob", "a02", "cpu=16,mem=4G", 8, 11),
        job(105, "cat", "a01", gpus("a100", 1), 12, 26, util=[0], queued=8, account="biology"),
        job(106, "ann", "shard01", "cpu=1,mem=1G,gres/shard=2", 0, 4),
        job(107, "dan", "h01", gpus("h100", 1), 14, 20, state="FAILED"),
    ]
    ann, dan = [card("a01", n, hpc_job="101") for n in (0, 1)], card("h01", 3, hpc_job="107")
    prometheus.load(
        [
            steady("GPU_UTIL", ann[0], 2, 12, 80),
            steady("GPU_UTIL", ann[1], 2, 12, 20),
            *(steady("POWER_USAGE", each, 2, 12, 200) for each in ann),
            steady("POWER_USAGE", card("a01", 0), 0, 2, 50),
            steady("GPU_UTIL", dan, 14, 20, 100),
            series("DCGM_FI_DEV_XID_ERRORS", dan, at(14), [0] * 716 + [79] * 4),
        ]
    )
    telemetry = ("--prometheus", prometheus.url)
    with running_slurm() as lab:
        lab.load_history("".join(json.dumps(each) + "\n" for each in jobs))
        drained = (
            "insert into lab_event_table (node_name, time_start, time_end, state, reason) "
            f"values ('a03', {at(6)}, {at(18)}, {0x200}, 'repairs')"
        )
        socket = f"--socket={lab.folder}/run/db.sock"
        subprocess.run(
            ["mariadb", "--no-defaults", socket, "slurm_acct_db", "-e", drained], check=True
        )
        live = ledgers(gputally, *telemetry, env=lab.env)
        summaries_only = gputally("ledger", *WINDOW, "-o", "json", env=lab.env)
        stores = collect_into_both(gputally, tmp_path, postgres, *telemetry, env=lab.env)
        free = gputally("free", "-o", "json", env=lab.env).rows("nodes")
    prometheus.stop()

    # 26 cards: twelve A100, eight H100, two MIG-capable A100, two V100 and two of no stated model.
    total = live["cluster"]["ledger"]["total"]
    unheld = figures(total, "capacity", "unavailable", "stranded", "free")
    assert unheld == pytest.approx([26 * 24, 4 * 12, 4 * 3, 624 - 48 - 12 - 67])
    rows = {row["key"]: row for row in live["workload"]["ledger"]["rows"]}
    assert {
        key: figures(row, "held", "used", "unused", "unmeasured") for key, row in rows.items()
    } == {
        "101": pytest.approx([20, 10, 10, 0]),
        "102": pytest.approx([24, 6, 18, 0]),  # Clipped to the day.
        "103": pytest.approx([3, 0, 0, 3]),  # Three sevenths for seven hours.
        "105": pytest.approx([12, 0, 12, 0]),
        "106": pytest.approx([2, 0, 0, 2]),  # Two of a card's four shards.
        "107": pytest.approx([6, 6, 0, 0]),
    }
    assert rows["101"]["capacity_hours"] is None
    assert total["cost"] == pytest.approx((20 + 3 + 12) * 2 + (24 + 6) * 4 + 2 * 0.79)
    assert total["unused_cost"] == pytest.approx((10 + 12) * 2 + 18 * 4)
    assert (total["stranded_cost"], total["unavailable_cost"]) == pytest.approx((24, 96))
    energy = total["energy_kwh"], total["unheld_energy_kwh"], total["co2_kg"]
    assert energy == pytest.approx((4, 0.1, 2))
    # One of ann's two cards' worth stood unused through the four hours that cat waited for an A100.
    worst = live["workload"]["waste"]["rows"][0]
    assert (worst["key"], worst["blocking_hours"], worst["jobs_waiting"]) == ("101", 4, 1)
    lost = [
        (row["id"], row["index"], row["lost_hours"]) for row in live["cluster"]["faults"]["rows"]
    ]
    assert lost == [("107", 3, 6)]
    a100 = next(row for row in live["cluster"]["demand"]["rows"] if row["model"] == "a100")
    assert (a100["capacity_cards"], a100["cards_for_95_pct"]) == (13, 3)
    pools = {row["key"]: row["held_hours"] for row in live["pool"]["ledger"]["rows"]}
    assert pools == pytest.approx({"gpu": 43, "short": 24})
    assert by_node(live, "qos") == pytest.approx(
        {
            ("a01", "normal"): 32,
            ("h01", "normal"): 30,
            ("mig01", "normal"): 3,
            ("shard01", "normal"): 2,
        }
    )
    assert all(live[by]["ledger"]["total"] == total for by in ("pool", "model", "workload"))

    alone = figures(summaries_only.total("ledger"), "held", "used", "unused", "unmeasured")
    assert alone == pytest.approx([67, 6, 30, 31])
    assert any("capacity is assumed" in note for note in summaries_only.json["notes"])

    for store in stores:
        assert_same(ledgers(gputally, "--store", store, env=lab.env), live)
        stored = ("--store", store, "--scheduler", "none", "-o", "json")
        # The store knows of dan's card, which fell off the bus.
        broken = {"free": 7, "unavailable": 1, "reason": ANY}
        expected = [row | broken if row["node"] == "h01" else row for row in free]
        assert gputally("free", *stored).rows("nodes") == expected
        seen = gputally("job", "101", *stored)
        assert seen.rows("job")[0]["util_pct"] == 50
        assert any("From the store" in note for note in seen.json["notes"])
    monthly = ("--by", "group", "--every", "day", "-o", "csv", "--config", "site.yaml")
    statement = gputally("ledger", *WINDOW, *monthly, "--store", stores[0]).stdout
    billed = {row["key"]: float(row["cost"]) for row in csv.DictReader(io.StringIO(statement))}
    assert billed == pytest.approx({"biology": 24, "physics": 167.58})


def test_a_day_on_kubernetes(gputally, prometheus, postgres, tmp_path):
    (tmp_path / "site.yaml").write_text(
        "prices: {h100: 4, t4: 1}\nprice-overrides: [{model: t4, spot: true, per-hour: 0.5}]\n"
        "budgets: [{name: red, label: team=red, cost: 99, "
        f"from: {k8s.stamp(DAY)}, until: {k8s.stamp(at(24))}}}]"
    )
    sliced = k8s.features("Tesla-T4-SHARED", 1, 15360, replicas=4, sharing_strategy="time-slicing")
    spot = {"karpenter.sh/capacity-type": "spot"}
    one, two = {k8s.GPU: 1}, {k8s.GPU: 2}
    train = [
        card("big", n, k8s.H100, namespace="ml", pod="train", container="main") for n in (0, 1)
    ]
    shared = [
        card("small", 0, "Tesla T4", namespace="lab", pod=name, container="main")
        for name in ("early", "late")
    ]
    prometheus.load(
        [
            *(steady("GPU_UTIL", each, -3, 10, 75) for each in train),
            steady("GPU_UTIL", shared[0], 0, 8, 60),
            steady("GPU_UTIL", shared[1], 4, 8, 60),
        ]
    )
    kubeconfig = tmp_path / "kubeconfig"
    options = ("--prometheus", prometheus.url, "--kubeconfig", kubeconfig)
    with k8s.running_lab(tmp_path / "lab", bare=True) as lab:
        lab.create(
            k8s.node("big", allocatable={k8s.GPU: 7}),
            k8s.node("small", {k8s.GPU: 4}, sliced | spot),
            k8s.node("full", {k8s.GPU: 2}, k8s.features(count=2)),
            k8s.node("closed", {k8s.GPU: 1}, k8s.features(count=1), unschedulable=True),
            k8s.pod("train", two, "big", started=at(-3), ended=at(10), labels={"team": "red"}),
            k8s.pod("serve", one, "big", started=at(18)),
            k8s.pod("early", one, "small", namespace="lab", started=at(0), ended=at(8)),
            k8s.pod("late", one, "small", namespace="lab", started=at(4), ended=at(8)),
            k8s.pod("hog", {"cpu": 64}, "full", started=at(-5)),
        )
        lab.write_config(kubeconfig)
        live = ledgers(gputally, *options)
        budget = gputally("budgets", *options, "--config", "site.yaml", "-o", "json")
        stores = collect_into_both(gputally, tmp_path, postgres, *options)
    prometheus.stop()

    total = live["cluster"]["ledger"]["total"]
    unheld = figures(total, "capacity", "unavailable", "stranded", "free")
    assert unheld == pytest.approx([12 * 24, 2 * 24, 2 * 24, 288 - 96 - 29])
    rows = {row["key"].rpartition("/")[2]: row for row in live["workload"]["ledger"]["rows"]}
    names = ("held", "borrowed", "used", "unused", "unmeasured")
    # A quarter of a card that is 60% busy: alone it uses 0.6, and beside another 0.3.
    assert {key: figures(row, *names) for key, row in rows.items()} == {
        "train": pytest.approx([20, 0, 15, 5, 0]),
        "serve": pytest.approx([6, 0, 0, 0, 6]),
        "early": pytest.approx([2, 1.6, 3.6, 0, 0]),
        "late": pytest.approx([1, 0.2, 1.2, 0, 0]),
    }
    assert total["cost"] == pytest.approx(26 * 4 + 3 * 0.5)
    teams = {("big", "red"): 20, ("big", "(none)"): 6, ("small", "(none)"): 3}
    assert by_node(live, "label:team") == pytest.approx(teams)
    assert budget.rows("budgets")[0]["spent"] == pytest.approx(20 * 4)
    for store in stores:
        assert_same(ledgers(gputally, "--store", store, "--scheduler", "none"), live)
