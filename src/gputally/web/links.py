"""URLs. All are relative and one level deep, so they work under any proxy's path."""

from collections.abc import Iterable
from copy import copy
from typing import Any
from urllib.parse import urlencode

from gputally.model.report import Row, Table
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import iso_utc
from gputally.rules import OPERATORS
from gputally.web.access import OTHERS

CARRIED = ("since", "until", "cluster")  # The picker's choice, which every link keeps.
# These name something in one cluster, which another need not have.
_OF_ONE_CLUSTER = ("in", "id", "card", "node", "nodelist", "partition", "pool", "group")
_SUMMING = ("ledger", "inference", "mine")  # Their rows have the hours of a window.
_LEAD_IN_SECONDS = 6 * SECONDS_PER_HOUR  # A card's page begins this long before its fault.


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

    @property
    def has_window(self) -> bool:
        return any(key != "cluster" for key, _ in self._carried)

    def to(self, path: str, cluster: str | None = None, **options: Any) -> str:
        """`cluster` holds for that page alone: names repeat between clusters."""
        # A row from telemetry has the exporter's label, which need not be a cluster's name.
        within = cluster if cluster in self._clusters else None
        carried = (each for each in self._carried if each[0] not in options)
        return url(path, [*options.items(), ("in", within), *carried])

    def of_now(self) -> "Links":
        """For figures of the present, whose links must not carry the window."""
        links = copy(self)
        links._carried = [each for each in self._carried if each[0] == "cluster"]
        return links

    def shows(self, cluster: str) -> bool:
        chosen = self.given.get("in") or self.given.get("cluster")
        return not chosen or cluster in chosen.split(",")

    def in_cluster(self, cluster: str, list_path: str | None) -> str:
        """The same list for another cluster. A page about one thing gives way to `list_path`."""
        if list_path is not None and self.given.keys() & {"id", "card"}:
            window = [each for each in self._carried if each[0] != "cluster"]
            return url(list_path, [*window, ("cluster", cluster)])
        of_table = ("table", "sort", "search") if self.given.keys() & _OF_ONE_CLUSTER else ()
        return self.here(**dict.fromkeys((*_OF_ONE_CLUSTER, *of_table)), cluster=cluster)

    def values(self, name: str) -> list[str]:
        return [value for key, value in self.pairs if key == name]

    def here(self, **changes: Any) -> str:
        """This page with some parameters changed, or removed by None, from its first rows."""
        return url(self.path, [*self.kept(*changes), *changes.items()])

    def kept(self, *dropped: str) -> list[tuple[str, str]]:
        """What a form must send again, unseen."""
        dropped += ("period",) * ("since" in dropped)  # The ledger's would overrule the new window.
        return [(key, value) for key, value in self.pairs if key not in {"page", *dropped}]

    def workload(self, name: str | None, cluster: str | None = None, **window: str) -> str | None:
        named = name and name != OTHERS and not name.startswith("(")
        return self.to("job", cluster or self.given.get("in"), id=name, **window) if named else None

    def workloads_of(self, role: str, name: str | None) -> str | None:
        """The page of an owner, a group or a pool."""
        if not name or name.startswith("(") or name == OPERATORS:
            return None
        return self.to("workloads", None, **{role: name}, **self._week)

    @property
    def _week(self) -> dict[str, str]:
        """The usual window, for a page that would otherwise be about now or a whole run."""
        return {} if self.has_window else {"since": "7d"}

    def _held_by(self, row: Row) -> str | None:
        """From a line of the ledger to the workloads behind it."""
        role = next(filter(row.get, ("owner", "group", "pool")), None)
        return role and self.workloads_of(role, row[role])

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
        if column == "period" and self.path == "ledger" and "period" in row:
            return self._period(row)
        value, cluster = row.get(column), row.get("cluster") or self.given.get("in")
        if value in (None, ""):
            return None
        if self.path == "statement" and column == "group":
            return self.to("statement", month=self.given.get("month"), group=value)
        if column == "key" and not row.get("id"):
            return self._held_by(row)
        if column == "id" and row.get("owner") == OPERATORS:  # A finding about a card or a node.
            return self._hardware(value, cluster)
        if column in ("id", "workload", "name", "key"):
            name = row.get("workload" if column == "workload" else "id")
            return self.workload(name, cluster, **(self._week if self.path in _SUMMING else {}))
        if column == "node":
            return None if "[" in value or "," in value else self.to("nodes", cluster, node=value)
        if column == "partition" or (column == "group" and table.name == "groups"):
            return self.to("nodes", cluster, group=value)
        if column in ("owner", "group") and self.path != "statement":  # That is of a month.
            return self.workloads_of(column, value)
        # Some makers' cards have no index.
        names_card = column in ("index", "uuid") or (column == "model" and row.get("index") is None)
        if names_card and (card := _card(row)):
            return self.to("card", cluster, card=card, **self._since_fault(row))
        return None

    def _hardware(self, name: str, cluster: str | None) -> str:
        if "/" in name:
            return self.to("card", cluster, card=name, since=self.given.get("since", "7d"))
        return self.to("health") if name == "all" else self.of_now().to("nodes", cluster, node=name)

    def _since_fault(self, row: Row) -> dict[str, str]:
        """A fault may be weeks old, and its card gone since."""
        if "severity" not in row or self.has_window:
            return {}
        began = row.get("first_at")
        return {"since": f"{began - _LEAD_IN_SECONDS:.0f}" if began else "7d"}


def _card(row: Row) -> str | None:
    placed = row.get("node") and row.get("index") is not None
    return row.get("uuid") or (f"{row['node']}/{row['index']}" if placed else None)
