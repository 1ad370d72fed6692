"""Opening a store, and what it knows of itself and of its clusters."""

import socket
from functools import cached_property
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from gputally.model.autoscalers import Autoscaler
from gputally.model.calendar import Calendar, local_zone
from gputally.model.errors import UsageError
from gputally.model.remarks import Problem
from gputally.model.window import Window
from gputally.store.database import Database, StoreError, is_networked

T = TypeVar("T")

# Alembic's revisions, oldest first.
FORMATS = ("1", "2", "3")
NO_SCHEDULER = "none"  # The system of a cluster of which only telemetry is collected.
_ID_BITS = 40


class State(Struct, kw_only=True):
    """How far a cluster is collected. It is written in the same transaction as the data."""

    first_at: float | None = None
    reached_at: float | None = None  # All from first_at to here is in the store.
    # Retention has made hourly buckets of all before the first, and daily ones before the second.
    hourly_before: float = 0
    daily_before: float = 0
    unread: list[Window] = []  # Telemetry failed for these, and is asked again.
    incomplete: list[Window] = []  # It lacked a reading in these, which each look back asks for.
    readings_seen_at: dict[str, float] = {}  # Those that are expected.
    # Their runs or buckets have changed since their ledger lines were computed.
    stale: list[Window] = field(default_factory=list, name="undrawn")
    unlisted_from: float | None = None  # Since then the scheduler's history could not be read.
    several_owners: bool = False  # Their runs have been seen, so those of others are not private.
    unseen: str | None = None  # Why the collector may not be shown every run.
    saved_accounting: bool = False  # The latest pass took its jobs from files.
    files_from: float | None = None  # Since then only files have told of its runs.
    files_span: Window | None = None  # From the first to the last run that they had.
    between_files: list[Window] = []  # Passes went over these with a file that did not cover them.
    other_names: list[str] = []  # A scheduler that gives one of these is this cluster too.
    has_buckets: bool = False
    has_labels: bool = False  # Some of them name a run.
    # Episodes are kept of this time and under these detection limits, but for the `due` windows.
    episodes_span: Window | None = None
    episodes_key: str | None = None
    episodes_due: list[Window] = []
    lists_interrupted: bool = False  # The table `interrupted` has its older runs too.
    hangs_until: float = 0  # Hangs are worked out up to here.
    servers_span: Window | None = None  # Model servers' samples are counted over this time.
    has_servers: bool = False  # There were some.
    autoscalers: list[Autoscaler] | None = None  # As of the latest pass, if it has servers.
    format_1_span: Window | None = None  # Its losses were found under format 1, and stay as found.
    passed_at: float | None = None
    pass_seconds: float | None = None
    reviewed_at: float = 0
    review_seconds: float = 0
    node_notes: list[str] = []  # Its snapshot's, for the reports that do not read that.
    problems: list[Problem] = []  # Of the latest pass.


class Cluster(Struct, kw_only=True):
    id: int
    system: str
    name: str | None
    state: State

    @property
    def collected(self) -> Window | None:
        first, reached = self.state.first_at, self.state.reached_at
        return None if first is None or reached is None else Window(first, reached)

    @property
    def label(self) -> str:
        return self.name or ("telemetry" if self.system == NO_SCHEDULER else self.system)


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.place = database.place
        self.has_facts = True  # Format 1 has no fact tables, and is read as it is.
        self.owner_keys: tuple[str, ...] = ()  # A reader's. Without any, stored owners stand.

    @classmethod
    def for_reading(cls, location: str) -> "Store":
        store = cls(Database(location, writable=False))
        path = store.database.path
        if path and not path.exists():
            raise UsageError(
                f"The store {store.place} does not exist. Check --store, or fill it with "
                "`gputally collect`."
            )
        with store.database.closed_on_failure():
            if (found := store.format()) is None:
                raise StoreError(f"The store {store.place} is empty. Run `gputally collect` on it.")
        store.has_facts = found != FORMATS[0]
        return store

    @classmethod
    def for_writing(
        cls, location: str, *, simulated: bool | None = False, zone: str | None = None
    ) -> "Store":
        """Makes or migrates it. With `simulated` None it is left unmarked, to be copied into."""
        store = cls(Database(location, writable=True))
        database = store.database
        if database.path:
            try:
                database.path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StoreError(
                    f"Cannot make the folder of the store {store.place}: {error.strerror}. "
                    "Name another with --store."
                ) from None
        with database.closed_on_failure():
            found = store.format()
            database.choose_journal()
            if found != FORMATS[-1]:
                from gputally.store.migrations.upgrade import upgrade

                upgrade(database)
            if simulated is not None:
                store._mark(simulated, zone or local_zone())
        return store

    def format(self) -> str | None:
        """None for an empty database. One that this release cannot use is refused."""
        tables = self.database.tables()
        if not tables:
            return None
        found = "alembic_version" in tables and self.database.value("SELECT * FROM alembic_version")
        if found in FORMATS and "clusters" in tables:
            return str(found)
        if found and (found.isdecimal() or {"facts", "clusters"} <= tables):
            raise StoreError(
                f"The store {self.place} has format {found}, from a newer release of gputally; "
                f"this one reads up to {FORMATS[-1]}. It was not touched. Upgrade gputally."
            )
        raise StoreError(
            f"{self.place} holds another program's tables. It was not touched. Give --store an "
            "empty database or a new file."
        )

    def has(self, table: str) -> bool:
        """A store that is only read is not migrated, and may lack a newer format's tables."""
        return table in self.database.tables()

    @cached_property
    def facts(self) -> dict[str, str]:
        return dict(self.database.rows("SELECT name, value FROM facts"))

    @property
    def simulated(self) -> bool:
        return self.facts.get("data") == "simulated"

    @cached_property
    def calendar(self) -> Calendar:
        """Its days end at midnight where it was made, so that monthly statements are whole."""
        try:
            return Calendar(self.facts.get("zone", "UTC"))
        except ValueError:
            raise StoreError(
                f"The store {self.place} counts days in {self.facts['zone']}, which this machine "
                "does not know. Install the tzdata package."
            ) from None

    def clusters(self) -> list[Cluster]:
        rows = self.database.rows("SELECT id, system, name, state FROM clusters ORDER BY id")
        return [
            Cluster(id=number, system=system, name=name or None, state=self.decode(state, State))
            for number, system, name, state in rows
        ]

    def cluster(self, system: str, name: str | None) -> Cluster:
        """As it is now; added if it is new."""
        while True:
            for each in self.clusters():
                if (each.system, each.name) == (system, name):
                    return each
            self.database.run(
                "INSERT INTO clusters (id, system, name, state) "
                "SELECT COALESCE(MAX(id), 0) + 1, ?, ?, '{}' FROM clusters WHERE true "
                "ON CONFLICT DO NOTHING",
                (system, name or ""),
            )

    def cluster_at(self, number: int) -> Cluster:
        """As it is now."""
        return next(each for each in self.clusters() if each.id == number)

    def save_state(self, cluster: Cluster) -> None:
        self.database.run(
            "UPDATE clusters SET state = ? WHERE id = ?", (encode(cluster.state), cluster.id)
        )

    def next_id(self, table: str, cluster: Cluster) -> int:
        """Only the holder of the cluster's lease numbers its rows."""
        first = cluster.id << _ID_BITS
        last = self.database.value(
            f"SELECT MAX(id) FROM {table} WHERE id >= ? AND id < ?",
            (first, first + (1 << _ID_BITS)),
        )
        return int(last or first) + 1

    def decode(self, document: str | bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(document, type=kind)
        except msgspec.DecodeError as error:
            raise StoreError(
                f"The store {self.place} is damaged: {error}. Restore a backup, or collect into a "
                "new store."
            ) from None

    def _mark(self, simulated: bool, zone: str) -> None:
        data = "simulated" if simulated else "real"
        facts = {"data": data, "zone": zone}
        path = self.database.path
        if path and is_networked(path):
            facts["host"] = socket.gethostname()
        if not facts.keys() <= self.facts.keys():
            with self.database.writing():
                self.database.run_each(
                    "INSERT INTO facts VALUES (?, ?) ON CONFLICT DO NOTHING", facts.items()
                )
            del self.facts
        if self.facts["data"] != data:
            raise UsageError(
                f"The store {self.place} holds {self.facts['data']} data, and {data} data is "
                "never mixed with it. Name another with --store."
            )
        if "host" in facts and self.facts["host"] != facts["host"]:
            raise UsageError(
                f"The store {self.place} is on a network file system, where only one host may "
                f"write it: {self.facts['host']}. Collect there, or use PostgreSQL."
            )


def encode(document: object) -> str:
    return msgspec.json.encode(document).decode()
