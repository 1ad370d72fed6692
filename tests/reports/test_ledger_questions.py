"""Groupings, filters, periods and formats of the ledger. The clusters and GPUs are simulated."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
from datetime import datetime
from html import unescape

import polars as pl
import pytest
from msgspec.structs import replace

from gputally.dataset.ledger_doubts import gaps_in
from gputally.model.calendar import Calendar
from gputally.model.capacity import CapacityInterval, NodeCapacity
from gputally.model.periods import named_period, period_before
from gputally.model.window import Window
from tests.collect.test_dated_facts import Cluster, at, objects, window
from tests.collect.world import DAY, HOUR, T0, World, job, node
from tests.labs import kube as k8s
from tests.labs.web import CONFIG as SERVED
from tests.labs.web import as_user
from tests.simulated_site import CONFIG, SLURM, Node, Run, Site
from tests.store.fixtures import two_clusters

PRICES = "prices: {a100: 2, h100: 3}\n"


def held(outcome, *names, of="held_hours", table="ledger"):
    rows = outcome.rows(table)
    found = {tuple(row[n] for n in names) if names else row["key"]: row[of] for row in rows}
    assert len(found) == len(rows)
    return pytest.approx(found)


def four_days(location, **options):
    """From Friday 29 May to the end of Monday 1 June."""
    bio = {"owner": "bob", "group": "bio"}
    runs = [
        job(1, 0, 96, qos="normal"),
        job(2, 50, 60, indexes=(1,), **bio, qos="low"),
        job(3, 72, 92, "n2", (0, 1), model="h100", **bio, qos="normal", pools=("big",)),
        job(4, 80, 83, indexes=(2,), owner="cat", group="bio", qos="low"),
    ]
    nodes = [node("n1"), node("n2", 2, "h100", pools=("big",))]
    World(runs, nodes=nodes, now=T0 + 4 * DAY).collect(location, **options)
    return location


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return four_days(str(tmp_path_factory.mktemp("ledger") / "store.db"))


@pytest.fixture
def ledger(ask, store):
    return lambda *words, config=PRICES, **more: ask(
        "ledger", *words, "--store", store, config=config, **more
    )


def test_several_groupings_have_a_column_each(ask, store_location):
    asked = "ledger", "--store", four_days(store_location), "--since", "4d"
    done = ask(*asked, "--by", "account", "--by", "qos,node", "--by", "label:team")
    assert held(done, "group", "qos", "node", "label:team") == {
        ("physics", "normal", "n1", "(none)"): 96,
        ("bio", "normal", "n2", "(none)"): 40,
        ("bio", "low", "n1", "(none)"): 13,
    }
    assert "key" not in done.rows("ledger")[0]
    assert done.total("ledger")["capacity_hours"] == pytest.approx(6 * 96)
    free = held(ask(*asked, "--by", "pool", "--by", "model"), "pool", "model", of="free_hours")
    assert free == {("gpu", "a100"): 4 * 96 - 109, ("big", "h100"): 2 * 96 - 40}


@pytest.mark.parametrize(
    ("words", "rows", "capacity"),
    [
        ("--group bio", {"bob": 50, "cat": 3}, None),
        ("--group bio,physics --owner ann --owner cat", {"ann": 96, "cat": 3}, None),
        ("--partition big", {"bob": 40}, 2 * 96),
        ("--model A100 --pool gpu", {"ann": 96, "bob": 10, "cat": 3}, 4 * 96),
        ("--group nobody", {}, None),
    ],
)
def test_filters(ledger, words, rows, capacity):
    done = ledger("--by", "owner", *words.split())
    assert held(done) == rows
    total = done.total("ledger")
    assert (total["held_hours"], total["capacity_hours"]) == (sum(rows.values()), capacity)


def test_a_filter_leaves_a_groups_share_of_the_spread_cost_alone(ledger):
    asked, config = ("--by", "group", "--period", "2026-06-01"), PRICES + "spread-costs: [free]"
    # Of A100, 69 free hours cost 138, and fall on 24 and 3 held ones. Of H100, 8 cost 24.
    charged = {"physics": 48 + 138 * 24 / 27, "bio": 6 + 138 * 3 / 27 + 120 + 24}
    assert held(ledger(*asked, config=config), of="charged_cost") == charged
    only = ledger(*asked, "--group", "bio", config=config)
    assert held(only, of="charged_cost") == {"bio": charged["bio"]}
    assert held(only, of="cost") == {"bio": 126}


def test_what_moved_most(ledger):
    done = ledger("--by", "owner", "--period", "2026-06-01", "--compare")
    names = "key", "previous_cost", "cost", "change_cost", "change_pct", "change_held_hours"
    assert [[row[name] for name in names] for row in done.rows("changes")] == [
        ["bob", 20, 120, 100, 500, 30],
        ["cat", 0, 6, 6, None, 3],
        ["ann", 48, 48, 0, 0, 0],
    ]
    assert "cost rose by 106 USD" in ledger("--since", "1d", "--compare", output="table").stdout


def test_a_period_that_was_not_all_collected_is_no_change(ledger):
    done = ledger("--by", "owner", "--since", "3d", "--compare")
    assert {row["change_cost"] for row in done.rows("changes")} == {None}
    assert "No change is given: in the period before, runs are missing." in done.json["notes"]


def test_a_retired_cluster_does_not_prevent_a_comparison(ask, tmp_path):
    World(name="retired").collect(store := str(tmp_path / "store.db"), at=5)
    done = ask("ledger", "--since", "1d", "--compare", "--store", four_days(store))
    assert done.total("changes")["change_held_hours"] == 67 - 34


def test_months_and_prices_follow_the_stores_time_zone(ask, tmp_path):
    store = four_days(str(tmp_path / "store.db"), zone="Asia/Tokyo")
    config = PRICES + "price-overrides: [{group: physics, per-hour: 10, from: 2026-06-01}]"
    asked = "ledger", "--owner", "ann", "--store", store, "--period"
    may, june = (ask(*asked, name, config=config) for name in ("last-month", "this-month"))
    assert may.json["window"]["until"] == june.json["window"]["since"] == "2026-05-31T15:00:00Z"
    assert [each.total("ledger")["cost"] for each in (may, june)] == [63 * 2, 33 * 10]


def oslo(text):
    return Calendar("Europe/Oslo").instant(text)


@pytest.mark.parametrize(
    ("name", "since", "until", "before"),
    [
        ("last-month", "2026-03-01", "2026-04-01", ("2026-02-01", "2026-03-01")),
        ("Last quarter", "2026-01-01", "2026-04-01", ("2025-10-01", "2026-01-01")),
        ("last-week", "2026-03-23", "2026-03-30", ("2026-03-16", "2026-03-23")),  # 167 hours.
        ("2024", "2024-01-01", "2025-01-01", ("2023-01-01", "2024-01-01")),
        ("this-month", "2026-04-01", "2026-05-01", ("2026-03-01", "2026-03-03T12:00")),
    ],
)
def test_periods(name, since, until, before):
    now, calendar = oslo("2026-04-03T12:00"), Calendar("Europe/Oslo")
    period = named_period(name, now, calendar)
    assert period == Window(oslo(since), oslo(until))
    assert period_before(period, now, calendar) == Window(*map(oslo, before))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--period 2026-13", "--period: '2026-13' is not a period"),
        ("--period today --since 2d", "--period and --since each give the window"),
        ("--by label:", "'workload', 'label:KEY'"),
    ],
)
def test_wrong_options(ledger, words, message):
    done = ledger(*words.split())
    assert (done.status, message in done.stderr) == (2, True)


def test_csv_says_its_period_and_whether_it_is_partial(ledger):
    def lines(*words):
        return list(csv.DictReader(io.StringIO(ledger(*words, output="csv").stdout)))

    [cut] = lines("--owner", "ann", "--by", "owner", "--since", "20m")
    assert list(cut.items())[-3:] == [
        ("since", "2026-06-01T23:40:00Z"),
        ("until", "2026-06-02T00:00:00Z"),
        ("partial", "false"),
    ]
    assert (cut["held_hours"], cut["cost"]) == ("0.3333", "0.6667")
    [may] = lines("--period", "2026-05")
    assert (may["since"], may["partial"]) == ("2026-05-29T00:00:00Z", "true")
    days = lines("--every", "day", "--since", "30h")
    assert [row["partial"] for row in days] == ["true", "false"]


def test_time_in_which_nobody_watched_pods_is_a_gap():
    def interval(name, start, end, assumed):
        return CapacityInterval(name, start, end, NodeCapacity(cards=(), assumed=assumed))

    nodes = [
        interval("a", 10, 20, False),
        interval("a", 20, 60, True),
        interval("b", 50, 80, False),
    ]
    gaps = gaps_in(Window(0, 100), Window(10, 90), nodes)
    assert gaps == [Window(0, 10), Window(20, 50), Window(90, 100)]


def test_a_job_on_two_nodes_is_split_as_its_cards_were(ask, tmp_path):
    a1, a2 = (Node(name, SLURM, "gpu", "a100", 4) for name in ("a1", "a2"))
    util = lambda device, _: 80 if device.node is a1 else 20  # noqa: E731
    run = Run("1", [*a1.devices[:3], a2.devices[0]], T0, T0 + 3 * HOUR, util)
    files = Site([a1, a2], [run], T0, T0 + 4 * HOUR, stale_seconds=0).save(tmp_path / "site")
    store = "--store", str(tmp_path / "store.db")
    assert ask("collect", *files, *store, "--since", str(T0), config=CONFIG).status == 0
    for source in (files, store):
        done = ask("ledger", "--by", "node", *window(0.5, 2.5), *source, config=CONFIG)
        assert held(done) == {"a1": 6, "a2": 2}
        assert held(done, of="used_hours") == {"a1": 4.8, "a2": 0.4}
        assert held(done, of="cost") == {"a1": 12, "a2": 4}


def test_any_label_of_a_pod_or_its_namespace(ask, tmp_path):
    def pod(name, hours, namespace, **labels):
        times = {"started": at(0), "ended": at(hours), "namespace": namespace}
        return k8s.pod(name, {k8s.GPU: 1}, "n1", **times, labels=labels)

    listed = [
        k8s.node("n1"),
        k8s.thing("v1", "Namespace", "ml", labels={"Cost-Centre": "north"}),
        k8s.thing("v1", "Namespace", "lab"),
        pod("own", 1, "ml", **{"Cost-Centre": "south"}),
        pod("inherits", 2, "ml"),
        pod("bare", 3, "lab"),
        pod("unread", 4, "elsewhere"),
    ]
    cluster, by = Cluster(ask, tmp_path), ("--by", "label:Cost-Centre")
    cluster.collect(6, listed)
    saved = ask("ledger", *by, *window(0, 6), saved=[tmp_path / "objects.json"])
    for done in (saved, cluster.ask("ledger", *by, *window(0, 6))):
        assert held(done) == {"south": 1, "north": 2, "(none)": 3, "(unknown)": 4}
        assert "For 4.0 GPU-hours, label:Cost-Centre was not recorded" in " ".join(
            done.json["notes"]
        )


def test_hours_keep_the_label_that_they_had(ask, tmp_path):
    cluster = Cluster(ask, tmp_path)
    cluster.collect(2.5, objects(project="red"))
    cluster.collect(8, objects(project="blue", ended=7))
    assert cluster.held(0, 8, by="label:project") == {"red": 2.5, "blue": 4.5}
    assert cluster.held(2.25, 2.6, by="label:project") == {"red": 0.25, "blue": 0.1}


def test_a_corrected_qos_moves_the_hours(ask, tmp_path):
    world, store = World([job(1, 0, 5, qos="normal")]), str(tmp_path / "store.db")
    world.collect(store, at=10)
    world.runs = [replace(world.runs[0], qos="low")]
    world.collect(store, at=11)
    assert held(ask("ledger", "--by", "qos", "--store", store)) == {"low": 5}


def test_a_store_of_format_1(ask, tmp_path):
    (store := tmp_path / "old.db").write_bytes(gzip.decompress(two_clusters.FILE.read_bytes()))
    asked = "ledger", "--store", str(store), "--since", str(T0), "--until", str(at(72))
    config = CONFIG + "price-overrides: [{qos: normal, per-hour: 1}]"
    done = ask(*asked, "--by", "workload,qos,node,label:team", config=config)
    rows = {(row["workload"], row["node"]): row for row in done.rows("ledger")}
    names = "qos", "label:team", "held_hours", "used_hours", "cost"
    assert [rows["104", "a1"][name] for name in names] == ["normal", "(none)", 6, 4.8, 6]
    assert [rows["104", "a2"][name] for name in names] == ["normal", "(none)", 6, 4.0, 6]
    # It kept no namespace's labels.
    assert [rows["ml/Job/tune", "k1"][name] for name in names[:3]] == ["(none)", None, 6]
    hours = sum(row["held_hours"] for row in rows.values())
    assert hours == pytest.approx(ask(*asked).total("ledger")["held_hours"])


def test_the_pages_links_open_their_own_period(serve, store):
    client = serve(SERVED + PRICES, store=store)

    def links(path):
        page = client.get(path, headers=as_user("root")).text
        return [
            (text, unescape(href)) for href, text in re.findall(r'href="\.(/[^"]*)">([^<]+)<', page)
        ]

    months = links("/ledger?by=owner&every=month&since=30d")
    assert dict(months)["2026-05"] == "/ledger?by=owner&period=2026-05"
    may = "since=2026-05-29T00%3A00%3A00Z&until=2026-06-01T00%3A00%3A00Z"
    assert ("bob", f"/workloads?owner=bob&{may}") in months
    opened = dict(links(dict(months)["2026-05"]))
    assert opened["bob"] == f"/workloads?owner=bob&{may}"
    assert opened["24h"] == "/ledger?by=owner&since=24h"
    reply = client.get("/api/v1/ledger?by=owner&by=qos&output=parquet", headers=as_user("ann"))
    assert pl.read_parquet(reply.content).select("owner", "qos").rows() == [("ann", "normal")]


def test_parquet(store):
    words = ["ledger", "--by", "group", "--sort", "key", "--store", store, "--config", "/dev/null"]
    program = [sys.executable, "-m", "gputally", *words, "-o", "parquet"]
    done = subprocess.run(program, capture_output=True, check=True)
    frame = pl.read_parquet(done.stdout).select("key", "held_hours", "partial", "until")
    end = datetime.fromisoformat("2026-06-02T00:00Z")
    assert frame.rows() == [("bio", 53, True, end), ("physics", 96, True, end)]
    about = json.loads(pl.read_parquet_metadata(io.BytesIO(done.stdout))["gputally"])
    assert about["window"]["since"] == "2026-05-29T00:00:00Z"
    assert b"From the store" in done.stderr


def test_parquet_is_not_written_to_a_terminal(ledger, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    done = ledger(output="parquet")
    assert (done.status, done.stdout, "Send it to a file" in done.stderr) == (2, "", True)
