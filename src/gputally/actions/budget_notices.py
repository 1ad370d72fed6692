"""Tells of a budget once in its period: at each set share, and when its forecast overruns."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from gputally.actions.addresses import AddressBook, check_addresses, check_real_input, check_sender
from gputally.actions.channels import Channels
from gputally.actions.mailer import TWICE, Mailer, Part
from gputally.config.notices import NoticeSettings
from gputally.config.statements import StatementSettings
from gputally.dataset.base import Dataset
from gputally.model.actions import ActionStatus, Subject
from gputally.model.announcement import Announcement
from gputally.model.budgets import Budget
from gputally.model.errors import SourceError, UsageError
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.units import SECONDS_PER_DAY
from gputally.render.mail import Mail, fill
from gputally.reports.alerts.due import uses_mail
from gputally.reports.audit import MAIL, journal_of
from gputally.reports.budgets import NOTICE_KIND
from gputally.reports.budgets.report import unit_of
from gputally.reports.budgets.standing import Standing
from gputally.rules.columns import wrapped

_LEAST_KNOWN_SHARE = 0.1  # Of the period. One busy day at its start is no reason to warn.
_LATE_SECONDS = 7 * SECONDS_PER_DAY  # For so long after its end, a budget is still news.
_NO_ADDRESS = "no address: give the budget contacts"
_CHANGE = "No job is stopped. `gputally ledger` shows where the hours went."
_COLUMNS = [
    Column("name"),
    Column("about"),
    Column("action", spare=1),
    Column("to", optional=True),
    Column("status", Kind.STATUS),
    Column("detail", Kind.PROSE, optional=True),
]


class _Notice(Struct):
    standing: Standing
    about: str  # A share such as 80%, or `forecast`.
    title: str
    summary: str

    @property
    def topic(self) -> str:
        """A new period or a new limit is told of anew."""
        budget, start = self.standing.budget, self.standing.period.start
        return f"{budget.name} {start:.0f} {budget.limit} {self.about}"

    def row(self, action: str, to: str | None, status: str, detail: str | None = None) -> Row:
        what = {"name": self.standing.budget.name, "about": self.about, "action": action}
        return what | {"to": to, "status": status, "detail": detail}


def check_budget_notices(data: Dataset) -> None:
    settings = data.settings
    check_real_input(data)
    if settings.until:
        raise UsageError("--send tells where budgets stand now. Leave out --until.")
    if uses_mail(data) and not settings.sender:
        raise UsageError("Mailing needs sender in the config, such as `sender: hpc@example.org`.")
    check_sender(settings)
    for budget in settings.budgets:
        check_addresses(f"The contacts of the budget {budget.name!r}", _contacts(data, budget))
    check_addresses("report-emails", settings.report_emails)


def send_budget_notices(data: Dataset, standings: Sequence[Standing]) -> Table:
    """One that fails is a problem, and the others still go."""
    notices = [each for standing in standings for each in _notices(data, standing)]
    guess = "it rests on list prices: set your own"
    rows = [e.row(MAIL, None, "suppressed", guess) for e in notices if e.standing.indicative]
    notices = [each for each in notices if not each.standing.indicative]
    if notices and uses_mail(data):
        with data.remarks.tolerating(MAIL), journal_of(data).turn("budgets", wait=True):
            rows += _mailed(data, notices)
    if data.config.section("notices", NoticeSettings).has_channels:
        channels = Channels(data, time.time)
        for each in notices:
            outcomes = channels.announce([_announcement(each)], send=True)
            rows += [each.row(one.action, None, one.status, one.detail) for one in outcomes]
    return Table(
        name="notices", title="Notices", columns=_COLUMNS, rows=rows, if_empty="None is due."
    )


def _notices(data: Dataset, standing: Standing) -> Iterator[_Notice]:
    """Of several shares that were passed since the last run, only the highest."""
    budget, period, trend = standing.budget, standing.period, standing.trend
    if not standing.spent or standing.now > period.end + _LATE_SECONDS:
        return
    spent_pct = round(100 * standing.spent / budget.limit, 6)
    summary = _summary(data, standing, standing.spent)
    if passed := [share for share in budget.notify_at_pct if spent_pct >= share]:
        share = f"{max(passed):g}%"
        title = f"The budget {budget.name} has reached {share}"
        if not standing.is_latest:
            title = f"The budget {budget.name} reached {share} in a period that has ended"
        yield _Notice(standing, share, title, summary)
    is_telling = trend and trend.known_seconds >= _LEAST_KNOWN_SHARE * period.seconds
    if is_telling and standing.status == "at risk":
        yield _Notice(standing, "forecast", f"The budget {budget.name} is set to run out", summary)


def _summary(data: Dataset, standing: Standing, spent: float) -> str:
    def day(instant: float) -> str:
        return data.calendar.local(instant).date().isoformat()

    period, unit, limit = standing.period, unit_of(data, standing), standing.budget.limit
    text = (
        f"{spent:,.2f} of {limit:,.2f} {unit} are spent ({spent / limit:.0%}), in the period "
        f"from {day(period.start)} through {day(period.end - 1)}."
    )
    if standing.forecast is not None and standing.now < period.end:
        text += f" At this pace it ends at {standing.forecast:,.2f} {unit}."
    if at := standing.runs_out_at:
        text += f" It {'ran' if standing.is_exceeded else 'runs'} out on {day(at)}."
    if standing.collected_pct not in (None, 100) or standing.unpriced_hours:
        text += " Some hours were not collected or have no price, so more may have been spent."
    return text


def _mailed(data: Dataset, notices: Sequence[_Notice]) -> list[Row]:
    """A budget's share and its forecast go in one mail, if both are new to an address."""
    journal, mailer, book = journal_of(data), Mailer(data, time.time), AddressBook(data)
    since = min(each.standing.period.start for each in notices)
    past = [each for each in journal.read(since) if (each.kind, each.action) == (NOTICE_KIND, MAIL)]
    for left in (each for each in past if each.status is ActionStatus.INTENDED):
        journal.settle(left, time.time(), ActionStatus.UNKNOWN)
        data.remarks.problem(MAIL, TWICE.format(left.to))
    told = {(each.topic, each.to) for each in past if each.status is ActionStatus.DONE}
    rows: list[Row] = []
    for (budget, _), group in groupby(notices, lambda e: (e.standing.budget, e.standing.period)):
        own = list(group)
        try:
            addresses = _addresses(data, book, budget)
        except SourceError as error:
            data.remarks.problem(MAIL, str(error))
            rows += [each.row(MAIL, None, "failed", str(error)) for each in own]
            continue
        rows += [each.row(MAIL, None, "suppressed", _NO_ADDRESS) for each in own if not addresses]
        for address, owner in addresses.items():
            new = [each for each in own if (each.topic, address) not in told]
            rows += [
                e.row(MAIL, address, "suppressed", "told already") for e in own if e not in new
            ]
            entry = {"rule": budget.name, "kind": NOTICE_KIND, "action": MAIL, "owner": owner}
            parts = [Part(entry | {"topic": each.topic, "detail": each.title}) for each in new]
            status, detail = "done", None
            try:
                if new:
                    mailer.send_logged(_mail(new[-1]), address, parts)
            except SourceError as error:
                status, detail = "failed", f"{error} The next run tries again."
                data.remarks.problem(MAIL, detail)
            rows += [each.row(MAIL, address, status, detail) for each in new]
    return rows


def _contacts(data: Dataset, budget: Budget) -> tuple[str, ...]:
    of_groups = data.config.section("statements", StatementSettings).contacts
    return budget.contacts or of_groups.get(budget.group or "", ())


def _addresses(data: Dataset, book: AddressBook, budget: Budget) -> dict[str, str | None]:
    """Each with the owner whose own it is. With nobody else, the operators are told."""
    found: dict[str, str | None] = dict.fromkeys(_contacts(data, budget))
    if budget.owner and not budget.contacts and (own := book.address_of(budget.owner, None)):
        found[own] = budget.owner
    return found or dict.fromkeys(data.settings.report_emails)


def _mail(notice: _Notice) -> Mail:
    text = "\n\n".join(map(wrapped, (f"{notice.title}.", notice.summary, _CHANGE)))
    return fill(notice.title, "Hello,\n\n<TEXT>\n", {"TEXT": text})


def _announcement(notice: _Notice) -> Announcement:
    standing = notice.standing
    budget = standing.budget
    return Announcement(
        rule=budget.name,
        kind=NOTICE_KIND,
        stage="forecast" if notice.about == "forecast" else "share",
        title=notice.title,
        owner=budget.owner or budget.group or budget.name,
        summary=notice.summary,
        change=_CHANGE,
        text=_mail(notice).text.strip(),
        gpu_hours=standing.spent if budget.hours else None,
        subjects=(Subject(id=f"({budget.name})", cluster=budget.cluster, group=budget.group),),
        topic=notice.topic,
        # Longer than the period has lasted, so that nothing is repeated within it.
        gap_seconds=time.time() - standing.period.start + SECONDS_PER_DAY,
    )
