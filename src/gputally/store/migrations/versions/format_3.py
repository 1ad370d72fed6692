"""Closed statements and model servers' hours. They start empty."""

import sqlalchemy as sql
from alembic import op

from gputally.store.migrations.columns import ID, columns, key

revision = "3"
down_revision = "2"


def upgrade() -> None:
    # Rows of model.serving over a day or an hour, or the samples that are counted: see servers.py.
    op.create_table(
        "server_blocks",
        *key(ID, "cluster_id"),
        *key(sql.Text, "kind"),
        *key(sql.Double, "since"),
        *columns(sql.Double, "until"),
        *columns(sql.LargeBinary, "content"),
    )
    _statements()


def _statements() -> None:
    # A closed month of all clusters. A row is never changed.
    op.create_table("statements", *key(sql.Text, "month"), *columns(sql.Text, "document"))
    op.create_table(
        "statement_mails",
        *key(sql.Text, "month group_name address"),
        *columns(sql.Double, "claimed_at"),
        *columns(sql.Double, "sent_at", nullable=True),
    )
    # The runs that were suspended, or that their scheduler says a node's failure ended.
    op.create_table("interrupted", *key(ID, "run_id"), *columns(ID, "cluster_id"))
