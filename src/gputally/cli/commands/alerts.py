import click

from gputally.cli.frame import reporting
from gputally.model.report import Report
from gputally.reports.entries import chosen_entries, policy_of, start_history
from gputally.reports.site import Site


@click.command("alerts")
@click.argument("rules", metavar="[RULE]...", nargs=-1)
@click.option(
    "--send", is_flag=True, help="Mail the owners. Without it nothing is sent or written."
)
@click.option("--preview", is_flag=True, help="Also show each mail's text, on standard error.")
@reporting()
def command(site: Site, rules: tuple[str, ...], send: bool, preview: bool) -> Report:
    """Find the jobs that break the config's rules, and tell their owners.

    RULE is a rule, which picks all of its entries, or one entry's name.

    \b
    gputally alerts gpu-model-too-powerful --config site.yaml
    gputally alerts --send
    """
    entries = chosen_entries(site, rules)
    history = start_history(site, entries)
    # Polars loads while the scheduler answers.
    from gputally.actions.mailing import Mailing, Mode
    from gputally.reports.alerts import alerts_report, find_alerts

    policies = [policy_of(entry) for entry in entries]
    mailing = Mailing(site, policies, Mode(to_users=send, to_admins=send, compose=preview))
    alerts = find_alerts(site, policies, history())
    mailing.notify(alerts)
    for _, offender, letter in mailing.letters if preview else ():
        click.echo(letter.shown(offender.owner), err=True)
    return alerts_report(site, alerts, mailing.outcomes)
