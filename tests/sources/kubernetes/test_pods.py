"""What a pod holds and when, whose it is, and what one bad pod can spoil."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputally.sources.kubernetes.quantities import parse_quantity
from tests.labs.kube import GPU, H100, container, features, node, pod, stamp, thing

NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[("1000m", 1), ("1.0", 1), ("3k", 3000), ("1e0", 1), ("1e3", 1000), ("1E3", 1000)],
        *[("1Ki", 1024), ("+2", 2), ("107374182400m", 107374182.4), ("1E", 1e18), (".5", 0.5)],
        *[("100n", 1e-7), ("1e-1", 0.1), (2, 2)],
    ],
)
def test_quantities(text, number):
    assert parse_quantity(text) == number


@pytest.mark.parametrize("text", ["", "two", "-1", "1K", "1Gb", "NaN", "1e999", "9Ei", "1 2", "²"])
def test_what_is_no_quantity(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@given(st.integers(0, 10**12))
def test_every_spelling_of_an_amount_agrees(milli):
    spellings = (f"{milli}m", f"{milli}e-3", f"{Decimal(milli).scaleb(-3):f}", f"{milli}000u")
    assert {parse_quantity(each) for each in spellings} == {milli / 1000}


def gpus(count, name, **more):
    return container({GPU: count}, name, **more)


@pytest.mark.parametrize(
    ("inits", "apps", "held"),
    [
        ([gpus(4, "init")], [gpus(1, "a"), gpus(1, "b")], {"a": 1, "b": 1, "init": 2}),
        (
            [gpus(1, "side", sidecar=True), gpus(4, "init")],
            [gpus(2, "a")],
            {"a": 2, "side": 1, "init": 2},
        ),
        (
            [gpus(4, "init"), gpus(1, "side", sidecar=True)],
            [gpus(2, "a")],
            {"a": 2, "side": 1, "init": 1},
        ),
        ([gpus(1, "init")], [gpus(2, "a")], {"a": 2}),
        ([gpus(1, "first"), gpus(3, "second")], [container()], {"second": 3}),
        ([], [gpus(0, "a")], {}),
    ],
)
def test_init_containers_and_sidecars(read, inits, apps, held):
    found = read(node("n"), pod("p", on="n", initContainers=inits, containers=apps))
    assert {run.container: run.cards for run in found.snapshot.runs} == held
    assert found.stock.allocated == sum(held.values())


def test_who_holds(read):
    leaving = pod("leaving", {GPU: 1}, "n")
    leaving["metadata"]["deletionTimestamp"] = stamp(NOW + 30)
    found = read(
        node("n"),
        leaving,
        pod("pulling", {GPU: 2}, "n", phase="Pending", started=NOW - 60),
        pod("done", {GPU: 8}, "n", started=NOW - 7200, ended=NOW - 5400),
        pod("failed", {GPU: 8}, "n", phase="Failed"),
        pod("waiting", {GPU: 8}),
    )
    assert {run.id: (run.phase, run.state) for run in found.snapshot.runs} == {
        "ml/leaving": ("holding", "Terminating"),
        "ml/pulling": ("holding", "Pending"),
        "ml/waiting": ("waiting", "Pending"),
    }
    assert (found.stock.allocated, found.run("pulling").elapsed_seconds) == (3, 60)
    [done] = found.cluster.find("ml", None, "done")
    assert (done.phase, done.gpu_hours) == ("ended", 4)


def test_restarts_and_kills(read):
    status = {
        "name": "main",
        "restartCount": 3,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"reason": "OOMKilled"}},
    }
    run = read(node("n"), pod("p", {GPU: 1}, "n", status={"containerStatuses": [status]})).run("p")
    assert (run.state, run.restarts, run.out_of_memory) == ("CrashLoopBackOff", 3, True)


def test_unhealthy_cards(read):
    sick = node("n", allocatable={GPU: 4})
    stock = read(sick, pod("p", {GPU: 1}, "n")).stock
    assert (stock.total, stock.allocated, stock.withdrawn) == (8, 1, 4)
    stock = read(sick, pod("p", {GPU: 5}, "n")).stock
    assert (stock.total, stock.allocated, stock.withdrawn) == (8, 5, 3)


@pytest.mark.parametrize("resources", [{}, {GPU: 0}])
def test_a_stopped_plugin_is_no_smaller_fleet(read, resources):
    stock = read(node("n", resources), pod("p", {GPU: 2}, "n")).stock
    assert (stock.total, stock.allocated, stock.withdrawn) == (8, 2, 6)


def test_closed_nodes(read):
    found = read(
        node("cordoned", unschedulable=True),
        node("lost", ready="Unknown"),
        node("tainted", taints=[{"key": GPU, "effect": "NoSchedule"}]),
        node("cpu-only", {}, {}),
    )
    assert [(each.name, each.state, each.closed_reason) for each in found.snapshot.nodes] == [
        ("cordoned", "Ready,SchedulingDisabled", "cordoned"),
        ("lost", "NotReady", "not ready"),
        ("tainted", "Ready", None),
    ]


def test_every_pod_takes_cpus_and_memory(read):
    found = read(
        node("n"),
        pod("plain", {"cpu": "1500m", "memory": "1Gi"}, "n", overhead={"cpu": "500m"}),
        pod("init", {"cpu": 1}, "n", initContainers=[container({"cpu": 10}, "i")]),
        pod("pooled", {"cpu": 1}, "n", resources={"requests": {"cpu": "4", "memory": "11Gi"}}),
        pod("done", {"cpu": 40}, "n", phase="Succeeded"),
    )
    assert (found.node.cpus_left, found.node.mem_left_gib) == (64 - 2 - 10 - 4, 512 - 1 - 11)


@pytest.mark.parametrize(
    ("labels", "group", "spot"),
    [
        ({"karpenter.sh/nodepool": "a", "karpenter.sh/capacity-type": "spot"}, "a", True),
        (
            {"eks.amazonaws.com/nodegroup": "a", "eks.amazonaws.com/capacityType": "ON_DEMAND"},
            "a",
            False,
        ),
        ({"cloud.google.com/gke-nodepool": "a", "cloud.google.com/gke-spot": "true"}, "a", True),
        ({"kubernetes.azure.com/agentpool": "a"}, "a", False),
        ({"cce.cloud.com/cce-nodepool": "a"}, "a", None),
        (
            {
                "hypershift.openshift.io/nodePool": "a",
                "machine.openshift.io/interruptible-instance": "",
            },
            "a",
            True,
        ),
        ({"site/rack": "mine", "karpenter.sh/nodepool": "a"}, "mine", None),
        ({"node.kubernetes.io/instance-type": "p5.48xlarge"}, "p5.48xlarge", None),
        ({}, H100, None),
    ],
)
def test_node_groups(read, labels, group, spot):
    found = read(node("n", labels=features() | labels), group_labels=("site/rack",))
    assert (found.node.pools, found.node.spot) == ((group,), spot)


def test_openshift_groups_by_machine_set(read):
    labels = {"machine.openshift.io/cluster-api-machineset": "gpu-east"}
    found = read(
        node("n", annotations={"machine.openshift.io/machine": "machines/m1"}),
        thing("machine.openshift.io/v1beta1", "Machine", "m1", "machines", labels=labels),
    )
    assert found.node.pools == ("gpu-east",)


def chain(*links):
    """Owners from the top down, each as `version kind name`."""
    made = []
    for link in links:
        made.append(thing(*link.split(), "ml", owner=made[-1] if made else None))
    return made


MINUTE = NOW // 60 - 5
LINEAGES = [
    (
        "Deployment/web",
        {"pod-template-hash": "5d9c"},
        "apps/v1 Deployment web",
        "apps/v1 ReplicaSet web-5d9c",
    ),
    ("CronJob/night", {}, "batch/v1 CronJob night", f"batch/v1 Job night-{MINUTE}"),
    ("Job/run-20261225", {}, "batch/v1 Job run-20261225"),
    ("StatefulSet/db", {}, "apps/v1 StatefulSet db"),
    ("VolcanoJob/mpi", {}, "batch.volcano.sh/v1alpha1 Job mpi"),
    (
        "PyTorchJob/bert",
        {"training.kubeflow.org/job-name": "bert"},
        "kubeflow.org/v1 PyTorchJob bert",
    ),
    (
        "JobSet/set",
        {"jobset.sigs.k8s.io/jobset-name": "set"},
        "jobset.x-k8s.io/v1alpha2 JobSet set",
        "batch/v1 Job set-w-0",
    ),
    (
        "Notebook/nb",
        {"notebook-name": "nb"},
        "kubeflow.org/v1 Notebook nb",
        "apps/v1 StatefulSet nb",
    ),
    (
        "LeaderWorkerSet/llm",
        {"leaderworkerset.sigs.k8s.io/name": "llm"},
        "leaderworkerset.x-k8s.io/v1 LeaderWorkerSet llm",
        "apps/v1 StatefulSet llm",
        "v1 Pod llm-0",
        "apps/v1 StatefulSet llm-0",
    ),
    (
        "InferenceService/chat",
        {"serving.kserve.io/inferenceservice": "chat", "pod-template-hash": "x"},
        "serving.kserve.io/v1beta1 InferenceService chat",
        "apps/v1 Deployment chat-predictor",
        "apps/v1 ReplicaSet chat-predictor-x",
    ),
]


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("case", LINEAGES, ids=lambda case: case[0])
def test_workloads_with_and_without_the_right_to_read_owners(read, case, readable):
    workload, labels, *links = case
    owners = chain(*links)
    owned = pod("p", {GPU: 1}, "n", owner=owners[-1], labels={} if readable else labels)
    owned["metadata"]["creationTimestamp"] = stamp(NOW)
    found = read(node("n"), owned, *(owners if readable else ()))
    assert found.run("p").workload == f"ml/{workload}"


def test_a_bare_or_static_pod_is_its_own_workload(read):
    found = read(
        node("n"), pod("bare", {GPU: 1}, "n"), pod("static", {GPU: 1}, "n", owner=node("n"))
    )
    assert [run.workload for run in found.snapshot.runs] == ["ml/Pod/bare", "ml/Pod/static"]


def test_any_owner_on_the_way_finds_the_pod(read):
    owners = chain("batch/v1 CronJob night", "batch/v1 Job night-1")
    found = read(node("n"), pod("p", {GPU: 1}, "n", owner=owners[-1]), pod("cpu", {}, "n"), *owners)
    for kind, name in [
        ("CronJob", "night"),
        ("cj", "night"),
        ("jobs.batch", "night-1"),
        ("pod", "p"),
    ]:
        assert [run.id for run in found.cluster.find("ml", kind, name)] == ["ml/p"]
    assert found.cluster.find("ml", "Deployment", "night") == []
    assert found.cluster.find("other", None, "p") == []
    assert [run.gpus for run in found.cluster.find("ml", None, "cpu")] == [0]


def test_people(read):
    hub = "hub.jupyter.org/username"
    notebook = thing(
        "kubeflow.org/v1",
        "Notebook",
        "nb",
        "ml",
        annotations={"notebooks.kubeflow.org/creator": "bo"},
    )
    flow = thing(
        "argoproj.io/v1alpha1",
        "Workflow",
        "wf",
        "ml",
        labels={"workflows.argoproj.io/creator-email": "cy.at.lab.test"},
    )
    one = {GPU: 1}
    found = read(
        node("n"),
        notebook,
        flow,
        thing("v1", "Namespace", "profile", annotations={"owner": "eve"}),
        pod("hub", one, "n", annotations={hub: "Ann.B"}, labels={hub: "ann-b"}),
        pod("notebook", one, "n", owner=notebook),
        pod("argo", one, "n", owner=flow),
        pod("kai", one, "n", labels={"user": "di", "kai.scheduler/queue": "research"}),
        pod("profile", one, "n", namespace="profile"),
        pod("configured", one, "n", labels={"site/who": "fay", "user": "di"}),
        pod("nobody", one, "n"),
        owner_keys=("site/who",),
    )
    owners = [run.owner for run in found.snapshot.runs]
    assert owners == ["Ann.B", "bo", "cy@lab.test", "di", "eve", "fay", "ml"]
    assert found.run("kai").queue == "research"


def test_where_a_waiting_pod_could_run(read):
    sliced = features("Tesla-T4-SHARED", 2, 15360, replicas=4, sharing_strategy="time-slicing")
    term = {"matchExpressions": [{"key": f"{GPU}.memory", "operator": "Gt", "values": ["40000"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    found = read(
        node("big"),
        node("small", labels=sliced),
        pod("any", {GPU: 2}),
        pod("t4", {GPU: 2}, nodeSelector={f"{GPU}.product": "Tesla-T4-SHARED"}),
        pod("roomy", {GPU: 2}, affinity={"nodeAffinity": required}),
        pod("new", {GPU: 2}, nodeSelector={"cloud.google.com/gke-accelerator": "nvidia-l4"}),
    )
    assert [(run.grants[0].model, run.cards, run.pools) for run in found.snapshot.runs] == [
        (None, 2, (H100, "Tesla-T4")),
        ("Tesla-T4-SHARED", 0.5, ("Tesla-T4",)),
        (H100, 2, (H100,)),
        ("nvidia-l4", 2, ()),
    ]


def queued(name, count, *conditions, owner=None, **spec):
    template = {"spec": {"containers": [container({GPU: 2})]}}
    return thing(
        "kueue.x-k8s.io/v1beta2",
        "Workload",
        name,
        "ml",
        owner=owner,
        spec={"queueName": "team", "podSets": [{"count": count, "template": template}], **spec},
        status={"conditions": [{"type": each, "status": "True"} for each in conditions]},
    )


def test_kueue_demand(read):
    gated = pod("gated", {GPU: 2}, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    found = read(
        node("n"),
        queued("job-train-1", 4, owner=thing("batch/v1", "Job", "train", "ml")),
        queued("checking", 1, "QuotaReserved"),
        queued("paused", 1, active=False),
        queued("admitted", 1, "QuotaReserved", "Admitted"),
        queued("over", 1, "Finished"),
        gated,
        queued("pod-gated-1", 1, owner=gated),
        pod("other-gate", {GPU: 1}, schedulingGates=[{"name": "site.test/data"}]),
    )
    assert {
        run.workload: (run.gpus * run.copies, run.held_back) for run in found.snapshot.runs
    } == {
        "ml/Pod/gated": (2, False),
        "ml/Pod/other-gate": (1, True),
        "ml/Job/train": (8, False),
        "ml/Workload/checking": (2, False),
        "ml/Workload/paused": (2, True),
    }
    assert {run.phase for run in found.snapshot.runs} == {"waiting"}


@pytest.mark.parametrize(
    ("limits", "annotations", "said"),
    [
        ({GPU: "two"}, {}, "'two' is not a quantity"),
        ({"gpu.intel.com/i915": 1}, {}, "gpu.intel.com/i915, a GPU resource that"),
        ({"nvidia.com/A100": 1}, {}, "nvidia.com/A100, a GPU resource that"),
        ({"nvidia.com/mig-huge": 1}, {}, "nvidia.com/mig-huge, a GPU resource that"),
        ({GPU: "1e9"}, {}, "more GPUs than any node has"),
        ({}, {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "1e9"}, "num-devices"),
        ({}, {"gpu-fraction": "half"}, "gpu-fraction is 'half'"),
        ({}, {"gpu-fraction": "1.5"}, "between 0 and 1"),
        ({}, {"gpu-fraction": "NaN"}, "gpu-fraction is 'NaN'"),
        ({}, {"gpu-memory": "8Gi"}, "whole number of MiB"),
        ({}, {"gpu-fraction": "0.5", "gpu-fraction-num-devices": "-1"}, "num-devices"),
        ({}, {"gpu-fraction": "0.5", "gpu-fraction-container-name": "x"}, "container 'x'"),
        ({GPU: 1, "nvidia.com/gpumem-percentage": 300}, {}, "more than a card has"),
        ({"volcano.sh/gpu-core.percentage": 50}, {}, "without volcano.sh/gpu-mem"),
    ],
)
def test_a_bad_pod_is_unknown_and_spoils_no_other(read, limits, annotations, said):
    found = read(
        node("n"), pod("bad", limits, "n", annotations=annotations), pod("good", {GPU: 2}, "n")
    )
    [problem] = found.problems
    assert problem.startswith("Pod ml/bad: ")
    assert said in problem
    assert (found.run("bad").cards, found.run("good").cards, found.stock.allocated) == (None, 2, 2)


def test_a_malformed_allocation_falls_back_on_the_request(read):
    annotations = {"hami.io/vgpu-devices-allocated": "GPU-a,NVIDIA,lots,0:;"}
    found = read(
        node("n"), pod("p", {GPU: 1, "nvidia.com/gpumem": 8192}, "n", annotations=annotations)
    )
    assert found.cards("p") == 0.1
    assert "vgpu-devices-allocated is malformed" in found.problems[0]


def test_other_devices_and_mapped_resources(read):
    limits = {
        "nvidia.com/hostdev": 1,
        "rdma/ib": 1,
        "site.test/gpu-licence": 1,
        "site.test/half": 3,
    }
    found = read(
        node("n", {"site.test/half": 16}),
        pod("p", limits, "n"),
        resources={"site.test/gpu-licence": 0, "site.test/half": 0.5},
    )
    assert (found.cards("p"), found.stock.allocated, found.problems) == (1.5, 3, [])


def test_an_owner_loop(read):
    first = thing("apps/v1", "ReplicaSet", "a", "ml")
    second = thing("apps/v1", "ReplicaSet", "b", "ml", owner=first)
    first = thing("apps/v1", "ReplicaSet", "a", "ml", owner=second)
    found = read(node("n"), first, second, pod("p", {GPU: 1}, "n", owner=first))
    assert found.run("p").workload == "ml/Pod/p"
    assert found.problems[0].startswith("Pod ml/p: its owners form a loop")


def test_an_object_of_the_wrong_shape_is_left_out_alone(read):
    found = read(node("n"), pod("bad", containers="none"), pod("good", {GPU: 1}, "n"))
    assert [run.id for run in found.snapshot.runs] == ["ml/good"]
    assert found.problems[0].startswith("ml/bad cannot be read")


def test_without_its_node_a_unit_is_not_taken_for_a_card(read):
    found = read(pod("p", {GPU: 2}, "n"), pod("mig", {"nvidia.com/mig-1g.10gb": 1}, "n"))
    assert (found.run("p").gpus, found.run("p").cards) == (2, None)
    assert found.cards("mig") == 1 / 7


def test_without_pods_nothing_is_taken_for_free(read):
    found = read(node("n"))
    assert (found.stock.allocated, found.node.cpus_left, found.snapshot.runs) == (None, None, None)


@pytest.mark.parametrize(
    ("reason", "asked", "taken"), [("Infeasible", 500, 8), ("Deferred", 60, 60), ("Deferred", 2, 8)]
)
def test_cpus_while_a_resize_waits(read, reason, asked, taken):
    status = {
        "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        "containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "8"}}],
    }
    found = read(node("n"), pod("p", {"cpu": asked}, "n", status=status))
    assert found.node.cpus_left == 64 - taken


def test_a_monitors_view_of_intel_cards_holds_none(read):
    found = read(node("n"), pod("xpumanager", {"gpu.intel.com/i915_monitoring": 1}, "n"))
    assert (found.snapshot.runs, found.problems) == ([], [])
