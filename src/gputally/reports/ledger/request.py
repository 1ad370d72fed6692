import time
from typing import Annotated

from msgspec.structs import replace

from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.model.calendar import Calendar, Period
from gputally.model.errors import UsageError
from gputally.model.periods import named_period
from gputally.model.progress import Progress, silent
from gputally.model.report import Report
from gputally.model.window import Window
from gputally.reports.ledger import GROUPINGS, LABEL
from gputally.reports.request import SCHEDULERS_WORDS, Names, Option, Owners, Request, names_in


class LedgerRequest(Request, frozen=True):
    """Where every GPU-hour went, and what it cost.

    \b
    capacity        = unavailable + free + stranded + held
    held + borrowed = used + unused + unmeasured

    \b
    gputally ledger --by group --by label:team --period last-month --compare
    gputally ledger --group physics --every month --since 2026-01-01 -o csv
    """

    prefers_store = True  # It remembers more than the schedulers and Prometheus do.

    by: Annotated[
        Names,
        Option(
            f"A row for each: {', '.join(GROUPINGS)} or {LABEL}KEY. Repeatable.",
            "NAME",
            choices=GROUPINGS,
            synonyms=SCHEDULERS_WORDS,
            pattern=(f"{LABEL}KEY", LABEL + r"[A-Za-z0-9][A-Za-z0-9_./-]*"),
        ),
    ] = ("cluster",)
    every: Annotated[
        Period | None, Option("Also give it as a series.", choices=("day", "week", "month"))
    ] = None
    period: Annotated[
        str | None,
        Option("For --since and --until: last-month, this-quarter, 2026-11, ...", "NAME"),
    ] = None
    compare: Annotated[bool, Option("Show what moved most since the period before.")] = False
    group: Annotated[Names, Option("Only this account's or namespace's.", "NAME")] = ()
    owner: Owners = ()
    pool: Annotated[
        Names, Option("Only in this partition or node group.", "NAME", alias="partition")
    ] = ()
    model: Annotated[Names, Option("Only on this model: a100, 1g.10gb, mig.", "M")] = ()

    def open_dataset(self, config: Config, progress: Progress = silent) -> Dataset:
        if self.period:
            if named := {"since", "until"} & config.named:
                raise UsageError(f"--period and --{min(named)} each give the window. Keep one.")
            # Whether the default store is read depends on whether it reaches that far back.
            window = self._window(time.time(), Calendar())
            since, until = (f"{at:013.3f}" for at in (max(0, window.start), window.end))
            config = replace(config, settings=replace(config.settings, since=since, until=until))
        return super().open_dataset(config, progress)

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.ledger.grouping import Filters
        from gputally.reports.ledger.report import ledger_report

        if self.period:
            data = data.over(self._window(data.now, data.calendar))
        filters = Filters(**{n: names_in(getattr(self, n)) for n in Filters.__struct_fields__})
        return ledger_report(
            data, by=self.by, every=self.every, filters=filters, compare=self.compare
        )

    def _window(self, now: float, calendar: Calendar) -> Window:
        try:
            return named_period(self.period or "", now, calendar)
        except ValueError as error:
            raise UsageError(f"--period: {error}.") from None
