import click

from gputally.cli.frame import reporting
from gputally.model.report import Report
from gputally.reports.site import Site


@click.command("why")
@click.argument("run_id", metavar="ID")
@click.option("--rule", "rules", metavar="RULE", multiple=True, help="Only this rule or entry.")
@reporting()
def command(site: Site, run_id: str, rules: tuple[str, ...]) -> Report:
    """Each rule's conditions for one job, with value and threshold.

    \b
    gputally why 1234 --config site.yaml
    """
    from gputally.reports.why import why_report

    return why_report(site, rules, run_id)
