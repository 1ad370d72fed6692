from collections.abc import Sequence
from typing import Annotated, ClassVar

import polars as pl
from msgspec import Meta

from gputally.model.hangs import HANG_SCHEMA, LEAST_SECONDS
from gputally.model.purpose import SERVER_NAME
from gputally.model.runs import Phase
from gputally.model.units import SECONDS_PER_MINUTE, Minutes
from gputally.model.window import local_time
from gputally.rules import columns, frame
from gputally.rules.columns import MAIL_ROWS, column, wrapped
from gputally.rules.conditions import Quantity
from gputally.rules.policies._idle import NOT_SUSPENDED
from gputally.rules.policies._stop_hung_jobs import StopHungJobs
from gputally.rules.quiet import USUAL_LIMIT_MINUTES, beyond_quiet_time
from gputally.rules.rule import Conditions, Cutoff, Finding, Rule

_LEAST_MINUTES = LEAST_SECONDS // SECONDS_PER_MINUTE
_Length = Annotated[float, Meta(ge=_LEAST_MINUTES, le=525_600, extra={"unit": "minutes"})]
_Period = Annotated[float, Meta(gt=0, le=525_600, extra={"unit": "minutes"})]
_HUNG = Quantity(
    pl.col("hung_minutes"), "its GPUs have no recent readings of power", "minutes"
).called("time in a hang", "minutes")
_RAN_ON = (pl.col("age_seconds") < pl.col("elapsed_seconds")).fill_null(False)
_SINCE = column("Hung-Since", "hung_since", lambda at: f"{local_time(at):%Y-%m-%d %H:%M}")
_FIGURES = (
    *(columns.GPUS, _SINCE),
    *(column("Before", "working_watts", round, " W"), column("Now", "hung_watts", round, " W")),
    column("GPU-Hours", "hung_hours", columns.hours_text),
)
# The others are the notice's, and mean nothing to a stop.
_SHARED = (
    "enabled cluster partitions excluded_partitions groups excluded_groups selector "
    "excluded_selector excluded_qos excluded_users nodelist exemptions report_title admin_emails "
    "do_not_cancel stop_namespaces evict_namespaces max_stops_per_pass fleet_guard_jobs "
    "sampling_period_minutes warnings_to_admin"
).split()


class HungJob(Rule, frozen=True, kw_only=True):
    """Runs that are hung at the window's end: their GPUs read busy, and have stopped working.

    It needs utilisation and power over time. [Hung jobs](hung-jobs.md) gives the method, what is
    not taken for a hang, and the measured rates. A new hang is told at once, however recent the
    last notice. No job is stopped unless `cancel_minutes` is set, and then only with `--enforce`
    and every safeguard of [Enforcement](enforcement.md).
    """

    TITLE: ClassVar = "Hung Jobs"
    SUBJECT: ClassVar = "Your job has probably hung"
    COST: ClassVar = "{hung_hours:,.1f} GPU-hours hung so far"
    CHANGE: ClassVar = (
        "See whether the job's log or checkpoints still advance. If not, save the stack of each "
        "rank (`py-spy dump --pid PID`), end the job, and restart it from its last checkpoint. Set "
        "a timeout on collectives, so that the next hang ends by itself."
    )
    RANK_BY: ClassVar = "hung_hours"
    MAIL_COLUMNS: ClassVar = (columns.JOB_ID, *_FIGURES)
    LOG_COLUMNS: ClassVar = (
        *(columns.JOB_ID, columns.PARTITION, *_FIGURES),
        columns.NoticeColumn("Hang", lambda row: f"{row['id']} {row['hung_since']:.0f}"),
    )
    NEWS_COLUMN: ClassVar = "Hang"

    hung_minutes: _Length = _LEAST_MINUTES  # How long it must be hung, for a warning too.
    # The most quiet time that an owner may declare. Unset: 240 for findings, and 0 for a stop.
    max_quiet_minutes: Minutes | None = None
    include_running_jobs: bool | None = True

    cancel_minutes: _Length | None = None  # Stop a job that has been hung this long. Unset: never.
    warning_minutes: _Length | None = None  # Warn of that. Unset: half of it, and at least 30.
    do_not_cancel: bool = False  # Say what would be stopped, and stop nothing.
    stop_namespaces: tuple[str, ...] = ()  # Where workloads may be stopped. `*` is a wildcard.
    evict_namespaces: tuple[str, ...] = ()  # Those of them where bare pods may be evicted.
    max_stops_per_pass: Cutoff = 5  # The rest wait for the next pass.
    fleet_guard_jobs: Cutoff = 4  # Stop nothing while this many jobs, and 90% of all, look hung.
    sampling_period_minutes: _Period = 15  # How often the rule is run with `--enforce`.
    warnings_to_admin: bool = False  # Copy the warnings to `admin_emails` too.

    def __post_init__(self) -> None:
        Rule.__post_init__(self)
        if self.warning_minutes and not self.cancel_minutes:
            raise ValueError("warning_minutes needs cancel_minutes. Add it")
        self.stopper()  # It checks their order.

    def stopper(self) -> StopHungJobs | None:
        if not self.cancel_minutes:
            return None
        warning = self.warning_minutes or max(self.cancel_minutes / 2, _LEAST_MINUTES)
        # What is not a finding yet is not warned of either. The grace stays as long.
        later = max(0, self.hung_minutes - warning)
        return StopHungJobs(
            **{name: getattr(self, name) for name in _SHARED},
            sliding_warning_minutes=warning + later,
            sliding_cancel_minutes=self.cancel_minutes + later,
            least_age_minutes=self.min_run_time,
            max_quiet_minutes=self.max_quiet_minutes or 0,
            all_gpus_idle=True,
        )

    def conditions(self) -> Conditions:
        running = (pl.col("phase") == Phase.HOLDING.value) | _RAN_ON
        is_named_so = pl.col("name").str.to_lowercase().str.contains(SERVER_NAME).fill_null(False)
        limit = USUAL_LIMIT_MINUTES if self.max_quiet_minutes is None else self.max_quiet_minutes
        return [
            frame.STATE.testing("is_running", "is", "running at the window's end", running),
            NOT_SUSPENDED,
            self.long_enough() if self.min_run_time else None,
            frame.ELAPSED_MINUTES.at_least("old_enough", self.hung_minutes),
            frame.HAS_GPUS,
            Quantity(pl.col("name"), "")
            .called("name")
            .testing("not_a_server", "is not", "a server", ~(frame.SERVES | is_named_so)),
            _HUNG.at_least("hung_minutes", self.hung_minutes),
            beyond_quiet_time(_HUNG, limit),
        ]

    def values(self) -> dict[str, pl.Expr]:
        return {name: pl.col(name) for name in HANG_SCHEMA if name != "hang_doubt"}

    def owner_values(self) -> dict[str, pl.Expr]:
        return {"hung_hours": pl.col("hung_hours").sum().round(6)}

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        leads = {_lead(row): row["id"] for row in reversed(findings)}
        said = [wrapped(f"{run}: {lead}", "    ") for lead, run in reversed(leads.items())]
        return {"EVIDENCE": "\n".join(said[:MAIL_ROWS])}


def _lead(row: Finding) -> str:
    if not row["stopped_card"]:
        where = "All its GPUs spin, so look for a rank that waits in another collective."
    else:
        where = f"Look first at the rank on {row['stopped_card']}, which stopped while others spin."
    fault = f" Tell the operators of this fault: {row['fault']}" if row["fault"] else ""
    return f"{where}{fault} This rests on {row['rests_on']}."


RULE = HungJob
