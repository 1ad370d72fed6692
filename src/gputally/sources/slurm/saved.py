"""Knows Slurm's saved output by its content."""

import re

from gputally.model.errors import SourceError
from gputally.model.scheduler import Reply
from gputally.sources.slurm.nodes import KNOWN_STATES, state_flags
from gputally.sources.slurm.tabular import BLANKS, JOB_ID, column_names

_LINES_SEARCHED = 30  # A prompt or a title may stand above the output.
_SHOWN = {
    "NodeName=": "nodes",
    "PartitionName=": "partitions",
    "JobId=": "jobs",
    "ReservationName=": "reservations",
    "No reservations in the system": "reservations",
    "No jobs in the system": "jobs",
    "Configuration data as of": "config",
}
_JSON_LIST = re.compile(r'"(?:nodes|sinfo|jobs|partitions)"\s*:\s*\[')
_SQUEUE_ONLY = frozenset(
    (
        "jobarrayid st nodelistreason tresalloc trespernode tresperjob timeleft timeused time "
        "username numnodes starttime name"
    ).split()
)
_COMMON = frozenset(
    (
        "user account partition state name start end elapsed elapsedraw alloctres nodelist "
        "admincomment gres gresused cpus nodes jobidraw maxrss tresusageinmax tresusageintot"
    ).split()
)
_GOOD_FILE = (
    "Save `scontrol -a -d show node`, `scontrol -a -d show job` or `sacct -a -X -D -P -o ALL`, "
    "or use `gputally record`."
)


def recognize(text: str, origin: str) -> list[Reply]:
    if text.lstrip().startswith("{"):
        ours = _JSON_LIST.search(text) and '"apiVersion"' not in text and '"resultType"' not in text
        return [_reply("json", text, origin)] if ours else []
    lines = _first_lines(text)
    if any(line.startswith(tuple(_SHOWN)) for line in lines):
        # The output of several `scontrol show` commands may share a file.
        kinds = {kind for start, kind in _SHOWN.items() if f"\n{start}" in f"\n{text}"}
        return [_reply(kind, _only(text, kind), origin) for kind in sorted(kinds)]
    for number, line in enumerate(lines):
        if details := _header(line):
            return [_table(text, origin, details | {"skip": str(number + 1)})]
    return []


def recognize_headerless(text: str, origin: str, fields: str | None) -> Reply:
    lines = [line for line in _first_lines(text) if line.strip()]
    delimiter = (
        _delimiter(lines[0], len(fields.split(",")) if fields else None) if lines else BLANKS
    )
    rows = [_cells(line, delimiter) for line in lines]
    if not fields and lines and all(re.fullmatch(r"\d+(/\d+){3,}", line.strip()) for line in lines):
        return _reply("sinfo", text, origin, {"fields": "nodesaiot", "delimiter": delimiter})
    names = fields.split(",") if fields else _guess_sinfo(rows)
    if not names:
        if any(JOB_ID.fullmatch(cell) for row in rows[:1] for cell in row[:4]):
            raise SourceError(
                f"{origin} looks like sacct or squeue output without a header. Name its columns "
                "with --fields, as they were given to -o."
            )
        raise SourceError(
            f"{origin} is not output of Slurm, kubectl or an exporter, nor a recording. "
            + _GOOD_FILE
        )
    if not {"jobid", "jobidraw", "jobarrayid", "nodelist", "nodehost"} & set(column_names(names)):
        raise SourceError(f"--fields must name a JobID or NodeList column of {origin}.")
    closed = any(len(row) == len(names) + 1 and not row[-1] for row in rows)
    closed = closed and not any(len(row) == len(names) for row in rows)
    details = {"fields": ",".join(names), "delimiter": delimiter, "closed": "1" * closed}
    return _table(text, origin, details)


def _first_lines(text: str) -> list[str]:
    return [line.rstrip("\r") for line in text[:200_000].split("\n")[:_LINES_SEARCHED]]


def _reply(kind: str, text: str, origin: str, details: dict[str, str] | None = None) -> Reply:
    return Reply(source="slurm", kind=kind, text=text, origin=origin, details=details or {})


def _only(text: str, kind: str) -> str:
    starts = "|".join(map(re.escape, _SHOWN))
    pieces = re.split(rf"^(?=(?:{starts}))", text.replace("\r\n", "\n"), flags=re.M)
    own = tuple(start for start, its_kind in _SHOWN.items() if its_kind == kind)
    return "".join(piece for piece in pieces if piece.startswith(own))


def _table(text: str, origin: str, details: dict[str, str]) -> Reply:
    written = details["fields"].split(",")
    names = set(column_names(written))
    if not names & {"jobid", "jobidraw", "jobarrayid"}:
        kind = "sinfo"
    elif "jobidraw" not in names and _SQUEUE_ONLY & {
        re.sub("[^a-z]", "", w.lower()) for w in written
    }:
        kind = "queue"
    else:
        kind = "history"
    return _reply(kind, text, origin, details)


def _header(line: str) -> dict[str, str] | None:
    delimiter = _delimiter(line, None)
    cells = _cells(line if delimiter == "," else line.rstrip(","), delimiter)
    closed = len(cells) > 1 and not cells[-1]
    written = [cell.replace(",", " ") for cell in (cells[:-1] if closed else cells)]
    names = set(column_names(written))
    # A pasted command line names the same fields, among its options.
    is_command = any(re.match(r"-|.*\b(?:sacct|squeue|sinfo)\b", cell) for cell in written)
    if (
        is_command
        or not names & _COMMON
        or not names & {"jobid", "jobidraw", "nodelist", "nodehost"}
    ):
        return None
    if len(names) < 2 or any(cell[:1].isdigit() for cell in written):
        return None
    return {"fields": ",".join(written), "delimiter": delimiter, "closed": "1" * closed}


def _delimiter(line: str, columns: int | None) -> str:
    """`|`, or a longer one that starts with it, such as `|#`; else another mark, or blanks."""
    marks: list[str] = re.findall(r'\|[^\w\s|(\["]*', line)
    if marks:
        return min(marks, key=len)
    for mark in ("\t", ";", "\x1f", ","):
        count = line.count(mark)
        # GRES and TRES hold commas, so a comma is a delimiter only in a header or by exact count.
        if count and (mark != "," or (count + 1 == columns if columns else _is_comma_header(line))):
            return mark
    return BLANKS


def _is_comma_header(line: str) -> bool:
    return len(_COMMON.intersection(column_names(line.split(",")))) > 1 and "=" not in line


def _cells(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == BLANKS else [cell.strip() for cell in line.split(delimiter)]


def _guess_sinfo(rows: list[list[str]]) -> list[str] | None:
    """Headerless `sinfo -N`: the node comes first, and the other columns show what they are."""
    rows = [row for row in rows if len(row) == len(rows[0])]
    names: list[str] = []
    for column in zip(*rows, strict=True):
        cells = set(column)
        if cells == {""}:
            name = "unused"
        elif all(re.match(r"[a-z]\w*:\S|\(null\)$|N/A$", cell) for cell in cells):
            name = "gresused" if "gres" in names or any("IDX" in cell for cell in cells) else "gres"
        elif all(re.fullmatch(r"\d+/\d+/\d+/\d+", cell) for cell in cells):
            name = "cpusstate" if "nodelist" in names else "unused"
        elif "state" not in names and all(_is_state(cell) for cell in cells):
            name = "state"
        elif all(re.fullmatch(r"[A-Za-z][\w.,\[\]*-]*", cell) for cell in cells):
            name = "partition" if "nodelist" in names else "nodelist"
        else:
            name = "unused"
        names.append(name)
    return names if {"nodelist", "gres"} <= set(names) else None


def _is_state(cell: str) -> bool:
    """Without its marks, or a name such as gpu-a or gpu* would pass for one."""
    bare = re.fullmatch(r"([a-z_+]+)\W*", cell.lower())
    return bare is not None and not KNOWN_STATES.isdisjoint(state_flags(bare[1]))
