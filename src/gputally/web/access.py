"""The one filter between a report and whoever asked for it: pages, API, CSV and metrics alike.

It works on finished reports. All viewers can then share one, and its totals are the true ones.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from gputally.model.exemptions import EXEMPT_UNTIL, MISSPELT_EXEMPTION
from gputally.model.remarks import Problem
from gputally.model.report import Kind, Report, Row, Table
from gputally.model.rows import column_values, picked_rows
from gputally.model.runs import Run
from gputally.web.refusal import FORBIDDEN, NOT_FOUND, NOT_SIGNED_IN, Refusal
from gputally.web.settings import ServeSettings
from gputally.web.viewers import Belonging, Viewer
from gputally.web.views import View

OTHERS = "(others)"
LEFT_OUT = "Other people's workloads are left out or unnamed. Totals include them."
ONLY_OWN = "Those of other people are left out."
NO_SUCH_WORKLOAD = "No workload with this id is known, or it is not yours to see."
SIGN_IN = "Sign in, or send a token as `Authorization: Bearer TOKEN`."
SOURCE_FAILED = "Not all of it could be read. An administrator can see why."
_NAMING = ("id", "workload", "name", "owner", "pod", "container", "process", "pid")
_WHOSE = ("id", "workload", "owner", "group")
_WORD = re.compile(r"[\w@./+-]*\w")
# In free text a short job id looks like any number, so the words around it identify it.
_ID = r"\d[\d_+]*\b"
_JOB_ID = re.compile(
    rf"(?<=[Jj]ob ){_ID}|(?<=such as ){_ID}|(?<=for ){_ID}(?=:)|\b{_ID}(?=, for one)"
)
_SHORTEST_PLAIN_ID = 5

Picked = Sequence[tuple[str, str]]  # As ("owner", "ann").


class Directory:
    """The owner and group of each run behind a report, since its rows do not always have them."""

    def __init__(self) -> None:
        self.belongings: dict[Belonging, Belonging] = {}
        self.by_id: dict[str, Belonging | None] = {}  # None: the id was given to several.
        self.subjects: set[Belonging] = set()  # Of the runs that were looked up by id.

    def add(self, runs: Iterable[Run], *, looked_up: bool = False) -> None:
        for run in runs:
            whose = Belonging(run.is_pod, run.owner, run.group)
            whose = self.belongings.setdefault(whose, whose)
            for name in (run.id, run.workload):
                if self.by_id.setdefault(name, whose) is not whose:
                    self.by_id[name] = None
            if looked_up:
                self.subjects.add(whose)


def may_ask(settings: ServeSettings, viewer: Viewer, view: View) -> bool:
    if view.admin_only:
        return viewer.admin
    return viewer.signed_in or view.name in settings.public


def admit(settings: ServeSettings, viewer: Viewer, view: View | None = None) -> None:
    if view and may_ask(settings, viewer, view):
        return
    if not viewer.signed_in:
        raise Refusal(NOT_SIGNED_IN, SIGN_IN)
    if view:
        raise Refusal(FORBIDDEN, f"Only administrators may see `{view.command}`.")


def seen_by(
    viewer: Viewer, view: View, report: Report, directory: Directory, *, picked: Picked
) -> Report:
    """`picked` has the filters on people. With one, totals are personal and may be withheld."""
    if viewer.admin:
        return report
    if not all(map(viewer.may_see, directory.subjects)):
        raise Refusal(NOT_FOUND, NO_SUCH_WORKLOAD, "id")
    own_filter = _Filter(viewer, directory)
    shared = {t.name for t in report.tables if directory.subjects or _is_shared(view, t)}
    tables = [
        own_filter.addressed(table)
        if table.name in view.addressed
        else own_filter.of_others(table)
        if table.name in view.of_others
        else own_filter.table(table, personal=table.name not in shared)
        for table in report.tables
    ]
    sources = dict.fromkeys(problem.source for problem in report.problems)
    # A problem may quote any record, and names the site's files and servers.
    seen = replace(report, problems=[Problem(source, SOURCE_FAILED) for source in sources])
    # A filter on somebody else must not reveal whether they have any rows.
    if picked and (own_filter.withheld or not all(_is_known(viewer, tables, *p) for p in picked)):
        tables = [replace(t, rows=[]) if t.name in shared else t for t in tables]
        return _without_sums(replace(seen, tables=tables))
    notes = (each for each in report.notes if not each.startswith(MISSPELT_EXEMPTION))
    if view.few_rows and own_filter.withheld:
        own = _without_sums(replace(seen, tables=tables))
        return replace(own, notes=[*map(own_filter.scrubbed, notes), ONLY_OWN])
    return replace(
        seen,
        tables=tables,
        headline=report.headline and own_filter.scrubbed(report.headline),
        notes=[*map(own_filter.scrubbed, notes), *[LEFT_OUT] * own_filter.withheld],
    )


def own_rows(
    viewer: Viewer, view: View, report: Report, directory: Directory, *, picked: Picked = ()
) -> Report:
    """For "My jobs": what the viewer would see if they led no group and were no administrator."""
    plain = replace(viewer, admin=False, accounts=frozenset())
    seen = seen_by(plain, view, report, directory, picked=picked)
    return _without_sums(seen) if LEFT_OUT in seen.notes else seen


def _without_sums(report: Report) -> Report:
    tables = [replace(table, total=None) for table in report.tables]
    return replace(report, tables=tables, headline=None, notes=[])


def _is_known(viewer: Viewer, tables: list[Table], column: str, name: str) -> bool:
    """It is the viewer's own name or group, or stands in a row that they see."""
    own = {"owner": {viewer.user}, "group": viewer.accounts | viewer.namespaces}
    return name in own.get(column, ()) or any(name in column_values(t.rows, column) for t in tables)


def _is_shared(view: View, table: Table) -> bool:
    if table.name in view.regrouped:
        # A label's values may be people or teams.
        names = (column.name.partition(":")[0] for column in table.columns)
        return {"id", "owner", "group", "label"}.isdisjoint(names)
    return table.name in view.shared


class _Filter:
    def __init__(self, viewer: Viewer, directory: Directory) -> None:
        self._viewer = viewer
        self._directory = directory
        self._scrubbed: dict[str, str] = {}
        self.withheld = False

    def table(self, table: Table, *, personal: bool) -> Table:
        rows = table.rows
        if personal:
            whose = zip(*(column_values(rows, name) for name in _WHOSE), strict=True)
            owned = (self._owns(dict(zip(_WHOSE, each, strict=True))) for each in whose)
            rows = picked_rows(rows, [at for at, own in enumerate(owned) if own])
            self.withheld |= len(rows) < len(table.rows)
        elif not self._directory.subjects and any(each.name == "id" for each in table.columns):
            rows = list(map(self._unnamed, rows))
        if self._directory.subjects:
            rows = list(map(self._without_owners_sum, rows))
        for column in table.columns:
            if column.kind is Kind.PROSE or column.name == "value":
                rows = [self._without_exemptions_reason(row, column.name) for row in rows]
            if column.kind in (Kind.HOLDERS, Kind.PROSE) or column.name == "ids":
                clean = self._holders if column.kind is Kind.HOLDERS else self.scrubbed
                name = column.name
                rows = [row | {name: clean(row[name])} if row.get(name) else row for row in rows]
        # `brief` repeats some rows for terminals, and has not been filtered.
        brief = rows if table.brief is table.rows else None
        return replace(table, rows=rows, brief=brief, brief_caption=None)

    def addressed(self, table: Table) -> Table:
        """Each is shown as it was sent."""
        user = self._viewer.user
        rows = [row for row in table.rows if user and row["recipient"] == user]
        return replace(table, rows=rows, brief=None, brief_caption=None)

    def of_others(self, table: Table) -> Table:
        """A person's use of a quota spans their accounts, so a group lead does not get it."""
        user = self._viewer.user
        rows = [self._unnamed(r) for r in table.rows if "id" in r or r["owner"] in (None, user)]
        return replace(table, rows=rows, brief=None, brief_caption=None)

    def scrubbed(self, text: Any) -> Any:
        """Free text may name somebody: a node is "kept for ann"."""
        if isinstance(text, list | tuple):
            return [*map(self.scrubbed, text)]
        if not isinstance(text, str):
            return text
        if text not in self._scrubbed:
            unnamed = _WORD.sub(lambda m: OTHERS if self._is_foreign(m[0]) else m[0], text)
            self._scrubbed[text] = _JOB_ID.sub(
                lambda m: OTHERS if self._is_foreign_id(m[0]) else m[0], unnamed
            )
        return self._scrubbed[text]

    @cached_property
    def _foreign(self) -> list[Belonging]:
        return [each for each in self._directory.belongings if not self._viewer.may_see(each)]

    @cached_property
    def _foreign_owners(self) -> set[str | None]:
        return {each.owner for each in self._foreign}

    @cached_property
    def _foreign_groups(self) -> set[str | None]:
        return {each.group for each in self._foreign}

    def _is_foreign(self, word: str) -> bool:
        if word in self._directory.by_id and ("/" in word or len(word) >= _SHORTEST_PLAIN_ID):
            return self._is_foreign_id(word)
        names = {word, *re.split("[@/]", word), word.lower()} - {self._viewer.user}
        return not names.isdisjoint(self._foreign_owners)

    def _is_foreign_id(self, name: str) -> bool:
        return name in self._directory.by_id and not self._owns({"id": name})

    def _owns(self, row: Row) -> bool:
        """A row that does not say whose it is, is nobody's."""
        viewer, owner, group = self._viewer, row.get("owner"), row.get("group")
        if name := row.get("id") or row.get("workload"):
            known = self._directory.by_id.get(name)
            if "/" in name:
                namespace = group or name.partition("/")[0]
                return viewer.may_see(known or Belonging(True, owner, namespace))
            # Job ids come round again, and a stored row's own run need not be in the directory.
            if known and owner in (None, known.owner):
                owner, group = known.owner, group or known.group
            return viewer.may_see(Belonging(False, owner, group))
        # A sum over an owner or a group is shown only if all that is in it may be.
        if owner and owner == viewer.user and owner not in self._foreign_owners:
            return True
        led = group in viewer.accounts or group in viewer.namespaces
        return led and group not in self._foreign_groups

    def _without_owners_sum(self, row: Row) -> Row:
        """Hides a `why` value that sums an owner's runs: it spans every account and namespace."""
        own = (self._viewer.user, *self._viewer.namespaces)
        return row | {"value": OTHERS} if row.get("of_owner") and row["owner"] not in own else row

    def _without_exemptions_reason(self, row: Row, name: str) -> Row:
        """It may be personal, so it is for the run's owner alone."""
        text, user = row.get(name), self._viewer.user
        has_reason = isinstance(text, str) and text.startswith(EXEMPT_UNTIL)
        return (
            row | {name: "exempt"}
            if has_reason and not (user and row.get("owner") == user)
            else row
        )

    def _unnamed(self, row: Row) -> Row:
        name = row.get("id")
        if not name or name.startswith("(") or self._owns(row):
            return row
        self.withheld = True
        return {key: value for key, value in row.items() if key not in _NAMING} | {"id": OTHERS}

    def _holders(self, holders: list[Row]) -> list[Row]:
        def shown(holder: Row) -> Row:
            if not (holder.get("id") or holder.get("owner")) or self._owns(holder):
                return holder
            self.withheld = True
            return holder | {"id": None, "owner": OTHERS}

        return list(map(shown, holders))
