"""Each job holds one GPU for ten hours, unless it says otherwise. The jobs are made up."""

import pytest

from tests.labs.kube import GPU, as_list, node, pod
from tests.slurm_text import HOUR, NOW, row, sacct

CONFIG = "repeated-failures: {gpu_hours_threshold: 30}\n"


def job(job_id, state="FAILED", name="train", hours=10, **more):
    columns = {"State": state, "JobName": name, "AdminComment": ""}
    return row(job_id, seconds=hours * HOUR, columns=columns, **more)


TWICE = [job(1), job(2, "OUT_OF_MEMORY")]


@pytest.mark.parametrize(
    ("others", "gpu_hours"),
    [
        ([job(3)], 30),
        ([job(3), job(4, name="eval", gpus=2)], 50),
        ([job(3), job(4, "COMPLETED", hours=90)], 30),  # A quarter of 120.
        ([job(3), job(4, "COMPLETED", hours=91)], None),
        ([job(3), job(4, "RUNNING", hours=91)], 30),
        ([job(3, hours=9)], None),
        ([job(3, name="eval")], None),
        ([job(3, user="bob")], None),
        ([job(3, gpus=0), job(4, name="eval")], None),
        ([job(3, "TIMEOUT")], None),
        ([job(3, "NODE_FAIL")], None),
        ([job(n, name="bash") for n in (3, 4, 5)], None),
        ([job(n, name="wrap") for n in (3, 4, 5)], None),
        ([job(3), job(4, name="wrap")], 40),
        ([job(f"3_{n}", name="sweep") for n in (1, 2, 3)], None),
    ],
)
def test_who_is_flagged(ask, others, gpu_hours):
    outcome = ask("alerts", saved=[sacct(*TWICE, *others)], config=CONFIG)
    found = {each["owner"]: each["gpu_hours"] for each in outcome.rows("owners")}
    assert found == ({"ann": gpu_hours} if gpu_hours else {})
    assert outcome.rows("not_judged") == []


@pytest.mark.parametrize(
    ("hours_ago", "repeats"),
    [([40, 40, 40], None), ([40, 39, 25, 25], None), ([40, 30, 20], 3), ([20, 40, 31, 11, 51], 3)],
)
def test_pods_that_ran_side_by_side_failed_once(ask, hours_ago, repeats):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "j"}
    pods = []
    for n, hours in enumerate(hours_ago):
        times = {"started": NOW - hours * HOUR, "ended": NOW - (hours - 10) * HOUR}
        pods.append(pod(f"train-{n}", {GPU: 1}, "a", phase="Failed", **times))
        pods[-1]["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    config = CONFIG + "email-domain-name: example.invalid"
    outcome = ask("alerts", "--preview", saved=[as_list(node("a"), *pods)], config=config)
    assert [each["jobs"] for each in outcome.rows("owners")] == ([len(pods)] if repeats else [])
    assert not repeats or f"them {repeats} times" in " ".join(outcome.stderr.split())


def test_the_mail_and_why_give_the_figures(ask):
    config = "repeated-failures: {states: [failed, timeout]}\nemail-domain-name: example.invalid"
    saved = [sacct(job(1), job(2), job(3, "TIMEOUT"), job(4, "COMPLETED", hours=20))]
    mail = " ".join(ask("alerts", "--preview", saved=saved, config=config).stderr.split())
    assert "one of them 3 times under the same name. They took 60% of" in mail
    rows = ask("why", "1", saved=saved, config=config).rows("conditions")
    values = {each["condition"]: each["value"] for each in rows if each["holds"]}
    assert (values["min_repeats"], values["failed_share_pct"]) == (3, 60)


def test_a_job_without_a_name_is_not_judged(ask):
    text = "\n".join(line.rpartition("|")[0] for line in sacct(*TWICE, job(3)).splitlines())
    outcome = ask("alerts", saved=[text], config=CONFIG)
    assert [each["reason"] for each in outcome.rows("not_judged")] == ["its name is not known"] * 3
