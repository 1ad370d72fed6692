"""What a report has to say about its own completeness."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from msgspec import Struct

from gputally.model.errors import SourceError

MAX_PROBLEMS_PER_SOURCE = 50


class Problem(Struct, frozen=True):
    source: str
    message: str


class Remarks:
    """Collects problems (something failed: exit status 3) and notes (nothing failed)."""

    def __init__(self) -> None:
        self._problems: dict[Problem, None] = {}
        self._notes: dict[str, None] = {}
        self._aside: dict[int, Remarks] = {}

    def problem(self, source: str, message: str) -> None:
        self._own._problems[Problem(source, message)] = None

    def failures(self, source: str, messages: list[str], *, fatal: bool) -> None:
        """Of several things that were asked, these failed. `fatal`: nothing else answered."""
        if messages and fatal:
            raise SourceError("\n".join(messages))
        for message in messages:
            self.problem(source, message)

    def note(self, message: str) -> None:
        self._own._notes[message] = None

    def note_unmuted(self, message: str) -> None:
        """For what holds for the whole report, whichever part of it came upon it first."""
        self._notes[message] = None

    @contextmanager
    def tolerating(self, source: str, kind: type[SourceError] = SourceError) -> Iterator[None]:
        """Turn a failure of `source` inside the block into a problem, and carry on after it."""
        try:
            yield
        except kind as error:
            self.problem(source, str(error))

    @contextmanager
    def muted(self) -> Iterator["Remarks"]:
        """What this thread remarks inside the block goes only to the remarks that it yields."""
        outer = self._aside.get(get_ident())
        aside = self._aside[get_ident()] = Remarks()
        try:
            yield aside
        finally:
            del self._aside[get_ident()]
            if outer:
                self._aside[get_ident()] = outer

    @property
    def _own(self) -> "Remarks":
        return self._aside.get(get_ident(), self)

    @property
    def notes(self) -> list[str]:
        return list(self._own._notes)

    @property
    def problems(self) -> list[Problem]:
        seen: Counter[str] = Counter()
        listed = []
        for problem in self._own._problems:
            seen[problem.source] += 1
            if seen[problem.source] <= MAX_PROBLEMS_PER_SOURCE:
                listed.append(problem)
        return listed + [
            Problem(source, f"{count - MAX_PROBLEMS_PER_SOURCE} more problems are not listed.")
            for source, count in seen.items()
            if count > MAX_PROBLEMS_PER_SOURCE
        ]
