"""Counting what a store holds, and copying it whole."""

import os
from contextlib import suppress
from pathlib import Path

from gputally.model.errors import UsageError
from gputally.model.progress import Progress, silent
from gputally.store.database import Database, StoreError, is_url
from gputally.store.store import Cluster, Store

TABLES = (
    "facts clusters snapshots runs usages digests spells devices blocks line_keys lines "
    "hour_totals day_totals demand losses episode_blocks "
    "holdings usage_periods usage_blocks scrapes shifts hangs "
    "interrupted statements statement_mails server_blocks"
).split()


def counts(store: Store, cluster: Cluster) -> dict[str, int]:
    def count(what: str, table: str) -> int:
        statement = f"SELECT {what} FROM {table} WHERE cluster_id = ?"
        return int(store.database.value(statement, (cluster.id,)) or 0)

    return {
        "runs": count("COUNT(*)", "runs"),
        "devices": count("COUNT(*)", "devices"),
        "bucket_bytes": count("SUM(LENGTH(content))", "blocks"),
    }


def copy(source: Store, location: str, progress: Progress = silent) -> dict[str, int]:
    """As it is at one moment, while collectors go on. The copy appears whole or not at all.

    Returns each table's rows.
    """
    if is_url(location):
        return _copy(source, location, progress)
    path = Path(os.path.expanduser(location))
    if path.exists() and (path.is_dir() or path.stat().st_size):
        raise UsageError(f"{path} exists, and is never overwritten. Name a new file.")
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        rows = _copy(source, str(draft), progress)
        draft.replace(path)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    finally:
        for suffix in ("", "-wal", "-shm", "-journal"):
            with suppress(OSError):
                Path(f"{draft}{suffix}").unlink()
    return rows


def _copy(source: Store, location: str, progress: Progress) -> dict[str, int]:
    target = Store.for_writing(location, simulated=None).database
    try:
        with (
            source.database.reading(),
            target.writing(),
            progress("Copying", len(TABLES)) as advance,
        ):
            if target.value("SELECT COUNT(*) FROM clusters"):
                raise UsageError(f"The store {target.place} holds data already. Name an empty one.")
            target.run("DELETE FROM facts")
            rows, present = {}, source.database.tables()  # An older format lacks some.
            for table in TABLES:
                rows[table] = _copy_table(source.database, target, table) if table in present else 0
                advance()
            target.run("UPDATE clusters SET lease_holder = NULL, lease_until = NULL")
            target.run("DELETE FROM facts WHERE name = 'host'")
        target.run("ANALYZE" if target.is_postgres else "PRAGMA wal_checkpoint(TRUNCATE)")
    finally:
        target.close()
    return rows


def _copy_table(source: Database, target: Database, table: str) -> int:
    copied = 0
    for batch in source.stream(f"SELECT * FROM {table}"):
        target.insert(table, batch)
        copied += len(batch)
    return copied
