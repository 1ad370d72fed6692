"""A request: one question, with its parameters.

A command's options, a Python function's arguments and a route's parameters all come from a
request's fields, and are all checked by `Request.parse`. A request's module is imported for
`--help`, so it imports its report only in `answer`.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Annotated, ClassVar, Self, get_args, get_origin

from msgspec import Struct
from msgspec.structs import FieldInfo, asdict, fields

from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.model.errors import UsageError
from gputally.model.hostlist import hosts_named
from gputally.model.progress import Progress, silent
from gputally.model.report import Report

DONE_IN_PART = 3  # The exit status where some source or record failed.
_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")

Names = tuple[str, ...]


class Option(Struct, frozen=True):
    """Annotates a field. The field's name, with dashes, is the long flag."""

    help: str = ""
    metavar: str | None = None
    short: str | None = None
    alias: str | None = None  # A second long name.
    choices: Names = ()
    synonyms: Mapping[str, str] | None = None  # Other words for choices. Case is then ignored.
    pattern: tuple[str, str] | None = None  # One more choice: its name, and a regular expression.
    bounds: tuple[float, float] | None = None  # Above the first, and at most the second.
    positional: bool = False
    served: bool = True  # False: an HTTP request cannot set it.


class Parameter(Option, frozen=True, kw_only=True):
    """An option, with what its field's name, type and default say."""

    field: str
    kind: type  # Of one value: str, float, bool or Path.
    multiple: bool
    required: bool

    @property
    def name(self) -> str:
        return self.field.replace("_", "-")

    @property
    def names(self) -> list[str]:
        return [name for name in (self.short, self.name, self.alias) if name]

    @property
    def flag(self) -> bool:
        return self.kind is bool

    def value(self, texts: Sequence[str]) -> object:
        """Of an option that is given twice, the last counts."""
        try:
            if self.positional and not self.multiple and len(texts) != 1:
                raise ValueError("give only one" if texts else "it is missing")
            texts = names_in(tuple(texts)) or texts if self.multiple and self.choices else texts
            return tuple(map(self._one, texts)) if self.multiple else self._one(texts[-1])
        except ValueError as error:
            raise UsageError(f"{'' if self.positional else '--'}{self.name}: {error}.") from None

    def _one(self, text: str) -> object:
        if self.flag:
            return parse_flag(text)
        if self.kind is float:
            return self._number(text)
        if self.pattern and re.fullmatch(self.pattern[1], text):
            return text
        word = self.synonyms.get(text.lower(), text.lower()) if self.synonyms else text
        if self.choices and word not in self.choices:
            choices = self.choices + (self.pattern or ())[:1]
            raise ValueError(f"{text!r} is not one of {', '.join(map(repr, choices))}")
        return self.kind(word)

    def _number(self, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            raise ValueError(f"{text!r} is not a number") from None
        if self.bounds and not self.bounds[0] < number <= self.bounds[1]:
            raise ValueError("it must be above {:g} and at most {:g}".format(*self.bounds))
        return number


class Request(Struct, frozen=True):
    """A subclass's docstring is its command's help, and each field is `Annotated` by an Option."""

    live: ClassVar[bool] = False  # It is about the systems themselves: no store stands in.
    prefers_store: ClassVar[bool] = False  # The default store is read even beside live systems.
    own_cards_first: ClassVar[bool] = False  # Without named telemetry, it is about this machine.
    watchable: ClassVar[bool] = False  # Its command has --watch.

    def answer(self, data: Dataset) -> Report:
        raise NotImplementedError

    @property
    def is_about_asker(self) -> bool:
        """Its answer depends on `Dataset.asker`."""
        return False

    @property
    def is_about_one(self) -> bool:
        """It is all about one workload."""
        arguments = {each.name for each in self.parameters() if each.positional}
        return "id" in arguments & dict(self.given()).keys()

    @property
    def is_dry_run(self) -> bool:
        """For a request that can act, and so is not registered: as given, it only reads."""
        return False

    def next_in_watch(self, report: Report) -> Self | None:
        """What --watch asks after this report. None ends it."""
        return self

    def exit_status(self, report: Report) -> int:
        return DONE_IN_PART if report.problems else 0

    def open_dataset(self, config: Config, progress: Progress = silent) -> Dataset:
        from gputally.dataset.open import open_dataset

        return open_dataset(
            config, progress=progress, live=self.live, prefer_store=self.prefers_store
        )

    def given(self) -> Iterator[tuple[str, str]]:
        """The name and text of each value that is not the default, as `parse` reads them."""
        for field, parameter in zip(fields(self), self.parameters(), strict=True):
            if (value := getattr(self, field.name)) != field.default:
                yield from ((parameter.name, text) for text in texts_of(value))

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """`values` are by field name. Raises a UsageError that begins with the wrong one's name."""
        texts = {field: texts_of(value) for field, value in values.items()}
        own = {
            each.field: each.value(texts.get(each.field, ()))
            for each in cls.parameters()
            if texts.get(each.field) or each.required
        }
        return cls(**own)

    @classmethod
    @cache
    def parameters(cls) -> tuple[Parameter, ...]:
        return tuple(map(_parameter, fields(cls)))

    @classmethod
    def help(cls) -> str:
        return inspect.getdoc(cls) or ""


def _parameter(field: FieldInfo) -> Parameter:
    hint, option = get_args(field.type)
    return Parameter(
        **asdict(option),
        field=field.name,
        kind=next((each for each in (bool, float, Path) if each in (hint, *get_args(hint))), str),
        multiple=get_origin(hint) is tuple,
        required=field.required,
    )


def texts_of(value: object) -> list[str]:
    """As it would be typed: one text for each value, and none for None."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [text for each in value for text in texts_of(each)]
    if isinstance(value, datetime):
        return [value.isoformat()]
    return [] if value is None else [str(value)]


def parse_flag(text: str) -> bool:
    if (word := text.strip().lower()) not in _TRUE + _FALSE:
        raise ValueError("write true or false")
    return word in _TRUE


# Fields that several requests have.
SCHEDULERS_WORDS = {
    "partition": "pool",
    "account": "group",
    "namespace": "group",
    "user": "owner",
    "job": "workload",
}
ARGUMENT = Option(positional=True)
Rules = Annotated[Names, Option(positional=True, alias="rules")]
Owners = Annotated[Names, Option("Only this owner's.", "NAME", short="u")]
NodeLists = Annotated[Names, Option("Only these nodes: a01,h[01-04].", "NODES", short="w")]


def hosts_in(lists: Names) -> Sequence[str]:
    """A request keeps the short form, which is what --server sends."""
    return hosts_named(",".join(lists), "-w")


def names_in(lists: Names) -> Names:
    """Each value may be several names, with commas."""
    return tuple(name.strip() for each in lists for name in each.split(",") if name.strip())
