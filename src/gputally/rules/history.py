"""The runs that rules judge, with their figures, each of which is fetched at most once."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress
from typing import Protocol

import polars as pl

from gputally.model.hangs import HANG_SCHEMA
from gputally.model.run_table import FIGURE_SCHEMA, usage_frame
from gputally.model.runs import Run
from gputally.model.serving import PAUSE_SCHEMA
from gputally.model.usage import Usage, rests_on_summary
from gputally.model.window import Window
from gputally.rules.frame import GPU_HOURS, HOURS, IS_POD

_SUMMARIES_AT_ONCE = 2000  # It bounds memory. Samples are read in one pass, whatever the number.
RunsAt = Callable[[Sequence[int]], list[Run]]


class Measure(Protocol):
    def __call__(
        self, runs: Sequence[Run], last_seconds: float | None, *, samples: bool = False
    ) -> Sequence[Usage]:
        """`last_seconds` None is the whole run. `samples` reads them even beside a summary."""


def rule_frame(
    table: pl.DataFrame,
    renamed_pools: Mapping[str, str] | None = None,
    window: Window | None = None,
    *,
    clip: bool = False,
) -> pl.DataFrame:
    """A run table with `row`, and the time for which each run counts.

    A job counts with its whole time, or with `clip` from the window's start. A pod may live for
    months, so it counts only within the window. Ratios are never cut.
    """
    start, elapsed = pl.col("started_at"), pl.col("elapsed_seconds")
    before = after = pl.lit(0.0)
    if window:
        before = (window.start - start).clip(0).fill_null(0)
        after = (start + elapsed - window.end).clip(0).fill_null(0)
    outside = before * (IS_POD | clip) + after * IS_POD
    if renamed_pools:
        table = table.with_columns(pl.col("pool").replace(dict(renamed_pools)))
    return (
        table.with_row_index("row")
        .with_columns(seconds=(elapsed - outside).clip(0), age_seconds=(elapsed - after).clip(0))
        .with_columns(hours=HOURS, gpu_hours=GPU_HOURS)
    )


class History:
    def __init__(
        self,
        table: pl.DataFrame,
        runs_at: RunsAt,
        measure: Measure,
        *,
        renamed_pools: Mapping[str, str] | None = None,
        window: Window | None = None,
        clip: bool = False,
        has_samples: bool = False,
        hangs: Callable[[Sequence[Run]], pl.DataFrame] | None = None,
        pauses: Callable[[pl.Series, RunsAt, float], pl.DataFrame | None] | None = None,
    ) -> None:
        """`table` has RUN_SCHEMA, and FIGURE_SCHEMA too where figures are final already."""
        table = rule_frame(table, renamed_pools, window, clip=clip)
        self.frame = table.drop(FIGURE_SCHEMA, strict=False)
        self._runs_at = runs_at
        self._measure = measure
        self._has_samples = has_samples
        self._find_hangs = hangs or (lambda runs: pl.DataFrame(schema=HANG_SCHEMA).clear(len(runs)))
        self._hangs = pl.DataFrame(schema={"row": pl.UInt32} | HANG_SCHEMA)
        self._find_pauses = pauses
        self._unchecked: set[int] = set()  # Rows whose figures rest on a summary alone.
        self._figures: dict[float | None, pl.DataFrame] = {}
        if "devices" in table.columns:
            whole = ~IS_POD | (pl.col("seconds") == pl.col("elapsed_seconds"))
            known = table.lazy().filter(pl.col("devices").is_not_null(), whole)
            self._figures[None] = known.select("row", *FIGURE_SCHEMA).collect()

    def runs(self, rows: Sequence[int] | None = None) -> list[Run]:
        return self._runs_at(self.frame["row"].to_list() if rows is None else rows)

    def at(self, rows: pl.Series, only: Collection[str] | None = None) -> pl.DataFrame:
        """Those rows of the frame, in that order, with all of its columns or only some."""
        names = [name for name in self.frame.columns if only is None or name in only]
        return self.frame.select(names)[self.frame["row"].search_sorted(rows)]

    def figures(self, rows: pl.Series, last_seconds: float | None = None) -> pl.DataFrame:
        """Of at least those rows, in no order."""
        known = self._figures.get(last_seconds)
        new = rows if known is None else rows.filter(~rows.is_in(known["row"].implode()))
        if known is None or len(new):
            parts = [] if known is None else [known]
            at_once = (len(new) or 1) if self._has_samples else _SUMMARIES_AT_ONCE
            for some in new.to_frame("row").iter_slices(at_once):
                runs = self._runs_at(some["row"].to_list())
                usages = self._measure(runs, last_seconds)
                parts.append(some.hstack(usage_frame(runs, usages)))
                if self._has_samples and last_seconds is None:
                    self._unchecked.update(compress(some["row"], map(rests_on_summary, usages)))
            known = pl.concat(
                parts or [new.to_frame("row").hstack(usage_frame([], []))], rechunk=True
            )
            self._figures[last_seconds] = known
        return known

    def check_summaries(self, rows: pl.Series) -> bool:
        """Reads the samples of those whose figures rest on a summary. Says if there were any."""
        due = sorted(self._unchecked.intersection(rows)) if self._unchecked else []
        if not due:
            return False
        self._unchecked.difference_update(due)
        runs = self._runs_at(due)
        checked = usage_frame(runs, self._measure(runs, None, samples=True))
        kept = self._figures[None].filter(~pl.col("row").is_in(due))
        checked.insert_column(0, pl.Series("row", due, rows.dtype))
        self._figures[None] = pl.concat([kept, checked])
        return True

    def with_hangs(self, part: pl.DataFrame) -> pl.DataFrame:
        """`part` is some rows of the frame. It gets HANG_SCHEMA, as of the window's end."""
        if len(new := part.select("row").join(self._hangs, on="row", how="anti")):
            found = self._find_hangs(self._runs_at(new["row"].to_list()))
            self._hangs = self._hangs.vstack(new.hstack(found))
        return part.join(self._hangs, on="row", how="left", maintain_order="left")

    def with_pauses(self, part: pl.DataFrame, seconds: float) -> pl.DataFrame:
        """`part` gets PAUSE_SCHEMA, as of the window's end, and for at least that long before."""
        found = self._find_pauses and self._find_pauses(part["row"], self._runs_at, seconds)
        found = pl.DataFrame(schema=PAUSE_SCHEMA) if found is None else found
        return part.join(found, ["cluster", "id"], "left", nulls_equal=True, maintain_order="left")

    def with_figures(
        self,
        part: pl.DataFrame,
        last_seconds: pl.Expr | None = None,
        only: Collection[str] = FIGURE_SCHEMA,
    ) -> pl.DataFrame:
        """`part` is some rows of the frame. `last_seconds` is null for a whole run."""
        names = ["row", *(name for name in FIGURE_SCHEMA if name in only)]
        if last_seconds is None or part.is_empty():
            figures = self.figures(part["row"]).select(names)
        else:
            groups = part.select("row", last=last_seconds).group_by("last")
            figures = pl.concat(
                rows.drop("last").join(self.figures(rows["row"], last).select(names), on="row")
                for (last,), rows in groups
            )
        return part.join(figures, on="row", how="left", maintain_order="left")
