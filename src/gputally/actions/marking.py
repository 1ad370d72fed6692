"""Acknowledges a card's faults, or marks it repaired. The audit log has each mark first."""

import re
import time
from contextlib import closing

from msgspec.structs import replace

from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.dataset.marks import mark_file
from gputally.dataset.open import open_dataset
from gputally.model.errors import SourceError, UsageError
from gputally.model.health import Mark, MarkState
from gputally.model.node_names import node_and_index
from gputally.model.readings import DeviceKind
from gputally.reports.audit import journal_of
from gputally.reports.health.report import episodes_of
from gputally.sources.journal import actor

LONGEST_NOTE = 500


def mark(config: Config, name: str, state: MarkState, note: str, by: str | None = None) -> str:
    """`name` is NODE/INDEX, a card's UUID or a node. Returns what was done, in words."""
    note = " ".join(note.split())
    if len(note) > LONGEST_NOTE or not note.isprintable():
        raise UsageError(f"A note is printable text of up to {LONGEST_NOTE} characters.")
    with closing(open_dataset(config)) as data:
        new = _mark_on(data, name, state, note, by or actor())
        journal, file = journal_of(data), mark_file(data.settings)
    said = f"{new.name} is marked {state}: {', '.join(new.faults) or 'no fault in the window'}."
    if state is MarkState.OPEN:
        said = f"{new.name} has no mark any more."
    detail = f"{said} Note: {note}" if note else said
    with journal.turn("marks", wait=True):
        marks = file.read()
        own = [each for each in marks if each.is_on_same(new)]
        if state is MarkState.OPEN and not own:
            raise UsageError(
                f"{new.name} has no mark. One on a whole node is taken back by the node's name."
            )
        # A repair outlasts a later acknowledgement: the faults before it stay closed.
        outdated = [
            each for each in own if state is not MarkState.ACKNOWLEDGED or each.state is state
        ]
        kept = [each for each in marks if each not in outdated]
        with journal.doing(
            rule="health", kind="marks", action=str(state), detail=detail, by=new.by
        ):
            file.write(kept if state is MarkState.OPEN else [*kept, new])
    return said


def _mark_on(data: Dataset, name: str, state: MarkState, note: str, by: str) -> Mark:
    if not re.fullmatch(r"[\w./:-]+", name):
        raise UsageError(f"{name!r} is neither NODE/INDEX, such as a01/3, nor a UUID or a node.")
    place = node_and_index(name)
    node, index = place or (name, None)
    outcome = episodes_of(data, [node]).outcome
    cards = [each for each in outcome.devices if each.hardware is DeviceKind.GPU]
    found = [each for each in cards if index in (None, each.index)]
    whole_node = bool(found) and not place
    if not (found or place):
        outcome = episodes_of(data).outcome
        found = [each for each in outcome.devices if each.uuid == name]
    if problems := data.remarks.problems:
        raise SourceError(f"{problems[0].message} Nothing was marked.")
    if not found:
        raise UsageError(f"There are no readings of {name!r}. `gputally gpus` lists the cards.")
    if len({each.cluster for each in found}) > 1 and (place or whole_node):
        raise UsageError(f"Several clusters have {name}. Add --cluster, or give the card's UUID.")
    new = Mark(
        state=state,
        at=time.time(),
        by=by,
        note=note,
        cluster=found[-1].cluster,
        node=found[-1].node,
        index=None if whole_node else found[-1].index,
        uuids=tuple(sorted({each.uuid for each in found if each.uuid})),
        whole_node=whole_node,
    )
    faults = {each.label for each in outcome.findings if new.covers(each.device)}
    if state is MarkState.ACKNOWLEDGED and not faults:
        raise UsageError(
            f"{new.name} has no open fault to acknowledge. For an older one, add --since."
        )
    if state is MarkState.REPAIRED:
        faults |= {each.label for each in outcome.repaired if new.covers(each.device)}
    return replace(new, faults=tuple(sorted(faults)))
