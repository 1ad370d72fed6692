"""What a notice says, and to whom it goes."""

import pwd
import re
import shlex
from contextlib import suppress
from email.utils import parseaddr
from importlib.resources import files
from pathlib import Path

from gputally.config.load import Config
from gputally.config.settings import Settings
from gputally.model.encoding import decode_text
from gputally.model.errors import SourceError, UsageError
from gputally.model.units import whole_if_exact
from gputally.render.mail import Letter, centred_table, fill
from gputally.reports.alerts import Offender
from gputally.reports.entries import Policy

_INDENT = "   "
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


def read_template(config: Config, policy: Policy) -> str:
    """From email-files-path; without that, from beside the config, or else our own."""
    own = policy.kind.replace("-", "_") + ".txt"
    name, folder = policy.rule.email_file, config.settings.email_files_path
    beside = config.path.parent if config.path else Path()
    file = Path(folder or beside).expanduser() / (name or own)
    if not name or (name == own and not folder and not file.exists()):
        return files("gputally.rules.policies").joinpath(own).read_text()
    try:
        return decode_text(file.read_bytes()).replace("\r\n", "\n")
    except OSError as error:
        raise SourceError(
            f"{policy.name}: cannot read its email_file, {file}: {error.strerror}. Check "
            "email-files-path, or remove email_file to use the default text."
        ) from None


def compose(
    settings: Settings, policy: Policy, offender: Offender, template: str, days: float
) -> Letter:
    rule, findings, run = policy.rule, offender.findings, offender.first_run
    columns = rule.MAIL_COLUMNS
    rows = [
        [text + each.unit if (text := each.text(finding)) else "--" for each in columns]
        for finding in findings
    ]
    table = centred_table(
        [each.heading for each in columns], rows, [each.numeric for each in columns]
    )

    def seen(name: str) -> list[str]:
        return sorted({finding[name] for finding in findings if finding[name]})

    listed = rule.partitions if "*" not in rule.partitions else ()
    command = ["gputally", "job", run.id, *(["--cluster", run.cluster] if run.cluster else [])]
    values: dict[str, object] = {
        "GREETING": _greeting(settings, offender.owner),
        "CLUSTER": ",".join(seen("cluster")) or "the cluster",
        "PARTITIONS": ",".join(listed or seen("pool")),
        "DAYS": round(days, 1),
        "NUM-JOBS": len(findings),
        "TABLE": "\n".join(_INDENT + line for line in table),
        "JOBSTATS": f"{_INDENT}$ jobstats {run.id}",
        "JOB-COMMAND": f"{_INDENT}$ {shlex.join(command)}",
        **rule.placeholders(),
    }
    texts = {
        name: str(whole_if_exact(value) if isinstance(value, float) else value)
        for name, value in values.items()
        if value is not None
    }
    return fill(rule.email_subject or rule.SUBJECT, template, texts)


def _greeting(settings: Settings, owner: str) -> str:
    if settings.greeting_method == "getent":
        with suppress(KeyError, IndexError, ValueError):  # No such user, or no name on record.
            return f"Hello {pwd.getpwnam(owner).pw_gecos.partition(',')[0].split()[0]} ({owner}),"
    return f"Hello {owner},"
