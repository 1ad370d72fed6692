"""To whom a notice goes, and how it greets them."""

import pwd
import re
from contextlib import suppress
from email.utils import parseaddr

from gputally.config.settings import Settings
from gputally.model.errors import UsageError
from gputally.reports.alerts import Offender
from gputally.reports.entries import Policy

_MAILBOX = r"[A-Za-z0-9_][A-Za-z0-9_.+-]*"
_ADDRESS = re.compile(r"[A-Za-z0-9_.+'=-]+@[A-Za-z0-9.-]+")


def check_mail_settings(settings: Settings, policies: list[Policy]) -> None:
    """They are demanded only for mailing."""
    needed = {"sender": settings.sender, "email-domain-name": settings.email_domain_name}
    if settings.email_method != "simple" or settings.greeting_method not in ("basic", "getent"):
        raise UsageError(
            "gputally cannot use LDAP or custom code. Set email-method to simple and "
            "greeting-method to basic or getent."
        )
    if absent := [key for key, value in needed.items() if not value]:
        raise UsageError(
            f"Mailing needs {' and '.join(absent)} in the config, such as "
            '`sender: hpc@example.org` and `email-domain-name: "@example.org"`.'
        )
    addresses = [("sender", settings.sender), ("reply-to", settings.reply_to)]
    addresses.append(("email-domain-name", "someone" + _domain(settings)))
    addresses += [("external-emails", each) for each in settings.external_emails.values()]
    addresses += [("admin_emails", each) for one in policies for each in one.rule.admin_emails]
    for key, text in addresses:
        if text and not (text.isprintable() and _ADDRESS.fullmatch(parseaddr(text)[1])):
            raise UsageError(
                f"{key}: {text!r} is not a mail address. Write it like ann@example.org."
            )


def address_of(settings: Settings, offender: Offender) -> str | None:
    """Anyone can write an owner label, so a name leads only to the site's own domain."""
    owner, run = offender.owner, offender.first_run
    if owner in settings.external_emails:
        return settings.external_emails[owner]
    if run.system == "kubernetes" and owner == run.group:
        return None  # Only the namespace is known, and that is nobody's mailbox.
    mailbox = owner.removesuffix(_domain(settings))
    return mailbox + _domain(settings) if re.fullmatch(_MAILBOX, mailbox) else None


def _domain(settings: Settings) -> str:
    return "@" + (settings.email_domain_name or "").removeprefix("@")


def greeting(settings: Settings, owner: str) -> str:
    if settings.greeting_method == "getent":
        with suppress(KeyError, IndexError, ValueError):  # No such user, or no name on record.
            return f"Hello {pwd.getpwnam(owner).pw_gecos.partition(',')[0].split()[0]} ({owner}),"
    return f"Hello {owner},"
