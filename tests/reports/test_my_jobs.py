"""`job --me`, `--last` and `--watch`."""

import json

import pytest

import gputally
from tests.golden import fleet
from tests.labs.kube import GPU, as_list, node, pod
from tests.labs.web import CONFIG, as_user
from tests.slurm_text import HOUR, NOW, row, sacct, shown_job
from tests.slurm_text import node as slurm_node

SIX = "held_hours used_hours unused_hours unmeasured_hours cost unused_cost".split()


def ended(job_id, hours_ago, user="ann", **more):
    end = NOW - hours_ago * HOUR
    times = {"Start": end - 2 * HOUR, "End": end} | more.pop("columns", {})
    return row(job_id, user, seconds=2 * HOUR, columns=times, **more)


HISTORY = sacct(
    ended(30, 9, utils=[0], mems=[0], columns={"JobName": "prepare"}),
    ended("4_1", 5, utils=[50], mems=[70]),
    ended("4_2", 5, utils=[100], mems=[70]),
    ended(20, 7, columns={"AdminComment": "", "JobName": "dark"}),
    ended(5, 1, "bob"),
    ended(6, 1, gpus=0, utils=[]),
)


@pytest.fixture(autouse=True)
def logged_in(monkeypatch):
    monkeypatch.setenv("LOGNAME", "ann")


def ids(outcome):
    return [each["id"] for each in outcome.rows("job")]


def test_my_gpu_jobs_are_listed_newest_first_with_an_array_as_one(ask):
    outcome = ask("job", "--me", saved=[HISTORY])
    found = [
        (each["id"], each["held_hours"], each["unused_hours"], each["advised_by"])
        for each in outcome.rows("job")
    ]
    assert found == [
        ("4", 4, 1, "rightsize"),
        ("20", 2, 0, None),
        ("30", 2, 2, "zero-util-gpu-hours"),
    ]
    assert outcome.rows("job")[0]["first_change"] == "Ask for less host memory."
    text = ask("job", "--me", saved=[HISTORY], output=None).stdout
    assert "3 jobs held 8 GPU-hours, and left 3 unused. 2 went unmeasured." in text
    assert ids(ask("job", "-u", "bob", saved=[HISTORY])) == ["5"]


def test_low_use_is_advised_on_where_no_cheaper_gpu_would_do(ask):
    saved = [sacct(ended(1, 2, utils=[20]), ended(2, 1, utils=[30]))]
    busier, low = ask("job", "--me", saved=saved).rows("job")
    assert (low["advised_by"], busier["advised_by"]) == ("low-gpu-efficiency", "rightsize")
    assert "Load data with more workers" in low["first_change"]


@pytest.mark.parametrize("options", [["--last"], ["--me", "--last"]])
def test_the_last_is_opened_whole(ask, options):
    assert ask("job", *options, saved=[HISTORY]).rows("job") == (
        ask("job", "4", saved=[HISTORY]).rows("job")
    )


@pytest.mark.parametrize("option", ["--me", "--last"])
def test_no_jobs_is_an_answer(ask, monkeypatch, option):
    monkeypatch.setenv("LOGNAME", "zoe")
    outcome = ask("job", option, saved=[HISTORY])
    assert (outcome.status, ids(outcome)) == (0, [])
    assert "No GPU job of zoe" in str(outcome.json["notes"])


@pytest.mark.parametrize("words", [[], ["4", "--me"]])
def test_it_takes_an_id_or_me(ask, words):
    outcome = ask("job", *words, saved=[HISTORY])
    assert (outcome.status, "--me" in outcome.stderr) == (2, True)


def test_the_queue_alone_will_do_and_a_waiting_job_can_be_the_last(ask):
    running = shown_job(8, "gres/gpu=1", [("n1", "gpu:a100:1(IDX:0)")], more="RunTime=01:00:00")
    waiting = shown_job(9, "gres/gpu=2", state="PENDING", nodes="")
    saved = [slurm_node(used="gpu:a100:1(IDX:0)"), running + waiting]
    outcome = ask("job", "--me", saved=saved)
    assert (outcome.status, ids(outcome)) == (0, ["8"])
    assert [each["id"] for each in outcome.rows("waiting")] == ["9"]
    assert ids(ask("job", "--last", saved=saved)) == ["9"]


def test_hours_are_those_of_workloads_and_advice_that_of_rightsize(ask, tmp_path, monkeypatch):
    site = fleet.fleet()
    files, store = site.save(tmp_path), ["--store", "store.db"]
    ask("collect", *files, *store, "--since", str(site.start), config=fleet.CONFIG)
    window = "--since 2026-05-29T02:12 --until 2026-05-29T05:40".split()
    for owner, source, last in (("bob", files, ["109"]), ("dan", store, ["ml/llm-0", "ml/llm-1"])):
        monkeypatch.setenv("LOGNAME", owner)
        mine, theirs, advice = (
            ask(*words, *source, *window, config=fleet.CONFIG)
            for words in (["job", "--me"], ["workloads", "-u", owner], ["rightsize", "-u", owner])
        )
        listed = {each["id"]: each for each in mine.rows("job")}
        assert {name: [each[n] for n in SIX] for name, each in listed.items()} == {
            each["id"]: [each[n] for n in SIX] for each in theirs.rows("workloads")
        }
        assert ids(ask("job", "--last", *source, config=fleet.CONFIG)) == last
        (advised,) = advice.rows("advice")
        assert advised["target"] in listed[advised["id"]]["first_change"]


def test_a_pod_is_mine_by_its_owner_or_by_a_namespace_of_my_name(ask):
    def running(name, namespace, **labels):
        return pod(name, {GPU: 1}, "k", namespace=namespace, started=NOW - HOUR, labels=labels)

    pods = [running("a", "ml", who="ann"), running("b", "ml", who="annika"), running("c", "ann")]
    saved = [as_list(node("k"), *pods, running("d", "ml"))]
    outcome = ask("job", "--me", saved=saved, config="kubernetes: {owner-keys: [who]}")
    assert sorted(ids(outcome)) == ["ann/Pod/c", "ml/Pod/a"]


def test_the_function(ask, tmp_path):
    (file := tmp_path / "sacct").write_text(HISTORY)
    assert gputally.job(me=True, saved=file)["job"]["id"].to_list() == ["4", "20", "30"]
    assert gputally.job(last=True, owner="bob", saved=file)["job"]["id"].to_list() == ["5"]


def test_on_a_server_me_is_the_viewer(serve, monkeypatch):
    monkeypatch.setenv("LOGNAME", "carmen")
    client = serve(CONFIG)

    def seen(query, *who):
        answer = client.get(f"/api/v1/job?{query}", headers=as_user(*who))
        assert answer.status_code == 200, answer.text
        assert "elder" not in answer.text  # A stranger's pod, labelled with annika's name.
        return sorted(each["id"] for each in answer.json()["tables"]["job"]["rows"])

    assert seen("me", "annika") == ["7101", "7102"]
    assert seen("me", "boris") == ["7201", "7202"]
    assert seen("last", "boris") == ["7201"]
    assert seen("me", "dmitri", "vision") == ["ns-walnut/Pod/damson"]
    assert seen("me", "root") == seen("me", "lee") == []
    assert client.get("/api/v1/job?owner=boris", headers=as_user("annika")).status_code == 400
    assert client.get("/job?me=true", headers=as_user("annika")).status_code == 400
    page = client.get("/mine", headers=as_user("annika")).text
    assert ("7102" in page, "7202" in page) == (True, False)


def watched(ask, monkeypatch, tmp_path, words, *moments):
    """The saved file becomes the next of `moments` at each wait. Gives each report's jobs."""
    file, later = tmp_path / "now", iter(moments[1:])
    file.write_text(moments[0])
    monkeypatch.setattr("gputally.cli.frame.time.sleep", lambda _: file.write_text(next(later)))
    outcome = ask("job", *words, "--watch", "--no-advice", saved=[file])
    reports = map(json.loads, outcome.stdout.splitlines())
    rows = (each for report in reports for each in report["tables"]["job"]["rows"])
    return outcome, [(each["id"], each["state"]) for each in rows]


def job(job_id, state):
    start = "Unknown" if state == "PENDING" else NOW - 3 * HOUR + job_id
    end = NOW - HOUR if state == "COMPLETED" else "Unknown"
    return row(job_id, seconds=2 * HOUR, columns={"State": state, "Start": start, "End": end})


def test_a_watch_follows_a_job_from_its_wait_to_its_end(ask, monkeypatch, tmp_path):
    states = ["PENDING", "RUNNING", "COMPLETED"]
    moments = [
        sacct(job(1, states[0])),
        "",
        *(sacct(job(1, each), job(2, "RUNNING")) for each in states[1:]),
    ]
    outcome, seen = watched(ask, monkeypatch, tmp_path, ["--last"], *moments)
    assert (outcome.status, seen) == (0, [("1", each) for each in states])


def test_a_watch_ends_when_its_job_is_gone_or_never_was(ask, monkeypatch, tmp_path):
    moments = sacct(job(1, "RUNNING")), sacct(job(2, "RUNNING"))
    outcome, seen = watched(ask, monkeypatch, tmp_path, ["1"], *moments)
    assert (outcome.status, len(seen), "no longer known" in outcome.stderr) == (0, 1, True)
    outcome, seen = watched(ask, monkeypatch, tmp_path, ["7"], *moments)
    assert (outcome.status, seen, "not known" in outcome.stderr) == (1, [], True)


def test_live_slurm_lists_a_job_and_is_watched_to_its_end(slurm, gputally):
    mine = slurm.start_job("games", "-p a100 --gres=gpu:1 -t 5", "sleep 15")
    env = slurm.env | {"LOGNAME": "games"}
    outcome = gputally("job", "--last", "--watch", "--interval", "1", "-o", "json", env=env)
    last = json.loads(outcome.stdout.splitlines()[-1])["tables"]["job"]["rows"][0]
    assert (outcome.status, last["id"], last["state"]) == (0, mine, "COMPLETED")
    listed = gputally("job", "--me", "-o", "json", env=env).rows("job")
    assert (listed[0]["id"], {each["owner"] for each in listed}) == (mine, {"games"})
