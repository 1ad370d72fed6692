"""What every rule is: typed settings, named conditions, and the words of its notice."""

from collections.abc import Sequence
from enum import Enum, auto
from importlib import import_module
from typing import Annotated, ClassVar

import polars as pl
from msgspec import Meta

from gputally.model.exemptions import Exemption
from gputally.model.hostlist import expand_hosts
from gputally.model.idle import MIN_COVERAGE_TO_JUDGE_PCT
from gputally.model.runs import Phase
from gputally.model.units import Minutes, Percent
from gputally.rules import OPERATORS, columns, frame
from gputally.rules.columns import Finding as Finding
from gputally.rules.columns import NoticeColumn as NoticeColumn
from gputally.rules.columns import hours_text as hours_text
from gputally.rules.conditions import Condition
from gputally.rules.exempting import unless_exempt
from gputally.rules.reach import Reach
from gputally.rules.selector import matching

Conditions = list[Condition | None]  # None: its threshold is not set.
Columns = tuple[NoticeColumn, ...]
Count = Annotated[int, Meta(ge=1)]
Cutoff = Annotated[int, Meta(ge=0)]  # 0 means all.
Positive = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]

RUNNING_JOBS = "include_running_jobs"
SERVING_CHANGE = (
    "A server that waits for requests need not hold a whole GPU meanwhile. Let it share a card (a "
    "MIG instance, a time slice or a fraction), or scale it down, to zero outside its busy hours."
)


class Judged(Enum):
    """What the rows of a rule's frame are."""

    RUNS = auto()
    CARDS = auto()  # In use now, though nobody holds them.
    FAULTS = auto()  # Health findings: a row for the operators, and one for each run that was hit.


class Rule(Reach, frozen=True, kw_only=True):
    """The settings and conditions that all rules share.

    A rule's docstring and the comment beside each of its settings are its reference page.
    """

    ALIASES: ClassVar = Reach.ALIASES | {"max_num_jobid": "max_num_jobid_admin"}
    JUDGED_BY_ENGINE: ClassVar[bool] = True
    JUDGES: ClassVar[Judged] = Judged.RUNS
    JOBS_ONLY: ClassVar[bool] = False  # It is about what a pod does not have.
    ABOUT_IDLE_GPUS: ClassVar[bool] = False  # So a server is advised to share or scale down.

    TITLE: ClassVar[str]
    SUBJECT: ClassVar[str]
    SAW: ClassVar[str] = ""  # The default notice's first paragraph, with placeholders.
    COST: ClassVar[str] = "{gpu_hours:,.1f} GPU-hours"  # Filled from the owner's row.
    CHANGE: ClassVar[str] = ""

    RANK_BY: ClassVar[str] = "gpu_hours"  # A column of the owner's row; most first.
    JOB_ORDER: ClassVar[tuple[str, ...]] = ("row",)
    MAIL_COLUMNS: ClassVar[Columns]
    MAIL_INDENT: ClassVar[int] = 4
    LOG_COLUMNS: ClassVar[Columns]
    PER_OWNER: ClassVar[tuple[str, ...]] = ()  # Which of "mail" and "log" have one row an owner.
    # A log column. A value that has not been told makes a notice due, however recent the last.
    NEWS_COLUMN: ClassVar[str | None] = None
    TABLE_COLUMNS: ClassVar[Columns] = (
        columns.USER,
        columns.GPU_HOURS,
        columns.JOBS,
        columns.JOB_IDS,
    )
    TABLE_ORDER: ClassVar[tuple[str, ...]] = ()  # If given, the table has a row for each run.

    excluded_partitions: tuple[str, ...] = ()  # Partitions or node groups to leave out.
    groups: tuple[str, ...] = ()  # Only these accounts or namespaces.
    excluded_groups: tuple[str, ...] = ()  # Accounts or namespaces to leave out.
    selector: str | None = None  # Only pods with these labels, written as for `kubectl -l`.
    excluded_selector: str | None = None  # Pods with these labels are left out.
    excluded_qos: tuple[str, ...] = ()  # QOS or priority classes to leave out.
    excluded_users: tuple[str, ...] = ()  # Owners to leave out of both mail and tables.
    nodelist: tuple[str, ...] = ()  # Only runs wholly on these nodes. Ranges are expanded.
    exemptions: tuple[Exemption, ...] = ()  # Work to leave alone, each with a reason and an end.
    min_run_time: Minutes = 0  # Leave out shorter runs.
    serving_min_run_time: Minutes | None = None  # The same, for the pods of a server.
    # A run with less of its GPU time measured is not judged.
    min_coverage_pct: Percent = MIN_COVERAGE_TO_JUDGE_PCT
    email_file: str | None = None  # The template, in `email-files-path`. Unset: the default text.
    email_subject: str | None = None  # In place of the rule's own.
    report_title: str | None = None  # In place of the rule's own.
    admin_emails: tuple[str, ...] = ()  # Each gets a copy of every mail.
    max_num_jobid_admin: Count = 3  # Ids shown for each owner in the operators' table.

    def __post_init__(self) -> None:
        self.places()  # It reads the host list and the selectors.

    def conditions(self) -> Conditions:
        """What a run must meet, beside `scope`."""
        raise NotImplementedError

    def values(self) -> dict[str, pl.Expr]:
        """The figures that a finding shows."""
        return {}

    def look_back_seconds(self) -> pl.Expr | None:
        """How much of a run's latest time its figures cover. Null: all of it."""
        return None

    def pause_seconds(self) -> float | None:
        """For a rule on model servers: the time without a request that it looks for."""
        return None

    def stopper(self) -> "Rule | None":
        """The rule by which it stops jobs, if it does."""
        return None

    def owner_values(self) -> dict[str, pl.Expr]:
        """Aggregates of an owner's selected runs, beside `jobs`, `gpu_hours` and `rank`."""
        return {}

    def among_others(self, owners: pl.DataFrame, started: pl.LazyFrame) -> pl.DataFrame:
        """Adds what takes all the owners to know. `started` is every run in `places`."""
        return owners

    def owner_conditions(self) -> Conditions:
        """What an owner's row must meet to be listed."""
        return []

    def notice_conditions(self) -> Conditions:
        """What it must meet for the owner to be told."""
        return self.owner_conditions()

    def mail_columns(self) -> Columns:
        return self.MAIL_COLUMNS

    def mailed_findings(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        return findings

    def placeholders(self) -> dict[str, object]:
        """Those made of settings, without brackets. One whose value is None stays in the text."""
        return {}

    def found_placeholders(
        self, totals: Finding, findings: Sequence[Finding], days: float
    ) -> dict[str, object]:
        """Those made of one owner's findings."""
        return {}

    def places(self) -> Conditions:
        # A list written as one string has been split at every comma, even inside brackets.
        hosts = list(expand_hosts(",".join(self.nodelist)))
        on_hosts = pl.col("nodes").str.split(",").list.eval(pl.element().is_in(hosts)).list.all()
        # Slurm keeps a cluster's name in lower case, however it was written.
        in_clusters = pl.col("cluster").is_in([*self.cluster, *map(str.lower, self.cluster)])
        wanted, unwanted = self.partitions, self.excluded_partitions
        only, but = self.selector, self.excluded_selector
        # A pod need not have a priority class or a node group, and a card has no account.
        none = pl.when(frame.IS_POD | (pl.col("owner") == OPERATORS)).then(pl.lit(""))
        qos, pool, group = (
            each.made(lambda name: pl.coalesce(name, none))
            for each in (frame.QOS, frame.POOL, frame.GROUP)
        )

        def in_pools(names: tuple[str, ...]) -> pl.Expr:
            if self.JUDGES is Judged.RUNS:
                return pool.value.is_in(list(names))
            # A card's node may be in several.
            return ("," + pool.value + ",").str.contains_any([f",{name}," for name in names])

        return [
            frame.CLUSTER.testing("cluster", "in", list(self.cluster), in_clusters)
            if self.cluster and not {"all", "*"} & set(self.cluster)
            else None,
            pool.testing("partitions", "in", list(wanted), in_pools(wanted))
            if wanted and "*" not in wanted
            else None,
            pool.testing("excluded_partitions", "not in", list(unwanted), ~in_pools(unwanted))
            if unwanted
            else None,
            group.among("groups", self.groups),
            group.not_among("excluded_groups", self.excluded_groups),
            frame.LABELS.testing("selector", "match", only, matching(only)) if only else None,
            frame.LABELS.testing("excluded_selector", "do not match", but, ~matching(but))
            if but
            else None,
            qos.not_among("excluded_qos", self.excluded_qos),
            frame.NODES.testing("nodelist", "all in", ",".join(self.nodelist), on_hosts)
            if hosts
            else None,
        ]

    def people(self) -> Conditions:
        excluded = frame.OWNER.not_among("excluded_users", self.excluded_users)
        return [excluded, *map(unless_exempt, self.exemptions)]

    def scope(self) -> Conditions:
        if self.JUDGES is not Judged.RUNS:
            return [*self.places(), *self.people()]
        phase, running, least = pl.col("phase"), self.judges_running(), self.serving_min_run_time
        holding = (phase == Phase.HOLDING.value) & (frame.IS_POD if running is None else running)
        wording = {True: "running or ended", False: "ended", None: "ended, or a running pod"}
        return [
            *self.places(),
            *self.people(),
            frame.STATE.testing(
                RUNNING_JOBS,
                "is",
                wording[running],
                pl.when(holding | (phase == Phase.ENDED.value))
                .then(True)
                .when(phase == Phase.WAITING.value)
                .then(False),
            )
            if self.JUDGED_BY_ENGINE
            else None,
            frame.MINUTES.at_least("serving_min_run_time", least).only_for(frame.SERVES)
            if least
            else None,
        ]

    def judges_running(self) -> bool | None:
        return self.include_running_jobs

    def long_enough(self) -> Condition:
        if self.min_run_time:
            return frame.MINUTES.at_least("min_run_time", self.min_run_time)
        return frame.ELAPSED_MINUTES.above("min_run_time", 0)

    def well_measured(self) -> Condition:
        """Thin coverage is no verdict either way: it makes the run one that is not judged."""
        enough = frame.COVERAGE_PCT.value.round(6) >= self.min_coverage_pct
        holds = pl.when(enough).then(True)
        return frame.COVERAGE_PCT.testing("min_coverage_pct", ">=", self.min_coverage_pct, holds)


class TopOwnersRule(Rule, frozen=True, kw_only=True):
    """A rule that ranks the owners, and looks only at the first of them."""

    num_top_users: Cutoff = 15  # Only this many owners are looked at; 0 means all.
    show_all_users: bool = False  # `shield` lists all of those, flagged or not.

    def among_top(self) -> Condition | None:
        return frame.of_owner("rank").at_most("num_top_users", self.num_top_users or None)


class ShortListRule(TopOwnersRule, frozen=True, kw_only=True):
    """A ranking rule whose mail lists only some of the owner's jobs."""

    num_jobs_display: Count = 10  # The most jobs that a mail lists.

    def mailed_findings(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        """Those with the most of the rule's `_unused` value, in the order of their ids."""
        worst = sorted(findings, key=lambda each: -each.get("_unused", 0))[: self.num_jobs_display]
        return sorted(worst, key=lambda each: each["id"])

    def which_jobs(self, findings: Sequence[Finding]) -> str:
        total, shown = len(findings), self.num_jobs_display
        return f"{shown} of your {total} jobs" if total > shown else "your jobs"


def rule_type(name: str) -> type[Rule]:
    declared: type[Rule] = import_module(f"gputally.rules.policies.{name.replace('-', '_')}").RULE
    return declared
