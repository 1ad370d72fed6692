import click

from gputally.cli.frame import reporting
from gputally.model.errors import UsageError
from gputally.model.hostlist import expand_hosts
from gputally.model.report import Report
from gputally.reports.site import Site


@click.command("gpus")
@click.option("-w", "--nodelist", "nodes", metavar="NODES", multiple=True, help="Only these nodes.")
@click.option("--model", "models", metavar="M", multiple=True, help="Only this model: a100, mig.")
@reporting(watch=True)
def command(site: Site, nodes: tuple[str, ...], models: tuple[str, ...]) -> Report:
    """What each GPU is doing now, and for whom.

    With no telemetry named, it reads this machine's own cards.

    \b
    gputally gpus --prometheus http://localhost:9090 -w a[01-04]
    gputally gpus --scrape a01:9400 --watch
    """
    from gputally.reports.gpus import gpus_report  # It loads Polars, which --help can do without.

    try:
        hosts = expand_hosts(",".join(nodes))
    except ValueError as error:
        raise UsageError(f"-w: {error}. Write it like a01,h[01-04].") from None
    return gpus_report(site, hosts, [name for each in models for name in each.split(",") if name])
