"""A recording of a real Slurm and a real Prometheus replays to the reports that they gave live."""

import random
import time

from tests.labs.prometheus import card, series
from tests.properties.support import rounded

REPORTS = ["free", "ledger --by workload", "ledger --by model", "workloads", "nodes", "health"]
STEP = 2


def cells(reports):
    """Flat, so that a failure names each figure that differs."""
    return {
        (words, name, place, column): rounded(value)
        for words, found in reports.items()
        for name, table in found.items()
        for place, row in enumerate([*table["rows"], table.get("total") or {}])
        for column, value in row.items()
    }


def test_a_recording_replays_to_the_same_reports(busy_slurm, prometheus, tables, monkeypatch):
    chance, until = random.Random(1), int(time.time()) - 1
    samples = range(600 // STEP)

    def sampled(name, labels, low, high):
        values = [chance.randint(low, high) if chance.random() > 0.1 else None for _ in samples]
        return series(f"DCGM_FI_DEV_{name}", labels, until - 600, values, STEP)

    prometheus.load(
        sampled(name, card(node, index), *bounds)
        for node, count in (("a01", 4), ("a02", 4), ("h01", 8))
        for index in range(count)
        for name, *bounds in (("GPU_UTIL", 0, 100), ("FB_USED", 0, 9000), ("GPU_TEMP", 60, 99))
    )
    window = ["--since", str(until - 600), "--until", str(until)]
    sources = [*window, "--prometheus", prometheus.url]
    with monkeypatch.context() as live:
        live.setattr(time, "time", lambda: until + 1.0)  # Or running jobs' figures would move.
        for name, value in busy_slurm.env.items():
            live.setenv(name, value)
        tables("record", "all.json.gz", *sources)
        expected = {words: tables(*words.split(), *sources) for words in REPORTS}
    assert expected["ledger --by model"]["ledger"]["total"]["used_hours"] > 0
    assert expected["health"]["findings"]["rows"]
    saved = [*window, "--from", "all.json.gz"]
    replayed = {words: tables(*words.split(), *saved) for words in REPORTS}
    assert cells(replayed) == cells(expected)
