"""Which part of a pass counts as collected, where the schedulers read files."""

from gputally.collect.settings import ACCOUNTING_LAG_SECONDS
from gputally.collect.writer import ClusterWriter
from gputally.dataset.saved_input import every_saved_run
from gputally.model.input_span import days_of, saved_at, span_of, span_text
from gputally.model.remarks import Remarks
from gputally.model.runs import Run
from gputally.model.scheduler import Scheduler
from gputally.model.window import Window


class SavedFiles:
    def __init__(
        self, wanted: Window, states_start: bool, states_end: bool, remarks: Remarks
    ) -> None:
        """Where the user states an end of `wanted`, the files are taken to reach it."""
        self._wanted, self._remarks = wanted, remarks
        self._states_start, self._states_end = states_start, states_end
        self._runs: dict[str, list[Run]] = {}  # By scheduler, for all of its clusters.

    def covered(self, writer: ClusterWriter, scheduler: Scheduler) -> Window:
        if scheduler.system not in self._runs:
            self._runs[scheduler.system] = every_saved_run(scheduler, self._remarks) or []
        runs, calendar, state = self._runs[scheduler.system], writer.store.calendar, writer.state
        if span := span_of(runs):
            known = state.files_span or span
            state.files_span = Window(min(known.start, span.start), max(known.end, span.end))
        days = days_of(span, calendar)
        start = self._wanted.start if self._states_start else days.start
        end = min(days.end, (saved_at(runs) or days.end) + ACCOUNTING_LAG_SECONDS)
        end = self._wanted.end if self._states_end else end
        note = f"{writer.cluster.label}: the saved input has {span_text(span, calendar)}."
        if end < self._wanted.end:
            note += " To count more time as collected, give --since and --until."
        else:
            note += " It is assumed to be complete for the time that is collected from it."
        self._remarks.note(note)
        return Window(start, max(start, end))
