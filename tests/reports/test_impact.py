import time

import pytest

from tests.advice_text import job, sacct
from tests.slurm_text import HOUR, NOW

WEEK = 168 * HOUR
TOLD_AT = NOW - WEEK - HOUR
CONFIG = "violation-logs-path: logs\n"


def history(weeks_of):
    """Three weeks of utilisation for each owner: earlier, before the notices, and after."""
    rows = [
        (owner, TOLD_AT + (week - 2) * WEEK + HOUR, util)
        for owner, weeks in weeks_of.items()
        for week, util in enumerate(weeks)
    ]
    return sacct(
        *(job(n, user=who, start=at, utils=[util]) for n, (who, at, util) in enumerate(rows, 1))
    )


def log(tmp_path, owners, at=TOLD_AT):
    folder = tmp_path / "logs/low_gpu_efficiency"
    folder.mkdir(parents=True)
    for owner in owners:
        sent = time.strftime("%m/%d/%Y %H:%M:%S", time.gmtime(at))
        text = f"User,Cluster,Alert-Partitions,Email-Sent\n{owner},della,gpu,{sent}\n"
        (folder / f"{owner}.csv").write_text(text)


def impact(ask, tmp_path, gain, told=6, at=TOLD_AT, **more):
    bad = {f"b{n}": (40 + n, 10, 40 + n + gain + n % 2 * 4) for n in range(told)}
    good = {f"g{n}": (60, 70, 60 + n % 2 * 4) for n in range(6)}
    log(tmp_path, bad, at)
    return ask("impact", saved=[history(bad | good)], config=CONFIG, **more)


@pytest.mark.parametrize(("gain", "verdict"), [(0, "no effect"), (20, "fell by 20 points")])
def test_only_what_goes_beyond_the_rebound_counts(ask, tmp_path, gain, verdict):
    outcome = impact(ask, tmp_path, gain)
    (row,) = outcome.rows("rules")
    assert (row["rule"], row["counted"], row["others"]) == ("low-gpu-efficiency", 6, 6)
    assert (row["before_pct"], row["after_pct"]) == pytest.approx((90, 55.5 - gain))
    assert (row["others_before_pct"], row["others_after_pct"]) == pytest.approx((30, 38))
    assert row["effect_low_pct"] < row["effect_pct"] == pytest.approx(-gain)
    assert verdict in row["verdict"]
    first = outcome.rows("owners")[0]
    assert (first["owner"], first["baseline_pct"], first["after_pct"]) == ("b0", 60, 60 - gain)


def test_too_little_data_is_said(ask, tmp_path):
    (row,) = impact(ask, tmp_path, 20, told=4).rows("rules")
    assert (row["verdict"], row["effect_pct"], row["counted"]) == ("too little data", None, 4)


def test_a_fresh_notice_is_too_soon_to_judge(ask, tmp_path):
    outcome = impact(ask, tmp_path, 20, at=NOW - 48 * HOUR)
    assert {row["detail"] for row in outcome.rows("owners")} == {"too soon to tell"}
    assert outcome.rows("rules")[0]["verdict"] == "too little data"


def test_no_notices_and_unknown_rules_get_a_message(ask):
    assert "No notice" in ask("impact", config=CONFIG, output="table").stdout
    assert "Did you mean" in ask("impact", "low-gpu-eficiency").stderr
