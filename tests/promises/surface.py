"""Every public name. `python -m tests.promises.surface` adds the new ones to surface.txt."""

import gzip
import inspect
import os
import tempfile
from pathlib import Path

import click

import gputally
from gputally.cli.program import program
from gputally.compat import jobstats, pestat, shield
from gputally.config.decode import fields_by_key
from gputally.config.load import SECTIONS
from gputally.config.settings import Settings
from gputally.dispatch.answer import answer
from gputally.dispatch.config import read_config
from gputally.model.report import Kind
from gputally.reports.config_check import section_type
from gputally.reports.registry import request_type
from gputally.rules import RULE_NAMES
from gputally.rules.rule import rule_type
from gputally.web.metrics import METRICS
from gputally.web.questions import Endpoint
from gputally.web.views import VIEWS

HERE = Path(__file__).parent
PROMISED = HERE / "surface.txt"
STORE = HERE.parent / "store/fixtures/format-1.db.gz"
REPORTS = [
    *("free", "free --fit gpus=1", "job 1", "why 1", "gpus", "workloads", "nodes", "health"),
    *("ledger --every day", "overview", "alerts", "audit", "doctor", "impact", "mig-plan"),
    *("rightsize", "rightsize --model a100 --util 50 --mem-gib 4", "backtest zero-util-gpu-hours"),
    *("waits", "whatif --curve", "statement"),
    *("budgets", "ledger --compare", "inference --timeline"),
]


def commands(command=program, words=""):
    yield from (
        f"option {words} {flag}" for each in command.params for flag in each.opts if flag[0] == "-"
    )
    if isinstance(command, click.Group):
        for name in command.list_commands(click.Context(command)):
            yield f"command {words} {name}"
            yield from commands(
                command.get_command(click.Context(command), name), f"{words} {name}"
            )


def drop_ins():
    for module in (shield, jobstats, pestat):
        parser = module._parser()
        yield from (f"option {parser.prog} {flag}" for flag in parser._option_string_actions)


def config_keys():
    kinds = {"": Settings} | {name: section_type(name) for name in SECTIONS}
    for name, kind in (kinds | {name: rule_type(name) for name in RULE_NAMES}).items():
        yield from (f"key {name} {key}" for key in fields_by_key(kind))


def json_names(folder):
    store = folder / "store.db"
    store.write_bytes(gzip.decompress(STORE.read_bytes()))
    config = read_config(os.devnull, {"store": str(store), "violation-logs-path": str(folder)})
    for name, *words in map(str.split, REPORTS):
        command = program.get_command(click.Context(program), name)
        request = request_type(name).parse(command.make_context(name, words).params)
        for table in answer(name, request, config).tables:
            columns = (each.name for each in table.columns if each.kind is not Kind.BAR)
            yield from (f"json {name} {table.name} {column}" for column in columns)


def served():
    for name, view in VIEWS.items():
        yield from (f"route /api/v1/{name} {option}" for option in ("", *Endpoint(view).parameters))
    for metric in METRICS:
        yield from (f"metric {metric.name} {label}" for label in ("", *metric.labels))


def python_names():
    for name in gputally.__all__:
        value = getattr(gputally, name)
        parts = inspect.signature(value).parameters if inspect.isfunction(value) else ()
        yield from (f"python {name} {part}" for part in ("", *parts))


def surface(folder):
    names = [
        *commands(),
        *drop_ins(),
        *config_keys(),
        *json_names(folder),
        *served(),
        *python_names(),
    ]
    return {" ".join(name.split()) for name in names}


def promised():
    """A line holds a name and, after the colon, all that is inside it."""
    lines = (line.partition(": ") for line in PROMISED.read_text().splitlines())
    return {f"{outer} {inner}" for outer, _, inners in lines for inner in inners.split()}


if __name__ == "__main__":
    grouped = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sorted(promised() | surface(Path(scratch))):
            outer, _, inner = name.rpartition(" ")
            grouped.setdefault(outer, []).append(inner)
    PROMISED.write_text("".join(f"{outer}: {' '.join(own)}\n" for outer, own in grouped.items()))
