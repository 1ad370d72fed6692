"""Slurm's JSON, where its versions differ."""

import json

import pytest

from tests.slurm_text import node


@pytest.mark.parametrize("state", ["REQUEUED", ["PENDING", "REQUEUED"], ["PENDING", "RESIZING"]])
def test_an_attempt_that_a_flag_ended_keeps_its_hours(ask, state):
    job = {"job_id": 6, "name": "apiVersion", "state": {"current": state}, "nodes": "n1"}
    job["time"] = {"start": 1700000000, "end": 1700007200, "elapsed": 7200}
    job["tres"] = {"allocated": [{"type": "gres", "name": "gpu", "count": 2}]}
    (row,) = ask("job", "6", saved=[json.dumps({"jobs": [job]})]).rows("job")
    assert row["gpu_hours"] == 4


@pytest.mark.parametrize(
    ("meta", "pending"),
    [
        ({"plugin": {"type": "openapi/dbv0.0.38"}}, None),
        ({"command": ["sacct", "--json"]}, None),
        ({"plugin": {"type": "openapi/slurmctld"}}, 0),
    ],
)
def test_an_empty_history_is_not_an_empty_queue(ask, meta, pending):
    saved = [node(Partitions="gpu"), json.dumps({"meta": meta, "jobs": []})]
    assert ask("free", saved=saved).rows("partitions")[0]["pending"] == pending


def test_a_reply_of_errors_alone_is_quoted(ask):
    outcome = ask("free", saved=[node(), json.dumps({"errors": [{"error": "Access denied"}]})])
    assert (outcome.status, "error from Slurm: Access denied" in outcome.stderr) == (3, True)
