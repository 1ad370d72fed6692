"""The one result type. Every output format is made from it and from nothing else."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from gputally.model.remarks import Problem
from gputally.model.rows import Row as Row
from gputally.model.window import Window


class Kind(Enum):
    """How a column's values are shown to people. JSON and CSV keep them exact."""

    TEXT = auto()
    PROSE = auto()  # Text that is wrapped, not cut, on a narrow terminal.
    CODE = auto()  # Lines to be pasted: shown under their row, never wrapped or cut.
    COUNT = auto()
    DECIMAL = auto()
    MONEY = auto()  # To the cent, and further where a rate has more decimals.
    PERCENT = auto()
    GIB = auto()
    SECONDS = auto()
    TIME = auto()  # Epoch seconds; ISO 8601 in JSON and CSV.
    FLAG = auto()
    STATUS = auto()  # A word such as ok, warning or failed, coloured to match.
    HOLDERS = auto()  # A list of {id, owner, gpus}.
    BAR = auto()  # Drawn from the row's columns named in `parts`; for people only.
    SERIES = auto()  # Evenly spaced values, None for a gap: a sparkline or a chart.


class Column(Struct, frozen=True):
    name: str
    kind: Kind = Kind.TEXT
    label: str | None = None  # The heading for people, if not made from the name.
    shown: bool = True  # False: only in JSON and CSV.
    optional: bool = False  # Hidden from people where no row has a value.
    parts: tuple[str, ...] = ()  # BAR: its segments. SERIES: the start and end time columns.
    ceiling: float | None = None  # SERIES: the top of the scale, if not the largest value.
    spare: int = 0  # Left out where a terminal is too narrow for names, the highest first.
    pasted: bool = False  # PROSE that is a command: a terminal never breaks it.
    trailing: bool = False  # Last in CSV, so that older columns keep their places.


class Table(Struct, kw_only=True):
    name: str
    title: str
    columns: list[Column]
    rows: Sequence[Row]  # A list, or FrameRows.
    total: Row | None = None
    shown: bool = True  # False: only in JSON and CSV.
    brief: Sequence[Row] | None = None  # The rows for a terminal, where all would be too many.
    brief_caption: str | None = None  # What `brief` leaves out, and how to see it.
    brief_is_start: bool = False  # `brief` is the first rows, in whichever order they are put.
    if_empty: str | None = None  # Said in place of an empty table; None says nothing.
    csv_decimals: int | None = None  # In CSV, the numbers of a list of rows are rounded to these.

    def shortened(self, most_rows: int) -> "Table":
        """A terminal shows only its first rows."""
        if len(self.rows) <= most_rows:
            return self
        caption = f"The first {most_rows}. --table {self.name} lists all {len(self.rows):,}."
        return replace(
            self, brief=self.rows[:most_rows], brief_caption=caption, brief_is_start=True
        )


class Report(Struct, kw_only=True):
    name: str
    title: str
    as_of: float
    window: Window | None = None
    headline: str | None = None
    tables: list[Table]  # In the order for people.
    main_table: str | None = None  # The default for CSV, if not the first.
    problems: list[Problem] = []
    notes: list[str] = []
    simulated: bool = False
    ongoing_id: str | None = None  # Of the workload that it is about, if that has yet to end.
