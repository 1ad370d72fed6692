"""Work that the hardware ended, and what is known of where."""

from enum import StrEnum

from msgspec import Struct

from gputally.model.ledger import Loss
from gputally.model.runs import Ending, Run

Place = tuple[str | None, str]  # A cluster, and a node of it.


class Cause(StrEnum):
    CARD_FAULT = "card fault"
    NODE_DOWN = "node down"
    NODE_DRAINED = "node drained"


class Outage(Struct, gc=False):
    """A time in which a node took no work."""

    start: float
    end: float
    down_at: float | None  # When it stopped answering. After `start`, it had been drained first.
    planned: bool = False  # Many nodes were closed at once.


class Attempt(Struct, eq=False, gc=False):
    """Runs that stand or fall together: one attempt of a job's parts, or a training run's pods."""

    runs: list[Run]
    places: frozenset[Place]
    start: float  # In the window, as is the end.
    end: float
    gpus: float
    ending: Ending | None  # None where it did not end in the window.
    interrupted: bool = False

    @property
    def owner(self) -> str | None:
        return self.runs[0].owner


class Failure(Struct, eq=False):
    """One event, however many jobs it ended."""

    at: float
    cause: Cause
    places: frozenset[Place]  # One of them is at fault.
    attempts: list[Attempt]
    losses: list[Loss]  # The ledger's, where a card had a critical finding.
    widespread: bool = False  # Several others came at the same moment, so no node is to blame.
