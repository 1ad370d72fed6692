"""The fuzzer's targets still run, and what it found stays mended. A crash is the failure."""

import json

import pytest

from fuzz.targets import TARGETS
from tests.slurm_text import node


@pytest.mark.parametrize("name", TARGETS)
def test_no_seed_crashes(name):
    for seed in TARGETS[name].seeds:
        TARGETS[name].run(seed.encode())


def recording(details=None, **more):
    reply = {"source": "slurm", "kind": "queue", "text": "7|R\n", "details": details or {}}
    return json.dumps({"gputally_recording": 1, "taken_at": 1.7e9, "replies": [reply]} | more)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (recording({"fields": "JobID,ST"}), "no known layout"),
        (recording({"fields": "JobID", "delimiter": "|", "exact": "1"}), "no known layout"),
        (recording({"fields": "JobID,ST", "delimiter": "|", "skip": "9"}), "no known layout"),
        (recording(taken_at=1.7e12), "not a time in epoch seconds"),
        ("NODELIST|MEMORY|GRES\nx|64.000|gpu:1\n", "'64.000' is not an amount"),
        ("JOBID|ST|START_TIME\n7|R|0001-01-02T00:00:00\n", "not a whole date"),
    ],
    ids=["delimiter", "one field", "skip", "milliseconds", "thousands", "year 1"],
)
def test_finds_that_are_refused(ask, content, said):
    outcome = ask("free", saved=[content, node()])
    assert (outcome.status, outcome.total("nodes")["free"], said in outcome.stderr) == (3, 4, True)


def test_a_limit_of_millennia_is_none(ask):
    text = "JobID|State|Start|TimelimitRaw\n7|RUNNING|1700000000|99999999999\n"
    assert ask("job", "7", saved=[text]).rows("job")[0]["limit_seconds"] is None


def test_a_shard_index_beyond_the_cards_and_a_name_of_endless_digits(ask):
    text = node("n" + "9" * 5000, "gpu:2,shard:8", "gpu:0,shard:2(IDX:9)(0/4,2/4)")
    assert ask("free", "--fit", "1", saved=[text]).total("nodes")["allocated"] == 1
