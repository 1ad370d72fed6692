"""Brings a store to this release's format, all at once or not at all."""

from pathlib import Path

import sqlalchemy
from alembic import command
from alembic.config import Config

from gputally.store.database import Database


def upgrade(database: Database) -> None:
    """Of several processes that try together, one does it and the others find it done."""
    url = "postgresql+psycopg://" if database.is_postgres else "sqlite://"
    engine = sqlalchemy.create_engine(
        url, creator=database.lend, poolclass=sqlalchemy.NullPool, pool_reset_on_return=None
    )
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    try:
        with engine.begin() as connection:
            database.begin_exclusively(connection.exec_driver_sql)
            config.attributes["connection"] = connection
            command.upgrade(config, "head")
    except sqlalchemy.exc.DBAPIError as error:
        raise database.failure(error.orig or error) from None
