"""Work that is left alone for a stated reason, until a stated day."""

from collections.abc import Collection, Iterable
from datetime import date, datetime, time, timedelta

from msgspec import Struct


class Exemption(Struct, frozen=True, kw_only=True):
    """It covers a run that matches all that it names."""

    reason: str
    until: str  # A day, which is included, or a time.
    owner: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    id: tuple[str, ...] = ()  # Of a job, an array, a pod or a workload.
    cluster: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()  # Entries or rules.

    def __post_init__(self) -> None:
        if not (self.owner or self.group or self.id):
            raise ValueError("an exemption must name an owner, a group or an id. Add one")
        if not self.reason.strip():
            raise ValueError("an exemption needs a reason. Add one")
        try:
            self.ends_at  # noqa: B018
        except (ValueError, OverflowError):
            raise ValueError(
                f"until: {self.until!r} is not a day; write one like 2027-03-31"
            ) from None

    @property
    def ends_at(self) -> float:
        try:
            end = datetime.combine(date.fromisoformat(self.until) + timedelta(1), time())
        except ValueError:
            end = datetime.fromisoformat(self.until)
        return end.timestamp()

    @property
    def text(self) -> str:
        return f"exempt until {self.until}: {self.reason}"


def in_force(
    exemptions: Iterable[Exemption], rule_names: Collection[str], now: float
) -> list[Exemption]:
    return [
        each
        for each in exemptions
        if now < each.ends_at and (not each.rules or set(rule_names) & set(each.rules))
    ]
