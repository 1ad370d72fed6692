"""A condition is a named test of one value. It is true, false or null (not judged)."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

_TESTS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}


@dataclass(frozen=True)
class Condition:
    name: str
    value: pl.Expr
    test: str  # Reads between the value and the threshold: `<=`, `in`.
    threshold: object
    holds: pl.Expr
    if_unknown: str  # Why a run is not judged where `holds` is null.
    applies: pl.Expr | None = None  # `why` shows it only for these runs.
    unit: str | None = None
    noun: str = ""
    suffix: str = ""

    def only_for(self, runs: pl.Expr) -> "Condition":
        return replace(self, holds=~runs | self.holds, applies=runs)

    @cached_property
    def columns(self) -> set[str]:
        return {*self.value.meta.root_names(), *self.holds.meta.root_names()}


@dataclass(frozen=True)
class Quantity:
    """Something that conditions test. A threshold that is not set makes no condition."""

    value: pl.Expr
    if_unknown: str
    unit: str | None = None  # Where the names of its conditions do not say.
    noun: str = ""
    suffix: str = ""

    def made(self, change: Callable[[pl.Expr], pl.Expr]) -> "Quantity":
        return Quantity(change(self.value), self.if_unknown, None, self.noun, self.suffix)

    def called(self, noun: str, unit: str = "") -> "Quantity":
        """`noun` follows "its" in a sentence, and `unit` a value."""
        return replace(self, noun=noun, suffix=unit if unit in ("", "%") else f" {unit}")

    def at_most(self, name: str, limit: float | None) -> Condition | None:
        return None if limit is None else self._compared(name, "<=", limit)

    def at_least(self, name: str, limit: float) -> Condition:
        return self._compared(name, ">=", limit)

    def below(self, name: str, limit: float | None) -> Condition | None:
        return None if limit is None else self._compared(name, "<", limit)

    def above(self, name: str, limit: float) -> Condition:
        return self._compared(name, ">", limit)

    def among(self, name: str, names: Collection[str]) -> Condition | None:
        if not names or "*" in names:
            return None
        return self.testing(name, "in", list(names), self.value.is_in(list(names)))

    def not_among(self, name: str, names: Collection[str]) -> Condition | None:
        if not names:
            return None
        return self.testing(name, "not in", list(names), ~self.value.is_in(list(names)))

    def known(self, name: str) -> Condition:
        return self.testing(name, "is", "known", pl.when(self.value.is_not_null()).then(True))

    def testing(self, name: str, test: str, threshold: object, holds: pl.Expr) -> Condition:
        return Condition(
            name,
            self.value,
            test,
            threshold,
            holds,
            self.if_unknown,
            None,
            self.unit,
            self.noun,
            self.suffix,
        )

    def _compared(self, name: str, test: str, limit: float) -> Condition:
        return self.testing(name, test, limit, _TESTS[test](self.value, limit))
