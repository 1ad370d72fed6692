"""Gives and ends exemptions. Each change is in the audit log before it is made."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from msgspec.structs import asdict

from gputally.config.decode import nearest
from gputally.dataset.base import Dataset
from gputally.dataset.open import open_dataset
from gputally.model.errors import GputallyError, SourceError, UsageError
from gputally.model.exemptions import Exemption, Granted
from gputally.reports.alerts.exemptions import exemption_file, unknown_names
from gputally.reports.audit import journal_of
from gputally.reports.exemptions import names_in_use
from gputally.rules import RULE_NAMES
from gputally.sources.journal import Journal, actor

_LOCK = "exemptions"


def doubts_about(data: Dataset, exemption: Exemption) -> Iterator[str]:
    """Why it might cover nothing."""
    rules = [*RULE_NAMES, *(entry.name for entry in data.config.entries)]
    for name in (name for name in exemption.rules if name not in rules):
        yield f"There is no rule or entry {name!r}. {nearest(name, rules)}"
    known = {"owner": set[str](), "group": set(), "cluster": set()}
    # An owner with an account here needs no look at the scheduler.
    if any(unknown_names([exemption], known)):
        for key, name, hint in unknown_names([exemption], known | names_in_use(data)):
            yield f"No {key} {name!r} is known here. {hint}".strip()
    for run_id in exemption.id:
        try:
            data.find(run_id)
        except SourceError:
            yield f"No job or workload {run_id!r} is known here."


def known_to_store(data: Dataset, exemption: Exemption) -> bool:
    """The config's store may hold clusters that cannot be asked from this machine."""
    if not data.settings.store:
        return False
    try:
        with closing(open_dataset(data.config)) as stored:
            return not any(doubts_about(stored, exemption))
    except GputallyError:
        return False


def grant(data: Dataset, exemption: Exemption) -> Granted:
    granted = Granted(
        **asdict(exemption), number=os.urandom(3).hex(), given_at=time.time(), by=actor()
    )
    journal, file = journal_of(data), exemption_file(data.settings)
    with journal.turn(_LOCK, wait=True):
        _change(data, journal, "exempt", granted, [*file.read(), granted])
    return granted


def end(data: Dataset, name: str) -> list[Granted]:
    """`name` is an exemption's number, or the owner, group or id that it is for."""
    journal, file = journal_of(data), exemption_file(data.settings)
    with journal.turn(_LOCK, wait=True):
        kept = file.read()
        ended = [each for each in kept if name == each.number or (name,) == each.names]
        if not ended:
            raise UsageError(
                f"{file.path} has no exemption with the number {name!r}, or for it alone. "
                "`gputally exempt list` shows them; the config's are ended there."
            )
        for each in ended:
            kept.remove(each)
            _change(data, journal, "end-exemption", each, kept)
    return ended


def _change(
    data: Dataset, journal: Journal, action: str, changed: Granted, all_now: Sequence[Granted]
) -> None:
    with journal.doing(
        rule=",".join(changed.rules) or "exemptions",
        kind="exemptions",
        action=action,
        owner=changed.owner[0] if len(changed.owner) == 1 else None,
        detail=f"{changed.text} ({changed.scope}; number {changed.number})",
    ):
        exemption_file(data.settings).write(all_now)
