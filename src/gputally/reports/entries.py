"""The config's rule entries, typed."""

from collections.abc import Sequence

from msgspec import Struct

from gputally.config.decode import canonical, decode, nearest
from gputally.config.load import Entry
from gputally.model.errors import UsageError
from gputally.reports.site import Site
from gputally.rules import RULE_NAMES
from gputally.rules.rule import Rule, rule_type

_FIRST_ENTRY = "gpu-model-too-powerful:\n  gpu_util_threshold: 20\n  gpu_mem_usage_max: 10"


class Policy(Struct, frozen=True):
    """An entry with its settings read."""

    name: str
    kind: str  # The rule's own name.
    rule: Rule

    @property
    def title(self) -> str:
        return self.rule.report_title or self.rule.TITLE


def policy_of(entry: Entry) -> Policy:
    return Policy(entry.name, entry.rule, decode(entry.values, rule_type(entry.rule), entry.place))


def chosen_policies(site: Site, names: Sequence[str]) -> list[Policy]:
    """The enabled entries with those names or of those rules. Each one left out gets a note."""
    config = site.config
    entries = [entry for entry in config.entries if not names or _named(entry, names)]
    for name in names:
        if canonical(name) not in RULE_NAMES and not any(_named(e, [name]) for e in entries):
            hint = nearest(name, [*RULE_NAMES, *(entry.name for entry in config.entries)])
            raise UsageError(f"There is no rule or entry {name!r}. {hint}")
    unbuilt = [entry.name for entry in entries if entry.rule not in RULE_NAMES]
    notes = [f"Not run, as gputally has no such rule: {', '.join(unbuilt)}."] if unbuilt else []
    policies = [policy_of(entry) for entry in entries if entry.rule in RULE_NAMES]
    if not policies:
        place = config.path or "a file named with --config"
        raise UsageError(
            "\n".join([*notes, f"No rule to run is configured. Add an entry to {place}, such as:"])
            + f"\n\n{_FIRST_ENTRY}\n"
        )
    notes += [f"{each.name} is not enabled." for each in policies if not each.rule.enabled]
    for note in notes:
        site.remarks.note(note)
    return [each for each in policies if each.rule.enabled]


def _named(entry: Entry, names: Sequence[str]) -> bool:
    return any(canonical(name) in (canonical(entry.name), entry.rule) for name in names)
