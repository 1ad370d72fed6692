"""Everyday tasks, from page to page. The site is in conftest.py."""

import re
from math import inf

import pytest

from gputally.cli.main import run
from gputally.dataset.open import open_dataset
from gputally.dispatch.config import read_config
from gputally.model.report import Column, Kind, Table
from gputally.reports.rightsize.advice_text import advice_for_mail
from gputally.web.grid import Grid
from gputally.web.layout import _breakable
from gputally.web.links import Links
from tests import slurm_text
from tests.collect.world import World, job, node, readings
from tests.golden.fleet import at
from tests.labs.web import CONFIG, as_user
from tests.simulated_site import KUBERNETES, SLURM, Node, Run, Site
from tests.web.reading import filled_in, link, panel, words

ADMIN, CHAT = as_user("root"), "ml/Deployment/chat"


def test_a_request_that_can_never_fit_gets_the_reason_and_what_to_ask_for(site):
    page = site.get("/free?fit=gpus=64", headers=ADMIN)
    assert "a node gives at most 4 GPU cards" in words(panel(page, "blockers"))
    assert re.search(
        r"<pre>sbatch [^<]*gpu:a100:1</pre><button[^>]*data-copy", panel(page, "sooner")
    )


def test_the_line_that_free_gpus_offers_can_be_pasted_back(site):
    def offers(request):
        page = site.get("/free", params={"fit": request}, headers=ADMIN)
        return re.findall(r"<pre>(sbatch [^<]*)", panel(page, "fits"))

    line = offers("gpus=1,cpus=2,mem=8G,time=90m")[0]
    assert offers(line) == [line]


def test_only_a_filter_that_matches_nothing_hides_the_quotas(site):
    def has_quotas(query):
        return 'id="quotas"' in site.get(f"/free?quotas=true&{query}", headers=ADMIN).text

    assert has_quotas("fit=64&model=a100")
    assert not has_quotas("model=zz")


def test_a_pasted_account_is_said_to_be_left_aside(site):
    page = site.get("/free", params={"fit": "-G1 -A physics"}, headers=ADMIN)
    assert "leaves aside the request's account" in words(page)


def test_searching_a_table_leaves_the_fleets_totals(fleet):
    page = fleet.get("/nodes?table=nodes&search=k2")
    assert "Capacity 9 " in words(page)
    assert "1 of 4 rows match" in words(panel(page, "nodes"))


def test_the_owners_of_free_gpus_heed_its_filter(fleet):
    assert "dan" in words(panel(fleet.get("/free"), "owners"))
    for query in ("partition=gpu", "model=a100"):
        page = fleet.get(f"/free?{query}")
        assert words(panel(page, "owners")).endswith("campus ann 3 0")
        assert "that match the filter" in words(page)


def test_a_figure_of_now_leads_to_the_same_figure(fleet):
    page = fleet.get("/?since=30d")
    assert link(panel(page, "groups"), "gpu") == "/nodes?group=gpu&in=campus"
    assert "Requested 3 " in words(fleet.get("/nodes?group=gpu&in=campus"))
    assert link(page, "Open the ledger") == "/ledger?since=30d"
    assert '<a href="#sick">1</a>' in page.text


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("/nodes?node=a1&in=campus&since=1h", "/nodes?since=1h&cluster=cloud"),
        ("/card?card=a1/0", "/nodes?cluster=cloud"),
        ("/job?id=101", "/workloads?cluster=cloud"),
        ("/free?partition=gpu&model=h100", "/free?model=h100&cluster=cloud"),
    ],
)
def test_another_cluster_gets_its_list(fleet, path, target):
    assert link(fleet.get(path), "cloud") == target
    assert fleet.get(target).status_code == 200


def test_a_nodes_page_shows_its_stranded_cards(serve, tmp_path):
    full = slurm_text.node(used="gpu:a100:1(IDX:0)", CPUAlloc=16)
    (tmp_path / "nodes").write_text(full)
    site = serve(CONFIG, **{"from": (str(tmp_path / "nodes"),)})
    parts = re.findall(r'data-load="\.(.*?)"', site.get("/nodes?node=n1", headers=ADMIN).text)
    text = words(site.get(parts[0].replace("&amp;", "&"), headers=ADMIN))
    assert "Stranded 3 " in text
    assert "Why cards are not free: no CPU left" in text


def loaded(client, path):
    """The parts that the page loads later."""
    parts = re.findall(r'data-load="\.(.*?)"', client.get(path).text)
    return {part.partition("?")[0]: client.get(part.replace("&amp;", "&")) for part in parts}


def test_a_nodes_page_shows_its_faults_and_leads_to_their_cards(fleet):
    faults = loaded(fleet, "/nodes?node=a2")["/health"]
    assert "XID 48" in words(fleet.get(link(faults, "0")))
    assert "0 findings" in words(loaded(fleet, "/nodes?node=a1")["/health"])


def test_what_was_sent_heeds_the_filter_of_alerts(fleet):
    assert 'data-load="./audit?rule=hung-job&amp;part=1"' in fleet.get("/alerts?rule=hung-job").text


def test_a_filter_keeps_the_order_and_the_search(fleet):
    sent = dict(filled_in(fleet.get("/workloads?table=workloads&sort=-name&search=ml")))
    page = fleet.get("/workloads", params=sent | {"scheduled-by": "default-scheduler"})
    assert re.findall(r"\b(chat|rare|tune|bash)\b", words(panel(page, "workloads"))) == [
        *("tune", "rare", "chat")
    ]
    assert "2 workloads hold 3 GPUs" in words(fleet.get("/workloads?scheduled-by=slurm"))


def test_an_order_that_the_next_report_lacks_is_dropped(fleet):
    assert fleet.get("/workloads?table=none&sort=none").status_code == 200
    assert fleet.get("/api/v1/workloads?sort=none").status_code == 400


def test_my_jobs_begins_with_the_waste_and_the_first_change(fleet):
    text = words(fleet.get("/mine"))
    # 101: 2 cards, at 80% for 12 hours and at 0 for 60. 103: one card at 0 for 12 hours.
    assert "2 jobs held 156 GPU-hours, and left 137 unused" in text
    assert "Change this first: 101 bash It left 125 of its 144 GPU-hours unused. Stop it: " in text


@pytest.mark.parametrize(
    ("name", "advice", "saving", "command"),
    [
        (
            "101",
            "Stop it: its GPUs have done nothing for 2d 1[01]h",
            "48 GPU-hours (96.00 USD)",
            "scancel 101",
        ),
        (
            *("ml/Deployment/chat", "Scale it to 0: .* for 2d 1[67]h", "24 GPU-hours (72.00 USD)"),
            "kubectl -n ml scale deployment/chat --replicas=0",
        ),
    ],
)
def test_a_workload_idle_for_days_is_told_so_first(fleet, name, advice, saving, command):
    page = fleet.get("/job", params={"id": name})
    said = words(panel(page, "idle"))
    assert re.search(
        advice, said
    )  # Of the 72 hours, 101 worked in 12, and 6 of chat's are unmeasured.
    assert f"That saves {saving} a day. {command} Copy" in said
    assert page.text.index('id="idle"') < page.text.index('class="row figures"')


@pytest.mark.parametrize(("name", "hours_a_day", "price"), [("101", 48, 2), (CHAT, 24, 3)])
def test_right_sizing_stops_it_too(fleet, name, hours_a_day, price):
    job = fleet.get("/api/v1/job", params={"id": name}).json()
    [idle], [advice] = (job["tables"][each]["rows"] for each in ("idle", "advice"))
    assert advice["change"] == idle["command"]
    said = words(panel(fleet.get("/job", params={"id": name}), "idle")).partition(" a day.")[0]
    assert said[said.index(":") :] in words(fleet.get("/rightsize", params={"id": name}))
    for asked in ({"id": name}, {}):
        tables = fleet.get("/api/v1/rightsize", params=asked).json()["tables"]
        [row] = (each for each in tables["advice"]["rows"] if each["id"] == name)
        assert (row["action"], row["change"]) == (idle["action"], idle["command"])
        hours = hours_a_day * idle["idle_seconds"] / 86400
        assert (row["saved_gpu_hours"], row["saved_cost"]) == pytest.approx((hours, hours * price))
        assert name not in [each["id"] for each in tables["not_advised"]["rows"]]


@pytest.mark.parametrize(
    ("name", "advice", "command"),
    [("101", "Stop it: ", "scancel 101"), (CHAT, "Scale it to 0: ", "--replicas=0")],
)
def test_a_mail_advises_stopping_it_too(three_days_store, name, advice, command):
    data = open_dataset(read_config(None, {"store": str(three_days_store)}))
    mail = advice_for_mail(data, data.find(name))
    assert advice in mail
    assert mail.endswith(command)
    assert "USD" not in mail  # No price is configured here, so any would be a cloud's.
    assert "Stop it" not in advice_for_mail(data, data.find("103"))


def test_right_sizing_stops_nothing_else_and_nothing_in_the_past(fleet):
    def stopped(query):
        rows = fleet.get(f"/api/v1/rightsize?{query}").json()["tables"]["advice"]["rows"]
        return {row["id"] for row in rows if row["action"] in ("stop it", "scale it to 0")}

    assert (stopped(""), stopped("owner=ann"), stopped("until=1h")) == (
        {"101", CHAT},
        {"101"},
        set(),
    )


def test_an_idle_part_of_a_workload_does_not_stop_the_rest(serve, tmp_path):
    a1, k1 = Node("a1", SLURM, "gpu", "a100", 2), Node("k1", KUBERNETES, "serve", "h100", 2)
    of_web = {"parent": "Deployment/web", "group": "ml"}
    runs = [
        Run("7_0", a1.devices[:1], at(0), inf, 0),
        Run("7_1", a1.devices[1:], at(0), inf, 90),
        Run("web-5c4-x", k1.devices[:1], at(0), inf, 0, **of_web),
        Run("web-5c4-y", k1.devices[1:], at(0), inf, 90, **of_web),
    ]
    saved = Site([a1, k1], runs, at(0), at(26), step_seconds=150).save(tmp_path)
    store, window = str(tmp_path / "store.db"), ["--since", str(at(0)), "--until", str(at(26))]
    assert run(["collect", "--once", *saved, *window, "--store", store]) == 0
    site = serve(CONFIG, store=store)

    def commands(name):
        tables = site.get(f"/api/v1/job?id={name}", headers=ADMIN).json()["tables"]
        return [row["command"] for row in tables["idle"]["rows"]]

    assert [*map(commands, ("7_0", "7", "ml/web-5c4-x"))] == [["scancel 7_0"], [], []]


def test_status_heeds_the_cluster_menu(fleet):
    text = words(panel(fleet.get(link(fleet.get("/status"), "cloud")), "clusters"))
    assert ("kubernetes" in text, "slurm" in text) == (True, False)


def test_money_is_shown_to_the_cent(fleet):
    # Bob held a card for 8 hours at 2.00.
    assert " bob 16.00 " in words(panel(fleet.get("/ledger?by=owner"), "costs"))
    assert "Cost, USD 16.00 " in words(fleet.get("/job?id=102"))


@pytest.mark.parametrize(
    ("name", "kind", "row", "text"),
    [
        ("cost_per_million_tokens", Kind.MONEY, {"cost_per_million_tokens": 68.7114}, "68.71"),
        ("cost_per_million_tokens", Kind.MONEY, {"cost_per_million_tokens": 0.0123}, "0.0123"),
        ("rate", Kind.MONEY, {"rate": 1.455}, "1.455"),  # A statement's line must multiply out.
        ("cost", Kind.DECIMAL, {"cost": 0.001}, "<0.01"),
        ("spent", Kind.DECIMAL, {"spent": 2177.9, "unit": "EUR"}, "2,177.90"),
        ("spent", Kind.DECIMAL, {"spent": 2177.9, "unit": "GPU-hours"}, "2,177.9"),
    ],
)
def test_the_decimals_of_money(name, kind, row, text):
    table = Table(name="any", title="", columns=[Column(name, kind)], rows=[row])
    assert Grid(table, Links("", [], [])).cells(row)[0].text == text


def test_a_long_id_may_break_after_its_slashes():
    assert _breakable("ml/<b>") == "ml/&lt;b&gt;"
    assert _breakable("<gpu>_hours_threshold-admin").startswith("&lt;gpu&gt;_<wbr>hours_<wbr>")
    broken = _breakable("<assistant>/Deployment/<b>")
    assert broken == '&lt;assistant&gt;/<wbr>Deployment/<wbr><span class="whole">&lt;b&gt;</span>'


def test_the_statement_of_all_groups_leaves_their_lines_behind_a_link(fleet):
    page = fleet.get("/statement?month=2026-05")
    assert 'id="lines"' not in page.text
    assert "bob" in words(panel(fleet.get(link(page, "lines")), "lines"))
    assert "dan" in words(panel(fleet.get(link(panel(page, "totals"), "ml")), "lines"))


@pytest.mark.parametrize(
    "query", ["id=103", "id=ml/tune", "id=ml/Deployment/rare", "id=101&until=1h"]
)
def test_young_working_rarely_asked_and_past_workloads_are_not(fleet, query):
    assert 'id="idle"' not in fleet.get(f"/job?{query}").raise_for_status().text


@pytest.mark.parametrize("path", ["job", "advice"])
def test_a_window_in_which_it_did_not_run_is_said(fleet, path):
    page = fleet.get(f"/{path}?id=102&since=1h")
    assert "It did not run in this window" in words(page)
    assert "no GPU" not in words(page)
    assert 'data-load="./advice' not in page.text


def test_why_a_rule_did_not_fire_is_a_sentence(fleet):
    page = fleet.get("/why?id=102")
    verdicts = words(panel(page, "verdicts"))
    assert "its busiest GPU's utilisation, 10%, is above the rule's 1%" in verdicts
    assert not re.search(r"[a-z]_[a-z]|[<>]=", verdicts)
    assert "it lacks a server's metrics" in words(fleet.get("/why?id=101"))
    assert "its peak of GPU memory, 4 GiB, is at most the rule's 10 GiB yes" in words(page)


def test_the_backtest_form_offers_the_rules_settings(fleet):
    page = fleet.get(link(fleet.get("/backtest?for=hung-job"), "gpu-model-too-powerful"))
    assert re.search(r'name="try.gpu_util_threshold" value="" placeholder="20"', page.text)
    ours = fleet.get("/backtest?for=idle-interactive-job").text  # The config does not set this one.
    assert 'name="try.util_thres" value="" placeholder="1"' in ours
    sent = dict(filled_in(page, "settings")) | {"try.gpu_util_threshold": "5, 12"}
    page = fleet.get("/backtest", params=sent)
    assert all(f"gpu_util_threshold={each}" in words(page) for each in (5, 12))
    assert dict(filled_in(page, "settings")) == sent


@pytest.mark.parametrize(
    ("path", "typed", "error"),
    [
        ("rightsize", {"model": "a100", "util": "much"}, "Utilisation: 'much' is not a number"),
        ("rightsize", {"model": "a100"}, "needs all of “Model”, “Utilisation” and “Peak memory”"),
        ("rightsize", {"id": "999"}, "ID: '999' is not known"),
        ("free", {"fit": "lots"}, "Request: 'lots' is not understood"),
    ],
)
def test_a_mistake_gets_the_form_back(fleet, path, typed, error):
    page = fleet.get(f"/{path}", params=typed)
    assert error in words(page)
    assert typed.items() <= dict(filled_in(page)).items()


def test_a_collector_that_cannot_read_is_on_every_page(serve, tmp_path):
    work = job(1, 0, 30)
    world, store = World([work], readings(work, 50, end=2)), str(tmp_path / "store.db")
    world.collect(store, at=1)
    assert "collector could not" not in serve(CONFIG, store=store).get("/", headers=ADMIN).text

    def down(self):
        world.remarks.problem("telemetry", "Cannot reach http://secret-host:9090.")

    world.telemetry = down
    world.collect(store, at=2)
    site = serve(CONFIG, store=store)
    for path in ("free", "status", "audit", "search", "nonsense"):
        text = site.get(f"/{path}", headers=ADMIN).text
        assert "the collector could not read all of telemetry" in text
        assert "secret-host" in text
    text = site.get("/free", headers=as_user("annika")).text
    assert ("collector could not" in text, "secret-host" in text) == (True, False)


def test_alerts_lead_to_owners_cards_and_named_jobs(fleet):
    page = fleet.get("/alerts")
    owner = fleet.get(link(panel(page, "owners"), "bob"))
    assert "Workloads of bob" in words(owner)
    assert "fold-proteins" in words(panel(page, "findings"))
    assert "XID 48" in words(fleet.get(link(panel(page, "findings"), "k2/0")).raise_for_status())
    assert "(operators)</a>" not in page.text
    assert "102 fold-proteins" in words(fleet.get("/rightsize?table=not_advised"))


def test_severity_sorts_by_gravity(fleet):
    def order(sort):
        reply = fleet.get(f"/api/v1/health?sort={sort}").json()
        return list(dict.fromkeys(row["status"] for row in reply["tables"]["checks"]["rows"]))

    gravest_first = order("status")
    assert (gravest_first[0], gravest_first[-1]) == ("critical", "ok")
    assert gravest_first.index("warning") < gravest_first.index("ok")
    assert order("-status") == gravest_first[::-1]


def test_a_bad_token_and_an_ended_session_are_said(serve):
    site = serve()
    assert 'role="alert"' not in site.get("/free").text
    assert "That token is not known" in site.get("/free?token=guess").text
    site.get(f"/free?token={site.server.authenticator.one_off}")
    site.server.authenticator.one_off = "another"
    assert "Your session has ended" in site.get("/free").text


def test_a_past_fault_opens_though_its_card_is_gone(fleet):
    for path in (link(fleet.get("/health?nodelist=a2"), "0"), "/card?card=a2/0"):
        page = fleet.get(path)
        assert "XID 48" in words(panel(page, "faults"))
        assert "Power now" not in words(page)
    assert "Power now" in words(fleet.get("/card?card=k2/0"))


def test_a_node_that_has_left_still_has_its_page(serve, tmp_path):
    world, store = World([job(7, 0, 1, on="n2")]), str(tmp_path / "store.db")
    world.collect(store, at=2)
    world.nodes = [node("n1")]
    world.collect(store, at=30)
    site = serve(CONFIG, store=store)
    page = site.get("/nodes?node=n2", headers=ADMIN, follow_redirects=True)
    assert "a100 · gone" in words(page)
    mistyped = site.get("/nodes?node=n22", headers=ADMIN, follow_redirects=True)
    assert "Did you mean" in words(mistyped)
