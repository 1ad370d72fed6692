"""What `setup` writes for a site, and what is then left for its administrator to do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

from msgspec import Struct

from gputally.model.fleet import Snapshot


class SiteFile(Struct, frozen=True):
    path: str
    purpose: str
    text: str
    executable: bool = False
    is_config: bool = False  # It is the config of this machine's commands.


class Step(Struct, frozen=True):
    text: str  # Its commands are in backticks.
    unless: str | None = None  # A check of `doctor` that shows it to be done.


class SitePlan(Struct, frozen=True):
    files: list[SiteFile]
    steps: list[Step]


class Site(Protocol):
    """What a scheduler's plan is made from, beside what it finds out itself."""

    @property
    def program(self) -> Path:
        """The installed `gputally`."""

    @property
    def prometheus(self) -> str | None:
        """As the settings name it, unless the URL may hold a secret."""

    @property
    def found_prometheus(self) -> str | None:
        """Nobody has vouched for it, so it may only be written as a comment."""

    def template(self, path: str) -> str:
        """A file of deploy/."""

    def config(self, snapshots: Sequence[Snapshot], own_settings: str) -> str:
        """What `config init` writes, with those lines in place of where to read."""


@runtime_checkable
class PlansSite(Protocol):
    def site_plan(self, site: Site) -> SitePlan: ...
