import shlex
from collections.abc import Callable
from pathlib import Path

import click

from gputally.cli.console import say, show
from gputally.cli.frame import common_options
from gputally.config.load import SECTIONS, Config
from gputally.config.settings import Settings
from gputally.dataset.live import LiveDataset
from gputally.model.checks import Status
from gputally.model.errors import UsageError
from gputally.reports.request import DONE_IN_PART


@click.group("config")
def command() -> None:
    """Write a first config, or check one."""


@command.command("init")
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@common_options
def init(load: Callable[[], Config], file: Path | None) -> int:
    """Write a commented config for the cluster that is found, to FILE or standard output.

    An existing file is never overwritten.

    \b
    gputally config init ~/.config/gputally/config.yaml
    """
    from gputally.reports.config_init import initial_config

    data = LiveDataset(load())
    text = initial_config(data)
    for problem in data.remarks.problems:
        say(f"{problem.source}: {problem.message}")
    if file is None:
        click.echo(text, nl=False)
    else:
        _write_new(file, text)
        say(f"Wrote {file}. Try it with: gputally alerts --config {shlex.quote(str(file))}")
    return DONE_IN_PART if data.remarks.problems else 0


def _write_new(file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x") as out:
            out.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}. Name another file.") from None


@command.command("check")
@click.argument("file", required=False)
@common_options
def check(load: Callable[..., Config], file: str | None) -> int:
    """Check FILE or the usual config, the GPUTALLY_* variables and the mail templates.

    It contacts nothing; `gputally doctor` does that.

    \b
    gputally config check site.yaml
    """
    from gputally.actions.mail_checks import mail_checks
    from gputally.reports.config_check import check_config, config_report, failure

    try:
        config = load(path=file) if file else load()
        LiveDataset(config).window  # noqa: B018 - it reads `since` and `until`
    except UsageError as error:
        checks, settings = [failure("settings", error)], _output_options()
    else:
        checks, policies = check_config(config)
        checks, settings = checks + mail_checks(config, policies), config.settings
    show(config_report(checks), settings)
    failed = [each for each in checks if each.status is Status.FAILED]
    for each in failed if settings.output != "table" else ():
        say(f"{each.detail} {each.remedy or ''}")
    return UsageError.exit_status if failed else 0


@command.command("schema")
def schema() -> None:
    """Print the config's JSON Schema, for an editor's completion and checks.

    \b
    gputally config schema > gputally.schema.json
    """
    import json

    from gputally.config.schema import config_schema
    from gputally.dispatch.config import UNUSED_KEYS
    from gputally.reports.config_check import section_type
    from gputally.rules import RULE_NAMES
    from gputally.rules.rule import rule_type

    sections = {name: section_type(name) for name in SECTIONS}
    rules = {name: rule_type(name) for name in RULE_NAMES}
    click.echo(json.dumps(config_schema(sections, rules, UNUSED_KEYS), indent=1))


def _output_options() -> Settings:
    """The format that was asked for, even though the rest of the settings cannot be read."""
    output = click.get_current_context().params["output"]
    return Settings(output=output if output in ("json", "csv", "html", "parquet") else "table")
