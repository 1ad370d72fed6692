"""Whatever is wrong with one object, the others still count."""

import copy
import random

from gputally.model.pseudonyms import Pseudonyms
from gputally.sources.kubernetes.recording import replies_of
from gputally.sources.kubernetes.settings import KubernetesSettings
from tests.labs.kube import GPU, container, features, node, pod, stamp, thing
from tests.sources.kubernetes.test_pods import queued
from tests.sources.kubernetes.test_sharing import (
    claim,
    claimant,
    device,
    hami_node,
    reservation,
    resource_slice,
)

JUNK = [
    *(None, "", " ", "x", "0", "-1", "1e99", "9" * 30, "0.0001", "²", "[", ";", ":,,,:", "\x00"),
    *("0g.0gb", "x-MIG-9g.0gb", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"),
    *(0, -1, 1e308, True, [], {}, [[]], [{}], {"x": {}}),
]
OWNER = thing("apps/v1", "ReplicaSet", "web-x", "ml")
SHARED = features("A100-MIG-1g.5gb-SHARED", 7, 4864, replicas=2, sharing_strategy="mps")
NODES = [
    hami_node(True, False),
    hami_node(True, old=True),
    node("n", {GPU: 14, "nvidia.com/mig-1g.5gb": 1, "volcano.sh/gpu-mem.128Mi": 9}, SHARED),
    node(
        "n",
        {"amd.com/gpu": 8},
        {"amd.com/compute-memory-partition": "cpx", "amd.com/gpu.vram": "1G"},
    ),
]
OTHERS = [
    OWNER,
    reservation("g", "GPU-0"),
    resource_slice(device("gpu-0"), device("m", "mig", profile="1g.10gb", parentUUID="GPU-p")),
    claim("c", "gpu-0", "m", consumedCapacity={"memory": "1Gi"}),
    claimant("claimant", "c", initContainers=[container()]),
    queued("queued", 2, owner=OWNER),
    pod(
        "virtual",
        {GPU: 1, "nvidia.com/gpumem": 9, "nvidia.com/gpucores": 9, "cpu": 1},
        "n",
        started=1e9,
        owner=OWNER,
        initContainers=[container({GPU: 2}, "init")],
        annotations={"hami.io/vgpu-devices-allocated": ";GPU-0,NVIDIA,9,9:;"},
        activeDeadlineSeconds=9,
    ),
    pod("xgpu", {"volcano.sh/gpu-mem.128Mi": 1}, "n", labels={"volcano.sh/gpu-num": "1"}),
    pod("kai", {}, "n", annotations={"gpu-memory": "9", "gpu-fraction-num-devices": "1"}),
    pod("waits", {GPU: 1}, nodeSelector={f"{GPU}.replicas": "2"}),
    pod("done", {GPU: 1}, "n", started=1e9, ended=1.1e9),
]


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_damage_to_any_field(read):
    chance = random.Random(4)
    good = pod("good", {GPU: 2}, "apart", status={"startTime": stamp(1.7e9)})
    for _ in range(1500):
        objects = copy.deepcopy([chance.choice(NODES), *OTHERS])
        holder, key = chance.choice(list(places(chance.choice(objects[:1] * 4 + objects))))
        holder[key] = copy.deepcopy(chance.choice(JUNK))
        found = read(*objects, node("apart"), good)
        assert found.run("good").cards == 2, (key, holder[key])
        for each in found.snapshot.nodes:
            for stock in each.stocks:
                assert 0 <= (stock.allocated or 0) <= stock.total, (key, holder[key])
        found.cluster.runs(lambda _: True)
        if chance.random() < 0.1:
            replies_of(found.cluster, KubernetesSettings(), Pseudonyms())
