"""The search box. It looks through other pages' reports, so it finds only what a viewer may see."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool

from gputally.dataset.names import is_job_number
from gputally.model.hostlist import natural_key
from gputally.model.report import Column, Report, Row, Table
from gputally.model.rows import column_values, picked_rows
from gputally.web.arrangement import found_in
from gputally.web.links import Links
from gputally.web.questions import LONGEST_VALUE, Pairs
from gputally.web.refusal import BAD_REQUEST, Refusal
from gputally.web.service import ReportService
from gputally.web.viewers import Viewer

_CARD = re.compile(r"[/:]\d+$|^[\w-]*[0-9a-f]{6}")  # NODE/INDEX, or the start of a UUID.
_OF_WORKLOADS = ("name", "kind", "id", "owner", "group", "cluster", "state")
_FIGURES = ("gpus", "util_pct", "held_hours", "unused_hours")


class Search:
    def __init__(self, service: ReportService, viewer: Viewer, links: Links, asked: Pairs) -> None:
        self._service, self._viewer, self._links = service, viewer, links
        self._text = links.given.get("q", "").strip()
        if len(self._text) > LONGEST_VALUE:
            raise Refusal(BAD_REQUEST, "it is too long.", "q")
        self._scope = [each for each in asked if each[0] != "q"]
        self._clusters = [each for each in self._scope if each[0] == "cluster"]

    async def only_page(self) -> str | None:
        """Of the workload or the node that has just this id. A job may then be of any age."""
        links = self._links.of_now()
        is_id = is_job_number(self._text) or ("/" in self._text and not _CARD.search(self._text))
        if is_id and await self._tables("job", ("id", self._text), ("no-advice", "true")):
            return links.workload(self._text)
        nodes = (await self._tables("nodes")).get("nodes")
        named = [row for row in (nodes.rows if nodes else ()) if row["node"] == self._text]
        return links.to("nodes", named[0]["cluster"], node=self._text) if len(named) == 1 else None

    async def report(self) -> Report:
        report = await self._service.report(self._viewer, "workloads", self._scope, stale=True)
        hardware = await self._tables("nodes")
        cards = (await self._tables("gpus")).get("cards") if _CARD.search(self._text) else None
        tables = await run_in_threadpool(self._found, report, hardware, cards)
        return replace(report, tables=tables, main_table="workloads", headline=None, notes=[])

    def _found(
        self, report: Report, hardware: dict[str, Table], cards: Table | None
    ) -> list[Table]:
        own = {table.name: table for table in report.tables}
        workloads = self._matching(own["workloads"], _OF_WORKLOADS[:3], _OF_WORKLOADS + _FIGURES)
        workloads.rows = _newest_first(workloads)
        waiting = self._matching(own["waiting"], _OF_WORKLOADS[:3], (*_OF_WORKLOADS, "reason"))
        tables = [
            self._names(role, own["workloads"], own["waiting"]) for role in ("owner", "group")
        ]
        if hardware:
            shown = ("cluster", "model", "state", "gpus", "requested")
            tables.append(self._matching(hardware["groups"], ("group",), ("group", *shown)))
            tables.append(self._matching(hardware["nodes"], ("node",), ("node", *shown)))
        if cards:
            tables.append(self._cards(cards))
        return [*tables, workloads, waiting]

    async def _tables(self, name: str, *asked: tuple[str, str]) -> dict[str, Table]:
        """Of a report about now. Empty if it has nothing for this viewer."""
        with suppress(Refusal):
            pairs = [*asked, *self._clusters]
            report = await self._service.report(self._viewer, name, pairs, stale=True)
            return {table.name: table for table in report.tables}
        return {}

    def _matching(self, table: Table, searched: Sequence[str], shown: Sequence[str]) -> Table:
        columns = {each.name: each for each in table.columns}
        found = found_in(replace(table, columns=[columns[each] for each in searched]), self._text)
        own = [
            replace(columns[name], shown=True, optional=True) for name in shown if name in columns
        ]
        return replace(found, columns=own, shown=True, if_empty=None)

    def _names(self, role: str, *tables: Table) -> Table:
        names = {name for table in tables for name in column_values(table.rows, role) if name}
        rows = [{role: name} for name in sorted(names, key=natural_key)]
        table = Table(
            name=f"{role}_names", title=f"{role.title()}s", columns=[Column(role)], rows=rows
        )
        return self._matching(table, (role,), (role,))

    def _cards(self, cards: Table) -> Table:
        rows = [row | {"place": f"{row['node']}/{row['index']}"} for row in cards.rows]
        table = replace(cards, title="Cards", columns=[*cards.columns, Column("place")], rows=rows)
        shown = ("node", "index", "uuid", "model", "util_pct", "holders")
        return self._matching(table, ("place", "uuid"), shown)


def _newest_first(workloads: Table) -> Sequence[Row]:
    """Job numbers rise with time. Pods follow, by name."""
    ids = column_values(workloads.rows, "id")
    jobs = [at for at, name in enumerate(ids) if is_job_number(name)]
    jobs.sort(key=lambda at: natural_key(ids[at]), reverse=True)
    pods = sorted({*range(len(ids))} - {*jobs}, key=ids.__getitem__)
    return picked_rows(workloads.rows, jobs + pods)
