"""What sets the number of a server's replicas, and a change to that."""

from typing import Protocol, runtime_checkable

from msgspec import Struct


class Autoscaler(Struct, frozen=True, kw_only=True):
    workload: str  # As Run.workload.
    kind: str  # Of the object that has its settings, which may be the workload itself.
    name: str
    least: int | None = None  # None where that is not known.
    most: int | None = None
    reaches_zero: bool = False


@runtime_checkable
class KnowsAutoscalers(Protocol):
    def autoscalers(self, cluster: str | None) -> list[Autoscaler] | None:
        """None where they could not be read."""


class Schedule(Struct, frozen=True):
    """Each day from one hour to another, in UTC, fewer replicas do."""

    from_hour: int
    until_hour: int
    replicas: int


class Scaling(Struct, frozen=True, kw_only=True):
    """A count of replicas, with a schedule perhaps, or else new bounds for an autoscaler."""

    workload: str
    replicas: int | None = None
    schedule: Schedule | None = None
    autoscaler: Autoscaler | None = None
    least: int | None = None
    most: int | None = None
