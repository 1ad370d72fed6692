"""Rows of text under one set of field names, whichever command or format they came from."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Self, TypeVar

from gputally.model.remarks import Remarks
from gputally.sources.slurm.values import instant

T = TypeVar("T")

_EPOCH_DIGITS = 10

# Our name: the other spellings of sacct, squeue, sinfo and scontrol, in headers and in options.
_SPELLINGS = {
    "user": "username userid",
    "name": "jobname",
    "state": "st jobstate statelong statecompact statecomplete",
    "partition": "partitions partitionname",
    "nodelist": "nodelistreason reasonlist nodename",
    "nodehost": "hostnames",
    "nodes": "nnodes numnodes",
    "cpus": "ncpus numcpus alloccpus cputot",
    "tasks": "ntasks numtasks",
    "submit": "submittime",
    "eligible": "eligibletime",
    "start": "starttime",
    "end": "endtime",
    "elapsed": "time timeused runtime",
    "alloctres": "tresalloc",
    "restarts": "restartcnt",
    "cpusstate": "cpusaiot",
    "memory": "realmemory",
}
_OURS = {other: name for name, others in _SPELLINGS.items() for other in others.split()}


@cache
def field_name(written: str) -> str:
    """`tres-alloc`, `TRES_ALLOC`, `AllocTRES%60` and `tres-alloc:80` are all `alloctres`."""
    bare = re.sub(r"[^a-z0-9]", "", re.sub(r"%-?\d+$|:\.?\d*$", "", written.strip()).lower())
    return _OURS.get(bare, bare)


class Records:
    """Kept by column: most columns hold few distinct values, and each is parsed only once."""

    def __init__(self, columns: Mapping[str, Sequence[str]], count: int, origin: str) -> None:
        self.columns = dict(columns)
        self.count = count
        self.origin = origin
        self.damaged: dict[int, str] = {}  # Row: why it must not be used.

    @classmethod
    def from_dicts(cls, rows: Sequence[Mapping[str, str]], origin: str) -> Self:
        names = {name for row in rows for name in row}
        return cls({name: [row.get(name, "") for row in rows] for name in names}, len(rows), origin)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def text(self, name: str) -> Sequence[str]:
        return self.columns.get(name) or [""] * self.count

    def parsed(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """An absent column reads as empty text. A value that will not parse damages its row."""
        blank = parse("")
        if name not in self.columns:
            return [blank] * self.count
        texts = self.columns[name]
        values, faults = {}, {}
        for text in set(texts):
            try:
                values[text] = parse(text)
            except ValueError as error:
                values[text], faults[text] = blank, f"{name}: {error}"
        if faults:
            self.damaged |= {row: faults[text] for row, text in enumerate(texts) if text in faults}
        return list(map(values.__getitem__, texts))

    def instants(self, name: str) -> list[float | None]:
        """Times seldom repeat, so plain epoch seconds are read without `parsed`."""
        texts = self.text(name)
        plain: list[float | None] = [
            int(text) or None if len(text) == _EPOCH_DIGITS and text.isdecimal() else None
            for text in texts
        ]
        rows = [row for row, at in enumerate(plain) if at is None] if name in self else []
        others = Records({name: [texts[row] for row in rows]}, len(rows), self.origin)
        for row, at in zip(rows, others.parsed(name, instant), strict=True):
            plain[row] = at
        self.damaged |= {rows[place]: fault for place, fault in others.damaged.items()}
        return plain

    def keeping(self, rows: Iterable[int]) -> "Records":
        kept = list(rows)
        columns = {name: [texts[row] for row in kept] for name, texts in self.columns.items()}
        return Records(columns, len(kept), self.origin)

    def sound(self, items: list[T], labels: Sequence[str], remarks: Remarks) -> list[T]:
        """`items`, one to a row, without those of damaged rows, which are reported."""
        if not self.damaged:
            return items
        for row, fault in sorted(self.damaged.items()):
            remarks.problem(
                "slurm", f"{self.origin}: the record of {labels[row][:60]} is left out ({fault})."
            )
        return [item for row, item in enumerate(items) if row not in self.damaged]
