"""Telemetry's name for a node, turned into the scheduler's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

LOOPBACK_NAMES = frozenset({"localhost", "127.0.0.1", "::1"})


def node_and_index(name: str) -> tuple[str, int] | None:
    """Of a card that is written as `a01/3` or `a01:3`."""
    found = re.fullmatch(r"(.+)[/:](\d{1,4})", name)
    return (found[1], int(found[2])) if found else None


def is_address(name: str) -> bool:
    return ":" in name or re.fullmatch(r"[\d.]+", name) is not None


@lru_cache(maxsize=2**16)
def short_name(name: str) -> str:
    return name.lower() if is_address(name) else name.lower().partition(".")[0]


class NodeNames:
    """Matches a whole name, an address, or a name with or without its domain if that is unique."""

    def __init__(self, names: Iterable[str], addresses: Mapping[str, str] | None = None) -> None:
        self._exact = {name.lower(): name for name in names}
        self._by_short_name: defaultdict[str, list[str]] = defaultdict(list)
        for name in self._exact.values():
            self._by_short_name[short_name(name)].append(name)
        for address, name in (addresses or {}).items():
            self._exact.setdefault(address.lower(), name)

    def find(self, label: str | None) -> str | None:
        if label is None:
            return None
        if name := self._exact.get(label.lower()):
            return name
        alike = self._by_short_name.get(short_name(label), ())
        # Two different domains are two different machines.
        return alike[0] if len(alike) == 1 and not ("." in label and "." in alike[0]) else None
