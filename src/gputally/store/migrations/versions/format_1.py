"""The first format.

Times are seconds since the epoch. A `document` is JSON of a struct in gputally.model. The upper
bits of every id are its cluster's, so each collector numbers its own rows and needs no sequence.
"""

from typing import Any

import sqlalchemy as sql
from alembic import op

revision = "1"
down_revision = None

# As model.ledger.Amounts was when this format was made.
_AMOUNTS = (
    "unavailable free stranded assumed idle_joules held joules borrowed used unused hurt crowd "
    "gap gap_hurt gap_crowd told_used told_unused told_hurt told_crowd"
)
# SQLite makes only a column declared INTEGER the key of the table itself.
_ID = sql.BigInteger().with_variant(sql.Integer(), "sqlite")


def _columns(kind: Any, names: str, **options: Any) -> list[sql.Column[Any]]:
    options = {"nullable": False, "autoincrement": False} | options
    return [sql.Column(name, kind, **options) for name in names.split()]


def _key(kind: Any, names: str) -> list[sql.Column[Any]]:
    return _columns(kind, names, primary_key=True)


def _index(table: str, columns: str, *, unique: bool = False) -> None:
    op.create_index(f"{table}_by_{columns.split()[-1]}", table, columns.split(), unique=unique)


def upgrade() -> None:
    op.create_table("facts", *_key(sql.Text, "name"), *_columns(sql.Text, "value"))
    op.create_table(
        "clusters",
        *_key(_ID, "id"),
        *_columns(sql.Text, "system name state"),
        *_columns(sql.Text, "lease_holder", nullable=True),
        *_columns(sql.Double, "lease_until", nullable=True),
    )
    _index("clusters", "system name", unique=True)
    op.create_table("snapshots", *_key(_ID, "cluster_id"), *_columns(sql.Text, "document"))
    _runs_and_nodes()
    _telemetry()
    _ledger()


def _runs_and_nodes() -> None:
    op.create_table(
        "runs",
        *_key(_ID, "id"),
        *_columns(_ID, "cluster_id"),
        *_columns(sql.Text, "identity shown_id raw_id workload pools"),
        # From its submission to its end, which is far ahead while it waits or holds.
        *_columns(sql.Double, "since until"),
        *_columns(sql.Text, "document"),
    )
    _index("runs", "cluster_id identity", unique=True)
    _index("runs", "cluster_id until since pools")
    for name in ("shown_id", "raw_id", "workload"):
        _index("runs", name)
    op.create_table("usages", *_key(_ID, "run_id"), *_columns(sql.Text, "document"))
    op.create_table(
        "digests",
        *_key(_ID, "cluster_id since"),
        *_columns(sql.Text, "version"),
        *_columns(sql.LargeBinary, "content"),
    )
    op.create_table(
        "spells",
        *_key(_ID, "cluster_id"),
        *_key(sql.Text, "node"),
        *_key(sql.Double, "since"),
        *_columns(sql.Double, "until"),
        *_columns(sql.Text, "document"),
    )
    _index("spells", "cluster_id until")


def _telemetry() -> None:
    # A shelf is a few nodes whose buckets are kept together.
    op.create_table(
        "devices",
        *_key(_ID, "id"),
        *_columns(_ID, "cluster_id shelf"),
        *_columns(sql.Text, "document"),
    )
    _index("devices", "cluster_id shelf")
    op.create_table(
        "blocks",
        *_key(_ID, "cluster_id"),
        *_key(sql.Double, "since"),
        *_key(_ID, "shelf family"),
        *_columns(sql.Double, "until"),
        *_columns(_ID, "grain"),
        *_columns(sql.LargeBinary, "content"),
    )
    _index("blocks", "cluster_id grain since")


def _ledger() -> None:
    op.create_table(
        "line_keys", *_key(_ID, "id"), *_columns(_ID, "cluster_id"), *_columns(sql.Text, "document")
    )
    # An hour, or after retention a day, of one run. Hours that nobody held have run 0.
    op.create_table(
        "lines",
        *_key(_ID, "cluster_id day hour run_id key_id"),
        *_columns(sql.Double, _AMOUNTS),
        sqlite_with_rowid=False,
    )
    _index("lines", "run_id")
    # The same summed over runs, which is all that most questions need.
    for table, period in (("hour_totals", "hour"), ("day_totals", "day")):
        op.create_table(
            table,
            *_key(_ID, f"cluster_id {period} key_id"),
            *_columns(sql.Double, _AMOUNTS),
            sqlite_with_rowid=False,
        )
    op.create_table(
        "demand",
        *_key(_ID, "cluster_id"),
        *_key(sql.Double, "since"),
        *_key(sql.Text, "model"),
        *_columns(sql.Double, "until capacity held waiting"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "losses",
        *_key(_ID, "cluster_id"),
        *_key(sql.Text, "identity"),
        *_columns(sql.Double, "ended_at"),
        *_columns(sql.Text, "document"),
    )
