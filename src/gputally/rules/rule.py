"""What every rule is: typed settings, named conditions, and the words of its notice."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, ClassVar

import polars as pl
from msgspec import Struct

from gputally.model.hostlist import expand_hosts
from gputally.model.runs import Phase
from gputally.model.units import Minutes, Percent
from gputally.rules import frame
from gputally.rules.conditions import Condition
from gputally.rules.reach import Reach

Finding = Mapping[str, Any]  # The run's row of the frame, with the rule's `values`.


class NoticeColumn(Struct, frozen=True):
    heading: str
    text: Callable[[Finding], str]
    unit: str = ""  # Shown in a mail, and left out of the log.
    numeric: bool = False


class Rule(Reach, frozen=True, kw_only=True):
    """The settings and conditions that all rules share."""

    TITLE: ClassVar[str]
    SUBJECT: ClassVar[str]
    MAIL_COLUMNS: ClassVar[tuple[NoticeColumn, ...]]
    LOG_COLUMNS: ClassVar[tuple[NoticeColumn, ...]]

    excluded_partitions: tuple[str, ...] = ()
    excluded_qos: tuple[str, ...] = ()
    excluded_users: tuple[str, ...] = ()
    nodelist: tuple[str, ...] = ()
    min_run_time: Minutes = 0
    min_coverage_pct: Percent = 80
    include_running_jobs: bool = False
    email_file: str | None = None
    email_subject: str | None = None
    report_title: str | None = None
    admin_emails: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._hosts()

    def conditions(self) -> list[Condition | None]:
        """What a run must meet, beside `scope`."""
        raise NotImplementedError

    def owner_conditions(self) -> list[Condition]:
        """What an owner's selected runs must meet together. The values are aggregates."""
        return []

    def values(self) -> dict[str, pl.Expr]:
        """The figures that a finding shows."""
        return {}

    def placeholders(self) -> dict[str, object]:
        """The rule's own, without brackets. One whose value is None stays in the text."""
        return {}

    def scope(self) -> list[Condition | None]:
        phase, hosts = pl.col("phase"), self._hosts()
        on_hosts = pl.col("nodes").str.split(",").list.eval(pl.element().is_in(hosts)).list.all()
        judged = [Phase.ENDED.value, *([Phase.HOLDING.value] if self.include_running_jobs else [])]
        return [
            frame.CLUSTER.among("cluster", () if "all" in self.cluster else self.cluster),
            frame.POOL.among("partitions", self.partitions),
            frame.POOL.not_among("excluded_partitions", self.excluded_partitions),
            frame.QOS.not_among("excluded_qos", self.excluded_qos),
            frame.OWNER.not_among("excluded_users", self.excluded_users),
            frame.NODES.testing("nodelist", "all in", ",".join(self.nodelist), on_hosts)
            if hosts
            else None,
            frame.STATE.testing(
                "include_running_jobs",
                "is",
                "running or ended" if self.include_running_jobs else "ended",
                pl.when(phase.is_in(judged))
                .then(True)
                .when(phase == Phase.WAITING.value)
                .then(False),
            ),
        ]

    def well_measured(self) -> Condition:
        """Thin coverage is no verdict either way: it makes the run one that is not judged."""
        enough = frame.COVERAGE_PCT.value.round(6) >= self.min_coverage_pct
        holds = pl.when(enough).then(True)
        return frame.COVERAGE_PCT.testing("min_coverage_pct", ">=", self.min_coverage_pct, holds)

    def _hosts(self) -> list[str]:
        # A list written as one string has been split at every comma, even inside brackets.
        return list(expand_hosts(",".join(self.nodelist)))


def rule_type(name: str) -> type[Rule]:
    declared: type[Rule] = import_module(f"gputally.rules.policies.{name.replace('-', '_')}").RULE
    return declared


def hours_text(hours: float) -> str:
    return str(round(hours, 1) if hours < 5 else round(hours))
