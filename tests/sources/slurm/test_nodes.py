"""Every known way to miscount a node's GPUs."""

import pytest

from tests.slurm_text import node, shown_job

COUNTS = ("model", "total", "allocated", "free", "stranded", "unavailable")
TRACKED = "CfgTRES=cpu=16,gres/gpu=4"


def counts(outcome):
    assert outcome.status == 0, outcome.stderr
    return [tuple(row[name] for name in COUNTS) for row in outcome.rows("nodes")]


@pytest.mark.parametrize(
    ("gres", "used", "expected"),
    [
        ("gpu:h100:8(S:0-1)", "gpu:h100:6(IDX:0-2,4-6),shard:0", [("h100", 8, 6, 2, 0, 0)]),
        ("gpu:2(S:0)", "gpu:(null):1(IDX:0)", [(None, 2, 1, 1, 0, 0)]),
        ("gpu:2", "gpu:1", [(None, 2, 1, 1, 0, 0)]),
        ("(null)", "gpu:0,shard:0", []),
        ("gpu:t4:no_consume:1", "gpu:t4:0", [("t4", 1, None, None, None, None)]),
        (
            "gpu:h100:8(S:0-1),gpu_mem:80G",
            "gpu:h100:1(IDX:0),gpu_mem(CNT:0)",
            [("h100", 8, 1, 7, 0, 0)],
        ),
        ("gpu:a100:2(S:0),gpu:a100:2(S:1)", "gpu:a100:3(IDX:0-2)", [("a100", 4, 3, 1, 0, 0)]),
        (
            "gpu:a100_1g.10gb:4,gpu:a100:1,gpu:1g.10gb:2",
            "gpu:a100_1g.10gb:3(IDX:0-2),gpu:a100:0(IDX:N/A),gpu:1g.10gb:2(IDX:5-6)",
            [("a100_1g.10gb", 4, 3, 1, 0, 0), ("a100", 1, 0, 1, 0, 0), ("1g.10gb", 2, 2, 0, 0, 0)],
        ),
        (
            "gpu:v100:2,shard:v100:8",
            "gpu:v100:1(IDX:1),shard:v100:1(IDX:0)",
            [("v100", 2, 2, 0, 0, 0)],
        ),
        ("gpu:4,shard:20", "gpu:1(IDX:0),shard:8(-/5,5/5,3/5,0/5)", [(None, 4, 3, 1, 0, 0)]),
        ("gpu:4,shard:20", "gpu:1(IDX:0),shard:8(0/5,5/5,3/5,0/5)", [(None, 4, 3, 1, 0, 0)]),
        (
            "gpu:v100:2,mps:v100:200",
            "gpu:v100:0(IDX:N/A),mps:v100:1(IDX:0)",
            [("v100", 2, 1, 1, 0, 0)],
        ),
        (
            "gpu:a40:1,gpu:t4:1,shard:8",
            "gpu:a40:0(IDX:N/A),gpu:t4:0(IDX:N/A),shard:2(0/4,2/4)",
            [("a40", 1, 0, 1, 0, 0), ("t4", 1, 1, 0, 0, 0)],
        ),
    ],
)
def test_gres_strings(ask, gres, used, expected):
    assert counts(ask("free", saved=[node(gres=gres, used=used)])) == expected


def test_only_the_shares_on_a_shared_card_can_be_had(ask):
    used = "gpu:v100:1(IDX:1),shard:v100:1(IDX:0)"
    text = node(gres="gpu:v100:2,shard:v100:8", used=used, more="AllocTRES=gres/gpu=1,gres/shard=3")
    assert ask("free", saved=[text]).rows("nodes")[0]["spare_shares"] == 1


def test_an_mps_share_is_part_of_a_card(ask):
    nodes = node(gres="gpu:v100:2,mps:v100:200", used="gpu:v100:0(IDX:N/A),mps:v100:1(IDX:0)")
    job = shown_job(1, "gres/mps=50", [("n1", "mps:50(IDX:0)")])
    holders = ask("free", saved=[nodes, job]).rows("nodes")[0]["holders"]
    assert holders == [{"id": "1", "owner": "ann", "gpus": 0.5, "shares": 50}]


def test_old_slurm_shows_no_consume_only_in_a_job(ask):
    saved = [node(gres="gpu:t4:1", used="gpu:t4:0"), shown_job(1, "", [("n1", "gpu:t4:0(IDX:0)")])]
    assert counts(ask("free", saved=saved)) == [("t4", 1, None, None, None, None)]


CLOSED = (
    "DOWN UNKNOWN FUTURE IDLE+DRAIN MIXED+FAIL IDLE+NOT_RESPONDING IDLE+INVALID_REG "
    "IDLE+MAINTENANCE+RESERVED IDLE+POWERING_DOWN IDLE+BLOCKED MIXED+RESERVED"
)
OPEN = (
    "IDLE MIXED+PLANNED MIXED+COMPLETING IDLE+REBOOT_REQUESTED IDLE+CLOUD+POWERED_DOWN "
    "IDLE+POWERING_UP IDLE+DYNAMIC_NORM IDLE+SOME_NEW_FLAG"
)


@pytest.mark.parametrize("state", CLOSED.split() + OPEN.split())
def test_states(ask, state):
    (row,) = ask("free", saved=[node(used="gpu:a100:1(IDX:0)", state=state)]).rows("nodes")
    spare = (0, 3) if state in CLOSED.split() else (3, 0)
    assert (row["allocated"], row["free"], row["unavailable"]) == (1, *spare)
    assert row["state"] == state.lower()


@pytest.mark.parametrize(
    ("state", "free"),
    [
        *((state, 0) for state in "mix* drng drain idle% drained$ resv maint alloc".split()),
        *((state, 3) for state in "mix idle~ idle# idle! mix@ mix^ mixed- mix+".split()),
    ],
)
def test_sinfo_states(ask, state, free):
    assert ask("free", saved=[f"n1 gpu:4 gpu:1(IDX:0) {state}\n"]).total("nodes")["free"] == free


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"CPUAlloc": 16}, "no CPU left"),
        ({"CPUAlloc": 30, "CPUEfctv": 30, "CPUTot": 32}, "no CPU left"),
        ({"AllocMem": 64000, "FreeMem": 60000}, "no memory left"),
        ({"RealMemory": 256000, "AllocMem": 250000, "MemSpecLimit": 6000}, "no memory left"),
    ],
)
def test_stranded(ask, keys, reason):
    (row,) = ask("free", saved=[node(**keys)]).rows("nodes")
    assert (row["free"], row["stranded"], row["reason"]) == (0, 4, reason)


def test_a_node_kept_for_one_user_is_not_free(ask):
    (row,) = ask("free", saved=[node(Owner="mail(8)")]).rows("nodes")
    assert (row["unavailable"], row["reason"]) == (4, "kept for mail")


def test_a_reason_is_free_text(ask):
    reason = "AllocTRES=\n   Reason=GPU 2: a|b\n          State=IDLE Owner=x(1) [root@1798178526]"
    (row,) = ask("free", saved=[node(state="IDLE+DRAIN", more=reason)]).rows("nodes")
    assert row["reason"] == "drain: GPU 2: a|b State=IDLE Owner=x(1)"
    assert row["unavailable"] == 4


def test_overlapping_partitions_count_a_gpu_once(ask):
    text = "NODELIST PARTITION GRES GRES_USED STATE\n"
    text += "n[1-2] gpu* gpu:4 gpu:1 mix\nn1 b gpu:4 gpu:1 mix\n"
    outcome = ask("free", saved=[text])
    assert [(r["partition"], r["total"]) for r in outcome.rows("partitions")] == [
        ("gpu", 8),
        ("b", 4),
    ]
    assert outcome.total("partitions")["total"] == 8


def test_a_partition_that_is_down_gives_nothing(ask):
    nodes = node("n1", Partitions="up,off") + node("n2", Partitions="off")
    outcome = ask(
        "free", saved=[nodes + "PartitionName=up State=UP\nPartitionName=off State=DOWN\n"]
    )
    assert [row["free"] for row in outcome.rows("nodes")] == [4, 0]
    assert {r["partition"]: r["unavailable"] for r in outcome.rows("partitions")} == {
        "up": 0,
        "off": 8,
    }


def test_without_gres_used_accounting_may_know(ask):
    tracked = node(used=None, more=f"{TRACKED}\n   AllocTRES=cpu=1,gres/gpu=3")
    assert counts(ask("free", saved=[tracked])) == [("a100", 4, 3, 1, 0, 0)]
    untracked = node(used=None, more="CfgTRES=cpu=16\n   AllocTRES=cpu=1")
    assert counts(ask("free", saved=[untracked])) == [("a100", 4, None, None, None, None)]


@pytest.mark.parametrize("used", ["gpu:a100:1(I", "gpu:a100:9(IDX:0-8)"])
def test_a_cut_or_impossible_node_is_named_and_the_rest_counts(ask, used):
    outcome = ask("free", saved=[node("n1", used=used) + node("n2")])
    assert (outcome.status, outcome.total("nodes")["total"]) == (3, 4)
    assert "n1" in outcome.json["problems"][0]["message"]


def test_columns_that_sinfo_ran_together_are_refused(ask):
    text = "NODELIST GRES GRES_USED STATE\nn1 gpu:a100_3g.40gb:1,ggpu:a100_3g.40gb:1(I mix\n"
    outcome = ask("free", saved=[text])
    assert (outcome.status, outcome.rows("nodes")) == (3, [])


def test_sinfo_json_groups_nodes(ask):
    text = """{"sinfo": [{"nodes": {"nodes": ["a1", "a2"]}, "node": {"state": ["MIXED"]},
        "gres": {"total": "gpu:a100:4", "used": "gpu:a100:1(IDX:0)"},
        "partition": {"name": "p"}}]}"""
    assert counts(ask("free", saved=[text])) == [("a100", 4, 1, 3, 0, 0)] * 2


def test_two_thousand_nodes_fit_one_screen(ask):
    text = "".join(node(f"n{i}", Partitions=f"p{i % 40}") for i in range(2000))
    screen = ask("free", saved=[text], output="table").stdout
    assert screen.count("\n") < 40
    assert "8,000 of 8,000 GPUs free" in screen
    assert ask("free", "--all", saved=[text], output="table").stdout.count(" mixed ") == 2000


def test_filters(ask):
    text = node("a1", Partitions="gpu") + node(
        "m1", "gpu:a100_1g.10gb:7", "gpu:0", Partitions="mig"
    )

    def names(*options):
        return [row["node"] for row in ask("free", *options, saved=[text]).rows("nodes")]

    assert names("--model", "A100") == names("-p", "gpu") == names("-w", "a[1-2]") == ["a1"]
    assert names("--model", "1g.10gb") == ["m1"]
    mistyped = ask("free", "-p", "gpus", saved=[text])
    assert mistyped.status == 2
    assert "'gpu'" in mistyped.stderr


@pytest.mark.parametrize("state", ["reboot", "boot^", "npc", "perfctrs"])
def test_sinfo_states_that_take_no_jobs(ask, state):
    text = f"NODELIST|STATE|GRES|GRES_USED\nn1|{state}|gpu:4|gpu:0\n"
    assert ask("free", saved=[text]).total("nodes")["unavailable"] == 4


def test_a_hyphen_inside_an_unknown_state_is_not_the_mark_for_planned(ask):
    text = "NODELIST|STATE|GRES|GRES_USED\na1|out-of-order|gpu:4|gpu:0\na2|idle-|gpu:2|gpu:0\n"
    outcome = ask("free", saved=[text])
    assert (outcome.status, outcome.total("nodes")["total"]) == (3, 2)
