"""The manual's page of rules: `python -m gputally.rules.reference > docs/reference/rules.md`."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from gputally.model.units import whole_if_exact
from gputally.rules import RULE_NAMES
from gputally.rules.engine import owner_conditions
from gputally.rules.overviews import OVERVIEWS
from gputally.rules.rule import Rule, rule_type

_UNITS = {"gib": "GiB", "percent": "%"}
_INTRODUCTION = """\
# Rules

<!-- Made by `python -m gputally.rules.reference`. Change the declarations, not this page. -->

Each rule's settings, conditions and placeholders. [Alerts](alerts.md) explains how to run them. A
setting with a unit takes a bare number in that unit, or text such as `90m`, `2h` or `10G`.
"""


def reference() -> str:
    shared = msgspec.structs.fields(Rule)
    index = ["| Rule | Finds | Kubernetes |", "| --- | --- | --- |"]
    for name in RULE_NAMES:
        kind = rule_type(name)
        summary = _paragraphs(kind)[0].replace("\n", " ")
        index.append(f"| [{name}](#{name}) | {summary} | {'no' if kind.JOBS_ONLY else 'yes'} |")
    parts = [_INTRODUCTION.rstrip(), "\n".join(index), "## Settings of every rule"]
    parts.append(_settings(Rule, shared))
    for name in RULE_NAMES:
        parts += [f"## {name}", *_section(rule_type(name), shared)]
    parts += ["## Reports", "These have no settings. `gputally shield --NAME` prints each."]
    titles = {name: dict.fromkeys(each.title for each in own) for name, own in OVERVIEWS.items()}
    rows = [f"| `--{name}` | {'; '.join(own)} |" for name, own in titles.items()]
    return "\n\n".join([*parts, "\n".join(["| Flag | Tables |", "| --- | --- |", *rows])]) + "\n"


def _section(kind: type[Rule], shared: tuple[FieldInfo, ...]) -> Iterator[str]:
    yield from _paragraphs(kind)
    usual = {(field.name, field.default) for field in shared}
    own = [each for each in msgspec.structs.fields(kind) if (each.name, each.default) not in usual]
    yield _settings(kind, tuple(sorted(own, key=lambda field: not field.required)))
    if not kind.JUDGED_BY_ENGINE:
        return
    # Every threshold is set, so that every condition appears.
    numbers = {each.name: 1 for each in own if each.default is None or each.required}
    rule = kind(**{name: value for name, value in numbers.items() if name in _numeric(kind)})  # type: ignore[arg-type]
    for whose, conditions in (("run", rule.conditions()), ("owner", owner_conditions(rule))):
        if names := ", ".join(f"`{each.name}`" for each in conditions if each):
            yield _wrapped(f"Conditions on the {whose}, as `gputally why` names them: {names}.")
    if placeholders := ", ".join(f"`<{name}>`" for name in _placeholders(kind)):
        yield _wrapped(f"Its own placeholders: {placeholders}.")
    yield _wrapped(f"What its notice advises: {kind.CHANGE}")


def _settings(kind: type[Rule], fields: tuple[FieldInfo, ...]) -> str:
    rows = ["| Key | Default | Unit | Meaning |", "| --- | --- | --- | --- |"]
    for field in fields:
        metas = [each for each in _leaves(field.type) if isinstance(each, msgspec.Meta)]
        unit = next((each.extra["unit"] for each in metas if each.extra), "")
        described = next((each.description for each in metas if each.description), None)
        meaning = described or next(
            said for base in _declared(kind) if (said := _comments(base).get(field.name))
        )
        rows.append(
            f"| `{field.name}` | {_default(field)} | {_UNITS.get(unit, unit)} | {meaning} |"
        )
    return "\n".join(rows)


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


def _numeric(kind: type[Rule]) -> set[str]:
    return {each.name for each in msgspec.structs.fields(kind) if float in _leaves(each.type)}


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


def _paragraphs(kind: type[Rule]) -> list[str]:
    return inspect.cleandoc(kind.__doc__ or "").split("\n\n")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    print(reference(), end="")
