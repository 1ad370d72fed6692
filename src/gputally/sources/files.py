"""Whole files: read however they were saved, and written so that a crash leaves the old one."""

import os
from contextlib import suppress
from pathlib import Path

from gputally.model.encoding import file_text
from gputally.model.limits import MAX_SIDE_FILE_BYTES


def read_text(path: str | Path, max_bytes: int = MAX_SIDE_FILE_BYTES) -> str:
    """Raises OSError, whose `strerror` is the cause."""
    with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123 - Path's raises on ~x
        return file_text(file, max_bytes)


def write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
