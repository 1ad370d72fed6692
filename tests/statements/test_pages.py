"""Who sees which statement, and billing a month from its page."""

import re

import pytest
from msgspec.structs import replace

from gputally.dispatch import wire
from gputally.model.runs import Labelling
from tests.collect.world import World, job
from tests.labs.web import PROXY_SECRET, as_user
from tests.statements.conftest import MAY, PRICES, Site

SERVE = f"""\
serve:
  refresh: 1h
  admins: [root]
  leads: {{bio: [lee, ann]}}
  namespaces: {{bio: [nina]}}
  proxy-user-header: X-User
  proxy-secret: {PROXY_SECRET}
"""
TABLES = ("totals", "lines", "changes", "period", "focus")
PAGE = "/statement?month=2026-05"


def add_namesake(store):
    """A namespace with an account's name, on a cluster with the Slurm cluster's name."""
    pod = {"system": "kubernetes", "container": "main", "labelling": Labelling()}
    names = dict.fromkeys(("id", "raw_id", "workload"), "bio/train")
    run = replace(job(1, 0, 7, group="bio", owner="podrick", util=0), **pod, **names)
    cluster = World([run], now=Site().now)
    cluster.system = "kubernetes"
    Site.into(cluster, store, since=MAY)


def all_that_is_shown(client, user):
    queries = ["output=html", "group=physics", "mine=true"]
    queries += [f"output=csv&table={name}" for name in TABLES]
    asked = [f"{PAGE}&table=focus", *(f"/api/v1{PAGE}&{each}" for each in queries)]
    replies = [client.get(each, headers=as_user(user)) for each in asked]
    replies.append(
        client.get(f"/api/v1{PAGE}", headers=as_user(user) | {"Accept": wire.MEDIA_TYPE})
    )
    assert {each.status_code for each in replies} == {200}
    return "".join(each.text for each in replies)


@pytest.mark.parametrize("closed", [False, True])
def test_a_lead_sees_their_own_groups_statement_and_no_other(bill, serve, store, closed):
    add_namesake(store)
    if closed:
        assert bill(store, 5, "--close", "--force").status == 0
    client = serve(PRICES + SERVE, store=store)
    marks = {"cat", "46.0", "podrick", "14.0", "physics", "bob", "88.0", "148.0"}
    for user, own, cost in (
        ("lee", {"cat", "46.0"}, 46),
        ("ann", {"cat", "46.0"}, 46),  # She works in physics, but does not lead it.
        ("nina", {"podrick", "14.0"}, 14),
        ("bob", {"bob"}, 0),  # His name is on the page, since he is signed in.
    ):
        text = all_that_is_shown(client, user)
        assert {each for each in marks if re.search(rf"\b{re.escape(each)}0?\b", text)} == own
        tables = client.get(f"/api/v1{PAGE}", headers=as_user(user)).json()["tables"]
        assert tables["lines"]["total"]["cost"] == tables["period"]["rows"][0]["cost"] == cost
    assert "148.00" in client.get(PAGE, headers=as_user("root")).text
    assert client.get(f"/api/v1{PAGE}").status_code == 401


def form_on(client, path=PAGE):
    page = client.get(path, headers=as_user("root")).text
    return dict(re.findall(r'<input type="hidden" name="(form-token|cost)" value="([^"]*)"', page))


def test_an_administrator_closes_and_mails_a_month(ask, serve, either_store, smtp, tmp_path):
    config = f"{PRICES}{SERVE}{smtp.config}statements: {{contacts: {{bio: lee@example.org}}}}"
    client = serve(config, store=either_store)
    form = form_on(client) | {"action": "close"}

    def post(user="root", path=PAGE, **changes):
        return client.post(path, data=form | changes, headers=as_user(user))

    assert "form-token" not in client.get(PAGE, headers=as_user("lee")).text
    assert post("lee").status_code == post(**{"form-token": "x"}).status_code == 403
    assert client.get(f"/api/v1{PAGE}&close=true", headers=as_user("root")).status_code == 400
    assert "has changed since it was shown" in post(cost="133.0").text
    assert "only a closed month" in post(action="send").text
    assert post(path="/statement?month=May").status_code == post(action="x").status_code == 400

    assert post().status_code == 303
    assert "by root (web)" in client.get(PAGE, headers=as_user("lee")).text
    assert ">sent<" in post(action="send").text
    assert ">sent before<" in post(action="send").text
    assert smtp.recipients == ["lee@example.org"]
    logged = ask("audit", config=config).rows("actions")
    assert {(row["action"], row["by"], row["status"]) for row in logged} == {
        (action, "root (web)", "done") for action in ("close", "mail")
    }
    assert "2026-05" not in client.get("/api/v1/audit", headers=as_user("lee")).text


def test_the_page_closes_a_doubtful_month_only_if_told_to(serve, store):
    add_namesake(store)
    client = serve(SERVE, store=store)
    form = form_on(client) | {"action": "close"}
    assert "list prices" in client.post(PAGE, data=form, headers=as_user("root")).text
    assert (
        client.post(PAGE, data=form | {"force": "on"}, headers=as_user("root")).status_code == 303
    )
    tables = client.get(f"/api/v1{PAGE}", headers=as_user("nina")).json()["tables"]
    assert (tables["period"]["rows"][0]["status"], tables["lines"]["total"]["cost"]) == (
        "closed",
        14.7,
    )
