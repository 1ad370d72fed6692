"""Who "me" is."""

import getpass
from typing import Protocol, runtime_checkable

from msgspec import Struct


class Asker(Struct, frozen=True):
    name: str | None  # As it stands in a run's `owner`.
    namespaces: frozenset[str] = frozenset()  # A pod there that names no owner is theirs.
    confined: bool = False  # No pod elsewhere is theirs, since anybody can write an owner label.
    accounts: frozenset[str] = frozenset()  # Those that they lead.


@runtime_checkable
class KnowsOwnNamespaces(Protocol):
    """A scheduler whose credentials come with a namespace to work in."""

    def own_namespaces(self) -> list[str]: ...


def login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None
