"""Every panel's query, on a real Prometheus with the demo's exporters and gputally's metrics."""

import json
import re
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gputally.cli.demo_sources import simulated_sources
from gputally.cli.main import run
from gputally.collect.collector import Collector
from gputally.collect.settings import CollectSettings
from gputally.demo.exporters import Exporters
from gputally.demo.fleet import simulate
from gputally.demo.site_files import config_text
from gputally.store.store import Store
from tests.labs.prometheus import Prometheus, exposition
from tests.labs.web import alone_in, serving

NOW = 1_750_239_000
BOARDS = {
    file.stem: json.loads(file.read_text())
    for file in sorted((Path(__file__).parents[2] / "deploy/dashboards").glob("*.json"))
}
# The demo has no Huawei cluster: two made-up slices of one card.
CCE = exposition(
    (name, {"node": "cce1", "gpu_index": index}, value)
    for name, values in {
        "xgpu_memory_total": {"0|0": 4e9, "0|1": 8e9},
        "xgpu_memory_used": {"0|0": 1e9, "0|1": 2e9},
        "xgpu_core_percentage_total": {"0|0": 25, "0|1": 50},
        "xgpu_core_percentage_used": {"0|0": 10, "0|1": 20},
        "cce_gpu_utilization": {"0": 30, "0|0": 10, "0|1": 20},
    }.items()
    for index, value in values.items()
)


def scraped(text, **target):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            # The parser adds _total to a counter whose name does not end in it.
            name = sample.name if f"{sample.name}{{" in text else family.name
            yield {"__name__": name, **target, **sample.labels}, [(NOW - 2, sample.value)]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Two hours of the demo, and two replicas of the server."""
    folder = tmp_path_factory.mktemp("dashboards")
    with Prometheus() as prometheus, alone_in(folder):
        fleet, location = simulate(NOW), str(folder / "demo.db")
        store = Store.for_writing(location, simulated=True)
        with closing(store.database):
            collector = Collector(store, CollectSettings(), clock=lambda: NOW)
            collector.run_once(simulated_sources(fleet), since=NOW - 7200)
        with serving(folder, config_text(location, str(folder / "logs"))) as client:
            metrics = client.get("/metrics").raise_for_status().text
        exporters = Exporters(fleet).text_at(NOW - 2)
        (folder / "exporters.prom").write_text(exporters)
        prometheus.load([*scraped(exporters), *scraped(CCE)])
        for replica in "ab":
            prometheus.load(scraped(metrics, job="gputally", instance=replica, pod=replica))

        def command(*words):
            source = [] if "--from" in words else ["--config", str(folder / "served.yaml")]
            with redirect_stdout(StringIO()) as out:
                run([*words, *source, "-o", "json"])
            return json.loads(out.getvalue())["tables"]

        cards = command("gpus", "--from", str(folder / "exporters.prom"))["cards"]["rows"]
        yield SimpleNamespace(prometheus=prometheus, command=command, cards=cards)


def panels_of(board):
    return [each for panel in BOARDS[board]["panels"] for each in panel.get("panels", [panel])]


def answer(world, expression, **chosen):
    for name, value in ({"cluster": ".*", "card": ".+", "__range": "6h"} | chosen).items():
        expression = expression.replace(f"${name}", value)
    return world.prometheus.query(expression, at=NOW)


def shown(world, board, title, label=None, target=0, **chosen):
    (panel,) = [each for each in panels_of(board) if each["title"] == title]
    results = answer(world, panel["targets"][target]["expr"], **chosen)
    values = {each["metric"].get(label): float(each["value"][1]) for each in results}
    assert len(values) == len(results)
    return values if label else values[None]


def choices(world, board, name, **chosen):
    """What Grafana's query_result() and the variable's regex would offer."""
    (variable,) = [each for each in BOARDS[board]["templating"]["list"] if each["name"] == name]
    pattern = variable["regex"].strip("/").replace("(?<", "(?P<")
    lines = [
        ", ".join(f'{key}="{value}"' for key, value in sorted(each["metric"].items()))
        for each in answer(world, variable["query"].removeprefix("query_result"), **chosen)
    ]
    return {match[1] for line in lines if (match := re.search(pattern, line))}


@pytest.mark.parametrize("board", ["fleet", "node", "virtual", "workloads", "cost", "servers"])
def test_every_query_has_data(world, board):
    empty = [
        (panel["title"], target["legendFormat"])
        for panel in panels_of(board)
        for target in panel["targets"]
        if not answer(world, target["expr"])
    ]
    assert empty == []


def test_the_variables_offer_clusters_nodes_and_cards(world):
    assert choices(world, "fleet", "cluster") == {"campus", "cloud"}
    assert choices(world, "node", "node") == {card["node"] for card in world.cards}
    node = world.cards[0]["node"]
    own = {card["uuid"] for card in world.cards if card["node"] == node}
    assert choices(world, "node", "card", node=node) == own


def test_each_card_reads_as_in_gpus_also_under_mig_and_sharing(world):
    for title, column, factor, slack in (
        ("Utilisation", "util_pct", 0.01, 0.001),
        ("Memory", "mem_used_gib", 2**30, 2**30 / 100),
        ("Power", "power_watts", 1, 0.1),
        ("Temperature", "temp_c", 1, 0.1),
    ):
        known = {c["uuid"]: c[column] * factor for c in world.cards if c[column] is not None}
        assert len(known) > 200
        assert shown(world, "node", title, "UUID") == pytest.approx(known, abs=slack), title
    assert shown(world, "fleet", "Cards reporting") == len(world.cards)
    watts = sum(card["power_watts"] for card in world.cards)
    assert shown(world, "fleet", "Power") == pytest.approx(watts)


def test_totals_are_the_commands(world):
    free = world.command("free")["nodes"]["rows"]
    nodes = world.command("nodes")["nodes"]["rows"]
    ledger = world.command("ledger", "--since", "24h")["ledger"]["rows"]
    for board, title, rows, column in (
        ("fleet", "GPUs", free, "total"),
        ("fleet", "Free", free, "free"),
        ("fleet", "Cards held", nodes, "requested"),
        ("fleet", "Cards at work", nodes, "used"),
        ("cost", "Cost of held GPUs, 24 h", ledger, "cost"),
        ("cost", "Of that, unused", ledger, "unused_cost"),
        ("cost", "Cost of free GPUs, 24 h", ledger, "free_cost"),
        ("cost", "GPU-hours used, 24 h", ledger, "used_hours"),
        ("cost", "GPU-hours held and unused", ledger, "unused_hours"),
    ):
        for cluster in (".*", "cloud"):
            total = sum(row[column] or 0 for row in rows if re.fullmatch(cluster, row["cluster"]))
            assert total > 0
            assert shown(world, board, title, cluster=cluster) == pytest.approx(total, rel=1e-3)


def test_a_tokens_cost_is_that_of_inference(world):
    servers = world.command("inference", "--since", "24h")["servers"]["rows"]
    costs = {row["id"]: row["cost_per_million_tokens"] for row in servers if row["requests"]}
    title = "Cost of a million tokens, over the 24 hours before"
    assert len(costs) == 2
    assert shown(world, "servers", title, "server") == pytest.approx(costs)


def test_xgpu_slices_add_up_and_are_not_counted_as_cards(world):
    assert shown(world, "virtual", "xGPU memory by card", "card") == {"0": 12e9}
    assert shown(world, "virtual", "xGPU compute by node", target=1) == 30
    assert shown(world, "virtual", "Utilisation of CCE's cards") == 30


def test_the_alerts_read_series_that_the_server_gives(world):
    rules = (Path(__file__).parents[2] / "deploy/prometheus/rules.yaml").read_text()
    names = set(re.findall(r"gputally_\w+", rules))
    assert names
    assert [name for name in names if not answer(world, name)] == []
