"""The lines of `config check` that are about mailing."""

from gputally.actions.addresses import check_mail_settings
from gputally.actions.notice import read_template
from gputally.actions.workdays import is_workday
from gputally.config.load import Config
from gputally.model.checks import Check, Status
from gputally.model.errors import SourceError, UsageError
from gputally.model.window import local_time
from gputally.render.mail import PLACEHOLDER
from gputally.reports.entries import Policy


def mail_checks(config: Config, policies: list[Policy]) -> list[Check]:
    if not policies:
        return []
    return [_settings(config, policies), *(_template(config, policy) for policy in policies)]


def _settings(config: Config, policies: list[Policy]) -> Check:
    settings = config.settings
    try:
        check_mail_settings(settings, policies)
        is_workday(settings, local_time(0).date())
    except UsageError as error:
        return Check(
            "mail", Status.WARNING, "Reports run, but mailing would be refused.", str(error)
        )
    server = f"{settings.smtp_server}:{settings.smtp_port}"
    return Check("mail", Status.OK, f"From {settings.sender}, through {server} (not contacted).")


def _template(config: Config, policy: Policy) -> Check:
    name = f"{policy.name} template"
    try:
        used = set(PLACEHOLDER.findall(read_template(config, policy)))
    except SourceError as error:
        return Check(name, Status.WARNING, "Its mails would not be sent.", str(error))
    if unset := [
        f"<{key}>" for key, v in policy.rule.placeholders().items() if v is None and key in used
    ]:
        detail = f"{', '.join(unset)} would stay in the mail as it is."
        return Check(name, Status.WARNING, detail, "Set its key in the entry, or remove it.")
    return Check(name, Status.OK, "It can be read and filled in.")
