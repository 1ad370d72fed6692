"""Options that several commands share."""

from collections.abc import Sequence

import click

from gputally.model.hostlist import hosts_named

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
    return hosts_named(",".join(host_lists), "-w")
