from pathlib import Path

import msgspec
import pytest

from gputally.compat.shield_names import ALERTS, REPORTS
from gputally.rules import BRIEF_RULES, CARD_RULES, CPU_RULES, RULE_NAMES
from gputally.rules.engine import run_conditions
from gputally.rules.overviews import OVERVIEWS
from gputally.rules.reference import reference
from gputally.rules.rule import Judged, rule_type


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs/reference/rules.md"
    assert page.read_text() == reference(), f"python -m gputally.rules.reference > {page}"


def test_every_name_of_job_defense_shield_is_offered():
    assert (set(ALERTS) - set(RULE_NAMES), set(REPORTS)) == (set(), set(OVERVIEWS))


def test_the_rules_about_cards_are_listed():
    assert {name for name in RULE_NAMES if rule_type(name).JUDGES != Judged.RUNS} == CARD_RULES


def columns_read(name):
    kind = rule_type(name)
    fields = msgspec.structs.fields(kind)
    rule = kind(**{each.name: 1 for each in fields if each.required or "_thres" in each.name})
    read = {column for each in run_conditions(rule) for column in each.columns}
    return read | {column for each in rule.values().values() for column in each.meta.root_names()}


@pytest.mark.parametrize("name", sorted(BRIEF_RULES))
def test_a_brief_history_has_all_that_its_rules_read(name):
    unread = {"name", "group", "limit_seconds", "submitted_at", "eligible_at"}
    assert columns_read(name).isdisjoint(unread)


@pytest.mark.parametrize("name", sorted(CPU_RULES))
def test_a_rule_about_cpus_does_not_count_gpus(name):
    assert "gpus" not in columns_read(name)
