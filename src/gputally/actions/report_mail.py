"""Mails the tables of a run to the operators."""

import time

from gputally.actions.addresses import check_addresses, check_real_input, check_sender
from gputally.actions.mailer import Mailer, Part
from gputally.dataset.base import Dataset
from gputally.model.errors import UsageError
from gputally.render.mail import fill

SUBJECT = "Cluster Utilization Report"


def check_report_settings(data: Dataset) -> None:
    settings = data.settings
    check_real_input(data)
    if not (settings.sender and settings.report_emails):
        raise UsageError("--report needs sender and report-emails in the config. Add them.")
    check_sender(settings)
    check_addresses("report-emails", settings.report_emails)


def mail_report(data: Dataset, text: str) -> None:
    """Whatever the day. A refused copy is a problem, and the others still go."""
    check_report_settings(data)
    mailer, mail = Mailer(data, time.time), fill(SUBJECT, "<REPORT>\n", {"REPORT": text})
    entry = {"rule": "report", "kind": "report", "action": "report"}
    for address in dict.fromkeys(data.settings.report_emails):
        with data.remarks.tolerating("mail"):
            mailer.send_logged(mail, address, [Part(entry)])
