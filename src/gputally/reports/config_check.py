"""Is the config right?"""

import time
from importlib import import_module

from gputally.config.load import SECTIONS, Config
from gputally.model.checks import Check, Status
from gputally.model.errors import UsageError
from gputally.model.report import Column, Kind, Report, Table
from gputally.reports.entries import Policy, policy_of
from gputally.rules import RULE_NAMES

# Where each section's settings are declared. They are imported only to be checked.
_SECTION_TYPES = {
    "telemetry": "gputally.sources.telemetry.settings:TelemetrySettings",
    "kubernetes": "gputally.sources.kubernetes.settings:KubernetesSettings",
    "health": "gputally.analysis.health.limits:Limits",
}


def check_config(config: Config) -> tuple[list[Check], list[Policy]]:
    """Each section and entry is checked on its own, so that one run shows every mistake."""
    source = f"{config.path} is valid." if config.path else "There is no file: defaults apply."
    checks, policies = [Check("settings", Status.OK, source)], []
    if config.ignored:
        detail = f"These have no effect in gputally: {', '.join(config.ignored)}."
        checks.append(Check("unused keys", Status.WARNING, detail))
    for name in (name for name in SECTIONS if name in config.sections):
        module, _, attribute = _SECTION_TYPES[name].partition(":")
        try:
            config.section(name, getattr(import_module(module), attribute))
            checks.append(Check(name, Status.OK, "Its settings are valid."))
        except UsageError as error:
            checks.append(failure(name, error))
    for entry in config.entries:
        if entry.rule not in RULE_NAMES:
            detail = f"gputally has no rule {entry.rule}, so this entry is neither checked nor run."
            checks.append(Check(entry.name, Status.WARNING, detail))
            continue
        try:
            policies.append(policy_of(entry))
            checks.append(Check(entry.name, Status.OK, "Its settings are valid."))
        except UsageError as error:
            checks.append(failure(entry.name, error))
    return checks, policies


def failure(name: str, error: UsageError) -> Check:
    """Our messages end with their remedy."""
    detail, stop, remedy = str(error).partition(". ")
    return Check(name, Status.FAILED, detail + stop.strip(), remedy or None)


def checks_table(checks: list[Check]) -> Table:
    return Table(
        name="checks",
        title="Checks",
        columns=[
            Column("check"),
            Column("status", Kind.STATUS),
            Column("detail", Kind.PROSE),
            Column("remedy", Kind.PROSE, optional=True),
        ],
        rows=[
            {"check": c.check, "status": c.status.value, "detail": c.detail, "remedy": c.remedy}
            for c in checks
        ],
    )


def config_report(checks: list[Check]) -> Report:
    return Report(
        name="config-check", title="Config", as_of=time.time(), tables=[checks_table(checks)]
    )
