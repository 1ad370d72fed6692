"""Host lists such as `a[01-03,07],r[1-2]n[01-02]`.

ClusterShell's NodeSet is not used: it sorts, while Slurm pairs per-node details with hosts in the
order written, and it builds a range before its size can be checked.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, product

from gputally.model.errors import UsageError

MAX_HOSTS = 200_000
MAX_NAME_CHARACTERS = 255  # As in DNS.

_PATTERN = re.compile(r"(?:[^\[\],\s]++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_MOST_REMEMBERED = 256  # A server must not keep the long lists that it was asked about.


def expand_hosts(text: str, most: int = MAX_HOSTS) -> tuple[str, ...]:
    """Raise ValueError if the list is malformed or names more than `most`."""
    hosts = _if_short(text) if len(text) <= MAX_NAME_CHARACTERS else None
    return hosts if hosts is not None and len(hosts) <= most else _expanded(text, most)


def hosts_named(text: str, option: str) -> tuple[str, ...]:
    """The host list that a user gave to `option`."""
    try:
        return expand_hosts(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}. Write it like a01,h[01-04].") from None


@lru_cache(maxsize=8192)
def _if_short(text: str) -> tuple[str, ...] | None:
    with suppress(ValueError):
        return _expanded(text, _MOST_REMEMBERED)
    return None


def _expanded(text: str, most: int) -> tuple[str, ...]:
    def refusal(why: str) -> ValueError:
        return ValueError(f"the host list {text[:80]!r} {why}")

    if _PATTERN.sub("", text).strip(", \t"):
        raise refusal("has an unmatched bracket")
    hosts: list[str] = []
    for pattern in _PATTERN.findall(text):
        parts = re.split(r"[\[\]]", pattern)
        try:
            brackets = [list(map(_span, part.split(","))) for part in parts[1::2]]
        except ValueError as error:
            raise refusal(f"has a bad range, {error}") from None
        digits = sum(max(width for _, width in spans) for spans in brackets)
        if sum(map(len, parts[::2])) + digits > MAX_NAME_CHARACTERS:
            raise refusal(f"has a name of more than {MAX_NAME_CHARACTERS} characters")
        if len(hosts) + math.prod(sum(len(span) for span, _ in each) for each in brackets) > most:
            raise refusal(f"names more than {most:,} hosts")
        choices = [[parts[0]]]
        for spans, after in zip(brackets, parts[2::2], strict=True):
            choices.append([f"{n:0{width}}{after}" for span, width in spans for n in span])
        hosts += map("".join, product(*choices))
    return tuple(hosts)


def _span(item: str) -> tuple[range, int]:
    """Its numbers, and how many digits they are padded to."""
    match = _RANGE.fullmatch(item.strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(repr(item[:40]))
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])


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
        stem = host[:-18] + host[-18:].rstrip("0123456789")  # A range takes no more digits.
        digits = host[len(stem) :]
        families.setdefault((stem, len(digits)), []).extend([int(digits)] if digits else [])
    folded = []
    for (stem, width), numbers in families.items():
        ranges = fold_numbers(numbers, width)
        folded.append(f"{stem}[{ranges}]" if len(numbers) > 1 else stem + ranges)
    return ",".join(folded)
