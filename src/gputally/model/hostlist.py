"""Host lists such as `a[01-03,07],r[1-2]n[01-02]`.

ClusterShell's NodeSet is not used: it sorts, while Slurm pairs per-node details with hosts in the
order written, and it builds a range before its size can be checked.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby, product

MAX_HOSTS = 1_000_000

_PATTERN = re.compile(r"(?:[^\[\],\s]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


@lru_cache(maxsize=8192)
def expand_hosts(text: str) -> tuple[str, ...]:
    """Raise ValueError if the list is malformed or names more than MAX_HOSTS."""
    if _PATTERN.sub("", text).strip(", \t"):
        raise ValueError(f"the host list {text[:80]!r} has an unmatched bracket")
    hosts: list[str] = []
    for pattern in _PATTERN.findall(text):
        room = MAX_HOSTS - len(hosts)
        choices = []
        for position, part in enumerate(re.split(r"[\[\]]", pattern)):
            choices.append(_numbers(part, room, text) if position % 2 else [part])
            room //= len(choices[-1])
        hosts += map("".join, product(*choices))
    return tuple(hosts)


def _numbers(ranges: str, room: int, text: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"the host list {text[:80]!r} has a bad range, {item[:40]!r}")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > room:
            raise ValueError(f"the host list {text[:80]!r} names more than {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def natural_key(name: str) -> list[str | int]:
    """Sorts n2 before n10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def fold_numbers(numbers: Iterable[int], width: int = 0) -> str:
    """0, 1, 2, 5 becomes `0-2,5`."""
    spans = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        span = [str(number).zfill(width) for _, number in pairs]
        spans.append(span[0] if len(span) == 1 else f"{span[0]}-{span[-1]}")
    return ",".join(spans)


def fold_hosts(hosts: Iterable[str]) -> str:
    """The inverse of expand_hosts, folding the number that ends each name."""
    families: dict[tuple[str, int], list[int]] = {}
    for host in sorted(set(hosts), key=natural_key):
        stem = host.rstrip("0123456789")
        digits = host[len(stem) :]
        families.setdefault((stem, len(digits)), []).extend([int(digits)] if digits else [])
    folded = []
    for (stem, width), numbers in families.items():
        ranges = fold_numbers(numbers, width)
        folded.append(f"{stem}[{ranges}]" if len(numbers) > 1 else stem + ranges)
    return ",".join(folded)
