from collections.abc import Callable

import click

from gputally.cli.console import say, show
from gputally.cli.frame import common_options
from gputally.config.load import Config
from gputally.config.settings import Settings
from gputally.model.checks import Status
from gputally.model.errors import UsageError
from gputally.reports.site import Site


@click.group("config")
def command() -> None:
    """Check the settings."""


@command.command("check")
@common_options
def check(load: Callable[[], Config]) -> int:
    """Check the config file, the GPUTALLY_* variables and the mail templates.

    It contacts nothing; `gputally doctor` does that.

    \b
    gputally config check --config site.yaml
    """
    from gputally.actions.mail_checks import mail_checks
    from gputally.reports.config_check import check_config, config_report, failure

    try:
        config = load()
        Site(config).window  # noqa: B018 - it reads `since` and `until`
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


def _output_options() -> Settings:
    """The format that was asked for, even though the rest of the settings cannot be read."""
    output = click.get_current_context().params["output"]
    return Settings(output=output if output in ("json", "csv", "html") else "table")
