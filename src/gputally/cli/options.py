"""Options that several commands share."""

from collections.abc import Sequence

import click

from gputally.model.errors import UsageError
from gputally.model.hostlist import expand_hosts

nodes_option = click.option(
    "-w",
    "--nodelist",
    "nodes",
    metavar="NODES",
    multiple=True,
    help="Only these nodes: a01,h[01-04].",
)


def hosts_in(host_lists: Sequence[str]) -> Sequence[str]:
    """The nodes that -w names. It is no click callback, so that --server is sent the short form."""
    try:
        return expand_hosts(",".join(host_lists))
    except ValueError as error:
        raise UsageError(f"-w: {error}. Write it like a01,h[01-04].") from None
