"""To whom a notice goes, and how it greets them."""

import pwd
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from gputally.config.load import Config
from gputally.config.notices import NoticeSettings
from gputally.config.settings import Settings
from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError, UsageError
from gputally.render.text import name_text
from gputally.reports.alerts.entries import Policy

NO_ADDRESS = "no address: add one under external-emails or notices.namespace-contacts"

_MAILBOX = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,63}"  # RFC 5321 promises no more.
_ADDRESS = re.compile(r"[A-Za-z0-9_.+'=-]+@[A-Za-z0-9.-]+")
_GIVEN_NAME = re.compile(r"[^\W\d_]+(?:[-'.][^\W\d_]*)*")


def check_mail_settings(config: Config, policies: Sequence[Policy]) -> None:
    """They are demanded only for mailing."""
    settings, notices = config.settings, config.section("notices", NoticeSettings)
    if settings.greeting_method == "custom":
        raise UsageError(
            "gputally runs no custom code. Set greeting-method to basic, getent or ldap."
        )
    other_ways = (
        settings.email_method == "ldap" or notices.namespace_contacts or notices.mail_domains
    )
    needed = {
        "sender": settings.sender,
        "email-domain-name": settings.email_domain_name or other_ways,
    }
    if absent := [key for key, value in needed.items() if not value]:
        raise UsageError(
            f"Mailing needs {' and '.join(absent)} in the config, such as "
            '`sender: hpc@example.org` and `email-domain-name: "@example.org"`.'
        )
    if "ldap" in (settings.email_method, settings.greeting_method):
        from gputally.actions.ldap import check_ldap_settings

        check_ldap_settings(settings)
    check_sender(settings)
    check_addresses("email-domain-name", [f"someone{each}" for each in _domains(settings, notices)])
    check_addresses("external-emails", settings.external_emails.values())
    check_addresses("report-emails", settings.report_emails)
    check_addresses("namespace-contacts", notices.namespace_contacts.values())
    check_addresses("admin_emails", [each for one in policies for each in one.rule.admin_emails])


def check_real_input(data: Dataset) -> None:
    if data.simulated or data.anonymized:
        raise UsageError("This input is simulated or anonymized, so nobody can be mailed.")


def check_sender(settings: Settings) -> None:
    check_addresses("sender", [settings.sender])
    check_addresses("reply-to", [settings.reply_to])


def check_addresses(key: str, texts: Iterable[str | None]) -> None:
    from email.utils import getaddresses

    for text in filter(None, texts):
        found = [address for _, address in getaddresses([text.rstrip(", ")])]
        if not (text.isprintable() and found and all(map(_ADDRESS.fullmatch, found))):
            raise UsageError(
                f"{key}: {text!r} is not a mail address. Write it like ann@example.org."
            )


class AddressBook:
    def __init__(self, data: Dataset) -> None:
        self._settings = data.settings
        self._notices = data.config.section("notices", NoticeSettings)
        self._remarks = data.remarks
        self._entries: dict[str, dict[str, list[str]]] = {}
        self._failure: SourceError | None = None

    def address_of(self, owner: str, namespace: str | None) -> str | None:
        """Anyone can write an owner label, so a name leads only to the site's own domains."""
        settings = self._settings
        contact = self._notices.namespace_contacts.get(namespace) if namespace else None
        if owner == namespace:  # Nobody is named, and this is no mailbox.
            return contact or settings.external_emails.get(owner)
        if owner in settings.external_emails:
            return settings.external_emails[owner]
        mailbox, at, domain = owner.partition("@")
        if not re.fullmatch(_MAILBOX, mailbox):
            return contact
        if at:
            own = at + domain.lower() in _domains(settings, self._notices)
            return owner if own else contact
        if settings.email_method == "ldap":
            listed = self._entry(owner).get(settings.ldap_mail.lower(), [""])[0]
            return listed if _ADDRESS.fullmatch(listed) else contact
        return (
            owner + _with_at(settings.email_domain_name) if settings.email_domain_name else contact
        )

    def greeting(self, owner: str) -> str:
        return name_text(self._greeting(owner))

    def _greeting(self, owner: str) -> str:
        settings = self._settings
        if settings.greeting_method == "getent":
            with suppress(KeyError, IndexError, ValueError):  # No such user, or no name on record.
                name = pwd.getpwnam(owner).pw_gecos.partition(",")[0].split()[0]
                return f"Hello {name} ({owner}),"
        if settings.greeting_method == "ldap":
            with self._remarks.tolerating("ldap"), suppress(KeyError, IndexError):
                name = self._entry(owner)[settings.ldap_displayname.lower()][0].split()[0]
                if _GIVEN_NAME.fullmatch(name):
                    return f"Hi {name} ({owner}),"
        return f"Hello {owner},"

    def _entry(self, owner: str) -> dict[str, list[str]]:
        from gputally.actions.ldap import look_up

        if self._failure:  # One wait for a dead server is enough, and wrong binds lock accounts.
            raise self._failure
        if owner not in self._entries:
            try:
                self._entries[owner] = look_up(self._settings, owner)
            except SourceError as error:
                self._failure = error
                raise
        return self._entries[owner]


def _domains(settings: Settings, notices: NoticeSettings) -> list[str]:
    return [
        _with_at(each).lower()
        for each in (settings.email_domain_name, *notices.mail_domains)
        if each
    ]


def _with_at(domain: str) -> str:
    return "@" + domain.removeprefix("@")
