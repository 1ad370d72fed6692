"""Mails the owners that an alert found: each once in a period, and only when told to."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

from msgspec import Struct

from gputally.actions.addresses import address_of, check_mail_settings
from gputally.actions.notice import compose, read_template
from gputally.actions.violation_log import ViolationLog, partitions_key
from gputally.actions.workdays import is_workday
from gputally.model.errors import SourceError, UsageError
from gputally.model.units import SECONDS_PER_DAY, SECONDS_PER_HOUR
from gputally.model.window import local_time
from gputally.render.mail import Letter, as_message
from gputally.reports.alerts import Alert, Offender, Outcome
from gputally.reports.entries import Policy
from gputally.reports.site import Site

# A weekly run that starts a little earlier than the last, or across a change of the clocks,
# must not skip a week.
MAX_SLACK_SECONDS = 3 * SECONDS_PER_HOUR


class Mode(Struct, frozen=True, kw_only=True):
    to_users: bool = False  # Only this writes to the logs.
    to_admins: bool = False
    compose: bool = False  # Write the letters even if none is sent.

    @property
    def sends(self) -> bool:
        return self.to_users or self.to_admins


def mail_history(site: Site, policy: Policy, offender: Offender) -> list[float]:
    """Entries with the same cluster and partitions share it, whatever they are called."""
    clusters = {finding["cluster"] or "" for finding in offender.findings}
    log = ViolationLog(site.settings, policy.kind)
    return log.sent_at(offender.owner, clusters, partitions_key(policy.rule.partitions))


class Mailing:
    def __init__(self, site: Site, policies: list[Policy], mode: Mode) -> None:
        """Refuses wrong settings at once, before the history is read."""
        self.outcomes: list[Outcome] = []
        self.letters: list[tuple[Policy, Offender, Letter]] = []
        self._site = site
        self._mode = mode
        self._unreachable: SourceError | None = None
        if mode.sends and (site.simulated or site.anonymized):
            raise UsageError("This input is simulated or anonymized, so nobody can be mailed.")
        if mode.sends:
            check_mail_settings(site.settings, policies)
        self._workday = not mode.sends or is_workday(site.settings, local_time(time.time()).date())
        window = site.window
        self._days = (
            window.seconds / SECONDS_PER_DAY if window and window.start else site.settings.days
        )

    def notify(self, alerts: Sequence[Alert]) -> None:
        for alert in alerts:
            if alert.offenders:
                self._notify(alert.policy, alert.offenders)

    def _notify(self, policy: Policy, offenders: list[Offender]) -> None:
        site, mode = self._site, self._mode
        log = ViolationLog(site.settings, policy.kind)
        outcomes: dict[str, tuple[str, str | None]] = {}
        first = len(self.letters)
        try:
            template = read_template(site.config, policy) if mode.sends or mode.compose else None
            with log.locked() if mode.to_users else nullcontext():
                for offender in offenders:
                    outcomes[offender.owner] = self._try(policy, offender, template, log)
        except OSError as error:
            self._fail(
                f"Cannot write in {log.folder}: {error.strerror}. Check violation-logs-path."
            )
        except SourceError as error:
            self._fail(str(error))
        for offender in offenders:
            status, detail = outcomes.get(offender.owner, ("failed", "see the problems"))
            self.outcomes.append(Outcome(policy.name, offender.owner, "mail", status, detail))
        for _, _, letter in self.letters[first:] if mode.to_admins else ():
            for address in policy.rule.admin_emails:
                with site.remarks.tolerating("mail"):
                    self._send(letter, address)

    def _try(
        self, policy: Policy, offender: Offender, template: str | None, log: ViolationLog
    ) -> tuple[str, str | None]:
        try:
            if held := self._reason_to_hold(policy, offender):
                return "suppressed", held
            if template is None:
                return "dry-run", None
            letter = compose(self._site.settings, policy, offender, template, self._days)
            if self._mode.to_users:
                self._mail_and_log(policy, offender, letter, log)
        except SourceError as error:
            self._fail(str(error))
            return "failed", str(error)
        self.letters.append((policy, offender, letter))
        return "done" if self._mode.to_users else "dry-run", None

    def _reason_to_hold(self, policy: Policy, offender: Offender) -> str | None:
        settings = self._site.settings
        # A window longer than `days` would otherwise bring the same jobs up again.
        gap = max(self._days, settings.days) * SECONDS_PER_DAY
        sent = mail_history(self._site, policy, offender)
        if sent and time.time() - sent[-1] < gap - min(MAX_SLACK_SECONDS, gap / 8):
            return f"last mailed {local_time(sent[-1]):%Y-%m-%d %H:%M}"
        if not self._workday:
            return "today is not a workday"
        if address_of(settings, offender) is None:
            return "no address: add one under external-emails"
        return None

    def _mail_and_log(
        self, policy: Policy, offender: Offender, letter: Letter, log: ViolationLog
    ) -> None:
        owner, rule = offender.owner, policy.rule
        intent = log.intent(owner)
        if intent.exists():
            self._fail(f"An earlier run stopped as it mailed {owner}, who may get the mail twice.")
        intent.write_text(f"{policy.name}\n")  # It also proves that the log can be written.
        try:
            self._send(letter, address_of(self._site.settings, offender) or "")
        except SourceError as error:
            intent.unlink()
            raise SourceError(f"{error} The next run tries again.") from None
        rows = [
            {
                "User": owner,
                "Cluster": finding["cluster"] or "",
                "Alert-Partitions": partitions_key(rule.partitions),
                **{column.heading: column.text(finding) for column in rule.LOG_COLUMNS},
            }
            for finding in offender.findings
        ]
        log.append(owner, rows, time.time())
        intent.unlink()

    def _send(self, letter: Letter, address: str) -> None:
        from gputally.actions.smtp import UnreachableError, deliver

        settings = self._site.settings
        if self._unreachable:
            raise self._unreachable
        message = as_message(
            letter, sender=settings.sender or "", to=address, reply_to=settings.reply_to
        )
        try:
            deliver(settings, message)
        except UnreachableError as error:
            self._unreachable = error
            raise

    def _fail(self, message: str) -> None:
        self._site.remarks.problem("mail", message)
