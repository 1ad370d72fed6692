import pytest

from tests.labs.web import saved_site
from tests.slurm_text import NOW, row, sacct


def test_the_overview_has_the_hours_the_money_the_waste_and_the_sick_card(ask, tmp_path):
    sources = [word for path in saved_site(tmp_path) for word in ("--from", path)]
    outcome = ask("overview", *sources)
    assert [outcome.total("groups")[name] for name in ("gpus", "requested")] == [16, 5]
    assert [(each["node"], each["index"]) for each in outcome.rows("sick")] == [("n1", 2)]
    assert outcome.rows("health")[0]["critical"] == 1
    # Three jobs of 30 hours, each 10% busy.
    assert sum(each["unused_hours"] for each in outcome.rows("series")) == pytest.approx(
        81, abs=0.1
    )
    assert {"annika", "boris", "carmen"} <= {each["owner"] for each in outcome.rows("waste")}


def test_accounting_alone_gives_the_hours(ask):
    outcome = ask("overview", "--until", str(NOW), saved=[sacct(row(1))])
    assert (outcome.status, outcome.total("ledger")["used_hours"]) == (0, pytest.approx(3))
