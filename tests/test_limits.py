"""Past each limit on input comes a quick refusal, and the manual states the code's figures."""

import gzip
import io
import json
import re
import tracemalloc
from base64 import b64encode
from importlib import import_module
from pathlib import Path

import pytest

from gputally.model.encoding import file_text
from gputally.model.limits import MAX_FILE_BYTES
from tests.capped import run_capped
from tests.saved_samples import KUBE_YAML
from tests.slurm_text import node, row, sacct

MIB = 2**20
PAGE = Path(__file__).parents[1] / "docs/reference/limits.md"
_FACTORS = {"KiB": 2**10, "MiB": MIB, "GiB": 2**30}

BOMB = gzip.compress(b" " * MIB) * 5000  # Members may follow one another: 5 GB from 5 MB.
SUMMARY_BOMB = "JS1:" + b64encode(gzip.compress(b" " * (40 * MIB))).decode()
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
DEEP = "[" * 100_000 + "]" * 100_000
FREE, JOB = "free --from", "job 1 --from"


def beside_a_good_job(**columns):
    return sacct(row(2, columns=columns), row(1))


# What is typed, the file's content, the exit status, and what is said.
CASES = {
    "gzip": (FREE, BOMB[: len(BOMB) // 10], 1, "times its size"),
    "endless": ("free --from /dev/zero --from", node(), 3, "binary"),
    "config size": ("free --config", BOMB, 2, "more than 16 MiB"),
    "summary": (JOB, sacct(row(1, columns={"AdminComment": SUMMARY_BOMB})), 3, "JS1 summary"),
    "hosts": (JOB, beside_a_good_job(NodeList="n[1-9999]r[1-9999]"), 3, "200,000 hosts"),
    "host name": (JOB, beside_a_good_job(NodeList="n" * 99_999 + "[1-99999]"), 3, "255 char"),
    "indexes": (FREE, node() + node("x", used="gpu:1(IDX:0-999999)"), 3, "4,096 indexes"),
    "gpus": (FREE, node() + node("x", "gpu:1P,shard:1P", "gpu:0"), 3, "4,096 GPUs"),
    "job's gpus": (
        JOB,
        beside_a_good_job(AllocTRES="gres/gpu=1000000000"),
        3,
        "1,000,000,000 GPUs",
    ),
    "gpus on one node": (JOB, beside_a_good_job(AllocTRES="gres/gpu:a100=5000"), 3, "is 4,096"),
    "gpus on no node": (
        JOB,
        beside_a_good_job(AllocTRES="node=1G,gres/gpu=2G", NodeList="", State="PENDING"),
        3,
        "is 1,000,000",
    ),
    "array": (JOB, beside_a_good_job(JobID="2_[0-999999999999]"), 3, "array"),
    "line": (JOB, beside_a_good_job(JobName="|" * 5_000_000), 3, "4,000,000 characters"),
    "lines": (JOB, sacct(row(1), *["more of its name"] * 20_000), 3, "line 202 is left out"),
    "blanks": (FREE, node(more="Reason=a" + " " * 300_000 + "b"), 0, ""),
    "config aliases": ("free --config", ALIASES, 2, "200,000 values"),
    "config depth": ("free --config", f"a: {DEEP}", 2, "30 levels"),
    "kubectl aliases": (FREE, KUBE_YAML + ALIASES, 1, "aliases"),
    "kubectl depth": (FREE, f'{{"apiVersion": "v1", "items": {DEEP}}}', 1, " nest"),
    "slurm depth": (FREE, f'{{"nodes": {DEEP}}}', 3, "nests too deep"),
    "recording depth": (FREE, f'{{"gputally_recording": 1, "x": {DEEP}}}', 1, "damaged"),
    "window": (
        "ledger --since 1970-01-02 --from",
        json.dumps(
            {
                "gputally_recording": 1,
                "taken_at": 2.5e11,
                "replies": [{"source": "slurm", "kind": "nodes", "text": node()}],
            }
        ),
        2,
        "36,500 days",
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (_, content, _, _) in CASES.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    calls = [[*case[0].split(), name, "-o", "json"] for name, case in CASES.items()]
    return dict(zip(CASES, run_capped(calls, folder), strict=True))


def test_each_is_refused_in_little_memory_and_time(outcomes):
    for name, (command, _, status, said) in CASES.items():
        outcome = outcomes[name]
        assert (outcome.status, said in outcome.stderr) == (status, True), (name, outcome.stderr)
        assert len(outcome.stderr) < 20_000, name
        if status == 3 and command == JOB:
            assert outcome.rows("job")[0]["gpu_hours"] == 30, name
        elif status == 3 and name != "slurm depth":
            assert outcome.total("nodes")["free"] == 4, name


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "large").open("w+b") as file:
        file.write(node().encode() * 10)
        file.truncate(4 * 2**30 + 1)  # A hole, which takes no room.
        file.seek(0)
        with pytest.raises(OSError, match="larger than 4,096 MiB"):
            file_text(file, MAX_FILE_BYTES)
        assert file.tell() == 0


def test_gzip_past_the_limit_is_not_kept_in_memory(monkeypatch):
    monkeypatch.setattr("gputally.model.encoding._BYTES_KEPT_UNCOUNTED", MIB)
    assert len(file_text(io.BytesIO(gzip.compress(b"a " * MIB)), 40 * MIB)) == 2 * MIB
    tracemalloc.start()
    with pytest.raises(OSError, match="unpacks to more than 40 MiB"):
        file_text(io.BytesIO(BOMB[: len(BOMB) // 100]), 40 * MIB)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * MIB


def test_the_page_states_the_figures_of_the_code():
    rows = re.findall(
        r"^\|[^|]+\| ([\d,]+) ?(\w*)[^|]*\|[^|]+\| `([\w.]+)` \|$", PAGE.read_text(), re.M
    )
    assert len(rows) == len(re.findall(r"[A-Z]` \|$", PAGE.read_text(), re.M)) > 20
    for figure, unit, place in rows:
        module, _, name = place.rpartition(".")
        stated = int(figure.replace(",", "")) * _FACTORS.get(unit, 1)
        assert getattr(import_module(f"gputally.{module}"), name) == stated, place
