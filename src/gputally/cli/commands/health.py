import click

from gputally.cli.frame import reporting
from gputally.model.errors import UsageError
from gputally.model.hostlist import expand_hosts
from gputally.model.report import Report
from gputally.reports.site import Site


@click.command("health")
@click.option(
    "-w", "--nodelist", "nodes", metavar="NODES", multiple=True, help="Only these: a01,h[01-04]."
)
@reporting(watch=True)
def command(site: Site, nodes: tuple[str, ...]) -> Report:
    """Which cards are sick, since when, and whose jobs it hit.

    It covers 7 days unless --since says otherwise, and never changes a card or a node.

    \b
    gputally health --prometheus http://prometheus:9090 --since 24h
    """
    from gputally.reports.health import health_report

    try:
        hosts = expand_hosts(",".join(nodes))
    except ValueError as error:
        raise UsageError(f"-w: {error}. Write it like a01,h[01-04].") from None
    return health_report(site, hosts)
