"""Every route in every role. The made-up site's names are in tests/labs/web.py."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gputally.dispatch import wire
from gputally.model.report import Column, Report, Table
from gputally.model.runs import Phase, Run
from gputally.model.scheduler import RunQuery
from gputally.web import access, guard
from gputally.web.questions import Endpoint
from gputally.web.sitemap import PAGES
from gputally.web.viewers import Viewer
from gputally.web.views import VIEWS
from tests.collect.world import World, job, stored_site
from tests.labs.web import CONFIG, JOBS, PODS, as_user, saved_site

ANNIKA, BORIS, CARMEN = (
    {owner, account, now, before, re.search("[a-z]+", name)[0]}
    for owner, account, now, before, name in JOBS
)
WALNUT, HAZEL = set(PODS[0]), set(PODS[1][:2])
EVERYTHING = ANNIKA | BORIS | CARMEN | WALNUT | HAZEL
ROLES = {
    "user": (as_user("annika"), ANNIKA),
    "lead": (as_user("lee"), BORIS),
    "namespace member": (as_user("nina", "staff,vision"), WALNUT),
    "stranger": (as_user("sam", "staff"), set()),
    "user named like a group": (as_user("group:ops"), set()),
    "admin": (as_user("root"), EVERYTHING),
    "admin by group": (as_user("olga", "ops"), EVERYTHING),
}
IDS = [each for job in JOBS for each in job[2:4]] + [f"{pod[0]}/{pod[1]}" for pod in PODS]
BY_ID = [f"id={each}" for each in IDS]
QUERIES = {
    "free": ["", "all", "fit=gpus=1"],
    "workloads": ["", "containers", "since=7d", "owner=boris", "group=ns-hazel"],
    "job": BY_ID,
    "why": BY_ID,
    "rightsize": ["", "id=7202", "owner=boris"],
    "nodes": ["", "group=gpu", "node=n1", "node=k1"],
    "card": ["card=n1/2", "card=k1/1"],
    "ledger": [
        *(f"by={by}&every=day" for by in ("cluster", "pool", "group", "owner", "workload")),
        *("by=label:owner,node&compare", "by=workload,qos&compare&owner=boris"),
    ],
    "waits": [f"by={by}" for by in ("pool", "group", "owner")],
    "backtest": ["", "rule=gpu-model-too-powerful"],
}


def requests():
    for page in PAGES.values():
        yield from (f"/{page.path}?{query}" for query in QUERIES.get(page.report, [""]))
    for name in VIEWS:
        yield from (f"/api/v1/{name}?{query}" for query in QUERIES.get(name, [""]))
    yield from (f"/faults?{query}" for query in BY_ID)
    yield from ("/metrics", "/openapi.json")


def names_in(text):
    return {name for name in EVERYTHING if re.search(rf"(?<![\d.]){name}(?![\d.])", text)}


def answers(site, path, headers):
    """In each form that the route has."""
    reply = site.get(path, headers=headers)
    yield reply
    if path.startswith("/api/") and reply.is_success:
        yield site.get(path, headers=headers | {"Accept": wire.MEDIA_TYPE})
        yield site.get(f"{path}&output=html", headers=headers)
        for name, table in reply.json()["tables"].items():
            if table["rows"]:
                yield site.get(f"{path}&output=csv&table={name}", headers=headers)


@pytest.mark.parametrize("role", ROLES)
def test_a_role_sees_all_that_is_its_own_and_nothing_else(site, role):
    headers, allowed = ROLES[role]
    seen = set()
    for path in requests():
        for reply in answers(site, path, headers):
            assert reply.status_code in (200, 400, 403, 404, 503), path
            found = names_in(reply.text) - names_in(path) - ({headers["X-User"]} - allowed)
            assert found <= allowed, reply.url
            seen |= found
    assert seen == allowed


def test_the_walk_misses_no_route(site):
    described = site.get("/openapi.json", headers=as_user("root")).json()["paths"]
    walked = {path.partition("?")[0] for path in requests()}
    assert set(described) - walked == {"/healthz"}
    assert {method for methods in described.values() for method in methods} == {"get"}


@pytest.mark.parametrize(
    "headers",
    [{}, {"X-User": "root"}, as_user("root") | {"X-Gputally-Proxy-Secret": "guess"}],
    ids=["nothing", "no secret", "wrong secret"],
)
def test_without_sign_in_only_healthz_answers(site, headers):
    for path in requests():
        reply = site.get(path, headers=headers)
        assert reply.status_code == 401, path
        assert not names_in(reply.text) - names_in(path)
    assert site.get("/healthz", headers=headers).json() == {"status": "ok"}


def test_a_user_gets_the_true_totals_and_only_her_rows(site):
    mine = site.get("/api/v1/workloads", headers=as_user("annika")).json()["tables"]["workloads"]
    assert [row["id"] for row in mine["rows"]] == ["7101"]  # Not the pod that bears her name.
    assert mine["total"]["gpus"] == 5
    nodes = site.get("/api/v1/free", headers=as_user("annika")).json()["tables"]["nodes"]
    assert [nodes["total"][name] for name in ("total", "allocated", "free")] == [16, 5, 7]
    [holders] = [row["holders"] for row in nodes["rows"] if row["node"] == "n1"]
    other = {"id": None, "owner": "(others)", "gpus": 1}
    assert holders == [{"id": "7101", "owner": "annika", "gpus": 1}, other, other]


def test_a_filter_does_not_turn_a_total_into_somebodys_figures(site):
    reply = site.get("/api/v1/workloads?owner=boris", headers=as_user("annika"))
    assert reply.json()["tables"]["workloads"] == {"rows": [], "total": None}
    assert "1 workload" not in site.get("/workloads?owner=boris", headers=as_user("annika")).text


@pytest.mark.parametrize("mine", ["", "&mine"])
@pytest.mark.parametrize(
    "query",
    ["workloads?owner=", "workloads?owner=annika&owner=", "rightsize?owner=", "audit?owner="],
)
def test_somebody_with_jobs_looks_like_somebody_without(site, query, mine):
    def answer(owner):
        document = site.get(f"/api/v1/{query}{owner}{mine}", headers=as_user("annika")).json()
        tables = document["tables"].values()
        return [(len(table["rows"]), table["total"]) for table in tables], document["notes"]

    assert answer("boris") == answer("nobody")


def test_ones_own_name_and_people_keep_their_total(site):
    for user in ("boris", "lee"):
        reply = site.get("/api/v1/workloads?owner=boris", headers=as_user(user))
        assert reply.json()["tables"]["workloads"]["total"]["gpus"] == 1


def test_a_note_names_nobody_elses_job(serve, tmp_path):
    site = serve(CONFIG, **{"from": saved_site(tmp_path)[:2]})  # Without telemetry.
    for user, named in (("annika", "7101"), ("boris", "(others)")):
        notes = site.get("/api/v1/workloads", headers=as_user(user)).json()["notes"]
        assert f"No GPU figures for 3 runs, such as {named}:" in " ".join(notes)


def test_a_forged_owner_label_does_not_show_that_owners_sums(serve):
    site = serve(CONFIG.replace("ns-walnut", "ns-hazel"))  # Its pod is labelled as annika's.

    def hours(user, groups):
        reply = site.get("/api/v1/why?id=ns-hazel/elder", headers=as_user(user, groups))
        rows = reply.json()["tables"]["conditions"]["rows"]
        return [row["value"] for row in rows if row["condition"] == "gpu_hours_threshold"]

    assert (hours("root", ""), hours("nina", "vision")) == ([30], ["(others)"])


def test_a_stores_table_of_runs_tells_the_filter_whose_they_are(tmp_path):
    world, file = (
        World([job(1, 0, 1), job(2, 1, 2, owner="bob", group="bio")]),
        str(tmp_path / "s.db"),
    )
    world.collect(file)
    data, directory = stored_site(file), access.Directory()
    data.on_read = lambda found, by_id: directory.add(found)
    assert data.run_rows(RunQuery(window=data.window)).table.height == 2
    assert {(each.owner, each.group) for each in directory.belongings} == {
        ("ann", "physics"),
        ("bob", "bio"),
    }


def filtered(runs, rows=(), notes=()):
    directory = access.Directory()
    same = {"system": "slurm", "cluster": "a", "scheduler": None, "kind": "job"}
    directory.add(
        Run(id=n, raw_id=n, workload=n, owner=owner, phase=Phase.ENDED, **same) for n, owner in runs
    )
    table = Table(name="findings", title="", columns=[Column("id")], rows=[*rows])
    report = Report(name="alerts", title="", as_of=0, tables=[table], notes=[*notes])
    return access.seen_by(Viewer(user="ann"), VIEWS["alerts"], report, directory, picked=())


def test_a_job_id_of_ones_own_opens_no_namesake_on_another_cluster():
    rows = [{"id": "7", "owner": "ann"}, {"id": "7", "owner": "bob"}]
    assert filtered([("7", "ann")], rows).tables[0].rows == rows[:1]


@pytest.mark.parametrize(
    ("note", "seen"),
    [
        ("job 7 ran for 7 days on 7 GPUs", "job (others) ran for 7 days on 7 GPUs"),
        ("2 runs (7, for one)", "2 runs ((others), for one)"),
        ("hung by 123456, not job 8", "hung by (others), not job 8"),
        ("ask bob@example.org or Bob, not ann", "ask (others) or (others), not ann"),
        ("kept for bob/ticket", "kept for (others)"),
    ],
)
def test_free_text_loses_other_peoples_names_and_no_number(note, seen):
    runs = [("7", "bob"), ("123456", "bob"), ("8", "ann")]
    assert filtered(runs, notes=[note]).notes == [seen]


def test_a_busy_server_refuses_at_once_and_stays_healthy(serve, monkeypatch):
    site, began, release = serve(CONFIG), threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(guard, "MAX_REQUESTS_AT_ONCE", 2)

    def answer(endpoint, *more, answer=Endpoint.answer):
        began.release()
        release.wait(60)
        return answer(endpoint, *more)

    def get(path):
        return site.get(path, headers=as_user("root"))

    monkeypatch.setattr(Endpoint, "answer", answer)
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.map(get, ["/api/v1/free", "/api/v1/gpus"])
        assert all(began.acquire(timeout=60) for _ in range(2))
        refused, health = get("/openapi.json"), get("/healthz")
        release.set()
        assert [each.status_code for each in (refused, health, *waiting)] == [503, 200, 200, 200]
    assert (refused.headers["retry-after"], get("/openapi.json").status_code) == ("5", 200)


def test_searching_does_not_find_what_is_hidden(site):
    def found(user):
        reply = site.get("/api/v1/free?search=boris", headers=as_user(user))
        return [row["node"] for row in reply.json()["tables"]["nodes"]["rows"]]

    assert (found("root"), found("annika")) == (["n1"], [])


def test_somebody_elses_job_looks_like_one_that_does_not_exist(site):
    one, other = (site.get(f"/api/v1/job?id={n}", headers=as_user("annika")) for n in (7201, 9999))
    assert (one.status_code, one.json()) == (404, other.json())


def test_mine_narrows_an_admin_too(serve):
    reply = serve(CONFIG).get("/api/v1/workloads?mine", headers=as_user("boris", "ops"))
    assert [row["id"] for row in reply.json()["tables"]["workloads"]["rows"]] == ["7201"]


def test_status_is_for_admins(site):
    for path in ("/doctor", "/api/v1/doctor"):
        assert site.get(path, headers=as_user("lee")).status_code == 403
        assert site.get(path, headers=as_user("root")).status_code == 200


def test_a_public_board_is_open_and_names_nobody(serve):
    board = serve("serve: {public: [free]}")
    assert board.get("/").headers["location"] == "./free"
    for path in requests():
        public = path.partition("?")[0] in ("/free", "/api/v1/free")
        for reply in answers(board, path, {}):
            assert reply.status_code == (200 if public else 303 if path == "/?" else 401), path
            assert not names_in(reply.text) - names_in(path)


def test_a_problem_is_told_to_users_without_its_details(serve, tmp_path):
    (tmp_path / "carmen.txt").write_text("This is no output of anything.\n")
    site = serve(CONFIG, **{"from": (*saved_site(tmp_path), str(tmp_path / "carmen.txt"))})
    for path in ("/free", "/api/v1/free"):
        assert "carmen.txt" in site.get(path, headers=as_user("root")).text
        told = site.get(path, headers=as_user("annika")).text
        assert "An administrator can see why" in told
        assert "carmen" not in told
