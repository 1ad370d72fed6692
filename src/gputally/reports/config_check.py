"""Is the config right?"""

import time
from importlib import import_module

from msgspec import Struct

from gputally.config.decode import canonical
from gputally.config.load import SECTIONS, Config, Entry
from gputally.model.checks import Check, Status
from gputally.model.errors import UsageError
from gputally.model.report import Column, Kind, Report, Table
from gputally.reports.alerts.entries import Policy, policy_of
from gputally.reports.price_checks import written_price_checks

# Where each section's settings are declared. They are imported only to be checked.
_SECTION_TYPES = {
    "telemetry": "gputally.sources.telemetry.settings:TelemetrySettings",
    "kubernetes": "gputally.sources.kubernetes.settings:KubernetesSettings",
    "health": "gputally.pipeline.health.limits:Limits",
    "collect": "gputally.collect.settings:CollectSettings",
    "advice": "gputally.model.advice:AdviceSettings",
    "serve": "gputally.web.settings:ServeSettings",
    "notices": "gputally.config.notices:NoticeSettings",
    "statements": "gputally.config.statements:StatementSettings",
}
_OLD_KEYS = {
    "num_cores_threshold": "num_cores_per_gpu",
    "gpu_mem_threshold": "gpu_mem_usage_max",
    "cpu_mem_threshold": "cpu_mem_usage_per_gpu",
}


def check_config(config: Config) -> tuple[list[Check], list[Policy]]:
    """Each section and entry is checked on its own, so that one run shows every mistake."""
    source = f"{config.path} is valid." if config.path else "There is no file: defaults apply."
    checks, policies = [Check("settings", Status.OK, source)], []
    if config.ignored:
        detail = f"These have no effect in gputally: {', '.join(config.ignored)}."
        checks.append(Check("unused keys", Status.WARNING, detail))
    checks += written_price_checks(config.settings)
    for name in (name for name in SECTIONS if name in config.sections):
        try:
            settings = config.section(name, section_type(name))
            if name == "telemetry":
                import_module("gputally.sources.telemetry.exporters").Tables(settings)
            checks.append(Check(name, Status.OK, "Its settings are valid."))
        except UsageError as error:
            checks.append(failure(name, error))
    for entry in config.entries:
        try:
            policies.append(policy_of(entry))
            checks.append(_entry_check(entry))
        except UsageError as error:
            checks.append(failure(entry.name, error))
    return checks, policies


def _entry_check(entry: Entry) -> Check:
    keys = {canonical(key).replace("-", "_") for key in entry.values}
    if entry.rule == "gpu-model-too-powerful" and (old := sorted(keys & _OLD_KEYS.keys())):
        detail = f"{', '.join(old)} limits this entry to jobs on one GPU, as it once did."
        remedy = f"Job Defense Shield 1.3 ignores it. Its successor is {_OLD_KEYS[old[0]]}."
        return Check(entry.name, Status.WARNING, detail, remedy)
    return Check(entry.name, Status.OK, "Its settings are valid.")


def section_type(name: str) -> type[Struct]:
    module, _, attribute = _SECTION_TYPES[name].partition(":")
    declared: type[Struct] = getattr(import_module(module), attribute)
    return declared


def require_valid(config: Config) -> None:
    if failed := [each for each in check_config(config)[0] if each.status is Status.FAILED]:
        raise UsageError("\n".join(f"{each.detail} {each.remedy or ''}".strip() for each in failed))


def failure(name: str, error: UsageError) -> Check:
    """Our messages end with their remedy."""
    detail, stop, remedy = str(error).partition(". ")
    return Check(name, Status.FAILED, detail + stop.strip(), remedy or None)


def config_report(checks: list[Check]) -> Report:
    table = Table(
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
    return Report(name="config-check", title="Config", as_of=time.time(), tables=[table])
