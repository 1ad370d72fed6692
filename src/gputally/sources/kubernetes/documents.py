"""JSON or YAML text as plain lists and dicts, with nulls left out.

YAML scalars stay text until a field's type says what they are, so a namespace called `no` keeps
its name.
"""

from typing import Any

import msgspec

MAX_DEPTH = 200
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value if item is not None]
    return value


def parse_documents(text: str) -> list[Any]:
    """Raise ValueError with the place and the cause. It never quotes the text: it may be secret."""
    if text.lstrip().startswith("{"):
        try:
            return [without_nulls(msgspec.json.decode(text))]
        except (msgspec.DecodeError, RecursionError):
            pass  # It may be YAML in flow style.
    import yaml

    # Events, because libyaml's own tree builder overflows the stack on deep nesting.
    builder = _Builder(budget=len(text) + 10_000)
    try:
        for event in yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.ScalarEvent):
                null = not event.style and event.value in _NULLS
                builder.add(None if null else event.value, event.anchor, 1)
            elif isinstance(event, yaml.CollectionStartEvent):
                builder.open(isinstance(event, yaml.MappingStartEvent), event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                builder.close()
            elif isinstance(event, yaml.AliasEvent):
                builder.repeat(event.anchor)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters") from None
    return [document for document in builder.items if document is not None]


class _Builder:
    """`budget` bounds the number of values with aliases expanded."""

    def __init__(self, budget: int) -> None:
        self.items: list[Any] = []
        self._budget = budget
        self._count = 0
        self._open: list[tuple[list[Any], bool, str | None, int]] = []
        self._anchors: dict[str | None, tuple[Any, int]] = {}

    def add(self, value: Any, anchor: str | None, size: int) -> None:
        self._count += 1
        self.items.append(value)
        if anchor:
            self._anchors[anchor] = value, size

    def open(self, is_mapping: bool, anchor: str | None) -> None:
        if len(self._open) >= MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} levels deep")
        self._open.append((self.items, is_mapping, anchor, self._count))
        self.items = []

    def close(self) -> None:
        inner = self.items
        self.items, is_mapping, anchor, count_before = self._open.pop()
        value = _mapping(inner) if is_mapping else [item for item in inner if item is not None]
        self.add(value, anchor, self._count - count_before)

    def repeat(self, anchor: str | None) -> None:
        if anchor not in self._anchors:
            raise ValueError("an alias has no anchor before it")
        value, size = self._anchors[anchor]
        self._count += size
        if self._count > self._budget:
            raise ValueError("its aliases multiply without bound")
        self.add(value, None, size)


def _mapping(keys_and_values: list[Any]) -> dict[str, Any]:
    pairs = zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
    own = {key: value for key, value in pairs if isinstance(key, str) and value is not None}
    merged = own.pop("<<", [])
    for other in merged if isinstance(merged, list) else [merged]:
        if isinstance(other, dict):
            own = other | own
    return own
