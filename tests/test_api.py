import inspect

import msgspec
import polars as pl
import pytest

import gputally
from gputally.reports.registry import REQUESTS, request_type
from tests.slurm_text import PAGE_ENTRY, node, row, sacct, shown_job


@pytest.fixture
def files(ask, tmp_path):
    job = shown_job(5, "gres/gpu=1", [("n1", "gpu:a100:1(IDX:0)")])
    (tmp_path / "now").write_text(node(used="gpu:a100:1", Partitions="gpu") + job)
    (tmp_path / "past").write_text(
        sacct(row(1, utils=[10, 20]), row(2, "bob", without=["gpu_utilization"]))
    )
    (tmp_path / "site.yaml").write_text(PAGE_ENTRY)
    return {"saved": [tmp_path / "now", tmp_path / "past"], "config": tmp_path / "site.yaml"}


def test_tables_are_typed_frames(files):
    result = gputally.free(partition="gpu", **files)
    assert result["nodes"].select("node", "free").rows() == [("n1", 3)]
    assert result["nodes"]["holders"].to_list() == [[{"id": "5", "owner": "ann", "gpus": 1}]]
    assert (result.totals["nodes"]["total"], result.problems) == (4, [])
    assert "3 of 4 GPUs free" in repr(result)
    job = gputally.job(2, **files)["job"]
    assert (job["util_pct"].to_list(), job["util_pct"].dtype) == ([None], pl.Float64)
    assert job["started_at"].dtype == pl.Datetime("us", "UTC")


def test_each_function_reaches_its_command(files):
    assert gputally.alerts(**files)["findings"]["id"].to_list() == ["1"]
    assert gputally.why(1, **files)["conditions"]["holds"].all()
    hours = gputally.ledger(by="owner", **files)["ledger"]
    assert hours.filter(key="bob")["unmeasured_hours"].to_list() == [30]
    assert gputally.workloads(owner="ann", **files)["workloads"].height >= 1
    assert gputally.nodes(node="n1", **files)["nodes"]["requested"].to_list() == [1]
    assert "slurm" in repr(gputally.doctor(**files)).lower()
    assert gputally.rightsize(model="a100", util=50, mem_gib=4)["options"].height > 3


@pytest.mark.parametrize("command", REQUESTS)
def test_a_function_takes_every_option_of_its_command_and_hands_it_on(command, monkeypatch):
    function = getattr(gputally, command.replace("-", "_").replace(" ", "_"))
    handed = {}
    monkeypatch.setattr("gputally.api._ask", lambda name, _, /, **own: handed.update({name: own}))
    keywords = inspect.signature(function).parameters.keys() - {"sources"}
    function(**{name: name for name in keywords})
    other_words = {"rules": "rule", "partition": "pool"}
    assert set(handed[command]) == {
        each.name for each in msgspec.structs.fields(request_type(command))
    }
    assert all(key in (given, other_words.get(given)) for key, given in handed[command].items())


def test_mistakes_are_exceptions(files):
    with pytest.raises(gputally.UsageError, match="--by"):
        gputally.ledger(by="colour", **files)
    with pytest.raises(gputally.SourceError, match="404"):
        gputally.job(404, **files)
    with pytest.raises(TypeError, match="send"):
        gputally.alerts(send=True, **files)
