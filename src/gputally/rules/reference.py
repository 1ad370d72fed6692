"""The manual's page of rules: `python -m gputally.rules.reference > docs/reference/rules.md`."""

import ast
import inspect
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from gputally.model.units import whole_if_exact
from gputally.rules import RULE_NAMES
from gputally.rules.overviews import OVERVIEWS
from gputally.rules.rule import Rule, rule_type

_UNITS = {"gib": "GiB", "percent": "%"}
_INTRODUCTION = """\
# Rules

<!-- Made by `python -m gputally.rules.reference`. Change the declarations, not this page. -->

Each rule's settings, with their defaults and units. A setting with a unit takes a bare number, or
text such as `90m`, `2h` or `10G`. [Alerts](alerts.md) explains how rules are run, and
`gputally why ID` shows each one's conditions on a job."""


class Setting(NamedTuple):
    key: str  # With its default and unit.
    name: str
    meaning: str
    default: str = ""
    unit: str = ""
    is_number_or_flag: bool = False


def reference() -> str:
    every = _settings(Rule)
    own = {name: own_settings(rule_type(name)) for name in RULE_NAMES}
    uses = Counter((each.name, each.meaning) for listed in own.values() for each in listed)
    explained = {(each.name, each.meaning) for each in every}
    several = [
        Setting(f"`{name}`", name, meaning)
        for (name, meaning), count in uses.items()
        if count > 2 and (name, meaning) not in explained and meaning != "Only for the mail."
    ]
    explained |= {(each.name, each.meaning) for each in several}
    parts = [_INTRODUCTION, "## Settings of every rule", _listed(every)]
    parts += ["## Settings of several rules", _listed(several)]
    for name in RULE_NAMES:
        parts += [f"## {name}", *_section(rule_type(name), own[name], explained)]
    flags = ", ".join(f"`--{name}`" for name in OVERVIEWS)
    parts += [
        "## Reports",
        _wrapped(f"`gputally shield` also has these, without settings: {flags}."),
    ]
    return "\n\n".join(parts) + "\n"


def own_settings(kind: type[Rule]) -> list[Setting]:
    """Those that it adds to every rule's, or gives another default."""
    every = _settings(Rule)
    return [each for each in _settings(kind) if each not in every]


def _section(
    kind: type[Rule], settings: list[Setting], explained: set[tuple[str, str]]
) -> Iterator[str]:
    summary, *more = inspect.cleandoc(kind.__doc__ or "").split("\n\n")
    yield summary + (" Slurm only." if kind.JOBS_ONLY else "")
    yield from more
    known = [each for each in settings if (each.name, each.meaning) in explained]
    if new := [each for each in settings if each not in known]:
        yield _listed(new)
    if known:
        yield _wrapped(f"Also {', '.join(each.key for each in known)}.")
    if kind.JUDGED_BY_ENGINE and (placeholders := _placeholders(kind)):
        yield _wrapped(f"Placeholders: {', '.join(f'`<{name}>`' for name in placeholders)}.")


def _settings(kind: type[Rule]) -> list[Setting]:
    settings = []
    for field in sorted(msgspec.structs.fields(kind), key=lambda field: not field.required):
        metas = [each for each in _leaves(field.type) if isinstance(each, msgspec.Meta)]
        unit = next((each.extra["unit"] for each in metas if each.extra), "")
        described = next((each.description for each in metas if each.description), None)
        meaning = described or next(
            said for base in _declared(kind) if (said := _comments(base).get(field.name))
        )
        if field.name.endswith(f"_{unit}"):
            unit = ""
        between = ", " if field.required else "" if unit == "percent" else " "
        about = between.join(filter(None, (_default(field), _UNITS.get(unit, unit))))
        is_simple = not {int, float, bool}.isdisjoint(
            e for e in _leaves(field.type) if isinstance(e, type)
        )
        key = f"`{field.name}` ({about})" if about else f"`{field.name}`"
        settings.append(
            Setting(key, field.name, meaning, _default(field), _UNITS.get(unit, unit), is_simple)
        )
    return settings


def _listed(settings: list[Setting]) -> str:
    """Settings with one meaning, such as "Only for the mail", share a line."""
    keys = defaultdict(list)
    for each in settings:
        keys[each.meaning].append(each.key)
    return "\n".join(f"- {', '.join(own)}: {meaning}" for meaning, own in keys.items())


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.required or value in (None, (), ""):
        return "required" if field.required else ""
    if isinstance(value, tuple):
        return ", ".join(f"`{each}`" for each in value)
    return str(whole_if_exact(value) if isinstance(value, float) else value).lower()


def _leaves(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated or get_args(annotation):
        return [leaf for each in get_args(annotation) for leaf in _leaves(each)]
    return [annotation]


def _declared(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("gputally.")]


@cache
def _source(kind: type) -> tuple[list[str], ast.ClassDef]:
    text = inspect.getsource(kind)
    declaration = ast.parse(text).body[0]
    assert isinstance(declaration, ast.ClassDef)
    return text.splitlines(), declaration


def _comments(kind: type) -> dict[str, str]:
    """Each setting's comment: beside it, or on the line above."""
    lines, declaration = _source(kind)
    comments = {}
    for node in declaration.body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            beside = lines[(node.end_lineno or node.lineno) - 1].partition("  # ")[2]
            above = lines[node.lineno - 2].strip()
            comments[node.target.id] = beside or (above[2:] if above.startswith("# ") else "")
    return comments


def _placeholders(kind: type[Rule]) -> list[str]:
    methods = (node for base in _declared(kind) for node in _source(base)[1].body)
    return sorted(
        {
            str(key.value)
            for method in methods
            if isinstance(method, ast.FunctionDef) and method.name.endswith("placeholders")
            for node in ast.walk(method)
            if isinstance(node, ast.Dict)
            for key in node.keys
            if isinstance(key, ast.Constant)
        }
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    print(reference(), end="")
