"""A list's row gives the same figures as the page that it links to."""

import html
import re
from urllib.parse import parse_qsl, urlencode

import pytest

from gputally.cli.main import run
from tests.golden import fleet
from tests.labs.web import CONFIG, PROXY_SECRET, alone_in, as_user, serving
from tests.simulated_servers import Servers

SERVE = f"""\
serve: {{refresh: 1h, admins: [bob], proxy-user-header: X-User, proxy-secret: {PROXY_SECRET}}}
"""
PART = "since=2026-05-29T02:12&until=2026-05-29T05:40"  # It cuts runs and gaps.
HOURS = "held_hours used_hours unused_hours unmeasured_hours cost unused_cost"
OF_RUNS = f"{HOURS} util_pct coverage_pct mem_peak_gib power_watts hung_hours"
OF_NODES = "gpus requested used measured mem_total_gib mem_requested_gib mem_used_gib"
OF_CARDS = "util_pct mem_used_gib mem_total_gib power_watts temp_c"
OF_STATEMENTS = "held_hours unused_hours unmeasured_hours cost unused_cost"
# The list and its table; how a row's link begins, and the table there; the figures of both.
LISTS = [
    *(
        (f"{path}{window}", *rest)
        for window in ("", PART)
        for path, *rest in [
            ("workloads?", "workloads", "job?", "job", OF_RUNS),
            ("nodes?", "groups", "nodes?group=", "nodes", f"{OF_NODES} {HOURS}"),
            ("nodes?", "nodes", "nodes?node=", "nodes", f"{OF_NODES} {HOURS}"),
            ("?", "waste", "workloads?", "workloads", "unused_hours unused_cost"),
            ("ledger?by=owner&", "ledger", "workloads?", "workloads", HOURS),
        ]
    ),
    (f"nodes?node=k1&{PART}", "workloads", "job?", "job", OF_RUNS),
    (f"?{PART}", "groups", "nodes?group=", "nodes", OF_NODES),
    ("gpus?", "cards", "card?", "card", OF_CARDS),
    (f"ledger?by=group&{PART}", "ledger", "workloads?", "workloads", HOURS),
    (f"ledger?by=pool&{PART}", "ledger", "workloads?", "workloads", HOURS),
    (f"ledger?by=workload&{PART}", "ledger", "job?", "job", HOURS),
    ("mine?", "job", "job?", "job", f"{HOURS} util_pct mem_peak_gib"),
    (f"mine?{PART}", "job", "job?", "job", f"{HOURS} util_pct mem_peak_gib"),
    ("statement?month=2026-05", "totals", "statement?", "lines", OF_STATEMENTS),
    ("alerts?rule=gpu-model-too-powerful", "findings", "job?", "job", "util_pct mem_peak_gib"),
]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("rows"), fleet.fleet()
    (folder / "config.yaml").write_text(fleet.CONFIG)
    store = str(folder / "store.db")
    options = ["--config", str(folder / "config.yaml"), "--since", str(site.start)]
    with alone_in(folder):
        assert run(["collect", *site.save(folder), "--store", store, *options]) == 0
        with serving(folder, fleet.CONFIG + SERVE, store=store) as client:
            client.headers.update(as_user("bob"))
            yield client


def links_in(text, start):
    return [
        html.unescape(each) for each in re.findall(rf'href="\./({re.escape(start)}[^"#]*)', text)
    ]


def opened(pages, path):
    """A page, and the tables behind it, which its own link to the API gives."""
    page = pages.get(f"/{path}")
    assert page.status_code == 200, path
    route, _, query = links_in(page.text, "api/v1/")[0].partition("?")
    asked = [pair for pair in parse_qsl(query) if pair[0] not in ("output", "table")]
    return page.text, pages.get(f"/{route}?{urlencode(asked)}").json()["tables"]


def linked_rows(pages, path, table, start):
    """Each row that links to a page of that kind, with the tables of that page."""
    text, tables = opened(pages, f"{path}&table={table}")
    section = text.partition(f'id="{table}"')[2].partition("<tbody>")[2].partition("</tbody>")[0]
    for line, row in zip(section.split("<tr>")[1:], tables[table]["rows"], strict=True):
        if found := links_in(line, start):
            yield row, opened(pages, found[0])[1]


@pytest.mark.parametrize(
    ("path", "table", "start", "own_table", "figures"),
    LISTS,
    ids=[f"{path.replace(PART, 'window')} {table}" for path, table, *_ in LISTS],
)
def test_a_row_equals_its_own_page(pages, path, table, start, own_table, figures):
    pairs = list(linked_rows(pages, path, table, start))
    assert len(pairs) >= 2
    for row, tables in pairs:
        own = tables[own_table]["total"] or tables[own_table]["rows"][0]
        listed, paged = ({name: each[name] for name in figures.split()} for each in (row, own))
        assert listed == pytest.approx(paged, abs=1e-5), row


def test_a_row_of_right_sizing_is_its_workloads_advice(pages):
    rows = opened(pages, "rightsize?")[1]["advice"]["rows"]
    assert len(rows) >= 2
    for row in rows:
        assert row in opened(pages, f"rightsize?id={row['id']}")[1]["advice"]["rows"]
        own = opened(pages, f"advice?id={row['id']}")[1]["advice"]["rows"]
        names = ("target", "slowdown", "change")
        assert [row[name] for name in names] in [[each[name] for name in names] for each in own]


def test_a_model_servers_row_equals_its_pages_and_is_for_its_team_alone(serve, tmp_path):
    site, store = Servers(hours=8, step=1200), str(tmp_path / "store.db")
    site.deployment("quiet", 4, cache=0.01)
    site.vllm(site.pod("damson-0", "Deployment/damson", namespace="ns-walnut"), cache=0.875)
    assert run(["collect", *site.save(tmp_path), *site.window, "--store", store]) == 0
    client = serve(CONFIG.partition("kubernetes:")[0] + "prices: {h100: 3}", store=store)
    client.headers.update(as_user("root"))
    pairs = list(linked_rows(client, "inference?", "servers", "job?"))
    assert len(pairs) == 2
    for row, tables in pairs:
        own = tables["job"]["total"]
        assert (row["held_hours"], row["cost"]) == pytest.approx((own["held_hours"], own["cost"]))
        [advice] = opened(client, f"rightsize?id={row['id']}")[1]["advice"]["rows"]
        assert advice["target"] == f"{row['replicas_needed']} replicas"
    assert "2 model servers" in client.get("/inference").text
    for groups, ids in (("vision", ["ns-walnut/Deployment/damson"]), ("", [])):
        client.headers.update(as_user("dmitri", groups))
        text, tables = opened(client, "inference?")
        assert [row["id"] for row in tables["servers"]["rows"]] == ids
        assert (tables["servers"]["total"], "2 model servers" in text) == (None, False)


def test_a_row_that_sums_the_usual_week_leads_to_that_week(pages):
    for path in ("/mine", "/ledger?by=workload"):
        rows = pages.get(path).text.partition("<tbody>")[2]
        assert {"since=7d" in each for each in links_in(rows, "job?")} == {True}


def test_every_finding_of_alerts_opens(pages):
    text = pages.get("/alerts?table=findings").text
    links = {*links_in(text, "job?"), *links_in(text, "card?")}
    assert {each.partition("?")[0] for each in links} == {"job", "card"}
    assert [each for each in links if pages.get(f"/{each}").status_code != 200] == []


def test_a_fault_is_on_its_cards_page(pages):
    [(row, tables)] = linked_rows(pages, "health?", "findings", "card?")
    names = ("severity", "check", "code", "first_at", "last_at")
    faults = [[each[name] for name in names] for each in tables["faults"]["rows"]]
    assert [row[name] for name in names] in faults


def test_a_node_says_that_its_workloads_figures_are_of_now(pages):
    assert "Workloads, over the last 10m" in pages.get("/nodes?node=a1").text
