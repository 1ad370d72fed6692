"""Simulated pods and readings, through the real parsers. Each pod has a node to itself."""

import time

import pytest

from tests.labs.kube import GPU, as_list, container, features, node, pod
from tests.labs.prometheus import card, series
from tests.pipeline.simulated import reply

HOUR = 3600
STEP = 60
OWNER = "kubernetes: {owner-keys: who}\n"


class Fleet:
    def __init__(self):
        self.now = time.time()
        self.objects, self.series = [], []

    def card(self, host, utils, gib=20, index=0, **labels):
        """`utils` has a value for each hour up to now; None is a gap."""
        start, each = self.now - len(utils) * HOUR, HOUR // STEP
        busy = [value for value in utils for _ in range(each)]
        names = card(host, index, **labels)
        for metric, values in {
            "GPU_UTIL": busy,
            "FB_USED": [None if value is None else gib * 1024 for value in busy],
            "FB_FREE": [None if value is None else (80 - gib) * 1024 for value in busy],
        }.items():
            self.series.append(series(f"DCGM_FI_DEV_{metric}", names, start, values, STEP))

    def pod(self, name, *cards, gib=20, namespace="ml", kind=None, labels=None, hours=None):
        started = self.now - (hours or len(cards[0])) * HOUR
        asked = container({GPU: len(cards), "cpu": 2, "memory": "8Gi"})
        details = {"namespace": namespace, "started": started, "containers": [asked]}
        made = pod(name, on=f"on-{name}", labels={"who": "ann"} | (labels or {}), **details)
        if kind:
            owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": f"of-{name}"}
            made["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        self.objects += [node(f"on-{name}"), made]
        for index, utils in enumerate(cards):
            self.card(
                f"on-{name}", utils, gib, index, namespace=namespace, pod=name, container="main"
            )

    @property
    def saved(self):
        return [as_list(*self.objects), reply(self.series)]


@pytest.fixture
def fleet():
    return Fleet()


def ids(outcome, table="findings"):
    return sorted(row["id"] for row in outcome.rows(table))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", "ml/a ml/b web/c"),
        ("groups: ml", "ml/a ml/b"),
        ("excluded_groups: [ml]", "web/c"),
        ("selector: tier=prod", "ml/a"),
        ("selector: tier!=prod", "ml/b web/c"),
        ("selector: 'tier in (prod, dev),!canary'", "ml/a"),
        ("selector: tier notin (dev)", "ml/a web/c"),
        ("excluded_selector: tier", "web/c"),
        ("excluded_qos: high, excluded_partitions: x", "ml/a ml/b web/c"),
        ("include_running_jobs: false", ""),
    ],
)
def test_namespaces_and_selectors(ask, fleet, keys, expected):
    fleet.pod("a", [0], labels={"tier": "prod"})
    fleet.pod("b", [0], labels={"tier": "dev", "canary": "1"})
    fleet.pod("c", [0], namespace="web", labels={"frontier": "prod"})
    any_hours = "gpu_hours_threshold_user: 0, gpu_hours_threshold_admin: 0"
    config = f"zero-util-gpu-hours: {{{any_hours}, {keys}}}"
    assert ids(ask("alerts", saved=fleet.saved, config=config)) == expected.split()


def test_a_wrong_selector_is_refused(ask):
    outcome = ask("alerts", config="lagging-gpu: {selector: 'a=(b'}")
    assert (outcome.status, "selector" in outcome.stderr) == (2, True)


def test_a_notebook_is_judged_on_its_last_hours(ask, fleet):
    fleet.pod("left", [80, 0, 0], kind="Notebook")
    fleet.pod("hub", [80, 0, 0], labels={"component": "singleuser-server"})
    fleet.pod("back", [0, 0, 30], kind="Notebook")
    fleet.pod("young", [0], kind="Notebook")
    fleet.pod("unseen", [0, 0, None], kind="Notebook")
    fleet.pod("batch", [0, 0, 0], kind="Job")
    outcome = ask("alerts", saved=fleet.saved, config="idle-interactive-job: {}")
    assert (ids(outcome), ids(outcome, "not_judged")) == (["ml/hub", "ml/left"], ["ml/unseen"])
    assert {each["idle_gpu_hours"] for each in outcome.rows("findings")} == {2}


def test_serving_gets_longer_and_is_advised_to_share(ask, fleet, smtp):
    fleet.pod("hung", [90, 0, 0], kind="Job")
    fleet.pod("empty", [90, 0, 0], kind="Job", gib=0)
    fleet.pod("quiet", [0] * 10 + [40] + [0] * 14, kind="Deployment")
    fleet.pod("new", [0] * 3, kind="Deployment")
    fleet.pod("forgotten", [40] + [0] * 24, kind="Deployment")
    config = f"{smtp.config}{OWNER}gpu-memory-without-compute: {{}}"
    outcome = ask("alerts", "--send", saved=fleet.saved, config=config)
    assert ids(outcome) == ["ml/forgotten", "ml/hung"]
    assert "scale it down" in " ".join(smtp.text().split())
    assert "at least 26.0 idle GPU-hours" in smtp.text()


def test_the_defaults_spare_a_young_server(ask, fleet):
    fleet.pod("job", [0] * 5, kind="Job", gib=0)
    fleet.pod("server", [0] * 5, kind="Deployment")
    assert ids(ask("alerts", saved=fleet.saved)) == ["ml/job"]


def test_an_old_pod_counts_only_within_the_window(ask, fleet):
    fleet.pod("old", [90, 10, 10], hours=900, kind="Deployment")
    config = "low-gpu-efficiency: {eff_thres_pct: 20, absolute_thres_hours: 2}"
    [found] = ask("alerts", "--since", "2h", saved=fleet.saved, config=config).rows("findings")
    assert (found["gpu_hours"], found["util_pct"]) == pytest.approx((2, 10), abs=0.5)


def test_lagging_and_starved(ask, fleet):
    fleet.pod("uneven", [90], [20], [90])
    fleet.pod("hungry", [15])
    fleet.pod("lazy", [15])
    for name, cpus in (("hungry", 2.5), ("lazy", 0.5)):
        own = {"namespace": "ml", "pod": name, "container": "main", "image": "i", "id": f"/{name}"}
        used = [cpus * STEP * step for step in range(61)]
        metric = "container_cpu_usage_seconds_total"
        fleet.series.append(series(metric, own, fleet.now - HOUR, used, STEP))
    outcome = ask("alerts", saved=fleet.saved, config="lagging-gpu: {}\ngpu-starved-by-cpu: {}")
    assert [(each["id"], each["least_busy"]) for each in outcome.rows("findings")] == [
        ("ml/uneven", "on-uneven/1"),
        ("ml/hungry", None),
    ]


def test_a_card_in_use_by_nobody_is_told_to_the_operators(ask, fleet, smtp):
    fleet.pod("n", [90])
    fleet.card("on-n", [85], index=1)
    fleet.card("on-n", [0], gib=0, index=2)
    fleet.objects += [node("m"), pod("done", {GPU: 1}, "m", started=1e9, ended=fleet.now - 30)]
    fleet.card("m", [85])
    config = f"{smtp.config}gpu-in-use-not-allocated: {{admin_emails: ops@example.org}}"
    for _ in range(2):
        assert ids(ask("alerts", "--send", saved=fleet.saved, config=config)) == ["on-n/1"]
    assert (smtp.recipients, "<" in smtp.text()) == (["ops@example.org"], False)


def test_each_new_fault_reaches_the_operators_and_whoever_it_hit(ask, fleet, smtp):
    def fail(name, code):
        labels = card(f"on-{name}", 0, namespace="ml", pod=name, container="main")
        codes = [0] * 30 + [code] * 30
        fleet.series.append(series("DCGM_FI_DEV_XID_ERRORS", labels, fleet.now - HOUR, codes, STEP))
        smtp.messages.clear()
        assert ask("alerts", "--send", saved=fleet.saved, config=config).status == 0
        return sorted(set(smtp.recipients))

    config = f"{smtp.config}{OWNER}critical-gpu-health: {{admin_emails: ops@example.org}}"
    for name, who in (("a", "ann"), ("b", "bob"), ("c", "eve")):
        fleet.pod(name, [90], labels={"who": who})
    assert fail("a", 79) == ["ann@example.org", "ops@example.org"]
    assert all("79" in smtp.text(n) and "<" not in smtp.text(n) for n in range(len(smtp.messages)))
    assert fail("b", 31) == []  # The program's own fault, and the first has been told.
    assert fail("c", 79) == ["eve@example.org", "ops@example.org"]
    table = ask("alerts", "--table", "findings", saved=fleet.saved, config=config, output="table")
    assert "xid 79" in table.stdout


def test_a_mig_instance_counts_as_its_part_of_a_card(ask, fleet):
    instance, model = {"nvidia.com/mig-3g.40gb": 1}, "NVIDIA-A100-SXM4-80GB"
    fleet.objects += [node("m", instance, features(model, 1, replicas=0))]
    fleet.objects += [pod("small", instance, "m", started=fleet.now - 7 * HOUR)]
    config = "low-gpu-efficiency: {eff_thres_pct: 20, absolute_thres_hours: 0}"
    [row] = ask("alerts", saved=fleet.saved[:1], config=config).rows("not_judged")
    assert row["gpu_hours"] == pytest.approx(3, abs=0.01)
