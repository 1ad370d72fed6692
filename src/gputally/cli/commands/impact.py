import click

from gputally.cli.frame import reporting
from gputally.model.report import Report
from gputally.reports.site import Site


@click.command("impact")
@click.argument("rules", metavar="[RULE]...", nargs=-1)
@reporting()
def command(site: Site, rules: tuple[str, ...]) -> Report:
    """Whether people left less of their GPUs unused after their first notice.

    It compares them with owners who were not notified, and allows for the way that a bad week is
    followed by a better one anyway. The window is what the notices need, unless --since is given.

    \b
    gputally impact
    gputally impact low-gpu-efficiency
    """
    from gputally.actions.past_notices import first_notices
    from gputally.reports.impact import impact_report

    return impact_report(site, first_notices(site), rules)
