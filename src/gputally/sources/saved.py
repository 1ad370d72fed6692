"""The one reader of saved input. A file's kind is found from its content, never its name."""

import gzip
import io
import sys
import time
import zlib
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from msgspec import Struct

from gputally.model.encoding import decode_text
from gputally.model.errors import SourceError
from gputally.model.remarks import Remarks
from gputally.model.scheduler import Reply
from gputally.model.units import BYTES_PER_GIB
from gputally.sources.recording import Recording, parse_recording

MAX_FILE_BYTES = 4 * BYTES_PER_GIB  # After decompression.
_SOURCES = ("slurm", "kubernetes", "telemetry")
_GZIP_MAGIC = b"\x1f\x8b"


class Saved(Struct):
    replies: list[Reply] = []
    recordings: list[Recording] = []


def read_saved(paths: Iterable[str], fields: str | None, remarks: Remarks) -> Saved:
    """An unreadable file is a problem, unless no file at all could be read."""
    saved = Saved()
    failures = []
    for path in paths:
        try:
            _add(saved, path, fields)
        except SourceError as error:
            failures.append(str(error))
    if failures and not (saved.replies or saved.recordings):
        raise SourceError("\n".join(failures))
    for failure in failures:
        remarks.problem("file", failure)
    return saved


def _add(saved: Saved, path: str, fields: str | None) -> None:
    origin = "standard input" if path == "-" else path
    text, saved_at = _read(path, origin)
    if recording := parse_recording(text, origin):
        saved.recordings.append(recording)
        saved.replies += recording.replies
        return
    for reply in _recognize(text, origin, fields):
        reply.taken_at = reply.taken_at or saved_at
        saved.replies.append(reply)


def _recognize(text: str, origin: str, fields: str | None) -> list[Reply]:
    if not text.strip():
        raise SourceError(f"{origin} is empty. Save the command's output again.")
    for source in _SOURCES:
        replies: list[Reply] = import_module(f"gputally.sources.{source}.saved").recognize(
            text, origin
        )
        if replies:
            return replies
    from gputally.sources.slurm.saved import recognize_headerless

    return [recognize_headerless(text, origin, fields)]


def _read(path: str, origin: str) -> tuple[str, float]:
    try:
        file = Path(path).expanduser()
        raw = sys.stdin.buffer.read() if path == "-" else file.read_bytes()
        saved_at = file.stat().st_mtime if path != "-" and file.is_file() else time.time()
    except OSError as error:
        raise SourceError(f"Cannot read {origin}: {error.strerror}. Check --from.") from None
    if raw.startswith(_GZIP_MAGIC):
        try:
            raw = _unzip(raw, origin)
        except (OSError, EOFError, zlib.error) as error:
            raise SourceError(
                f"{origin} is a damaged gzip file ({error}). Copy it again."
            ) from None
    text = decode_text(raw)
    return text if "\n" in text else text.replace("\r", "\n"), saved_at


def _unzip(raw: bytes, origin: str) -> bytes:
    out = io.BytesIO()
    with gzip.GzipFile(fileobj=io.BytesIO(raw)) as file:
        while chunk := file.read(2**24):
            if out.write(chunk) and out.tell() > MAX_FILE_BYTES:
                raise SourceError(
                    f"{origin} unpacks to more than {MAX_FILE_BYTES // BYTES_PER_GIB} GiB. "
                    "Save a shorter window."
                )
    return out.getvalue()
