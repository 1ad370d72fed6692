"""A table as a Polars frame."""

from typing import Any

import polars as pl

from gputally.model.report import Column, Kind, Table
from gputally.render.cells import NUMERIC, plain

_HOLDERS = pl.List(pl.Struct({"id": pl.String, "owner": pl.String, "gpus": pl.Float64}))


def as_frame(table: Table) -> pl.DataFrame:
    """A column's type follows from its kind, so it is the same whatever rows there are."""
    columns = [column for column in table.columns if column.kind is not Kind.BAR]
    return pl.DataFrame(
        [_series(column, [row.get(column.name) for row in table.rows]) for column in columns]
    )


def _series(column: Column, values: list[Any]) -> pl.Series:
    name, kind = column.name, column.kind
    if kind is Kind.TIME:
        microseconds = (pl.Series(name, values, pl.Float64) * 1e6).cast(pl.Int64)
        return microseconds.cast(pl.Datetime("us", "UTC"))
    if kind is Kind.HOLDERS:
        keys = ("id", "owner", "gpus")
        values = [own and [{key: each.get(key) for key in keys} for each in own] for own in values]
        return pl.Series(name, values, _HOLDERS, strict=False)
    if kind is Kind.SERIES:
        return pl.Series(name, values, pl.List(pl.Float64), strict=False)
    if kind in NUMERIC or kind is Kind.FLAG:
        return pl.Series(
            name, values, pl.Boolean if kind is Kind.FLAG else pl.Float64, strict=False
        )
    if {type(value) for value in values} <= {list, tuple, type(None)} and any(values):
        texts = [None if own is None else [*map(plain, own)] for own in values]
        return pl.Series(name, texts, pl.List(pl.String))
    return pl.Series(name, [None if value is None else plain(value) for value in values], pl.String)
