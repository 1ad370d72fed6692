"""Finds the config file and layers it under the environment and the command's options."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import Struct

from gputally.config.decode import S, canonical, decode, fields_by_key, unknown_key
from gputally.config.document import Value, parse_document
from gputally.config.settings import Settings
from gputally.model.encoding import file_text
from gputally.model.errors import UsageError
from gputally.model.limits import MAX_SIDE_FILE_BYTES

ENV_PREFIX = "GPUTALLY_"
# Each is typed by the code that uses it, so that `free` need not import that code.
SECTIONS = (
    "telemetry",
    "kubernetes",
    "health",
    "collect",
    "advice",
    "serve",
    "notices",
    "statements",
)

Options = Mapping[str, str | tuple[str, ...] | None]


class Entry(Struct, frozen=True):
    """One use of a rule: a top-level key that contains the rule's name."""

    name: str
    rule: str
    place: str
    values: dict[str, Value]


class Config(Struct, frozen=True, kw_only=True):
    settings: Settings
    path: Path | None = None
    entries: tuple[Entry, ...] = ()
    sections: dict[str, dict[str, Value]] = {}
    ignored: tuple[str, ...] = ()  # Keys that are valid, but have no effect.
    named: frozenset[str] = frozenset()  # The keys that were given as options of the command.

    def section(self, name: str, settings_type: type[S]) -> S:
        """The section's keys, under variables such as GPUTALLY_TELEMETRY_TOKEN."""
        values = _overlay(
            self.sections.get(name, {}),
            _from_environment(f"{ENV_PREFIX}{name.upper()}_", settings_type),
        )
        return decode(values, settings_type, f"The {name} settings")


def load_config(
    path: str | None = None,
    options: Options | None = None,
    *,
    rule_names: Collection[str] = (),
    ignored_keys: Collection[str] = (),
) -> Config:
    file = _find(path)
    written = parse_document(_read(file), str(file)) if file else {}
    known = fields_by_key(Settings)
    values: dict[str, Value] = {}
    sections, entries, ignored = {}, [], []
    for key, value in written.items():
        name = canonical(key)
        if name in known:
            values[key] = value
        elif name in sections:
            raise UsageError(f"{value.place}: {key!r} is given twice. Join the two.")
        elif name in SECTIONS:
            sections[name] = _mapping(key, value)
        elif name in ignored_keys:
            ignored.append(key)
        elif rule := max((rule for rule in rule_names if rule in name), key=len, default=None):
            entries.append(Entry(key, rule, f"{value.place} ({key})", _mapping(key, value)))
        else:
            raise unknown_key(key, value, [*known, *SECTIONS, *rule_names, *ignored_keys])
    values = _overlay(values, _from_environment(ENV_PREFIX, Settings))
    named = _from_options(options or {})
    values = _overlay(values, named)
    return Config(
        settings=decode(values, Settings, str(file)),
        path=file,
        entries=tuple(entries),
        sections=sections,
        ignored=tuple(ignored),
        named=frozenset(named),
    )


def _find(path: str | None) -> Path | None:
    if named := path or os.environ.get(f"{ENV_PREFIX}CONFIG"):
        return Path(os.path.expanduser(named))
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    usual = (Path(home, "gputally/config.yaml"), Path("/etc/gputally/config.yaml"))
    return next((file for file in usual if os.access(file, os.F_OK)), None)


def _read(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return file_text(opened, MAX_SIDE_FILE_BYTES)
    except OSError as error:
        raise UsageError(
            f"Cannot read the config file {file}: {error.strerror}. Name another with --config."
        ) from None


def _mapping(key: str, value: Value) -> dict[str, Value]:
    if not isinstance(value.content, dict | None):
        raise UsageError(f"{value.place}: {key!r} needs `name: value` lines below it.")
    return value.content or {}


def _overlay(under: dict[str, Value], over: dict[str, Value]) -> dict[str, Value]:
    return {key: value for key, value in under.items() if canonical(key) not in over} | over


def _from_environment(prefix: str, settings_type: type[Struct]) -> dict[str, Value]:
    names = {key: prefix + key.upper().replace("-", "_") for key in fields_by_key(settings_type)}
    return {key: Value(name, os.environ[name]) for key, name in names.items() if os.getenv(name)}


def _from_options(options: Options) -> dict[str, Value]:
    values = {}
    for name, given in options.items():
        key = canonical(name)
        place = f"--{key}"
        if given and key == "cluster" and not isinstance(given, str):
            given = ",".join(given)  # Slurm's own -M takes `a,b`.
        if given:
            content = given if isinstance(given, str) else [Value(place, each) for each in given]
            values[key] = Value(place, content)
    return values
