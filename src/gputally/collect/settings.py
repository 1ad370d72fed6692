"""The `collect:` section of the config."""

from msgspec import Struct

from gputally.model.calendar import Calendar
from gputally.model.units import Days, Seconds

ACCOUNTING_LAG_SECONDS = 300  # How much later than the queue accounting may know of a run.


class CollectSettings(Struct, frozen=True, kw_only=True, rename="kebab"):
    interval: Seconds | None = None  # Between passes: 300, or 60 where exporters are scraped.
    lease: Seconds = 60  # How long a standby waits for a collector that has gone silent.
    late_samples: Seconds = 60  # Every pass reads this much again.
    look_back: Days = 2  # How late a summary or a sample may come and still be taken in.
    keep_five_minutes: Days = 14
    keep_hours: Days = 90
    time_zone: str | None = None  # Where the store's days end. It is fixed when the store is made.

    def __post_init__(self) -> None:
        if self.keep_hours < self.keep_five_minutes:
            raise ValueError("keep-hours is shorter than keep-five-minutes. Lengthen it")
        Calendar(self.time_zone)
