"""A command called from code: through its own parser, so that the two cannot come to differ."""

import inspect
from collections.abc import Callable, Iterable

import click

from gputally.model.report import Report


def body_of(command: click.Command) -> Callable[..., Report]:
    """`body(site, **own_options)`, without the reading of the config and the printing."""
    assert command.callback
    body: Callable[..., Report] = inspect.unwrap(command.callback)
    return body


def own_parameters(command: click.Command) -> dict[str, click.Parameter]:
    """Those that the body takes, by its names for them."""
    _, *names = inspect.signature(body_of(command)).parameters
    return {each.name: each for each in command.params if each.name in names}


def parsed(
    command: click.Command, options: Iterable[tuple[str, str | None]], arguments: Iterable[str]
) -> click.Context:
    """In a form in which no value can become an option. A flag has None for its value."""
    words = [f"--{name}" if value is None else f"--{name}={value}" for name, value in options]
    return command.make_context(command.name, [*words, "--", *arguments])
