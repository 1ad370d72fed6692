"""Stand-in names for an anonymized recording."""

from collections import defaultdict


class Pseudonyms:
    """One name always gets one stand-in, in every source, so that joins still work."""

    def __init__(self) -> None:
        self._given: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def of(self, kind: str, name: str) -> str:
        """`of("user", "ann")` is `user1`. Kinds: user, account, job, namespace, pod, ..."""
        given = self._given[kind]
        return name and given.setdefault(name, f"{kind}{len(given) + 1}")
