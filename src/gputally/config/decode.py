"""Written values into typed settings, forgiving the spelling but never a wrong key."""

import types
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import FieldInfo

from gputally.config.document import Value
from gputally.config.settings import Secret
from gputally.model.errors import UsageError
from gputally.model.units import parse_amount

S = TypeVar("S", bound=Struct)

_CURLY = tuple("\u201c\u201d\u2018\u2019")  # What a word processor makes of quotes.
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def canonical(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def nearest(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the closest valid word, or else all of them."""
    from difflib import get_close_matches

    choices = {canonical(choice): choice for choice in valid}
    close = get_close_matches(canonical(word), choices, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {choices[close[0]]!r}?"
    return f"Choose from: {', '.join(sorted(choices.values()))}."


def unknown_key(key: str, value: Value, valid: Iterable[str]) -> UsageError:
    name, colon, _ = key.partition(":")  # What follows is a value, and may be secret.
    hint = "Put a space after the colon." if colon else nearest(key, valid)
    return UsageError(f"{value.place}: unknown key {name + colon!r}. {hint}")


@cache
def fields_by_key(settings_type: type[Struct]) -> dict[str, FieldInfo]:
    """A struct's `ALIASES` maps other accepted keys to its fields' keys."""
    fields = {canonical(each.encode_name): each for each in msgspec.structs.fields(settings_type)}
    aliases: Mapping[str, str] = getattr(settings_type, "ALIASES", {})
    return fields | {canonical(alias): fields[canonical(key)] for alias, key in aliases.items()}


def decode(values: Mapping[str, Value], settings_type: type[S], place: str) -> S:
    """`place` names the whole mapping, for a fault that belongs to no single value."""
    fields = fields_by_key(settings_type)
    arguments: dict[str, Any] = {}
    for key, value in values.items():
        field = fields.get(canonical(key))
        if field is None:
            raise unknown_key(key, value, (each.encode_name for each in fields.values()))
        if field.name in arguments:
            raise UsageError(f"{value.place}: {key!r} repeats {field.encode_name!r}. Keep one.")
        if value.content is not None:
            arguments[field.name] = _convert(value, field.type, key)
    for field in fields.values():
        if field.required and field.name not in arguments:
            raise UsageError(f"{place}: {field.encode_name!r} is missing. Add it.")
    try:
        return settings_type(**arguments)
    except ValueError as error:  # From the struct's __post_init__.
        raise UsageError(f"{place}: {error}.") from None


def _convert(value: Value, wanted: Any, key: str) -> Any:
    if get_origin(wanted) in (Union, types.UnionType):
        wanted = next(option for option in get_args(wanted) if option is not type(None))
    origin, content = get_origin(wanted), value.content
    if origin is tuple:
        if isinstance(content, str):  # One name, or several with commas, is a list too.
            content = [Value(value.place, part.strip()) for part in content.split(",")]
        items = content if isinstance(content, list) else [value]
        return tuple(_convert(item, get_args(wanted)[0], key) for item in items if item.content)
    if origin is dict or (isinstance(wanted, type) and issubclass(wanted, Struct)):
        if not isinstance(content, dict):
            raise UsageError(f"{value.place}: {key!r} needs `name: value` lines below it.")
        if origin is dict:
            kind = get_args(wanted)[1]
            return {name: _convert(item, kind, name) for name, item in content.items()}
        return decode(content, wanted, f"{value.place} ({key})")
    if not isinstance(content, str):
        raise UsageError(f"{value.place}: {key!r} takes one value.")
    try:
        return _scalar(content, wanted)
    except ValueError as error:
        raise UsageError(f"{value.place}: {key}: {str(error).rstrip('.?')}.") from None


def _scalar(text: str, wanted: Any) -> Any:
    base, *annotations = get_args(wanted) if get_origin(wanted) is Annotated else (wanted,)
    if base is not Secret and text.startswith(_CURLY[::2]) and text.endswith(_CURLY[1::2]):
        text = text[1:-1]
    if get_origin(base) is Literal:
        if text.lower() not in get_args(base):
            raise ValueError(f"{text!r} is not one of {', '.join(get_args(base))}")
        return text.lower()
    if base is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{text!r} is neither true nor false")
        return _BOOLEANS[text.lower()]
    if base not in (int, float):
        return base(text)
    extras = [each.extra for each in annotations if isinstance(each, Meta) and each.extra]
    number = parse_amount(text, extras[0]["unit"] if extras else "")
    try:
        return msgspec.convert(number, wanted, strict=False)
    except msgspec.ValidationError as error:
        expected = str(error).replace("`float`", "a number").replace("`int`", "a whole number")
        raise ValueError(f"{text!r} is out of range. {expected.split(', got')[0]}") from None
