"""The recording format: the sources' raw replies in one JSON document."""

import re

import msgspec
from msgspec import Struct

from gputally import __version__
from gputally.model.errors import SourceError
from gputally.model.remarks import Problem
from gputally.model.scheduler import Reply
from gputally.model.window import Window, checked_instant

FORMAT_VERSION = 1
_OPENING = re.compile(r"\s*\{")
_MARK = re.compile(r'"gputally_recording"\s*:')


class _Header(Struct):
    gputally_recording: int


class Recording(Struct, kw_only=True):
    gputally_recording: int = FORMAT_VERSION
    written_by: str = __version__
    taken_at: float
    window: Window | None = None  # The history that was asked for.
    anonymized: bool = False
    simulated: bool = False
    problems: list[Problem] = []  # What could not be recorded.
    replies: list[Reply]

    def __post_init__(self) -> None:
        ends = (self.window.start, self.window.end) if self.window else ()
        for instant in (self.taken_at, *ends, *(each.taken_at or 0 for each in self.replies)):
            checked_instant(instant)


def encode_recording(recording: Recording) -> bytes:
    return msgspec.json.encode(recording) + b"\n"


def parse_recording(text: str, origin: str) -> Recording | None:
    """None if the text is something else."""
    if not _OPENING.match(text) or not _MARK.search(text):
        return None
    try:
        version = msgspec.json.decode(text, type=_Header).gputally_recording
        if version > FORMAT_VERSION:
            raise SourceError(
                f"{origin} is a recording of format {version}, and this gputally reads up to "
                f"{FORMAT_VERSION}. Upgrade gputally."
            )
        return msgspec.json.decode(text, type=Recording)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SourceError(f"{origin} is a damaged recording ({error}). Record it again.") from None
