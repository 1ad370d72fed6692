"""The settings that say which history a rule needs. Reading them does not load Polars."""

from typing import ClassVar

from msgspec import Struct


class Reach(Struct, frozen=True, kw_only=True):
    ALIASES: ClassVar[dict[str, str]] = {"clusters": "cluster"}

    enabled: bool = True  # False keeps the entry, but does not run it.
    cluster: tuple[str, ...] = ()  # One name or several; also `clusters`. Unset: those found.
    partitions: tuple[str, ...] = ()  # Partitions or node groups. Unset or `*`: all.
    include_running_jobs: bool | None = None  # Unset: running pods, but only ended jobs.
