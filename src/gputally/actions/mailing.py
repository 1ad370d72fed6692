"""Tells the owners that an alert found: each once in a period, and only when told to."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product

from msgspec import Struct

from gputally.actions.addresses import (
    NO_ADDRESS,
    AddressBook,
    check_mail_settings,
    check_real_input,
)
from gputally.actions.mailer import TWICE, Mailer, Mode, Part
from gputally.actions.notice import CLOSING, compose, read_template
from gputally.config.notices import NoticeSettings
from gputally.dataset.base import Dataset
from gputally.model.actions import Action, ActionStatus
from gputally.model.announcement import Announcement
from gputally.model.errors import SourceError
from gputally.model.window import local_time
from gputally.render.mail import Mail, digest
from gputally.reports.alerts.announcements import finding_announcement, subjects_of
from gputally.reports.alerts.due import (
    days_judged,
    log_rows,
    unfinished_since,
    unlogged_mails,
    uses_mail,
    why_not_due,
)
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.exemptions import granted_exemptions
from gputally.reports.alerts.report import Alert, NoticeOutcome, Offender
from gputally.reports.alerts.violations import partitions_key
from gputally.reports.alerts.workdays import is_workday
from gputally.reports.audit import MAIL, journal_of
from gputally.rules import CARD_RULES, OPERATORS

_NO_ONE_ADDRESS = "its namespaces have different contacts: add the owner under external-emails"


class _Notice(Struct):
    """One owner's findings under one entry, on their way to a notice."""

    policy: Policy
    offender: Offender
    template: str | None = None
    addresses: tuple[str, ...] = ()
    status: str | None = None  # None while it is still to be sent.
    detail: str | None = None


class Mailing:
    def __init__(self, data: Dataset, policies: list[Policy], mode: Mode) -> None:
        """Refuses wrong settings at once, before the history is read."""
        self.outcomes: list[NoticeOutcome] = []
        self.mails: list[tuple[Policy, Offender, Mail]] = []
        self._data = data
        self._policies = policies
        self._mode = mode
        self._notices = data.config.section("notices", NoticeSettings)
        self._uses_mail = uses_mail(data)
        if mode.sends:
            check_real_input(data)
        if policies:
            granted_exemptions(data, acting=mode.sends)
        if mode.sends and self._uses_mail:
            check_mail_settings(data.config, policies)
        self._workday = not mode.sends or is_workday(data.settings, local_time(time.time()).date())
        self._addresses = AddressBook(data)
        self._mailer = Mailer(data, time.time)
        self._locked: set[str] = set()  # The rules whose violation logs this run holds.
        self._unlogged: list[Action] = []

    def notify(self, alerts: Sequence[Alert]) -> None:
        cases = [case for alert in alerts if alert.offenders for case in self._cases(alert)]
        announcements = [self._announcement(case) for case in cases if self._is_announced(case)]
        if self._uses_mail:
            self._mail(cases)
        for case in cases if self._uses_mail else ():
            outcome = case.status or "failed", case.detail
            self.outcomes.append(
                NoticeOutcome(case.policy.name, case.offender.owner, MAIL, *outcome)
            )
        if announcements:
            from gputally.actions.channels import Channels

            channels = Channels(self._data, time.time)
            self.outcomes += channels.announce(announcements, send=self._mode.to_users)

    def _cases(self, alert: Alert) -> list[_Notice]:
        policy, mode = alert.policy, self._mode
        cases = [_Notice(policy, offender) for offender in alert.offenders]
        try:
            wanted = mode.sends or mode.compose
            template = read_template(self._data.config, policy) if wanted else None
        except SourceError as error:
            return [self._failed(case, str(error)) for case in cases]
        for case in cases:
            case.template = template
        return cases

    def _mail(self, cases: list[_Notice]) -> None:
        with ExitStack() as locks:
            if self._mode.to_users:
                self._lock(cases, locks)
            try:
                self._unlogged = (
                    self._catch_up() if self._mode.to_users else unlogged_mails(self._data)
                )
            except SourceError as error:
                for case in (each for each in cases if each.status is None):
                    self._failed(case, str(error))
            gathered: defaultdict[tuple[str, tuple[str, ...]], list[_Notice]] = defaultdict(list)
            for case in (each for each in cases if each.status is None):
                try:
                    self._address_or_hold(case)
                except SourceError as error:
                    self._failed(case, str(error))
                if case.status is None and (self._mode.digest or self._notices.digest):
                    gathered[case.offender.owner, case.addresses].append(case)
                elif case.status is None:
                    self._send([case])  # At once: entries that share a log also share the gap.
            for own in gathered.values():
                self._send(own)
        if self._mode.to_users:
            copied = {each.name: self._copied(each) for each in self._policies}
            self._mailer.send_owed_copies(copied, unfinished_since(self._data))
        elif self._mode.to_admins:
            for policy, _, mail in self.mails:
                self._mailer.copy_unlogged(mail, policy.rule.admin_emails)

    def _copied(self, policy: Policy) -> tuple[str, ...]:
        """Who may get a copy of that entry's mails."""
        if policy.kind in CARD_RULES:
            return self._operators(policy)
        return policy.rule.admin_emails if self._mode.to_admins else ()

    def _operators(self, policy: Policy) -> tuple[str, ...]:
        return policy.rule.admin_emails or self._data.settings.report_emails

    def _lock(self, cases: list[_Notice], locks: ExitStack) -> None:
        """In one order, so that two runs at once cannot wait for each other."""
        for kind in sorted({case.policy.kind for case in cases}):
            log = self._mailer.violation_log(kind)
            try:
                locks.enter_context(log.locked())
                if not os.access(log.folder, os.W_OK):
                    raise PermissionError(0, "Permission denied")
                self._locked.add(kind)
            except OSError as error:
                message = (
                    f"Cannot write in {log.folder}: {error.strerror}. Check violation-logs-path."
                )
                for case in (each for each in cases if each.policy.kind == kind):
                    self._failed(case, message)

    def _catch_up(self) -> list[Action]:
        """Finishes what earlier runs left. Returns the mails that the violation logs still lack."""
        journal = journal_of(self._data)
        past = journal.read(unfinished_since(self._data)) if self._locked else []
        past = [each for each in past if each.action == MAIL and each.kind in self._locked]
        for left in (each for each in past if each.status is ActionStatus.INTENDED):
            with self._data.remarks.tolerating(MAIL):
                log = self._mailer.violation_log(left.kind)
                clusters = {each.cluster or "" for each in left.subjects}
                logged = log.sent_at(left.owner or "", clusters, left.topic)
                # Only a mail that was accepted gets into the violation log, in whole seconds.
                if at := next((at for at in logged if at >= int(left.at)), None):
                    journal.settle(left, at, ActionStatus.DONE, "A later run confirmed it.")
                else:
                    journal.settle(left, time.time(), ActionStatus.UNKNOWN)
                    self._data.remarks.problem(MAIL, TWICE.format(left.owner))
        return self._mailer.fill_violation_logs(past)

    def _address_or_hold(self, case: _Notice) -> None:
        offender = case.offender
        if reason := why_not_due(self._data, case.policy, offender, self._unlogged):
            case.status, case.detail = "suppressed", reason
        elif not (self._workday or offender.owner == OPERATORS):
            case.status, case.detail = "suppressed", "today is not a workday"
        elif case.template is None:
            case.status = "dry-run"
        elif self._mode.to_users:
            self._address(case)

    def _address(self, case: _Notice) -> None:
        owner, found = case.offender.owner, set[str | None]()
        if owner == OPERATORS:
            case.addresses = self._operators(case.policy)
        else:
            findings = case.offender.findings
            namespaces = {each["group"] if each["container"] else None for each in findings}
            found = {self._addresses.address_of(owner, namespace) for namespace in namespaces}
            # One namespace's contact must not learn of another's work.
            case.addresses = tuple(filter(None, found)) if len(found) == 1 else ()
        if not case.addresses:
            nobody = "no address: add admin_emails" if owner == OPERATORS else NO_ADDRESS
            case.status, case.detail = "suppressed", _NO_ONE_ADDRESS if len(found) > 1 else nobody

    def _send(self, cases: list[_Notice]) -> None:
        """One mail: that of a case, or a digest of several."""
        owner = cases[0].offender.owner
        greeting = "Hello," if owner == OPERATORS else self._addresses.greeting(owner)
        mails = [self._compose(case, greeting) for case in cases]
        whole = mails[0]
        if len(cases) > 1:
            whole = digest(greeting, [self._compose(case, "") for case in cases])
        addresses, failures, delivered = dict.fromkeys(cases[0].addresses), [], False
        # The operators have several addresses. Once one has the mail, the rest are owed a copy.
        for address in addresses:
            others = [each for each in addresses if each != address]
            parts = [self._part(*each, others) for each in zip(cases, mails, strict=True)]
            try:
                sent = self._mailer.send_logged(whole, address, parts)
            except SourceError as error:
                failures.append(str(error))
            else:
                self._unlogged += [each for each in sent if each.unlogged]
                delivered = True
                break
        for case, failure in product(cases, () if delivered else failures):
            self._failed(case, f"{failure} The next run tries again.")
        for case, mail in zip(cases, mails, strict=True):
            if delivered or not self._mode.to_users:
                case.status = "done" if delivered else "dry-run"
                self.mails.append((case.policy, case.offender, mail))

    def _compose(self, case: _Notice, greeting: str) -> Mail:
        template = case.template or ""
        template = template if greeting else template.replace("<GREETING>", "").replace(CLOSING, "")
        return compose(
            self._data,
            case.policy,
            case.offender,
            template,
            days_judged(self._data),
            greeting=greeting,
        )

    def _part(self, case: _Notice, mail: Mail, other_addresses: list[str]) -> Part:
        policy, offender = case.policy, case.offender
        fields = {"rule": policy.name, "kind": policy.kind, "action": MAIL, "owner": offender.owner}
        admins = policy.rule.admin_emails if self._mode.to_admins else ()
        return Part(
            fields
            | {"subjects": subjects_of(offender), "topic": partitions_key(policy.rule.partitions)},
            log_rows(policy, offender),
            copy_to=other_addresses if offender.owner == OPERATORS else admins,
            copy=mail,
        )

    def _is_announced(self, case: _Notice) -> bool:
        return self._notices.has_channels and case.status is None

    def _announcement(self, case: _Notice) -> Announcement:
        text = self._compose(case, "").text.strip()
        return finding_announcement(self._data, case.policy, case.offender, text)

    def _failed(self, case: _Notice, message: str) -> _Notice:
        self._data.remarks.problem(MAIL, message)
        case.status, case.detail = "failed", message
        return case
