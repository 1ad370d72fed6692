import pytest

from tests.labs.web import HOSTILE, as_user
from tests.web.reading import link, panel, words
from tests.web.test_access import ROLES, names_in


def test_the_box_is_on_every_page(fleet):
    for path in ("/", "/card?card=a1/0", "/nonsense"):
        assert '<form role="search" action="./search">' in fleet.get(path).text
    box = fleet.get("/free?cluster=campus").text.partition('role="search"')[2]
    assert "campus" not in box.partition("</form>")[0]  # It looks in every cluster.
    assert "by its id or name" in words(fleet.get("/search?q=+"))


@pytest.mark.parametrize(
    ("typed", "page"),
    [("102", "/job?id=102"), ("ml/tune", "/job?id=ml/tune"), ("k1", "/nodes?node=k1&in=cloud")],
)
def test_an_id_opens_its_page(fleet, typed, page):
    assert fleet.get("/search", params={"q": typed}).url.raw_path.decode() == page


@pytest.mark.parametrize(
    ("typed", "table", "label", "target"),
    [
        ("PROTEIN", "workloads", "fold-proteins", "/job?id=102&in=campus"),
        ("bo", "owner_names", "bob", "/workloads?owner=bob&since=7d"),
        ("phys", "group_names", "physics", "/workloads?group=physics&since=7d"),
        ("serve", "groups", "serve", "/nodes?group=serve&in=cloud"),
        ("k", "nodes", "k2", "/nodes?node=k2&in=cloud"),
        ("a1/3", "cards", "3", "/card?card=GPU-"),
    ],
)
def test_a_part_of_a_name_is_found(fleet, typed, table, label, target):
    found = link(panel(fleet.get("/search", params={"q": typed}), table), label)
    assert found.startswith(target)
    assert fleet.get(found).status_code == 200


def test_a_card_is_found_by_its_uuid(fleet):
    [card, *_] = fleet.get("/api/v1/gpus?nodelist=k2").json()["tables"]["cards"]["rows"]
    assert "k2 0" in words(panel(fleet.get("/search", params={"q": card["uuid"]}), "cards"))


@pytest.mark.parametrize("role", ["user", "lead", "namespace member", "stranger", "admin"])
def test_it_finds_what_a_role_may_see_and_nothing_else(site, role):
    headers, allowed = ROLES[role]
    seen = set()
    for typed in ("a", "e", "7", "n1/2", "7202", "ns-walnut/damson"):
        page = site.get("/search", params={"q": typed}, headers=headers, follow_redirects=True)
        seen |= names_in(page.raise_for_status().text) - names_in(typed)
    assert seen - {headers["X-User"]} == allowed - {headers["X-User"]}


def test_somebody_elses_job_looks_like_none(site):
    def answer(typed):
        page = site.get("/search", params={"q": typed}, headers=as_user("annika"))
        return page.status_code, words(page).replace(typed, "ID")

    assert answer("7202") == answer("7999")
    hostile = site.get("/search", params={"q": HOSTILE}, headers=as_user("root"))
    assert "<img src=x" not in hostile.text
