import time
from collections.abc import Callable

import click
from msgspec.structs import asdict

from gputally.cli.console import say, show
from gputally.cli.frame import common_options
from gputally.config.load import Config
from gputally.model.errors import UsageError
from gputally.model.report import Column, Kind, Report, Table
from gputally.model.units import parse_seconds
from gputally.web.settings import ServeSettings
from gputally.web.tokens import TokenFile

_LONGEST_SECONDS = parse_seconds("36500d")
_COLUMNS = [
    Column("name"),
    Column("user"),
    Column("admin", Kind.FLAG),
    Column("created_at", Kind.TIME),
    Column("expires_at", Kind.TIME),
]


@click.group("token")
def command() -> None:
    """Make, list and revoke tokens for `gputally serve`."""


@command.command("create")
@click.argument("name")
@click.option("--user", metavar="USER", help="It sees what this user sees.")
@click.option("--admin", is_flag=True, help="It sees everything.")
@click.option("--expires", metavar="DURATION", help="Such as 90d; never by default.")
@common_options
def create(
    load: Callable[[], Config], name: str, user: str | None, admin: bool, expires: str | None
) -> None:
    """Print a new token, once. With neither --user nor --admin it sees only totals.

    \b
    gputally token create prometheus --admin
    gputally token create ann-laptop --user ann --expires 90d
    """
    try:
        seconds = min(parse_seconds(expires), _LONGEST_SECONDS) if expires else None
    except ValueError as error:
        raise UsageError(f"--expires: {error}.") from None
    tokens = _tokens(load())
    click.echo(tokens.create(name, user=user, admin=admin, seconds=seconds))
    say(f"Keep it now: {tokens.path} holds only its hash.")


@command.command("list")
@common_options
def list_(load: Callable[[], Config]) -> None:
    """List the tokens, without their secrets.

    \b
    gputally token list
    """
    config = load()
    table = Table(
        name="tokens",
        title="Tokens",
        columns=_COLUMNS,
        rows=[asdict(token) for token in _tokens(config).all()],
        if_empty="There is none. `gputally token create NAME` makes one.",
    )
    show(Report(name="tokens", title="Tokens", as_of=time.time(), tables=[table]), config.settings)


@command.command("revoke")
@click.argument("name")
@common_options
def revoke(load: Callable[[], Config], name: str) -> None:
    """End a token, and every session begun with it. A running server obeys at once.

    \b
    gputally token revoke prometheus
    """
    _tokens(load()).revoke(name)
    say(f"Revoked {name}.")


def _tokens(config: Config) -> TokenFile:
    return TokenFile(config.section("serve", ServeSettings).tokens_path)
