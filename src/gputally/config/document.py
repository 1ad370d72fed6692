"""YAML as text with line numbers.

Scalars stay text until a setting's type says what they are, so a partition called `no` or `2024`
keeps its name.
"""

import re
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from gputally.model.errors import UsageError

if TYPE_CHECKING:
    import yaml

MAX_VALUES = 200_000  # With aliases expanded.
MAX_DEPTH = 30
_MOST_MARKS_FOR_LIBYAML = 2000
_QUOTE_IT = "Put a value that begins with * & ! % or @ in quotes."
# A web page has no-break spaces in the indent and after a key.
_INDENT = re.compile("^[ \u00a0]+|(?<=\\w:)\u00a0", re.MULTILINE)


class Value(Struct):
    """`place` tells the user where it was written: `site.yaml line 4`, `GPUTALLY_SINCE`."""

    place: str
    content: "str | list[Value] | dict[str, Value] | None"


def parse_document(text: str, file_name: str) -> dict[str, Value]:
    import yaml

    try:
        root = _compose(_INDENT.sub(lambda found: " " * len(found[0]), text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{file_name} line {line}: {_complaint(error)}") from None
    except RecursionError:
        raise UsageError(f"{file_name} nests more than {MAX_DEPTH} levels deep.") from None
    except yaml.YAMLError:
        raise UsageError(f"{file_name} is not YAML. Name the config file.") from None
    content = None if root is None else _Converter(file_name).convert(root, 0).content
    if not isinstance(content, dict | None):
        raise UsageError(f"{file_name} must hold lines of the form `key: value`.")
    return content or {}


def _complaint(error: "yaml.MarkedYAMLError") -> str:
    """PyYAML's own message quotes the line, and its problem a word: either may be a password."""
    problem = re.sub(r""" (?:'(?!\\t'|<).{2,}'|".*")""", "", str(error.problem))
    if "'\\t'" in problem:
        return f"not YAML ({problem}). Indent with spaces, not tabs."
    special = re.search("alias|anchor|tag|'[%@]'", f"{problem} {error.context}")
    return f"not YAML ({problem}). {_QUOTE_IT if special else 'Mend it.'}"


def _compose(text: str) -> "yaml.Node | None":
    """libyaml is far quicker, but deep nesting overflows its stack, and its errors say less."""
    import yaml

    root: yaml.Node | None
    if yaml.__with_libyaml__ and sum(map(text.count, "[{-:?")) < _MOST_MARKS_FOR_LIBYAML:
        with suppress(yaml.YAMLError):
            root = yaml.compose(text, Loader=yaml.CSafeLoader)
            return root
    root = yaml.compose(text, Loader=yaml.SafeLoader)
    return root


class _Converter:
    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._count = 0

    def convert(self, node: "yaml.Node", depth: int) -> Value:
        place = self._place(node)
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise UsageError(
                f"{place}: more than {MAX_VALUES:,} values or {MAX_DEPTH} levels. "
                "Look for aliases that repeat or contain themselves."
            )
        if not node.tag.startswith("tag:yaml.org"):
            raise UsageError(f"{place}: YAML reads a word after ! as a tag. {_QUOTE_IT}")
        if isinstance(node.value, str):
            return Value(place, None if node.tag.endswith(":null") else node.value)
        if node.tag.endswith(":map"):
            return Value(place, self._mapping(node, depth))
        if node.tag.endswith(":seq"):
            return Value(place, [self.convert(item, depth + 1) for item in node.value])
        raise UsageError(f"{place}: a tag (!!) means nothing here. Remove it.")

    def _mapping(self, node: "yaml.Node", depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, value_node in node.value:
            value = Value(self._place(key), self.convert(value_node, depth + 1).content)
            if key.tag.endswith(":merge"):
                for part in value.content if isinstance(value.content, list) else [value]:
                    if not isinstance(part.content, dict):
                        raise UsageError(f"{value.place}: `<<` needs the alias of a mapping.")
                    merged = part.content | merged
            elif not isinstance(key.value, str):
                raise UsageError(f"{value.place}: a key must be a plain name.")
            elif key.value in own:
                raise UsageError(
                    f"{value.place}: {key.value!r} is given twice (also {own[key.value].place}). "
                    "Remove or rename one."
                )
            else:
                own[key.value] = value
        return merged | own

    def _place(self, node: "yaml.Node") -> str:
        return f"{self._file_name} line {node.start_mark.line + 1}"
