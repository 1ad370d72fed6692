"""The demo serves before its facts are stored, and must say the same then as afterwards."""

from gputally.cli.demo_site import add_facts, build_site
from gputally.collect.collector import Collector
from gputally.demo.fleet import simulate
from tests.demo.conftest import NOW
from tests.golden.test_reports import differences


def test_the_losses_and_hours_are_the_same_before_and_after(ask, tmp_path, monkeypatch):
    whole = Collector.run_once
    monkeypatch.setattr(
        Collector, "run_once", lambda self, sources, since: whole(self, sources, since=NOW - 43_200)
    )
    config = build_site(simulate(NOW), tmp_path / "demo.db", with_facts=False)
    before = ask("ledger", "--since", "12h", "--config", config)
    size = (tmp_path / "demo.db").stat().st_size
    add_facts(tmp_path / "demo.db", NOW)
    after = ask("ledger", "--since", "12h", "--config", config)
    assert before.total("ledger")["lost_hours"] > 0
    assert before.total("ledger")["hung_hours"] > 0
    assert (tmp_path / "demo.db").stat().st_size > size
    assert list(differences(before.json["tables"], after.json["tables"], "")) == []
