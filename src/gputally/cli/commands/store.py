import click

from gputally.cli.frame import reporting
from gputally.model.report import Report
from gputally.reports.site import Site
from gputally.reports.store import backup_report, move_report, status_report


@click.group("store")
def command() -> None:
    """Look after the store that `collect` fills."""


@command.command("status")
@reporting(live=True)
def status(site: Site) -> Report:
    """What the store holds, how old it is, and who is collecting.

    \b
    gputally store status --store gputally.db
    """
    return status_report(site)


@command.command("backup")
@click.argument("file")
@reporting(live=True)
def backup(site: Site, file: str) -> Report:
    """Copy the store, SQLite or PostgreSQL, into a new SQLite file. Collectors may go on.

    \b
    gputally store backup gputally-2026-12-01.db
    """
    return backup_report(site, file)


@command.command("move")
@click.argument("destination")
@reporting(live=True)
def move(site: Site, destination: str) -> Report:
    """Copy the store into an empty one, to be used from now on.

    \b
    gputally store move postgresql://db.example.org/gputally
    gputally store move postgresql://db.example.org/gputally --store backup.db
    """
    return move_report(site, destination)
