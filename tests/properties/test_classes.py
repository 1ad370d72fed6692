"""Each GPU is in exactly one class. The second opinion sorts them one by one."""

import json
from collections import Counter
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from tests.properties.support import examples
from tests.slurm_text import node

CLASSES = ("allocated", "unavailable", "stranded", "free")
CPUS, MEM_MIB = 16, 64000


@dataclass
class Host:
    held: dict[str, list[bool]]  # For each card, by model.
    closed: bool
    cpus_taken: int
    mem_taken_mib: int
    pools: list[str]

    def class_of(self, held):
        full = self.cpus_taken == CPUS or self.mem_taken_mib == MEM_MIB
        return CLASSES[[held, self.closed, full, True].index(True)]


def fleets(most_models):
    cards = st.lists(st.booleans(), min_size=1, max_size=8)
    models = st.sampled_from(["a100", "h100", "t4"])
    host = st.builds(
        Host,
        held=st.dictionaries(models, cards, min_size=1, max_size=most_models),
        closed=st.booleans(),
        cpus_taken=st.sampled_from([1, 8, CPUS]),
        mem_taken_mib=st.sampled_from([1000, MEM_MIB]),
        pools=st.lists(st.sampled_from(["gpu", "short", "debug"]), min_size=1, unique=True),
    )
    return st.lists(host, min_size=1, max_size=6)


def counts(row):
    assert row["total"] == sum(row[name] for name in CLASSES)
    return +Counter({name: row[name] for name in CLASSES})


def sorted_one_by_one(hosts):
    return Counter(
        host.class_of(held) for host in hosts for cards in host.held.values() for held in cards
    )


def assert_each_gpu_is_in_its_class(found, hosts):
    for number, host in enumerate(hosts):
        own = [counts(row) for row in found["nodes"]["rows"] if row["node"] == f"n{number}"]
        assert sum(own, Counter()) == sorted_one_by_one([host])
    for table in ("nodes", "partitions"):
        assert counts(found[table]["total"]) == sorted_one_by_one(hosts)


@given(fleets(2), st.sampled_from(["MIXED+DRAIN", "DOWN", "MIXED+NOT_RESPONDING"]))
@examples(25)
def test_on_slurm(tables, hosts, closed_state):
    text = "".join(
        node(
            f"n{number}",
            gres=",".join(f"gpu:{model}:{len(cards)}" for model, cards in host.held.items()),
            used=",".join(f"gpu:{model}:{sum(cards)}" for model, cards in host.held.items()),
            state=closed_state if host.closed else "MIXED",
            more=f"Partitions={','.join(host.pools)}",
            CPUAlloc=host.cpus_taken,
            AllocMem=host.mem_taken_mib,
        )
        for number, host in enumerate(hosts)
    )
    found = tables("free", saved=[text])
    assert_each_gpu_is_in_its_class(found, hosts)
    for pool in {pool for host in hosts for pool in host.pools}:
        own = [counts(row) for row in found["partitions"]["rows"] if row["partition"] == pool]
        assert sum(own, Counter()) == sorted_one_by_one(h for h in hosts if pool in h.pools)


def pod(name, on, requests):
    resources = {"requests": requests, "limits": requests}
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "ml", "uid": name},
        "spec": {"nodeName": on, "containers": [{"name": "main", "resources": resources}]},
        "status": {"phase": "Running"},
    }


@given(fleets(1))
@examples(25)
def test_on_kubernetes(tables, hosts):
    items = []
    for number, host in enumerate(hosts):
        name, [(model, cards)] = f"n{number}", host.held.items()
        offer = {"cpu": str(CPUS), "memory": f"{MEM_MIB}Mi", "nvidia.com/gpu": str(len(cards))}
        ready = [{"type": "Ready", "status": "True"}]
        items += [
            {
                "kind": "Node",
                "metadata": {"name": name, "labels": {"nvidia.com/gpu.product": model}},
                "spec": {"unschedulable": host.closed},
                "status": {"capacity": offer, "allocatable": offer, "conditions": ready},
            },
            pod(name, name, {"cpu": str(host.cpus_taken), "memory": f"{host.mem_taken_mib}Mi"}),
            *(pod(f"{name}-{n}", name, {"nvidia.com/gpu": "1"}) for n in range(sum(cards))),
        ]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    assert_each_gpu_is_in_its_class(tables("free", saved=[text]), hosts)
