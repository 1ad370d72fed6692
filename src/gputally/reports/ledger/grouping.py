"""Which lines a ledger counts, and what tells its rows apart."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter

from msgspec import Struct

from gputally.model.catalogue import names_match
from gputally.model.ledger import Detail, Key, Line, Loss
from gputally.model.report import Column, Row
from gputally.reports.ledger import LABEL

UNKNOWN = "(unknown)"
_WITH_CAPACITY = {"cluster", "pool", "model"}
# Names that come round again are told apart by these columns too.
_ALSO_NAMED_BY = {
    "pool": ("cluster",),
    "node": ("cluster",),
    "workload": ("cluster", "group", "owner"),
}

Names = tuple[str | None, ...]


class Filters(Struct, frozen=True, kw_only=True):
    group: tuple[str, ...] = ()
    owner: tuple[str, ...] = ()
    pool: tuple[str, ...] = ()
    model: tuple[str, ...] = ()

    def given(self) -> dict[str, tuple[str, ...]]:
        return {name: own for name in self.__struct_fields__ if (own := getattr(self, name))}

    def people(self) -> Row:
        """Whose hours all rows are, by which a server knows who may see them. None for several."""
        given = ((name, getattr(self, name)) for name in ("group", "owner"))
        return {name: None if own[1:] else own[0] for name, own in given if own}

    def test(self) -> Callable[[Key], bool]:
        exact = [(name, own) for name, own in self.given().items() if name != "model"]
        return cache(
            lambda key: (
                all(getattr(key, n) in own for n, own in exact) and self.has_model(key.model)
            )
        )

    def has_model(self, model: str | None) -> bool:
        return not self.model or any(names_match(name, model) for name in self.model if model)


class Grouping:
    def __init__(self, by: tuple[str, ...], filters: Filters) -> None:
        self.by, self.filters = tuple(dict.fromkeys(by)), filters
        labels = tuple(each.removeprefix(LABEL) for each in self.by if each.startswith(LABEL))
        self.detail = Detail(
            workload="workload" in by, qos="qos" in by, node="node" in by, labels=labels
        )
        self._people = filters.people()
        self.is_of_hardware = _WITH_CAPACITY.issuperset(by)
        # Hours that nobody held have no group, owner, QOS or label, and are not kept by node.
        self.has_capacity = self.is_of_hardware and not self._people
        more = (name for each in self.by for name in _ALSO_NAMED_BY.get(each, ()))
        self._names = tuple(dict.fromkeys((*self.by, *more)))
        self._getters = list(map(self._getter, self._names))

    def names_of(self, line: Line | Loss) -> Names:
        return tuple(get(line) for get in self._getters)

    def row(self, names: Names) -> Row:
        """The cells that say what a row is about."""
        row = self._people | dict(zip(self._names, names, strict=True))
        row["key"] = ", ".join(each or UNKNOWN for each in names[: len(self.by)])
        return row | {"id": row["workload"]} if "workload" in row else row

    def columns(self, *, several_clusters: bool) -> list[Column]:
        """One grouping has `key`. Several have a column each."""
        rest = [
            Column(name, shown=name == "owner" or (name == "cluster" and several_clusters))
            for name in self._names[len(self.by) :]
        ]
        ids = [Column("id", shown=False)] * ("workload" in self.by)
        if self.by[1:]:
            return [*(Column(name, label=_heading(name)) for name in self.by), *ids, *rest]
        [by] = self.by
        return [Column("key", label=_heading(by)), *(ids or [Column(by, shown=False)]), *rest]

    def filter_columns(self) -> list[Column]:
        own = (name for name in self._people if name not in self._names)
        return [Column(name, shown=False, trailing=True) for name in own]

    def _getter(self, name: str) -> Callable[[Line | Loss], str | None]:
        if name.startswith(LABEL):
            place = self.detail.labels.index(name.removeprefix(LABEL))
            return lambda line: line.key.labels[place] if line.key.labels else None
        if name == "node":
            return lambda line: line.node if isinstance(line, Loss) else line.key.node
        return attrgetter(name if name == "workload" else f"key.{name}")


def _heading(by: str) -> str:
    return "QOS" if by == "qos" else by.removeprefix(LABEL) if ":" in by else by.capitalize()
