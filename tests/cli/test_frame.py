import signal
import subprocess
import sys

import pytest

from tests.slurm_text import node, row, sacct


@pytest.mark.parametrize(
    "arguments",
    [
        ["fre"],
        ["free", "-o", "xml"],
        ["free", "--since", "soon"],
        ["free", "--fit", "gpus=0"],
        ["free", "--sort", "x"],
        ["free", "--table", "x"],
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_2(ask, arguments):
    outcome = ask(*arguments, saved=[node()], output=None)
    assert (outcome.status, outcome.stdout) == (2, "")


def test_free_loads_nothing_heavy(gputally):
    outcome = gputally("free", "--from", "-", stdin=node(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in outcome.stderr.split("\n")}
    assert ("msgspec" in loaded, "4 of 4 GPUs free" in outcome.stdout) == (True, True)
    assert loaded & {"polars", "httpx", "rich", "sqlalchemy", "yaml"} == set()
    assert loaded & {"prometheus_client", "tenacity", "zoneinfo"} == set()
    assert loaded & {"gputally.model.readings", "subprocess", "json", "copy"} == set()


def test_watch_reads_again_until_interrupted(tmp_path):
    file = tmp_path / "nodes"
    file.write_text(node())
    options = ["--watch", "--interval", "1", "--from", file, "-o", "json"]
    with subprocess.Popen(
        [sys.executable, "-m", "gputally", "free", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={"HOME": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as watcher:
        assert b'"free":4' in watcher.stdout.readline()
        file.write_text(node(used="gpu:a100:3"))
        assert any(b'"free":1' in watcher.stdout.readline() for _ in range(5))
        watcher.send_signal(signal.SIGINT)
        assert (watcher.wait(), watcher.stderr.read().strip()) == (130, b"")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("help", 0, "If you run jobs:"),
        ("help ledger", 0, "Where every GPU-hour went"),
        ("--since 1d ledger", 2, "Options follow the command"),
        ("free --context lab --scheduler none", 1, "needs a scheduler"),
        ("free --json", 2, "Write -o json."),
        ("config check absent.yaml", 2, "absent.yaml"),
    ],
)
def test_a_newcomers_guess_works_or_is_put_right(ask, arguments, status, words):
    outcome = ask(*arguments.split(), output=None)
    assert (outcome.status, words in outcome.stdout + outcome.stderr) == (status, True)


def test_the_ledger_is_grouped_in_a_schedulers_words_too(ask):
    saved = [sacct(row(1))]
    keys = [ask("ledger", "--by", by, saved=saved).rows("ledger") for by in ("User", "partition")]
    assert [rows[0]["key"] for rows in keys] == ["ann", "gpu"]


@pytest.mark.parametrize(("utils", "told"), [((80, 0), True), ((0, 0), False), ((80, None), False)])
def test_job_names_a_gpu_that_idled_beside_a_busy_one(ask, utils, told):
    notes = ask("job", "1", saved=[sacct(row(1, utils=utils))]).json["notes"]
    assert any("1 of this job's 2 GPUs did nothing" in each for each in notes) is told


def test_a_preview_without_a_mail_says_so(ask):
    notes = ask("alerts", "--preview", saved=[sacct(row(1, utils=(90,)))]).json["notes"]
    assert any("nothing to preview" in each for each in notes)
