"""Puts a site's files in their places, and never over another."""

import os
from contextlib import suppress
from pathlib import Path

from gputally.model.errors import GputallyError
from gputally.model.site import SiteFile
from gputally.reports.setup import KEPT, NEW, SAME, WRITTEN


def place_file(file: SiteFile, root: Path | None, *, write: bool) -> tuple[Path, str]:
    """Where it goes, and its status."""
    path = root / file.path.lstrip("/") if root else Path(file.path)
    if os.path.lexists(path):
        with suppress(OSError):
            if path.is_file() and path.read_bytes() == file.text.encode():
                return path, SAME
        return path, KEPT
    if write:
        try:
            _write_new(path, file)
        except OSError as error:
            raise GputallyError(
                f"Cannot write {path}: {error.strerror}. Run it again as root, or with --root DIR. "
                "What is written already will be kept."
            ) from None
    return path, WRITTEN if write else NEW


def _write_new(path: Path, file: SiteFile) -> None:
    """Services and users must be able to read it, whatever root's umask is."""
    for folder in reversed([each for each in path.parents if not each.exists()]):
        folder.mkdir()
        folder.chmod(0o755)
    opened = path.open("xb")
    try:
        with opened:
            os.fchmod(opened.fileno(), 0o755 if file.executable else 0o644)
            opened.write(file.text.encode())
    except OSError:
        path.unlink()  # The next run would keep half a file.
        raise
