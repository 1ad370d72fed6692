"""One line of `doctor` or `config check`."""

from enum import StrEnum

from msgspec import Struct


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class Check(Struct, frozen=True):
    check: str
    status: Status
    detail: str
    remedy: str | None = None
