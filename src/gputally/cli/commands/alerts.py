from typing import Annotated

import click

from gputally.cli.frame import command_for
from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.reports.alerts.request import AlertsRequest
from gputally.reports.request import Option
from gputally.rules import STOPPING_RULE


# It is declared here, where neither the Python functions nor the server can reach it.
class ActOnAlertsRequest(AlertsRequest, frozen=True):
    """Find the jobs that break the config's rules, and tell their owners.

    RULE is a rule, which picks all of its entries, or one entry's name.

    \b
    gputally alerts gpu-model-too-powerful --config site.yaml
    gputally alerts --send --digest
    gputally alerts cancel-zero-gpu-jobs --enforce
    """

    send: Annotated[bool, Option("Tell the owners. Without it nothing is sent or written.")] = False
    enforce: Annotated[
        bool,
        Option(f"Let {STOPPING_RULE} and hung-job warn of a stop, and stop jobs as configured."),
    ] = False
    digest: Annotated[bool, Option("Gather each person's findings into one mail.")] = False
    preview: Annotated[bool, Option("Also show each mail's text, on standard error.")] = False

    @property
    def is_dry_run(self) -> bool:
        return not (self.send or self.enforce)

    def answer(self, data: Dataset) -> Report:
        if not (self.send or self.enforce or self.preview):
            return super().answer(data)
        from gputally.reports.alerts.entries import start_alerts

        chosen = start_alerts(data, self.rule, acting=self.send or self.enforce)
        # Only now, so that Polars loads while the scheduler answers.
        from gputally.actions.alerting import act_on_alerts

        report, mails = act_on_alerts(
            data,
            chosen,
            send=self.send,
            stop=self.enforce,
            digest=self.digest,
            preview=self.preview,
        )
        for owner, mail in mails if self.preview else ():
            click.echo(mail.shown(owner), err=True)
        return report


command = command_for("alerts", ActOnAlertsRequest)
