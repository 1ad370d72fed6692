from collections.abc import Callable

import click

from gputally.cli.frame import common_options
from gputally.config.load import Config


@click.command("serve")
@click.option("--host", metavar="H", help="The address to listen on; 127.0.0.1 by default.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="8765 by default; 0 picks one."
)
@click.option("--collect", is_flag=True, help="Also keep the store filled, as `collect` does.")
@common_options
def command(load: Callable[[], Config], host: str | None, port: int | None, collect: bool) -> None:
    """Serve the pages, the API and /metrics.

    With no sign-in configured, it prints a link that signs you in.

    \b
    gputally serve --collect --prometheus http://localhost:9090
    gputally serve --store postgresql://db/gputally --config site.yaml
    """
    from gputally.cli.serving import serve

    serve(load(), host=host, port=port, collect=collect)
