"""Advice on model servers' replicas, and the rule for those that nobody calls. All simulated."""

import json
import shlex

import pytest
import yaml

from gputally.cli.main import run
from tests.labs import kube
from tests.labs.prometheus import card
from tests.labs.web import alone_in
from tests.simulated_servers import CONFIG, Servers, autoscaler
from tests.simulated_site import DAY, HOUR, SLURM, T0, Node, Run, Site

HOURS = 96
QUIET, FULL = {"cache": 0.01}, {"cache": 0.875}
UNUSED = {"requests": lambda at: int(at <= T0 + DAY), "cache": 0, "running": 0}


def by_day(at):
    return 0.65 if 8 * HOUR < at % DAY <= 18 * HOUR else 0.01


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("servers"), Servers(hours=HOURS, step=1200)
    for name, load in {"quiet": QUIET, "full": FULL, "unused": UNUSED}.items():
        for prefix in ("", "hpa-", "keda-"):
            site.deployment(prefix + name, 4, **load)
        keda = kube.thing("keda.sh/v1alpha1", "ScaledObject", f"{name}-so", "ml")
        site.objects += [autoscaler(f"hpa-{name}", 4, 4 if load is FULL else 9)]
        site.objects += [autoscaler(f"keda-{name}", 1, 9, owner=keda)]
    site.deployment("office", 4, cache=by_day)
    site.deployment("burst", 2, cache=lambda at: 0.65 if at == T0 + 50 * HOUR else 0.01)
    site.deployment("paused", 1, requests=lambda at: int(at <= T0 + 49 * HOUR), running=0)
    site.deployment("unscraped", 1, **UNUSED)
    site.pod("unscraped-1", "Deployment/unscraped")
    site.vllm(site.pod("kserve-0", "InferenceService/kserve"), **UNUSED)
    # By its GPU alone, this one would be sent to a larger card or a smaller one.
    site.vllm(pod := site.pod("single-0", "Deployment/single"), **QUIET)
    gpu = card("n1", 0, "NVIDIA H100 80GB HBM3", namespace="ml", pod=pod["pod"], container="main")
    for name, value in {"GPU_UTIL": 5, "FB_USED": 8192, "FB_FREE": 73728}.items():
        samples = [(at, value) for at in range(T0, site.end, 120)]
        site.series.append(({"__name__": f"DCGM_FI_DEV_{name}", **gpu}, samples))
    site.objects.append(kube.node("n2", labels=kube.features("Tesla-T4", memory=15360)))
    files, store = site.save(folder), ["--store", str(folder / "store.db")]
    (folder / "config.yaml").write_text(CONFIG)
    with alone_in(folder):
        assert (
            run(["collect", *files, *store, *site.window, "--config", str(folder / "config.yaml")])
            == 0
        )
    return {"files": [*files, *site.window], "store": [*store, *site.window]}


@pytest.fixture(params=["files", "store"])
def source(request, inputs, capsys):
    capsys.readouterr()
    return inputs[request.param]


def patch_of(row):
    *command, text = shlex.split(row["change"])
    assert command[:4] == ["kubectl", "-n", "ml", "patch"]
    return *command[4:6], json.loads(text)["spec"], round(row["saved_cost"] / 3)


def test_each_server_gets_a_patch_and_its_saving_in_gpu_hours(ask, source):
    outcome = ask("rightsize", *source, config=CONFIG)
    rows = {row["name"]: row for row in outcome.rows("advice")}
    office = rows.pop("office")
    assert {name: patch_of(row) for name, row in rows.items()} == {
        "quiet": ("deployment", "quiet", {"replicas": 2}, 2 * HOURS),
        "full": ("deployment", "full", {"replicas": 5}, -HOURS),
        "unused": ("deployment", "unused", {"replicas": 0}, 4 * 72),
        "hpa-quiet": ("hpa", "hpa-quiet-hpa", {"minReplicas": 2}, 2 * HOURS),
        "hpa-full": ("hpa", "hpa-full-hpa", {"maxReplicas": 5}, -HOURS),
        "hpa-unused": ("hpa", "hpa-unused-hpa", {"minReplicas": 1}, 3 * 72),
        "keda-quiet": ("scaledobject", "quiet-so", {"maxReplicaCount": 2}, 2 * HOURS),
        "keda-unused": ("scaledobject", "unused-so", {"minReplicaCount": 0}, 4 * 72),
        "kserve": ("inferenceservice", "kserve", {"predictor": {"minReplicas": 0}}, 72),
    }
    assert [row["caveat"] for row in rows.values()] == [None] * len(rows)
    # It is quiet from 18 to 8. An hour is left at each end.
    assert (office["target"], office["saved_gpu_hours"]) == (
        "4 replicas; 2 from 19:00 to 07:00 UTC",
        pytest.approx(2 * 12 * 4),
    )
    scaled = yaml.safe_load(office["change"].partition("'EOF'")[2].removesuffix("EOF"))["spec"]
    cron = {
        "timezone": "Etc/UTC",
        "start": "0 7 * * *",
        "end": "0 19 * * *",
        "desiredReplicas": "4",
    }
    assert (scaled["minReplicaCount"], scaled["triggers"][0]["metadata"]) == (2, cron)


def test_reserved_memory_moves_no_server_and_an_autoscaler_is_left_to_scale(ask, inputs, capsys):
    capsys.readouterr()
    for name, words in {"single": "reserves GPU memory", "keda-full": "stopped at 4 of 9"}.items():
        outcome = ask("rightsize", f"ml/Deployment/{name}", *inputs["store"], config=CONFIG)
        [row] = outcome.rows("advice")
        assert (words in row["basis"], row["change"]) == (True, None)


def test_more_replicas_are_qualified_where_a_pod_exports_nothing(ask, tmp_path):
    site = Servers(step=300)
    site.vllm(site.pod("wide-0", "StatefulSet/wide"), **FULL)
    site.pod("wide-1", "StatefulSet/wide")
    [row] = ask("rightsize", *site.save(tmp_path), *site.window, config=CONFIG).rows("advice")
    assert row["caveat"].startswith("Some of its pods export nothing")


def test_advice_says_what_it_could_not_see(ask, tmp_path):
    site = Servers()
    site.deployment("chat", 4)
    [row] = ask("rightsize", *site.save(tmp_path), *site.window, config=CONFIG).rows("advice")
    assert "less than a day" in row["caveat"]
    assert "Autoscalers were not read" in row["caveat"]


def test_the_rule_names_servers_without_a_request_for_days(ask, source):
    outcome = ask("alerts", "unused-model-server", *source, config=CONFIG)
    found = {
        (row["server"].rpartition("/")[2], row["days_without_request"])
        for row in outcome.rows("findings")
    }
    assert found == {(name, 3) for name in ("unused", "hpa-unused", "keda-unused", "kserve")}
    assert [row["id"] for row in outcome.rows("not_judged")] == ["ml/unscraped-0", "ml/unscraped-1"]


def test_an_unused_slurm_job_is_named_and_may_be_cancelled(ask, tmp_path):
    node = Node("a1", SLURM, "gpu", "a100", 1)
    job = Run("7", node.devices, T0, T0 + 9 * DAY, 0)
    files = Site([node], [job], T0, T0 + 3 * DAY).save(tmp_path, samples=False)
    site = Servers(hours=72, step=1200)
    site.vllm({"slurm_job_id": "7"}, **UNUSED)
    files += site.save(tmp_path)[2:]
    assert [row["change"] for row in ask("rightsize", "7", *files).rows("advice")] == ["scancel 7"]
    [found] = ask("alerts", "unused-model-server", *files).rows("findings")
    assert (found["owner"], found["days_without_request"]) == ("ann", 2)


def test_why_gives_the_days_beside_the_threshold(ask, inputs, capsys):
    capsys.readouterr()
    rule = ["--rule", "unused-model-server"]
    rows = ask("why", "ml/paused-0", *rule, *inputs["store"], config=CONFIG).rows("conditions")
    [days] = (row for row in rows if row["condition"] == "idle_days")
    assert (days["value"], days["holds"]) == (round(47 / 24, 4), False)
