import csv
import io
import json

import pytest

from gputally import UsageError, api
from gputally.cli.main import run
from gputally.cli.program import program
from gputally.cli.reference import leaves
from gputally.web.tokens import TokenFile
from gputally.web.views import VIEWS
from tests.collect.world import World, job
from tests.labs.support import free_port
from tests.labs.web import CONFIG, as_user
from tests.slurm_text import NOW

ADMIN = as_user("root")
PAST = f"--since {NOW - 200_000} --until {NOW - 1800}"


@pytest.mark.parametrize(
    ("words", "query"),
    [
        ("free", "free"),
        ("free -p gpu --fit gpus=1,cpus=2", "free?pool=gpu&fit=gpus%3D1,cpus%3D2"),
        ("job 7202", "job?id=7202"),
        ("health -w n[1-2]", "health?nodelist=n[1-2]"),
        ("alerts gpu-model-too-powerful", "alerts?rule=gpu-model-too-powerful"),
        (
            f"ledger --by owner --sort -key {PAST}",
            f"ledger?by=owner&sort=-key&since={NOW - 200_000}&until={NOW - 1800}",
        ),
    ],
    ids=lambda text: text.split()[0].partition("?")[0],  # Without times, which differ by worker.
)
def test_a_route_gives_what_its_command_gives(site, capsys, words, query):
    sources = [word for path in site.saved for word in ("--from", path)]
    config = ["--config", str(site.folder / "served.yaml")]
    assert run([*words.split(), *sources, *config, "-o", "json"]) == 0
    local, served = json.loads(capsys.readouterr().out), site.get(f"/api/v1/{query}", headers=ADMIN)

    def settled(document):  # A saved scrape is dated when it is read.
        for table in document["tables"].values():
            for row in table["rows"]:
                for name in ("first_at", "last_at"):
                    row.pop(name, None)
        return document | {"as_of": None, "window": None, "notes": len(document["notes"])}

    assert any(table["rows"] for table in local["tables"].values())
    assert settled(served.json()) == settled(local)


@pytest.mark.parametrize(
    ("query", "parameter"),
    [
        ("free?colour=red", "colour"),
        ("free?partition=gpuu", "partition"),
        ("free?fit=gpus%3Dmany", "fit"),
        ("free?nodelist=n[1-", "nodelist"),
        ("free?nodelist=n[1-900000]", "nodelist"),
        ("free?all=perhaps", "all"),
        ("free?cluster=elsewhere", "cluster"),
        ("free?output=xml", "output"),
        ("free?table=chairs", "table"),
        ("free?sort=height", "sort"),
        ("free?model=" + "a" * 2000, "model"),
        ("job", "id"),
        ("job?id=1%002", "id"),
        ("card?card=n9/0", "card"),
        ("nodes?node=n9", "node"),
        ("workloads?sharing=generous", "sharing"),
        ("ledger?by=moon", "by"),
        ("ledger?since=yesterday-ish", "since"),
        ("ledger?until=1e400", "until"),
        ("ledger?since=2030-01-02&until=2030-01-01", "since"),
        ("ledger?since=73000d", "since"),
        ("free?since=2026-01-01&until=2226-01-01", "since"),
        ("backtest?rule=gpu-model-too-powerful&set=email_file%3D1", "set"),
        ("backtest?rule=gpu-model-too-powerful&set=title%3D/etc/motd", "set"),
        ("rightsize?util=much", "util"),
    ],
)
def test_a_bad_parameter_is_named(site, query, parameter):
    reply = site.get(f"/api/v1/{query}", headers=ADMIN)
    assert (reply.status_code, reply.json()["parameter"]) == (400, parameter)
    assert reply.json()["error"].startswith(f"{parameter}: ")


def test_a_window_that_was_never_collected_is_the_requests_fault(serve, tmp_path):
    World([job(1, 1, 20, util=5)]).collect(str(tmp_path / "store.db"))
    site = serve(CONFIG, store=str(tmp_path / "store.db"))
    reply = site.get("/api/v1/mig-plan?until=2001-01-01", headers=as_user("ann"))
    assert (reply.status_code, reply.json()["parameter"]) == (400, "until")


def test_a_query_has_a_longest_length(site, monkeypatch):
    monkeypatch.setattr("gputally.web.guard.MAX_QUERY_BYTES", 100)
    replies = [site.get("/api/v1/free?model=" + "a" * n, headers=ADMIN) for n in (94, 95)]
    assert [each.status_code for each in replies] == [200, 414]


def test_no_request_names_a_source_or_makes_anything_happen(site):
    forbidden = "config from store prometheus scrape kubeconfig server send enforce preview".split()
    forbidden += ["time-limit"]
    commands = dict(leaves(program))
    assert {"record", "store-backup", "store-move", "collect"}.isdisjoint(VIEWS)
    for name, view in VIEWS.items():
        own = {each.name.replace("_", "-") for each in commands[view.command].params}
        served = site.server.service.endpoints[name].parameters
        common = {"since", "until", "cluster", "output", "table", "sort"}
        for option in {*forbidden, *own} - {*served, *common}:
            reply = site.get(f"/api/v1/{name}", params={option: "1"}, headers=ADMIN)
            assert (reply.status_code, reply.json()["parameter"]) == (400, option)
        assert set(forbidden).isdisjoint(served)
        assert site.post(f"/api/v1/{name}", headers=ADMIN).status_code == 405


def test_a_value_never_becomes_an_option(site):
    reply = site.get("/api/v1/alerts?rule=--send", headers=ADMIN)
    assert reply.status_code == 400
    assert "no rule or entry '--send'" in reply.json()["error"]


def test_csv_is_a_download_in_which_a_name_is_no_formula(site):
    reply = site.get("/api/v1/job?id=7302&output=csv", headers=ADMIN)
    [row] = csv.DictReader(io.StringIO(reply.text))
    assert (row["owner"], row["name"][:8]) == ("carmen", "'=cherry")
    assert reply.headers["content-disposition"] == 'attachment; filename="gputally-job.csv"'


def test_the_description_has_each_routes_parameters(site):
    described = site.get("/openapi.json", headers=ADMIN).json()
    ledger = {
        each["name"]: each for each in described["paths"]["/api/v1/ledger"]["get"]["parameters"]
    }
    assert "owner" in ledger["by"]["schema"]["items"]["anyOf"][0]["enum"]
    assert {"since", "until", "cluster", "output"} < set(ledger)
    assert described["paths"]["/api/v1/card"]["get"]["parameters"][0]["required"]
    answer = site.get("/api/v1/free", headers=ADMIN).json()
    assert set(described["components"]["schemas"]["Report"]["properties"]) <= set(answer)


@pytest.fixture(scope="module")
def token(site):
    tokens = TokenFile(site.server.service.settings.tokens_path)
    return tokens.create("boris-laptop", user="boris", admin=False, seconds=None)


def test_server_option_prints_the_table_that_the_command_would(site, token, capsys, monkeypatch):
    monkeypatch.setenv("GPUTALLY_SERVER_TOKEN", token)
    sources = [word for path in site.saved for word in ("--from", path)]
    printed = []
    for where in (sources, ["--server", site.url]):
        assert run(["job", "7202", *where]) == 0
        tables = capsys.readouterr().out.partition("\n* ")[0]  # The title and notes name the time.
        printed.append(tables.splitlines()[1:])
    assert printed[0] == printed[1]
    assert any("boris" in line for line in printed[1])


def test_server_option_from_another_process(site, token, gputally):
    def ask(*words, token=token, server=site.url):
        return gputally(*words, "--server", server, env={"GPUTALLY_SERVER_TOKEN": token})

    rows = ask("workloads", "--containers", *PAST.split(), "-o", "json").rows("containers")
    assert [row["id"] for row in rows] == ["7201", "7202"]
    for outcome, status, words in [
        (ask("alerts", "--send"), 2, "send: a request for alerts cannot set this"),
        (ask("free", token="gt_wrong"), 1, "GPUTALLY_SERVER_TOKEN"),
        (ask("free", server=f"127.0.0.1:{free_port()}"), 1, "Cannot reach"),
        (ask("free", server="file:///etc/hostname"), 2, "--server: write it like"),
    ]:
        assert (outcome.status, outcome.stdout) == (status, "")
        assert words in outcome.stderr


def test_a_python_function_can_ask_the_server(site, token, monkeypatch):
    monkeypatch.setenv("GPUTALLY_SERVER_TOKEN", token)
    assert api.job(7202, server=site.url)["job"]["owner"].to_list() == ["boris"]
    with pytest.raises(UsageError, match=r"partition: .*gpuu"):
        api.free(partition="gpuu", server=site.url)
    with pytest.raises(UsageError, match="--store and --server"):
        api.free(store="other.db", server=site.url)


def test_server_option_reads_no_endless_answer(exporter, ask, monkeypatch):
    monkeypatch.setattr("gputally.dispatch.remote.MAX_REPLY_BYTES", 1000)
    exporter.text = " " * 1001
    assert "sent over 1,000 bytes" in ask("free", "--server", exporter.base).stderr


def test_server_option_follows_no_redirect_and_trusts_no_stranger(exporter, ask):
    exporter.text = lambda request: (302, "")
    assert "answered 302" in ask("free", "--server", exporter.base).stderr
    exporter.text = "<html>Some other program</html>"
    assert "did not answer as gputally does" in ask("free", "--server", exporter.base).stderr
