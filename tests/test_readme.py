"""The README's commands, as they stand there, on a real Slurm and a real Prometheus.

tests/test_package.py runs its `pipx install`, and CI itself is its `make test`.
"""

import re
import time

import pytest

from tests.labs.prometheus import Prometheus, card, series
from tests.manual import README, commands_in, parse, prose

JOB = "9"  # In workload.sh, it has two cards of h01.
# These do not end, or need a config of the reader's own. Other tests run them.
ONLY_PARSED = ("serve", "demo", "shield", "alerts --enforce")


def lines():
    """Of its blocks, and of the second column of its table of questions."""
    yield from (" ".join(words[1:]) for words in commands_in(README) if words[0] == "gputally")
    for cell in re.findall(r"^\| [^|]*\? \| ([^|]*)", prose(README), re.MULTILINE):
        yield from re.findall(r"`([^`]*)`", cell)


@pytest.fixture(scope="module")
def environment(busy_slurm):
    cards = {"a01": 4, "a02": 4, "h01": 8, "mig01": 2, "shard01": 2, "plain01": 2}
    readings = {"GPU_UTIL": 60, "FB_USED": 9000, "FB_FREE": 72000}
    with Prometheus() as server:
        server.load(
            series(
                f"DCGM_FI_DEV_{name}",
                card(node, index, hpc_job=JOB if node == "h01" and index in (2, 3) else ""),
                int(time.time()) - 600,
                [value] * 120,
                step=5,
            )
            for node, count in cards.items()
            for index in range(count)
            for name, value in readings.items()
        )
        yield busy_slurm.env | {"GPUTALLY_PROMETHEUS": server.url}


def test_they_are_found():
    assert {"free", "job 1234", "ledger", "config check"} <= set(lines())


@pytest.mark.parametrize("line", dict.fromkeys(lines()))
def test_it_runs(line, environment, gputally, ask, monkeypatch):
    words = re.sub(r"\b(ID|1234)\b", JOB, line).replace("COMMAND", "true").split()
    parse(words)
    if line.startswith(ONLY_PARSED):
        return
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # `run` takes over its process's signals.
    done = gputally(*words, env=environment) if words[0] == "run" else ask(*words, output=None)
    assert (done.status, bool(done.stdout or done.stderr)) == (0, True), done.stdout + done.stderr
