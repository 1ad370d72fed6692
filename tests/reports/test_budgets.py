"""Budgets on a simulated cluster, with a real mail server."""

import json
import re
import time

import pytest

from gputally.model.window import iso_utc
from tests.collect.test_dated_facts import Cluster, objects
from tests.collect.world import DAY, T0, World, job
from tests.labs.web import CONFIG, as_user
from tests.slurm_text import HOUR, row, sacct

JUNE = 72  # Hours from T0 to its start.
BIO = {"owner": "bob", "group": "bio"}
IN_JUNE = {"from": "2026-06-01", "until": "2026-07-01"}


def world():
    """bio holds a card, at 48 a day, from 29 May. ann holds two on 2 June."""
    return World([job(1, 0, 2000, **BIO), job(2, JUNE + 24, JUNE + 48, indexes=(1, 2))])


def config(*budgets, prices="prices: {a100: 2}"):
    named = [{"name": f"b{number}"} | each for number, each in enumerate(budgets)]
    return f"{prices}\nbudgets: {json.dumps(named)}\n"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Collected up to the end of 10 June."""
    location = str(tmp_path_factory.mktemp("budgets") / "store.db")
    world().collect(location, at=JUNE + 240)
    return location


def standing(done, name="b0"):
    [found] = [each for each in done.rows("budgets") if each["name"] == name]
    return [found[each] for each in ("spent", "forecast", "runs_out_at", "status")]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ({"cost": 2000, **IN_JUNE}, [480, 1440, None, "on track"]),
        ({"cost": 1440, **IN_JUNE}, [480, 1440, None, "on track"]),
        ({"cost": 960, "every": "month"}, [480, 1440, "2026-06-21T00:00:00Z", "at risk"]),
        ({"hours": 60, **IN_JUNE}, [240, 720, "2026-06-03T12:00:00Z", "exceeded"]),
        ({"hours": 200, "every": "week"}, [72, 168, None, "on track"]),
        ({"hours": 999, "every": "month", "from": "2026-01-31"}, [264, 720, None, "on track"]),
        ({"cost": 100, "from": "2026-05-30", "until": "2026-06-01"}, [96, 96, None, "ended"]),
        ({"cost": 99, "every": "day", "until": "2026-06-03"}, [48, 48, None, "ended"]),
        ({"cost": 9, "from": "2026-01-01", "until": "2026-02-01"}, [None, None, None, "ended"]),
        ({"cost": 9, "from": "2026-07-01", "every": "year"}, [0, None, None, "upcoming"]),
        # Only 13 of its 40 days so far were collected. The other 27 cost as much.
        (
            {"cost": 2400, "from": "2026-05-02", "until": "2026-07-01"},
            [13 * 48, 60 * 48, "2026-06-21T00:00:00Z", "at risk"],
        ),
    ],
)
def test_spent_forecast_and_the_day_it_runs_out(ask, store, budget, expected):
    done = ask("budgets", "--store", store, config=config({"group": "bio"} | budget))
    assert standing(done) == expected


def test_owners_the_whole_site_and_an_earlier_day(ask, store_location):
    world().collect(store_location, at=JUNE + 120)
    both = config({"owner": "ann", "cost": 1000, **IN_JUNE}, {"hours": 9999, **IN_JUNE})
    done = ask("budgets", "--store", store_location, "--until", "2026-06-04", config=both)
    assert standing(done) == [96, 960, None, "on track"]
    assert standing(done, "b1")[:2] == [120, 1200]
    days = [each for each in done.rows("burn_down") if each["name"] == "b0"]
    assert [each["left"] for each in days[:4]] == [1000, 904, 904, None]
    assert [days[n]["forecast_left"] for n in (2, 3, 29)] == [None, 872, 40]


def test_hours_without_a_price_are_not_free(ask, store):
    done = ask(
        "budgets", "--store", store, config=config({"cost": 9, **IN_JUNE}, prices="currency: EUR")
    )
    assert standing(done) == [None, None, None, "unknown"]
    assert done.rows("budgets")[0]["unpriced_hours"] == 288


def test_a_cluster_that_is_no_longer_collected_goes_on_at_its_pace(ask, tmp_path):
    store, other = str(tmp_path / "store.db"), world()
    other.clusters, other.runs = ("beta",), [job(7, 0, 2000, **BIO, cluster="beta")]
    other.collect(store, at=JUNE + 48, since=T0 + 3 * DAY)
    world().collect(store, at=JUNE + 96, since=T0 + 3 * DAY)
    done = ask(
        "budgets", "--store", store, config=config({"group": "bio", "hours": 2000, **IN_JUNE})
    )
    assert standing(done)[:2] == [48 + 96, 2 * 720]
    assert done.rows("budgets")[0]["collected_pct"] == 50


def test_a_label_on_kubernetes(ask, tmp_path):
    cluster = Cluster(ask, tmp_path)
    cluster.collect(2, objects(on="namespace", project="red"))
    cluster.collect(8, objects(on="namespace", project="blue"))
    budgets = config(
        *({"label": f"project={n}", "hours": 12, "every": "day"} for n in ("red", "blue"))
    )
    done = cluster.ask("budgets", config=budgets)
    assert standing(done) == [2, 6, None, "on track"]
    assert standing(done, "b1") == [6, 18, "2026-05-29T16:00:00Z", "at risk"]


def test_saved_accounting(ask):
    budget = {"owner": "ann", "hours": 45}
    jobs = sacct(row(1, seconds=30 * HOUR), row(2, seconds=30 * HOUR), row(3, "bob"))
    window = ask("ledger", saved=[jobs]).json["window"]
    budget |= {"from": window["since"], "until": window["until"]}
    spent, _, _, status = standing(ask("budgets", saved=[jobs], config=config(budget)))
    assert (spent, status) == (60, "exceeded")


def test_the_time_after_a_file_was_saved_is_not_free(ask):
    start = int(time.time()) // DAY * DAY - 10 * DAY
    times = {"Start": iso_utc(start)[:-1], "End": iso_utc(start + 4 * DAY)[:-1]}
    jobs = sacct(row(1, seconds=4 * DAY, columns=times))
    budget = {"hours": 999, "from": iso_utc(start), "until": iso_utc(start + 20 * DAY)}
    done = ask("budgets", saved=[jobs], config=config(budget))
    assert standing(done)[:2] == [96, 480]
    assert "for quiet" not in " ".join(done.json["notes"])
    # With --until the file is taken to reach that far: 96 hours in 8 days, and a note.
    done = ask("budgets", "--until", iso_utc(start + 8 * DAY), saved=[jobs], config=config(budget))
    assert standing(done)[:2] == [96, 240]
    assert "for quiet" in " ".join(done.json["notes"])


def test_each_notice_goes_once_and_only_with_the_flag(ask, smtp, tmp_path):
    site, store = world(), str(tmp_path / "store.db")
    budget = {"group": "bio", "cost": 480, "every": "month", "notify-at-pct": [50, "60%", 100]}
    settings = smtp.config + "statements: {contacts: {bio: [lee@example.org]}}\n"

    def subjects(day, *flags, budget=budget):
        site.collect(store, at=JUNE + 24 * day, since=T0 + 3 * DAY)
        done = ask("budgets", *flags, "--store", store, config=settings + config(budget))
        assert done.status == 0, done.stderr
        sent, smtp.messages = smtp.messages, []
        assert {each["To"] for each in sent} <= {"lee@example.org"}
        return [each["Subject"].removeprefix("The budget b0 ") for each in sent]

    assert subjects(1, "--send") == []  # Too early for a forecast to tell.
    assert subjects(4) == []
    assert subjects(4, "--send") == ["is set to run out"]
    assert subjects(4, "--send") == []
    assert subjects(7, "--send") == ["has reached 60%"]
    assert subjects(10, "--send") == ["has reached 100%"]
    assert subjects(11, "--send") == []
    assert subjects(11, "--send", budget=budget | {"cost": 500}) == ["has reached 100%"]
    assert subjects(35, "--send") == ["is set to run out"]  # In July, with 50% in the same mail.
    assert subjects(35, "--send") == []


def test_ended_periods_are_listed(ask, store):
    def earlier(*more):
        weekly = config({"group": "bio", "hours": 100, "every": "week"})
        rows = ask("budgets", "--store", store, *more, config=weekly).rows("earlier")
        return [(each["until"][:10], each["spent"], each["status"]) for each in rows]

    assert earlier() == [("2026-06-08", 168, "exceeded")]
    # The store begins on a Friday, and no week before that is listed.
    assert earlier("--since", "2026-01-01")[1:] == [("2026-06-01", 72, "ended")]


def test_a_share_that_is_passed_in_a_periods_last_hour_is_told(ask, smtp, tmp_path):
    site, store = world(), str(tmp_path / "store.db")
    settings = smtp.config + config({"owner": "bob", "hours": 24, "every": "day"})
    for hours in (23, 24 + 20, 24 + 21):
        site.collect(store, at=JUNE + hours, since=T0 + 3 * DAY)
        assert ask("budgets", "--send", "--store", store, config=settings).status == 0
    assert [each["Subject"] for each in smtp.messages] == [
        "The budget b0 has reached 80%",
        "The budget b0 has reached 80%",
        "The budget b0 reached 100% in a period that has ended",
    ]
    assert "from 2026-06-01 through 2026-06-01" in " ".join(smtp.text(2).split())


def test_a_refused_notice_is_tried_again_and_a_guess_is_never_sent(ask, smtp, store):
    budget = {"owner": "bob", "cost": 400, **IN_JUNE}

    def send(**prices):
        settings = smtp.config + config(budget, **prices)
        done = ask("budgets", "--send", "--store", store, config=settings)
        return done.status, [each["status"] for each in done.rows("notices")]

    assert send(prices="") == (0, ["suppressed"])
    smtp.refused = {"bob@example.org"}
    assert send() == (3, ["failed"])
    smtp.refused = set()
    assert (send(), smtp.recipients) == ((0, ["done"]), ["bob@example.org"])
    text = " ".join(smtp.text().split())
    assert "480.00 of 400.00 USD are spent (120%), in the period from 2026-06-01 through" in text
    assert "It ran out on 2026-06-09." in text


def test_a_webhook_is_told_once(ask, store, exporter):
    hooks = json.dumps([{"url": exporter.url, "rules": ["budget"]}])
    settings = f"violation-logs-path: logs\nnotices: {{webhooks: {hooks}}}\n"
    settings += config({"group": "bio", "hours": 250, **IN_JUNE})
    for expected in ("done", "suppressed"):
        done = ask("budgets", "--send", "--store", store, config=settings)
        assert [(each["about"], each["status"]) for each in done.rows("notices")] == [
            ("80%", expected),
            ("forecast", expected),
        ]
    assert [json.loads(each.body)["stage"] for each in exporter.requests] == ["share", "forecast"]


def test_who_sees_which_budget(serve, store):
    budgets = config(
        {"name": "of-bio", "group": "bio", "cost": 960, "every": "month"},
        {"name": "of-ann", "owner": "ann", "hours": 500, **IN_JUNE},
        {"name": "of-label", "label": "a=b", "hours": 500, **IN_JUNE},
    )
    client = serve(CONFIG.replace("acct-quince", "bio") + budgets, store=store)
    seen = {"root": {"of-bio", "of-ann", "of-label"}, "lee": {"of-bio"}, "ann": {"of-ann"}}
    for user, names in (seen | {"bob": set()}).items():
        for path in ("/budgets", "/api/v1/budgets", "/metrics"):
            text = client.get(path, headers=as_user(user)).text
            assert set(re.findall(r"\bof-(?:bio|ann|label)", text)) == names, (user, path)
        assert client.get("/budgets", headers=as_user(user)).text.count("data-chart=") == len(names)
    for user, counts_all in (("root", True), ("lee", False)):
        assert ("3 budgets" in client.get("/budgets", headers=as_user(user)).text) == counts_all
    metrics = client.get("/metrics", headers=as_user("lee")).text
    assert 'gputally_budget_spent{budget="of-bio",unit="USD"} 480.0' in metrics
    assert client.get("/api/v1/budgets?send=true", headers=as_user("root")).status_code == 400

    def hours(user, query):
        reply = client.get(f"/api/v1/ledger?period=2026-06&{query}", headers=as_user(user))
        table = reply.json()["tables"]["ledger"]
        return [each["held_hours"] for each in table["rows"]], (table["total"] or {}).get("cost")

    assert hours("lee", "group=bio&by=model") == ([240], 480)
    assert hours("ann", "owner=ann&by=qos") == ([48], 96)
    for query in ("group=bio&by=model", "owner=bob&by=node", "owner=ann&owner=bob", "group=x"):
        assert hours("ann", query) == ([], None), query
    assert hours("ann", "by=label:team")[0] == []


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"from": "2026-07-01", "until": "2026-06-01"}, "`from` 2026-07-01 not before `until`"),
        ({"from": "2026-06-31", "until": "2026-08-01"}, "'2026-06-31', which is not a date"),
        ({"from": "2026-06-01"}, "has no period"),
        ({"hours": 5, **IN_JUNE}, "either `cost` or `hours`"),
        ({"label": "team", **IN_JUNE}, "write it like team=vision"),
        ({"name": "b0", **IN_JUNE}, "two budgets are called 'b0'"),
    ],
)
def test_config_check_names_a_wrong_budget(ask, budget, message):
    done = ask("config", "check", config=config({"cost": 1, **IN_JUNE}, {"cost": 1} | budget))
    assert (done.status, message in done.stderr) == (2, True)


def warnings(done):
    rows = done.rows("checks")
    return [each["detail"] for each in rows if each["check"] in ("prices", "budgets")]


def test_config_check_names_a_price_that_never_applies(ask):
    settings = """
prices: {a100: 2, h100: 3}
partition-renamings: {old: new}
price-overrides:
  - {model: A100, per-hour: 1}
  - {model: h100, per-hour: 4, from: 2026-01-01}
  - {pool: old, per-hour: 5}
"""
    assert warnings(ask("config", "check", config=settings)) == [
        "The price 2 for model a100 never applies: a later price names the same.",
        "The price 5 for pool old never applies: partition-renamings gives it another name.",
    ]


def test_doctor_names_what_matches_nothing(ask, store):
    prices = """
prices: {a100: 2, a10: 1}
price-overrides: [{pool: gpu, group: bio, per-hour: 1}, {pool: gpus, per-hour: 3}]"""
    budgets = ({"group": name, "cost": 5, **IN_JUNE} for name in ("bio", "bioo"))
    done = ask("doctor", "--store", store, config=config(*budgets, prices=prices))
    assert warnings(done) == [
        "The price 1 for model a10 matches no card that is known.",
        "The price 3 for pool gpus names the pool 'gpus', which no known run or node has. "
        "Did you mean 'gpu'?",
        "The budget 'b1' names the group 'bioo', which no known run or node has. "
        "Did you mean 'bio'?",
    ]
