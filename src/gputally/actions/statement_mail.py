"""Mails each group's closed statement to its contacts, once.

The store says who has had it, not the audit log, so that it holds from any machine.
"""

import time
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from gputally.actions.addresses import check_addresses, check_real_input, check_sender
from gputally.actions.mailer import TWICE, Mailer, Part
from gputally.actions.smtp import UnconfirmedError
from gputally.config.statements import StatementSettings
from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError, UsageError
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.statement import NO_GROUP, Statement
from gputally.render.mail import Mail
from gputally.render.page import as_html
from gputally.render.terminal import Terminal
from gputally.render.text import printable
from gputally.reports.statement.report import report_of
from gputally.store.statements import Recipient, Statements

_ABANDONED_SECONDS = 3600  # A mail that is unconfirmed for this long is tried again.
_COLUMNS = [
    Column("group"),
    Column("to"),
    Column("status", Kind.STATUS),
    Column("sent_at", Kind.TIME, optional=True),
]


def check_statement_mail(data: Dataset) -> None:
    settings, contacts = data.settings, _contacts(data)
    check_real_input(data)
    if not (settings.sender and contacts):
        raise UsageError(
            "Mailing needs sender and statements.contacts in the config, such as "
            "`statements: {contacts: {physics: [lee@example.org]}}`."
        )
    check_sender(settings)
    check_addresses("statements.contacts", [each for own in contacts.values() for each in own])


def mail_statements(data: Dataset, log: Statements, statement: Statement, by: str) -> Table:
    """A mail that fails is a problem, and the others still go."""
    contacts, rows = _contacts(data), list[Row]()
    send = partial(_send_once, data, Mailer(data, time.time), log, by)
    for group, lines in groupby(statement.lines, lambda line: line.item.group or NO_GROUP):
        if not contacts.get(group):
            rows.append({"group": group, "status": "no contact"})
            continue
        mail = _mail(replace(statement, lines=list(lines)))
        for address in dict.fromkeys(contacts[group]):
            recipient = statement.month, group, address
            row = {"group": group, "to": address, "status": send(recipient, mail)}
            rows.append(row | {"sent_at": log.sent_at(recipient)})
    return Table(name="mails", title="Mails", columns=_COLUMNS, rows=rows)


def _send_once(
    data: Dataset, mailer: Mailer, log: Statements, by: str, recipient: Recipient, mail: Mail
) -> str:
    (month, group, address), now = recipient, time.time()
    if not log.claim_mail(recipient, now):
        if not log.reclaim_mail(recipient, now, now - _ABANDONED_SECONDS):
            return "sent before" if log.sent_at(recipient) else "unconfirmed"
        data.remarks.problem("mail", TWICE.format(address))
    entry = {"rule": "statement", "kind": "statement", "action": "mail", "by": by}
    try:
        mailer.send_logged(mail, address, [Part(entry | {"detail": f"{month}: {group}"})])
    except SourceError as error:
        data.remarks.problem("mail", str(error))
        if isinstance(error, UnconfirmedError):
            return "unconfirmed"
        log.release_mail(recipient)
        return "failed"
    log.mark_sent(recipient, time.time())
    return "sent"


def _mail(statement: Statement) -> Mail:
    report = report_of(statement, as_of=time.time(), simulated=False)
    subject = printable(f"{statement.issuer}: {report.title}")
    return Mail(subject, Terminal().render(report), as_html(report))


def _contacts(data: Dataset) -> dict[str, tuple[str, ...]]:
    return data.config.section("statements", StatementSettings).contacts
