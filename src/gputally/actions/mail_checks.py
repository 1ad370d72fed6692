"""The lines of `config check` that are about notices and enforcement."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import replace

from gputally.actions.addresses import check_mail_settings
from gputally.actions.notice import read_template
from gputally.config.load import Config
from gputally.config.notices import NoticeSettings
from gputally.dataset.base import Dataset
from gputally.dataset.connect.schedulers import owners_have_accounts
from gputally.dataset.live import LiveDataset
from gputally.dataset.open import open_dataset
from gputally.model.checks import Check, Status
from gputally.model.errors import GputallyError, SourceError, UsageError
from gputally.model.units import counted
from gputally.model.window import local_time
from gputally.render.mail import PLACEHOLDER
from gputally.reports.alerts.entries import Policy
from gputally.reports.alerts.workdays import is_workday
from gputally.reports.budgets import NOTICE_KIND
from gputally.reports.exemptions import name_checks
from gputally.rules.policies.cancel_zero_gpu_jobs import CancelZeroGpuJobs


def mail_checks(config: Config, policies: list[Policy]) -> list[Check]:
    try:
        notices = config.section("notices", NoticeSettings)
    except UsageError:  # The section's own line says what is wrong.
        return []
    names = _exempt_names(config, policies)
    if not policies:
        return names
    checks = [_settings(config, policies, notices), *_stale(config, policies, notices), *names]
    sound = 0
    for policy in policies:
        if isinstance(stopper := policy.rule.stopper(), CancelZeroGpuJobs):
            checks += _enforcement(config, policy, stopper)
        if stopper is policy.rule:
            continue
        if fault := _template_fault(config, policy):
            checks.append(fault)
        else:
            sound += 1
    detail = f"{counted(sound, 'template')} can be read and filled in."
    return [*checks, Check("templates", Status.OK, detail)] if sound else checks


def _settings(config: Config, policies: list[Policy], notices: NoticeSettings) -> Check:
    settings = config.settings
    if notices.has_channels and not settings.sender:
        return Check(
            "mail", Status.SKIPPED, "There is no sender, so only the other channels are used."
        )
    try:
        check_mail_settings(config, policies)
        is_workday(settings, local_time(0).date())
    except UsageError as error:
        return Check(
            "mail", Status.WARNING, "Reports run, but mailing would be refused.", str(error)
        )
    server = f"{settings.smtp_server}:{settings.smtp_port}"
    return Check("mail", Status.OK, f"From {settings.sender}, through {server} (not contacted).")


def _exempt_names(config: Config, policies: list[Policy]) -> list[Check]:
    """Saved input or a store's file can say who has work, without anything being contacted."""
    data: Dataset = LiveDataset(config)
    if config.settings.store and "://" not in config.settings.store:
        with suppress(GputallyError):
            data = open_dataset(config)
    with closing(data):
        # The owners of pods need have no account here, so only `doctor` can tell of them.
        unknowable = data.current and not owners_have_accounts(config)
        checks = [] if unknowable else [*name_checks(data, policies, ask=not data.current)]
    return checks + [
        Check("exemption", Status.FAILED, each.message)
        for each in data.remarks.problems
        if each.source == "exemptions"
    ]


def _stale(config: Config, policies: list[Policy], notices: NoticeSettings) -> Iterator[Check]:
    own = [each for policy in policies for each in policy.rule.exemptions]
    for each in (*notices.exemptions, *own):
        if each.ends_at <= time.time():
            detail = f"That of {', '.join(each.names)} ran out on {each.until}."
            yield Check("exemption", Status.WARNING, detail, "Remove or renew it.")
    known = {name for entry in config.entries for name in (entry.name, entry.rule)}
    known |= {name for each in config.settings.budgets for name in (each.name, NOTICE_KIND)}
    named = [each.rules for each in notices.exemptions] + [each.rules for each in notices.webhooks]
    for name in sorted({name for rules in named for name in rules} - known):
        detail = f"{name!r} is listed under `rules`, but no entry is called so or uses that rule."
        yield Check("notices", Status.WARNING, detail, "Mend the name.")


def _template_fault(config: Config, policy: Policy) -> Check | None:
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
    return None


def _enforcement(config: Config, policy: Policy, rule: CancelZeroGpuJobs) -> list[Check]:
    files = [getattr(rule, key) for key in rule.__struct_fields__ if key.startswith("email_file")]
    named = (replace(policy, rule=replace(rule, email_file=file)) for file in files if file)
    unread = [fault for each in named if (fault := _template_fault(config, each))]
    doubts = [
        (
            not rule.all_gpus_idle and rule.gpu_frac_threshold > 0.5,
            "A job with several GPUs is stopped even though some of them work"
            + (": one idle GPU is enough." if rule.gpu_frac_threshold == 1 else "."),
            "Set `all_gpus_idle: true` to stop a job only when all its GPUs are idle.",
        ),
        (
            rule.cancel_minutes and not rule.first_warning_minutes,
            "No job is stopped unwarned, so a warning goes out at half of cancel_minutes.",
            "Set first_warning_minutes to choose the time.",
        ),
        (
            any(not each.grace_seconds for each in rule.schedules()),
            "A job can be stopped by the very next pass after its warning.",
            "Warn earlier than you cancel.",
        ),
        (
            bool(rule.sliding_warning_minutes) != bool(rule.sliding_cancel_minutes),
            "The sliding window is off, as only one of its two keys is set.",
            "Set both sliding_warning_minutes and sliding_cancel_minutes.",
        ),
        (
            (rule.max_interactive_hours is None) != (rule.max_interactive_gpus is None),
            "Interactive jobs are not spared, as only one of the two keys is set.",
            "Set both max_interactive_hours and max_interactive_gpus.",
        ),
        (
            rule.min_run_time,
            "min_run_time has no effect on this rule.",
            "The windows say how long a job has.",
        ),
        (
            rule.enabled and not config.settings.prometheus,
            "It can warn and stop only on raw samples.",
            "Set `prometheus`, or give --prometheus.",
        ),
    ]
    found = [Check(policy.name, Status.WARNING, *words) for holds, *words in doubts if holds]
    return found + unread
