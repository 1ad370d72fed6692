import time
from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import replace

from gputally.cli.console import say, show
from gputally.cli.frame import common_options
from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.dataset.live import LiveDataset
from gputally.model.errors import UsageError
from gputally.model.exemptions import Exemption, until_from
from gputally.reports.request import names_in


@click.group("exempt")
def command() -> None:
    """Spare somebody's work from the rules for a time; list and end exemptions."""


@command.command("add")
@click.argument("owner", nargs=-1)
@click.option("--reason", metavar="TEXT", required=True, help="The owner can read it too.")
@click.option("--group", metavar="NAME", multiple=True, help="An account or namespace.")
@click.option("--id", "ids", metavar="ID", multiple=True, help="A job or workload.")
@click.option("--rule", metavar="RULE", multiple=True, help="Only from this rule or entry.")
@click.option("--force", is_flag=True, help="Even if a name is not known here.")
@common_options
def add(load: Callable[[], Config], reason: str, force: bool, **names: Any) -> None:
    """Exempt the work that matches all that is named, from the next pass on.

    Its owners still hear of a sick card, unless --rule names critical-gpu-health.

    \b
    gputally exempt add ann --until 2027-03-31 --reason "thesis deadline"
    gputally exempt add --id 4711 --rule cancel-zero-gpu-jobs --until 3d --reason debugging
    """
    from gputally.actions.exempting import doubts_about, grant, known_to_store

    given = click.get_current_context().params
    try:
        exemption = Exemption(
            reason=" ".join(reason.split()),
            until=until_from(given["until"], time.time()),
            owner=names_in(names["owner"]),
            group=names_in(names["group"]),
            id=names_in(names["ids"]),
            cluster=names_in(given["cluster"]),
            rules=names_in(names["rule"]),
        )
    except ValueError as error:
        raise UsageError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
    if not (exemption.text + exemption.scope).isprintable():
        raise UsageError("A name or the reason holds a character that cannot be printed.")
    if exemption.ends_at <= time.time():
        raise UsageError(f"--until: {exemption.until} has passed. Name a later day.")
    data = _local(load())
    doubts = [] if force else [*doubts_about(data, exemption)]
    if doubts and not known_to_store(data, exemption):
        raise UsageError(f"{' '.join(doubts)} Nothing was changed; --force adds it as it is.")
    granted = grant(data, exemption)
    say(f"Exempt until {granted.until}: {granted.scope}. Its number is {granted.number}.")
    if not data.settings.violation_logs_path:
        say("violation-logs-path is not set, so it holds only for what this account runs.")


# Here --until is not the end of a report's window.
for _option in add.params:
    if isinstance(_option, click.Option) and _option.name == "until":
        _option.required, _option.help = True, "Its last day, a time, or a length such as 14d."


@command.command("list")
@common_options
def list_(load: Callable[[], Config]) -> None:
    """List the exemptions, those in the config too.

    \b
    gputally exempt list
    """
    from gputally.reports.exemptions import exemptions_report

    data = _local(load())
    show(exemptions_report(data), data.settings)


@command.command("end")
@click.argument("name")
@common_options
def end(load: Callable[[], Config], name: str) -> None:
    """End an exemption now. NAME is its number, or the owner, group or id that it is for.

    \b
    gputally exempt end ann
    """
    from gputally.actions import exempting

    for each in exempting.end(_local(load()), name):
        say(f"Ended {each.number}: {each.scope}.")


def _local(config: Config) -> Dataset:
    if "server" in config.named:
        raise UsageError("A server only reads. Run this on the machine that sends the notices.")
    return LiveDataset(replace(config, settings=replace(config.settings, since=None, until=None)))
