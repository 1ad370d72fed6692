"""`setup`: each scheduler's plan for the site, and the report of it."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

import gputally
from gputally.dataset.base import Dataset
from gputally.dataset.connect.telemetry import prometheus_to_suggest
from gputally.model.checks import Status
from gputally.model.errors import UsageError
from gputally.model.fleet import Snapshot
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.site import PlansSite, SitePlan
from gputally.model.units import counted
from gputally.reports.config_init import config_text, public_prometheus

NEW, WRITTEN, SAME, KEPT = "new", "written", "same", "kept"
_PACKAGE = Path(gputally.__file__).parent
_FILE_COLUMNS = [
    Column("path", pasted=True),
    Column("status"),
    Column("purpose"),
    Column("text", Kind.PROSE, shown=False),
]


class _Site:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        self.prometheus = public_prometheus(data)

    @cached_property
    def found_prometheus(self) -> str | None:
        return prometheus_to_suggest(self._data)

    @cached_property
    def program(self) -> Path:
        beside_python = str(Path(sys.executable).parent)
        if found := shutil.which("gputally", path=beside_python) or shutil.which("gputally"):
            return Path(found).absolute()
        raise UsageError("The program `gputally` is not on PATH. Install it, and run that.")

    def template(self, path: str) -> str:
        """A wheel has a copy of deploy/. An editable install has the checkout's own."""
        folder = _PACKAGE if (_PACKAGE / "deploy").is_dir() else _PACKAGE.parents[1]
        return (folder / "deploy" / path).read_text()

    def config(self, snapshots: Sequence[Snapshot], own_settings: str) -> str:
        return config_text(snapshots, own_settings, "setup")


def site_plan(data: Dataset) -> SitePlan:
    site = _Site(data)
    plans = data.ask(lambda each: [each.site_plan(site)] if isinstance(each, PlansSite) else [])
    return SitePlan(
        [file for plan in plans for file in plan.files],
        [step for plan in plans for step in plan.steps],
    )


def setup_report(
    data: Dataset, plan: SitePlan, places: Mapping[str, tuple[Path, str]], doctor: Report
) -> Report:
    """`places` has where each file goes, and its status."""
    files: list[Row] = []
    for file in plan.files:
        place, status = places[file.path]
        files.append(
            {"path": str(place), "status": status, "purpose": file.purpose, "text": file.text}
        )
    checks, *more = doctor.tables
    done = {row["check"] for row in checks.rows} - {
        row["check"] for row in checks.rows if row["status"] != Status.OK
    }
    left = [step.text for step in plan.steps if step.unless not in done]
    tables = [
        Table(name="files", title="Files", columns=_FILE_COLUMNS, rows=files),
        Table(
            name="steps",
            title="Left for you",
            columns=[
                Column("step", Kind.COUNT, shown=False),
                Column("text", Kind.PROSE, "What to do"),
            ],
            rows=[{"step": number, "text": text} for number, text in enumerate(left, 1)],
            brief=[{"step": n, "text": f"{n}. {text}"} for n, text in enumerate(left, 1)],
        ),
        replace(checks, title=f"Doctor: {doctor.headline}"),
        *more,
    ]
    headline = _headline([row["status"] for row in files])
    report = data.report("setup", "Setup", tables, headline=headline)
    report.notes = doctor.notes
    return report


def _headline(statuses: list[str]) -> str:
    if new := statuses.count(NEW):
        headline = f"Nothing was written. --install writes {counted(new, 'file')}."
    else:
        headline = f"Wrote {counted(statuses.count(WRITTEN), 'file')}."
    if kept := statuses.count(KEPT):
        headline += f" Kept as they are, though they differ: {kept}."
    return f"{headline} It turns on neither mail nor enforcement."
