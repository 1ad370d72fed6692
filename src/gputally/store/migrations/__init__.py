"""Alembic environment and revisions. Only these import SQLAlchemy."""
