"""A connection to SQLite or PostgreSQL. All that differs between the two is here.

Statements are plain SQL that both accept, with `?` for values. SQLAlchemy is used only to migrate:
importing it takes longer than most reports do.
"""

import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gputally.model.errors import SourceError, UsageError
from gputally.model.extras import missing_extra

OLDEST_SQLITE = (3, 24)  # The first with ON CONFLICT.
_WAIT_SECONDS = 60
_CONNECT_SECONDS = 10
_MIGRATION_LOCK = 0x677075  # "gpu"
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka")
_REMEDIES = {
    **dict.fromkeys(
        ("is full", "no space", "disk space"), "Free some space; nothing that was stored is lost."
    ),
    "i/o error": "Check the disk, its free space and your quota.",
    "locked": "Another program has kept it locked for a minute.",
    "not a database": "Name a file that `gputally collect` made, or a new one.",
    "malformed": "It is damaged. Restore a backup, or collect into a new store.",
    "readonly": "Check the permissions of the file and of its folder.",
    "unable to open": "Check the permissions of the file and of its folder.",
    "password": "Check the user and password, in the URL, PGPASSWORD or ~/.pgpass.",
    "permission denied": "Grant that user the right, or use the tables' owner.",
    "read-only transaction": "Collect into the primary server, not into a standby.",
}
# As libpq reads it. What it would read otherwise than meant, it would quote in its error.
_HOST = r"(?:\[[^\]@/]*\]|[^:/?@,\[]*)(?::\d*)?"
_URL = re.compile(
    rf"(?P<scheme>[\w+]+://)(?:[^@/:]*(?::(?P<password>[^@/]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?@]*)?)(?:\?(?:[\w%]+=[^&=]*(?:&|$))*)?"
)
# A collector that hangs in mid-write must not hold up its standby. It is set for the transaction
# alone, since behind a pooler such as PgBouncer a session is shared.
_IDLE_LIMIT = f"SET LOCAL idle_in_transaction_session_timeout = '{2 * _WAIT_SECONDS}s'"

Values = Sequence[Any]


class StoreError(SourceError):
    """The store could not be read or written. An open transaction is undone."""


def is_postgres(location: str) -> bool:
    return re.match(r"postgres(ql)?(\+\w+)?://", location) is not None


def shown(location: str) -> str:
    """Without its login or options."""
    url = _URL.fullmatch(location)
    return url["scheme"] + url["place"] if url else location


def is_url(location: str) -> bool:
    """Or meant as one: a file is never named after a connection string."""
    return re.search(r"://|^postgres(ql)?:|\bpassword\s*=", location) is not None


class Database:
    def __init__(self, location: str, *, writable: bool) -> None:
        self.is_postgres = is_postgres(location)
        if is_url(location) and not (self.is_postgres and _URL.fullmatch(location)):
            raise UsageError(  # The text is not repeated, as it may hold a password.
                "--store is neither a file's path nor a URL like postgresql://user@host/name. In "
                "a password, write @ as %40, / as %2F, & as %26 and = as %3D."
            )
        self.location = location if self.is_postgres else str(Path(os.path.expanduser(location)))
        self.place = shown(self.location)
        self.path = None if self.is_postgres else Path(self.location).absolute()
        self.writable = writable
        self._errors: tuple[type[Exception], ...] = (sqlite3.Error,)
        self._lock = threading.RLock()
        self._connection: Any = None
        self._in_transaction = False

    @property
    def now(self) -> str:
        """SQL for the database's own clock, the one clock that all collectors share."""
        if self.is_postgres:
            return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"
        return "((julianday('now') - 2440587.5) * 86400)"

    def joined(self, expression: str) -> str:
        """SQL for the values of all rows, with commas between."""
        return f"{'string_agg' if self.is_postgres else 'group_concat'}({expression}, ',')"

    def rows(self, statement: str, values: Values = ()) -> list[Any]:
        with self._guarded() as connection:
            cursor = connection.execute(self._marked(statement), [*map(_askable, values)])
            return cursor.fetchall() if cursor.description else []

    def value(self, statement: str, values: Values = ()) -> Any:
        rows = self.rows(statement, values)
        return rows[0][0] if rows else None

    def run(self, statement: str, values: Values = ()) -> int:
        """Returns the number of rows changed."""
        with self._guarded() as connection:
            return int(connection.execute(self._marked(statement), values).rowcount)

    def run_each(self, statement: str, rows: Iterable[Values]) -> None:
        with self._guarded() as connection:
            connection.cursor().executemany(self._marked(statement), rows)

    def insert(self, table: str, rows: Iterable[Values]) -> None:
        """Whole rows, in the order of the table's columns."""
        if not (rows := list(rows)):
            return
        if not self.is_postgres:
            self.run_each(f"INSERT INTO {table} VALUES ({marks(rows[0])})", rows)
            return
        with (
            self._guarded() as connection,
            connection.cursor().copy(f"COPY {table} FROM STDIN") as copy,
        ):
            for row in rows:
                copy.write_row(row)

    def stream(self, statement: str) -> Iterator[list[Any]]:
        """Rows in batches, inside a transaction."""
        with self._guarded() as connection:
            cursor = connection.cursor("stream") if self.is_postgres else connection.cursor()
            cursor.execute(statement)
            while batch := cursor.fetchmany(500):
                yield batch
            cursor.close()

    def tables(self) -> set[str]:
        listing = "SELECT name FROM sqlite_master WHERE type = 'table'"
        if self.is_postgres:
            listing = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return {name for (name,) in self.rows(listing)}

    def size_bytes(self) -> int:
        if self.is_postgres:
            sizes = "pg_total_relation_size(quote_ident(tablename))"
            own = "schemaname = current_schema()"
            return int(self.value(f"SELECT SUM({sizes}) FROM pg_tables WHERE {own}"))
        pages = self.value("PRAGMA page_count") - self.value("PRAGMA freelist_count")
        return int(pages * self.value("PRAGMA page_size"))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """All that is read inside is of one moment."""
        with self._transaction("BEGIN" + " ISOLATION LEVEL REPEATABLE READ" * self.is_postgres):
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._transaction(f"BEGIN; {_IDLE_LIMIT}" if self.is_postgres else "BEGIN IMMEDIATE"):
            yield

    def begin_exclusively(self, run: Callable[[str], object]) -> None:
        lock = f"{_IDLE_LIMIT}; SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        run(lock if self.is_postgres else "BEGIN IMMEDIATE")

    def lend(self) -> Any:
        """A connection of its own for SQLAlchemy, which closes it."""
        with self._translating():
            connection = self._connect()
        if self.is_postgres:
            connection.autocommit = False
        return connection

    def choose_journal(self) -> None:
        """Readers and a writer work together in WAL mode, which needs one host's shared memory."""
        if not self.path:
            return
        mode = "delete" if is_networked(self.path) else "wal"
        for _ in range(100):  # Two that switch at once are refused without the usual wait.
            with suppress(StoreError):
                if self.value("PRAGMA journal_mode") != mode:
                    self.value(f"PRAGMA journal_mode = {mode}")
                return
            threading.Event().wait(0.05)
        self.value(f"PRAGMA journal_mode = {mode}")

    def stop_syncing(self) -> None:
        """For a SQLite file that can be made anew: a power cut may now damage it."""
        self.value("PRAGMA synchronous = OFF")

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                with suppress(*self._errors):
                    connection.close()

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def failure(self, error: BaseException) -> StoreError:
        said = " ".join(str(error).split()).rstrip(".")
        # libpq quotes the parts of a URL that it cannot read.
        url = _URL.fullmatch(self.location)
        for secret in (url and url["password"], *re.findall("password=([^&]+)", self.location)):
            said = said.replace(f'"{secret}"', "...") if secret else said
        said = said.replace(self.location, self.place)
        remedy = next((text for sign, text in _REMEDIES.items() if sign in said.lower()), None)
        usual = (
            "Check that the server is up, and the URL." if self.is_postgres else "Check --store."
        )
        return StoreError(f"The store {self.place} failed: {said}. {remedy or usual}")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        with self._lock:
            if self._in_transaction:
                yield
                return
            self.run(begin)
            self._in_transaction = True
            try:
                with self.closed_on_failure():  # That undoes it, whatever the connection's state.
                    yield
                    self.run("COMMIT")
            finally:
                self._in_transaction = False

    @contextmanager
    def _guarded(self) -> Iterator[Any]:
        with self._lock, self._translating():
            if self._connection is None:
                if self._in_transaction:
                    raise StoreError(f"The connection to the store {self.place} was lost.")
                self._connection = self._connect()
            yield self._connection

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, self._errors):
                raise
            self.close()  # The next statement connects again, to a server that may be back.
            raise self.failure(error) from None

    def _marked(self, statement: str) -> str:
        return statement.replace("%", "%%").replace("?", "%s") if self.is_postgres else statement

    def _connect(self) -> Any:
        return self._connect_sqlite(self.path) if self.path else self._connect_postgres()

    def _connect_sqlite(self, path: Path) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise UsageError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and a store needs "
                f"{'.'.join(map(str, OLDEST_SQLITE))}. Use another Python, or PostgreSQL."
            )
        options = "mode=rwc" if self.writable else "mode=rw"
        if not self.writable and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            # Without a collector there is no write-ahead log, and this reader could make none.
            logged = any(Path(f"{path}-{each}").exists() for each in ("wal", "journal"))
            options = "mode=ro" if logged or is_networked(path) else "immutable=1"
        connection = sqlite3.connect(
            f"{path.as_uri()}?{options}",
            uri=True,
            timeout=_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        if self.writable:
            connection.execute("PRAGMA cache_size = -65536")
            connection.execute("PRAGMA journal_size_limit = 67108864")
        else:
            connection.execute("PRAGMA query_only = ON")
        return connection

    def _connect_postgres(self) -> Any:
        try:
            import psycopg
        except ImportError:
            raise missing_extra("A PostgreSQL store", "postgres") from None
        self._errors = (psycopg.Error,)
        url = re.sub(r"^\w+(\+\w+)?", "postgresql", self.location)
        defaults: dict[str, Any] = {
            "connect_timeout": _CONNECT_SECONDS,
            "keepalives_idle": 30,
            "client_encoding": "utf8",
            "application_name": "gputally",
        }
        options = {name: value for name, value in defaults.items() if f"{name}=" not in url}
        # Prepared statements would not outlive a transaction behind a pooler.
        return psycopg.connect(url, autocommit=True, prepare_threshold=None, **options)


def _askable(value: Any) -> Any:
    """What was typed may hold NUL or bytes that are no text. No stored name does."""
    if isinstance(value, str) and not value.isprintable():
        return value.replace("\0", "").encode(errors="replace").decode()
    return value


def marks(values: Values) -> str:
    return ", ".join("?" * len(values))


def listed(numbers: Iterable[int]) -> str:
    """For `IN (...)`, with no limit on how many."""
    return ", ".join(str(int(number)) for number in numbers) or "NULL"


def is_networked(path: Path) -> bool:
    try:
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    except (OSError, ValueError):
        return False
    folder = path.resolve().parent
    above = [mount for mount in reversed(mounts) if folder.is_relative_to(mount[0])]
    kind = max(above, key=lambda mount: len(mount[0]))[1] if above else ""
    return kind.removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS)
