import time

import pytest

from tests.labs.prometheus import card, exposition, series
from tests.labs.web import MIG_CARD, saved_site


def test_a_mig_card_counts_its_power_once_and_its_activity_by_slices(ask, tmp_path):
    sources = [word for path in saved_site(tmp_path) for word in ("--from", path)]
    outcome = ask("card", MIG_CARD, *sources)
    means = {row["panel"]: row["mean"] for row in outcome.rows("panels")}
    # 3/7 at 70% and 4/7 at 35%.
    assert means == {"Utilisation": pytest.approx(50), "Memory": 4, "Power": 200}
    assert [(row["profile"], row["util_pct"]) for row in outcome.rows("slices")] == [
        ("3g.40gb", pytest.approx(70)),
        ("4g.40gb", pytest.approx(35)),
    ]
    assert outcome.total("neighbours") == {"power_watts": 400, "temp_c": 45, "temp_mean_c": 45}


def test_a_card_over_time_has_its_gap_its_fault_and_the_reason_for_its_clock(prometheus, ask):
    start = int(time.time()) // 3600 * 3600 - 7200
    readings = {
        "GPU_UTIL": [80] * 40 + [None] * 40 + [20] * 40,
        "SM_CLOCK": [1410] * 100 + [700] * 20,
        "CLOCKS_EVENT_REASONS": [0] * 100 + [0x40] * 20,
        "XID_ERRORS": [0] * 110 + [79] * 10,
    }
    prometheus.load(
        [
            series(f"DCGM_FI_DEV_{name}", card("n1", 0), start, each)
            for name, each in readings.items()
        ]
        + [
            series("DCGM_FI_DEV_GPU_UTIL", card(node, 1), start, [100] * 120)
            for node in ("n1", "n2")
        ]
    )
    window = ("--since", str(start), "--until", str(start + 3600))
    outcome = ask("card", "n1/0", "--prometheus", prometheus.url, *window)
    util = outcome.rows("panels")[0]
    assert (util["mean"], util["peak"]) == (pytest.approx(50, abs=1), 80)
    assert [util["series"][step] for step in (0, 39, 60, 80, 119)] == [80, 80, None, 20, 20]
    [slowdown] = outcome.rows("slowdowns")
    assert slowdown["reason"] == "heat"
    assert slowdown["from"] == time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start + 3000))
    assert "79" in [row["code"] for row in outcome.rows("faults")]
    assert outcome.rows("card")[0]["status"] == "no readings now"


@pytest.mark.parametrize("name", ["n1", "n1/7", "GPU-0000"])
def test_an_unknown_card_is_a_usage_error(ask, name):
    outcome = ask("card", name, saved=[exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 5)])])
    assert (outcome.status, repr(name) in outcome.stderr) == (2, True)


def test_a_card_without_an_index_is_named_by_its_place_on_the_bus(ask, tmp_path):
    scrape = tmp_path / "scrape.txt"
    scrape.write_text('xpum_engine_ratio{node="n1",pci_bdf="0000:29:00.0"} 0.25\n')
    outcome = ask("card", "n1/0000:29:00.0", "--from", scrape)
    assert [(row["index"], row["util_pct"]) for row in outcome.rows("card")] == [(None, 25)]
