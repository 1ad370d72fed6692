"""Closed statements and model servers' hours. They start empty."""

revision = "3"
down_revision = "2"


def upgrade() -> None:
    pass
