"""What a notice says."""

import shlex
from importlib.resources import files
from pathlib import Path

from gputally.actions.addresses import greeting
from gputally.config.load import Config
from gputally.config.settings import Settings
from gputally.model.encoding import decode_text
from gputally.model.errors import SourceError
from gputally.model.units import whole_if_exact
from gputally.render.mail import Letter, centred_table, fill
from gputally.reports.alerts import Offender
from gputally.reports.entries import Policy

_INDENT = "   "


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
        "GREETING": greeting(settings, offender.owner),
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
