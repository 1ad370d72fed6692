"""Prices by QOS, owner and group, and the spreading of unheld cost. The cluster is simulated."""

from collections import Counter

import pytest

from gputally.dataset.ledger_priced import priced_ledger
from gputally.model.prices import PriceList, PriceOverride
from tests.collect.test_dated_facts import Cluster, objects, window
from tests.collect.world import HOUR, T0, World, job, node, stored_site

OVERRIDES = [
    PriceOverride(per_hour=1, qos="low"),
    PriceOverride(per_hour=1.5, qos="low", pool="big"),
    PriceOverride(per_hour=3, owner="ann"),
    PriceOverride(per_hour=5, group="firm", cluster="alpha", pool="big", model="a100"),
    PriceOverride(per_hour=7, cluster="alpha", pool="big", spot=False),
]


@pytest.mark.parametrize(
    ("terms", "per_hour"),
    [
        ({"qos": "low", "owner": "ann", "group": "firm", "pool": "gpu"}, 1),
        ({"qos": "low", "owner": "ann", "group": "firm", "pool": "big"}, 1.5),
        ({"qos": "high", "owner": "ann", "group": "firm", "pool": "big"}, 3),
        ({"owner": "bob", "group": "firm", "pool": "big"}, 5),
        ({"owner": "bob", "group": "bio", "pool": "big"}, 7),
        ({"pool": "gpu"}, 2),
    ],
)
def test_qos_beats_owner_beats_group_beats_places(terms, per_hour):
    for overrides in (OVERRIDES, OVERRIDES[::-1]):
        prices = PriceList({"a100": 2}, overrides)
        assert prices.of("a100", at=0, cluster="alpha", **terms).per_hour == per_hour


def summed(folder, config, value, **options):
    """Ten hours of four A100s and one H100 that nobody holds. By owner."""
    runs = [
        job(1, 0, 10, qos="normal"),
        job(2, 0, 5, indexes=(1,), owner="bob", group="firm", qos="normal"),
        job(3, 2, 7, indexes=(2,), owner="cat", group="firm", qos="low"),
    ]
    world = World(runs, nodes=[node("n1"), node("n2", 1, "h100")], now=T0 + 10 * HOUR)
    world.collect(store := str(folder / "store.db"))
    (folder / "config.yaml").write_text(config)
    data, sums = stored_site(store, 0, 10, folder / "config.yaml"), Counter()
    for line in priced_ledger(data, **options).lines:
        sums[line.key.owner] += value(line)
    data.close()
    return pytest.approx(dict(sums))


PRICES = """
prices: {a100: 2, h100: 3}
price-overrides: [{qos: low, per-hour: 0}, {group: firm, per-hour: 6}]
"""


def test_lines_have_their_holders_price(tmp_path):
    costs = summed(tmp_path, PRICES, lambda line: line.cost)
    assert costs == {"ann": 20, "bob": 30, "cat": 0, None: 0}


@pytest.mark.parametrize("every", [None, "hour"])
def test_free_cost_is_spread_in_proportion_to_cost(tmp_path, every):
    config = PRICES + "spread-costs: [free, stranded]"
    spread = summed(tmp_path, config, lambda line: line.spread_cost, every=every)
    # 20 free hours of A100 cost 40, and the H100's 10 cost 30.
    assert spread == {"ann": 70 * 2 / 5, "bob": 70 * 3 / 5, "cat": 0, None: 0}


def test_every_report_prices_a_pod_by_the_owner_that_it_had(ask, tmp_path):
    cluster = Cluster(ask, tmp_path)
    cluster.collect(2.5, objects(team="red"))
    cluster.collect(13, objects(team="blue", ended=7))
    config = """
kubernetes: {cluster-name: cloud, owner-keys: [team]}
price-overrides: [{owner: red, per-hour: 10}, {group: ml, per-hour: 1}]
"""
    for words in (["ledger"], ["workloads"], ["nodes"], ["job", "ml/p"]):
        done = cluster.ask(*words, *window(0, 8), config=config)
        row = done.total(words[0]) or done.rows(words[0])[0]
        assert row["cost"] == pytest.approx(2.5 * 10 + 4.5), words
