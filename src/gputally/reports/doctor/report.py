"""`doctor`: each link from the scheduler and the cards to a report, and how to mend it."""

from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import asdict

from gputally.dataset.base import Dataset
from gputally.dataset.connect.telemetry import NO_TELEMETRY
from gputally.dataset.live import NO_SCHEDULER
from gputally.dataset.open import store_location
from gputally.model.checks import Check, Status
from gputally.model.errors import GputallyError
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.units import counted
from gputally.reports.price_checks import used_name_checks, written_price_checks
from gputally.sources.telemetry.advice import ADD_COUNTERS

_COLUMNS = [
    Column("check"),
    Column("status", Kind.STATUS),
    Column("detail", Kind.PROSE),
    Column("remedy", Kind.PROSE, optional=True),
]


def doctor_report(data: Dataset) -> Report:
    telemetry = data.telemetry_or_local
    checks = list(_schedulers(data, has_telemetry=telemetry is not None))
    counters: list[str] = []
    if search := data.prometheus_search.check:
        checks.append(search)
    if telemetry is None:
        detail = "None is configured, so use is known only where Slurm has stored a summary."
        remedy = "See prometheus-search." if search else NO_TELEMETRY
        checks.append(Check("telemetry", Status.WARNING, detail, remedy))
    else:
        from gputally.reports.doctor.servers import server_checks
        from gputally.reports.doctor.telemetry import TelemetryDoctor

        doctor = TelemetryDoctor(data, telemetry)
        checks += doctor.checks()
        counters = doctor.counter_lines
        checks += server_checks(data) if doctor.reads_metrics else ()
    checks += _stored_twice(data)
    checks += [*written_price_checks(data.settings), *used_name_checks(data)]
    if data.config.entries or "notices" in data.config.sections:
        from gputally.reports.doctor.notices import notice_checks

        checks += notice_checks(data)
    checks += _other_problems(data, checks)
    rows = [asdict(check) | {"status": str(check.status)} for check in checks]
    brief = list(map(_brief, rows))
    tables = [
        Table(name="checks", title="Checks", columns=_COLUMNS, rows=rows, brief=brief),
        Table(
            name="counters",
            title="To add to dcgm-exporter's counters file",
            columns=[Column("line", Kind.PROSE, label="# DCGM field, type, help", pasted=True)],
            rows=[{"line": line} for line in counters],
        ),
    ]
    report = data.report("doctor", "Doctor", tables, headline=_headline(checks))
    report.problems = []  # Each is a line of the table.
    report.notes = [each for each in report.notes if not (search and search.detail in each)]
    return report


def has_failure(report: Report) -> bool:
    return any(row["status"] == Status.FAILED for row in report.tables[0].rows)


def _schedulers(data: Dataset, *, has_telemetry: bool) -> Iterator[Check]:
    try:
        schedulers = data.schedulers
    except GputallyError as error:
        data.schedulers = []
        remedy = "Mend that, or leave the scheduler out with --scheduler."
        yield Check("scheduler", Status.FAILED, str(error), remedy)
        return
    for scheduler in schedulers:
        yield from scheduler.diagnose()
    if schedulers:
        return
    wanted = data.settings.scheduler
    if wanted == "none" or data.offline:
        yield Check("scheduler", Status.SKIPPED, "None is read.")
    else:
        detail, _, remedy = NO_SCHEDULER.partition(". ")
        status = Status.WARNING if has_telemetry and not wanted else Status.FAILED
        yield Check("scheduler", status, f"{detail}.", remedy)


def _stored_twice(data: Dataset) -> Iterator[Check]:
    """There need be no store yet, and `store status` tells of one that cannot be read."""
    from gputally.store.doubles import doubles
    from gputally.store.store import Store

    location = store_location(data.config)
    if not location or (data.offline and not data.settings.store):
        return
    with suppress(GputallyError), closing((store := Store.for_reading(location)).database):
        for each in doubles(store, named_too=False):
            detail, _, remedy = each.advice.partition(". ")
            yield Check("store", Status.WARNING, f"{detail}.", remedy)


def _other_problems(data: Dataset, checks: list[Check]) -> list[Check]:
    """What went wrong in reading, and no link has accounted for."""
    failures = [check for check in checks if check.status is Status.FAILED]
    remedy = "Reports will name this too, and exit with status 3 until it is mended."
    return [
        Check(f"{problem.source}-reading", Status.WARNING, problem.message, remedy)
        for problem in data.remarks.problems
        if not any(
            problem.message in each.detail or each.check.startswith(problem.source)
            for each in failures
        )
    ]


def _brief(row: Row) -> Row:
    """On a terminal the counters have a table of their own, from which they can be copied."""
    if (row["remedy"] or "").startswith(ADD_COUNTERS):
        return row | {"remedy": f"{ADD_COUNTERS} see below."}
    return row


def _headline(checks: list[Check]) -> str:
    failed = [check.check for check in checks if check.status is Status.FAILED]
    warnings = counted(sum(check.status is Status.WARNING for check in checks), "warning")
    if failed:
        return f"{counted(len(failed), 'failure')} and {warnings}. Start with {failed[0]}."
    return f"No failures, {warnings}."
