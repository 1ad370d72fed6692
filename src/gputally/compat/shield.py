"""Job Defense Shield's command line, on our engine."""

import argparse
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from gputally.actions.violation_log import ViolationLog
from gputally.compat.shield_names import ALERTS, REPORTS
from gputally.config.load import Config
from gputally.model.errors import UsageError
from gputally.model.progress import Progress
from gputally.model.remarks import Problem
from gputally.model.units import SECONDS_PER_DAY
from gputally.reports.entries import chosen_entries, policy_of, start_history
from gputally.reports.site import Site
from gputally.rules import RULE_NAMES

CHECK_DAYS = 60
_NOT_OFFERED = [
    name for name in (*ALERTS, *REPORTS, "report", "dump-files") if name not in RULE_NAMES
]
_OUR_OPTIONS = ("scheduler", "kubeconfig", "prometheus", "fields", "timeout")


class _Parser(argparse.ArgumentParser):
    """argparse and not click, because cron lines may shorten a long flag."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `gputally shield --help`.")


def _parser() -> _Parser:
    parser = _Parser(prog="gputally shield", description="Job Defense Shield's flags and layouts.")
    add = parser.add_argument
    for name in (name for name in ALERTS if name in RULE_NAMES):
        add(f"--{name}", dest="rules", action="append_const", const=name, help="run this alert")
    for name in _NOT_OFFERED:
        add(f"--{name}", dest="refused", action="append_const", const=name, help=argparse.SUPPRESS)
    add("-d", "--days", metavar="N", help="the window, and the least gap between two mails (7)")
    add("-S", "--starttime", metavar="TIME", help="the window's start, as YYYY-MM-DDTHH:MM:SS")
    add("-E", "--endtime", metavar="TIME", help="the window's end")
    add("-M", "--clusters", metavar="LIST", help="only these clusters")
    add("-r", "--partition", metavar="LIST", default="", help="only these partitions")
    add("-s", "--strict-start", action="store_true", help="count no hours from before the window")
    add("--config-file", metavar="PATH", help="by default ./config.yaml, or gputally's own")
    add("--email", action="store_true", help="mail the users, with copies to admin_emails")
    add("--no-emails-to-users", action="store_true", help="with --email; the logs stay as they are")
    add("--no-emails-to-admins", action="store_true", help="with --email")
    add("--check", action="store_true", help="show who was mailed, and when")
    add("--from", dest="saved", action="append", metavar="PATH", help="read saved output")
    for name in _OUR_OPTIONS:
        add(f"--{name}", help="as for the other commands")
    return parser


def run_shield(
    arguments: Sequence[str],
    read_config: Callable[[str | None, dict[str, Any]], Config],
    progress: Progress,
) -> tuple[str, list[Problem]]:
    flags = _parser().parse_args(arguments)
    _refuse_wrong_usage(flags)
    local = "config.yaml" if Path("config.yaml").is_file() else None
    options = {name: getattr(flags, name) for name in ("days", *_OUR_OPTIONS)}
    options |= {"cluster": flags.clusters, "from": tuple(flags.saved or ())}
    config = read_config(flags.config_file or local, options)
    if flags.starttime or flags.endtime:
        config = read_config(flags.config_file or local, options | _window(flags, config))
    site = Site(config, progress=progress)
    text = _history(site, flags.rules) if flags.check else _alerts(site, flags)
    return text, site.remarks.problems


def _refuse_wrong_usage(flags: argparse.Namespace) -> None:
    offered = ", ".join(f"--{name}" for name in ALERTS if name in RULE_NAMES)
    if flags.refused:
        raise UsageError(f"gputally does not offer --{flags.refused[0]}. It has {offered}.")
    if not flags.rules:
        raise UsageError(f"Name an alert: {offered}.")
    if (flags.no_emails_to_users or flags.no_emails_to_admins) and not flags.email:
        raise UsageError("--no-emails-to-users and --no-emails-to-admins need --email. Add it.")
    if flags.email and (flags.starttime or flags.endtime):
        raise UsageError("--email speaks of the past days, so it takes --days, not -S or -E.")


def _window(flags: argparse.Namespace, config: Config) -> dict[str, str | None]:
    try:
        start, end = (
            datetime.fromisoformat(text).timestamp() if text else None
            for text in (flags.starttime, flags.endtime)
        )
    except ValueError as error:
        raise UsageError(f"-S and -E: {error}. Write it like 2026-12-01T08:00:00.") from None
    seconds = config.settings.days * SECONDS_PER_DAY
    start = start or (end or 0) - seconds
    return {"since": f"{start:.0f}", "until": f"{end or start + seconds:.0f}"}


def _history(site: Site, rules: list[str]) -> str:
    from gputally.compat import shield_text

    days = CHECK_DAYS if site.settings.days == 7 else max(1, round(site.settings.days))
    return "\n".join(
        shield_text.history(site, name, ViolationLog(site.settings, name), days)
        for name in dict.fromkeys(rules)
    )


def _alerts(site: Site, flags: argparse.Namespace) -> str:
    entries = chosen_entries(site, flags.rules)
    history = start_history(site, entries, [name for name in flags.partition.split(",") if name])
    # Polars loads while the scheduler answers.
    from gputally.actions.mailing import Mailing, Mode
    from gputally.compat import shield_text
    from gputally.reports.alerts import find_alerts

    policies = [policy_of(entry) for entry in entries]
    mode = Mode(
        to_users=flags.email and not flags.no_emails_to_users,
        to_admins=flags.email and not flags.no_emails_to_admins,
        compose=flags.email,
    )
    mailing = Mailing(site, policies, mode)
    alerts = find_alerts(site, policies, history(), clip_start=flags.strict_start)
    if flags.email:
        mailing.notify(alerts)
    parts = [letter.shown(offender.owner) for _, offender, letter in mailing.letters]
    parts += [shield_text.alert_table(site, alert) for alert in alerts]
    return "\n".join(filter(None, [*shield_text.information(site, alerts), *parts]))
