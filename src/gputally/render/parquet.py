"""One table of a report as Parquet, with the types that the Python functions give."""

from io import BytesIO

from msgspec.structs import replace

from gputally.model.report import Report, Table
from gputally.render.data import as_json
from gputally.render.frames import as_frame


def as_parquet(report: Report, table: Table) -> bytes:
    """Its metadata `gputally` is the report's JSON without tables: window, problems and notes."""
    file = BytesIO()
    as_frame(table).write_parquet(file, metadata={"gputally": as_json(replace(report, tables=[]))})
    return file.getvalue()
