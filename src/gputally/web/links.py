"""URLs. All are relative and one level deep, so they work under any proxy's path."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import urlencode

from gputally.model.report import Row, Table
from gputally.model.window import iso_utc
from gputally.web.access import OTHERS

CARRIED = ("since", "until", "cluster")  # The picker's choice, which every link keeps.


def url(path: str, pairs: Iterable[tuple[str, Any]]) -> str:
    query = urlencode(
        [(k, v) for k, v in pairs if v not in (None, "")], safe="/,", errors="replace"
    )
    return f"./{path}?{query}" if query else f"./{path}"


class Links:
    def __init__(self, path: str, pairs: list[tuple[str, str]], clusters: list[str]) -> None:
        self.path = path
        self.pairs = [(key, value) for key, value in pairs if value and key != "part"]
        self.given = dict(self.pairs)
        self._carried = [(key, value) for key, value in self.pairs if key in CARRIED]
        self._clusters = clusters if len(clusters) > 1 else []

    def to(self, path: str, cluster: str | None = None, **options: Any) -> str:
        """`cluster` holds for that page alone: names repeat between clusters."""
        # A row from telemetry has the exporter's label, which need not be a cluster's name.
        within = cluster if cluster in self._clusters else None
        return url(path, [*options.items(), ("in", within), *self._carried])

    def here(self, **changes: Any) -> str:
        """This page with some parameters changed, or removed by None, from its first rows."""
        return url(self.path, [*self.kept(*changes), *changes.items()])

    def kept(self, *dropped: str) -> list[tuple[str, str]]:
        """What a form must send again, unseen."""
        dropped += ("period",) * ("since" in dropped)  # The ledger's would overrule the new window.
        return [(key, value) for key, value in self.pairs if key not in {"page", *dropped}]

    def workload(self, name: str | None, cluster: str | None = None) -> str | None:
        named = name and name != OTHERS and not name.startswith("(")
        return self.to("job", cluster or self.given.get("in"), id=name) if named else None

    def _held_by(self, row: Row) -> str | None:
        """From a line of the ledger to the workloads behind it."""
        week = {} if self.given.keys() & {"since", "until"} else {"since": "7d"}
        for name in ("owner", "group", "pool"):
            if row.get(name):
                return self.to("workloads", None, **{name: row[name]}, **week)
        return None

    def of_row(self, row: Row) -> "Links":
        """A row of the ledger leads to its own period, where the picker's is another."""
        if not (self.path == "ledger" and row.get("until") and "period" in row | self.given):
            return self
        window = [(name, iso_utc(row[name])) for name in ("since", "until")]
        return Links(self.path, [*self.kept("since", "until"), *window], self._clusters)

    def _period(self, row: Row) -> str:
        """The ledger of a day, week or month of its series. A week has no name to ask for."""
        alone = dict.fromkeys(("every", "table", "sort", "search"))
        if self.given.get("every") == "week":
            return self.here(**alone)
        return self.here(**alone, since=None, until=None, period=row["period"])

    def of_cell(self, table: Table, column: str, row: Row) -> str | None:
        if column == "period" and self.path == "ledger":
            return self._period(row)
        value, cluster = row.get(column), row.get("cluster") or self.given.get("in")
        if value in (None, ""):
            return None
        if self.path == "statement" and column == "group":
            return self.to("statement", month=self.given.get("month"), group=value)
        if column == "key" and not row.get("id"):
            return self._held_by(row)
        if column in ("id", "workload", "name", "key"):
            return self.workload(row.get("workload" if column == "workload" else "id"), cluster)
        if column == "node":
            return None if "[" in value or "," in value else self.to("nodes", cluster, node=value)
        if column == "partition" or (column == "group" and table.name == "groups"):
            return self.to("nodes", cluster, group=value)
        # Some makers' cards have no index.
        names_card = column in ("index", "uuid") or (column == "model" and row.get("index") is None)
        if names_card and (card := _card(row)):
            # A fault may be days old, and a card's page would show only the last.
            week = {"since": "7d"} if "severity" in row and "since" not in self.given else {}
            return self.to("card", cluster, card=card, **week)
        return None


def _card(row: Row) -> str | None:
    placed = row.get("node") and row.get("index") is not None
    return row.get("uuid") or (f"{row['node']}/{row['index']}" if placed else None)
