"""The Backtest page has a field for each of a rule's settings. Together they make its `set`."""

from typing import TYPE_CHECKING

from gputally.config.decode import canonical, fields_by_key
from gputally.config.load import Config
from gputally.model.errors import UsageError
from gputally.web.questions import Pairs, may_be_tried

if TYPE_CHECKING:
    from gputally.rules.reference import Setting

_TRY = "try."  # Begins the name of a setting's field.
_OFFERED = "for"  # The rule whose settings are offered, before any is run.


def tunable(config: Config, name: str) -> list["Setting"]:
    """The rule's own numbers and flags, with the config's values for their defaults."""
    from gputally.reports.backtest.report import entries_named
    from gputally.rules.reference import own_settings
    from gputally.rules.rule import rule_type

    try:
        entry, *_ = entries_named(config, name)
    except UsageError:
        return []
    kind = rule_type(entry.rule)
    fields = fields_by_key(kind)
    configured = {
        fields[canonical(key)].name: value.content
        for key, value in entry.values.items()
        if canonical(key) in fields and isinstance(value.content, str)
    }
    return [
        each._replace(default=configured.get(each.name, each.default))
        for each in own_settings(kind)
        if each.is_number_or_flag and may_be_tried(f"{each.name}=1")
        if not each.meaning.startswith(("No effect", "Only for the mail", "Old key"))
    ]


def with_trials(pairs: Pairs) -> list[tuple[str, str]]:
    return [
        ("set", f"{key.removeprefix(_TRY)}={value.replace(' ', '')}")
        if key.startswith(_TRY)
        else (key, value)
        for key, value in pairs
        if key != _OFFERED
    ]
