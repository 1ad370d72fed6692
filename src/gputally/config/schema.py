"""A JSON Schema of the config, for editors. It is as forgiving of spelling as decode.py."""

import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from gputally.config.decode import fields_by_key
from gputally.config.settings import Settings

Schema = dict[str, Any]
_TEXT: Schema = {"type": ["string", "number", "boolean"]}  # A name may look like a number.


def config_schema(
    sections: Mapping[str, type[Struct]], rules: Mapping[str, type[Struct]], ignored: Iterable[str]
) -> Schema:
    schema = _of_struct(Settings)
    schema["properties"] |= {key: {"deprecated": True} for key in ignored}
    schema["properties"] |= {name: _of_struct(kind) for name, kind in sections.items()}
    schema["properties"] |= {name: {"$ref": f"#/$defs/{name}"} for name in rules}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gputally config",
        **schema,
        # Any key that contains a rule's name is an entry of that rule.
        "patternProperties": {n.replace("-", "[-_]"): {"$ref": f"#/$defs/{n}"} for n in rules},
        "$defs": {name: _of_struct(kind) for name, kind in rules.items()},
    }


def _of_struct(kind: type[Struct]) -> Schema:
    properties: Schema = {}
    for key, field in fields_by_key(kind).items():
        schema = _of_type(field.type)
        if isinstance(field.default, bool | int | float | str):
            schema["default"] = field.default
        properties |= dict.fromkeys((key, key.replace("-", "_")), schema)
    summary = (kind.__doc__ or "").partition("\n")[0]
    required = [each.encode_name for each in msgspec.structs.fields(kind) if each.required]
    either = [{"anyOf": [{"required": [key]} for key in _spellings(name)]} for name in required]
    return {
        **({"description": summary} if summary else {}),
        "type": ["object", "null"],
        "properties": properties,
        "additionalProperties": False,
        **({"allOf": either} if either else {}),
    }


def _spellings(key: str) -> list[str]:
    return list(dict.fromkeys((key.replace("-", "_"), key.replace("_", "-"))))


def _of_type(wanted: Any) -> Schema:
    if get_origin(wanted) in (Union, types.UnionType):
        inner = next(option for option in get_args(wanted) if option is not type(None))
        return {"anyOf": [_of_type(inner), {"type": "null"}]}
    origin, arguments = get_origin(wanted), get_args(wanted)
    if origin is Annotated:
        return _bounded(_of_type(arguments[0]), [m for m in arguments if isinstance(m, Meta)])
    if origin is tuple:
        item = _of_type(arguments[0])
        return {"anyOf": [{"type": ["array", "null"], "items": item}, item]}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _of_type(arguments[1])}
    if origin is Literal:
        return {"enum": [*arguments, *([False] if "off" in arguments else [])]}
    if isinstance(wanted, type) and issubclass(wanted, Struct):
        return _of_struct(wanted)
    if wanted in (int, float):
        return {"type": ["number", "string"], "pattern": r"^\s*[-.\d]"}
    return {"type": ["boolean", "string"]} if wanted is bool else dict(_TEXT)


def _bounded(schema: Schema, metas: list[Meta]) -> Schema:
    for meta in metas:
        unit = (meta.extra or {}).get("unit")
        description = meta.description or (unit and f"In {unit}, unless a unit is written.")
        known = {"minimum": meta.ge, "exclusiveMinimum": meta.gt, "maximum": meta.le}
        schema |= {k: v for k, v in (known | {"description": description}).items() if v is not None}
    return schema
