"""The `statements` section of the config."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class StatementSettings(Struct, frozen=True, kw_only=True, rename="kebab"):
    issuer: Annotated[str, Meta(min_length=1)] = "GPU service"
    contacts: dict[str, tuple[str, ...]] = {}  # Mail addresses, by group.
    credit: tuple[Literal["suspended", "node-failure"], ...] = ()
    correction_months: Annotated[int, Meta(ge=0, le=120)] = 3  # How far corrections reach back.
    retired_clusters: tuple[str, ...] = ()  # No month lacks anything for want of these.
