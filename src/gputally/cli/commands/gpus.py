import click

from gputally.cli.frame import reporting
from gputally.cli.options import hosts_in, nodes_option
from gputally.model.report import Report
from gputally.reports.site import Site


@click.command("gpus")
@nodes_option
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

    names = [name for each in models for name in each.split(",") if name]
    return gpus_report(site, hosts_in(nodes), names)
