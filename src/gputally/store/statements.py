"""Closed statements, and to whom each was mailed."""

from typing import TypeVar

from msgspec import Struct

from gputally.model.statement import Statement
from gputally.store.store import Store, encode

T = TypeVar("T")
Recipient = tuple[str, str, str]  # A month, a group and an address.

_ONE_MAIL = "month = ? AND group_name = ? AND address = ?"


class _Checksums(Struct):
    checksums: dict[str, str | None] = {}


class Statements:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database

    def closed(self, month: str) -> Statement | None:
        return self._read(month, Statement)

    def checksums(self, month: str) -> dict[str, str | None] | None:
        """None for an open month. It spares the decoding of the lines."""
        found = self._read(month, _Checksums)
        return found.checksums if found else None

    def _read(self, month: str, kind: type[T]) -> T | None:
        query = "SELECT document FROM statements WHERE month = ?"
        document = self._store.has("statements") and self._database.value(query, (month,))
        return self._store.decode(document, kind) if document else None

    def add(self, statement: Statement) -> bool:
        """False if its month is closed already: of two at once, the database lets one in."""
        insert = "INSERT INTO statements VALUES (?, ?) ON CONFLICT DO NOTHING"
        return bool(self._database.run(insert, (statement.month, encode(statement))))

    def claim_mail(self, recipient: Recipient, now: float) -> bool:
        """Before it is sent. False if it has been sent, or somebody else has claimed it."""
        insert = "INSERT INTO statement_mails VALUES (?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING"
        return bool(self._database.run(insert, (*recipient, now)))

    def reclaim_mail(self, recipient: Recipient, now: float, claimed_before: float) -> bool:
        """Takes over from a sender that never said how it went."""
        update = (
            f"UPDATE statement_mails SET claimed_at = ? WHERE {_ONE_MAIL} "
            "AND sent_at IS NULL AND claimed_at < ?"
        )
        return bool(self._database.run(update, (now, *recipient, claimed_before)))

    def release_mail(self, recipient: Recipient) -> None:
        self._database.run(f"DELETE FROM statement_mails WHERE {_ONE_MAIL}", recipient)

    def mark_sent(self, recipient: Recipient, now: float) -> None:
        update = f"UPDATE statement_mails SET sent_at = ? WHERE {_ONE_MAIL}"
        self._database.run(update, (now, *recipient))

    def sent_at(self, recipient: Recipient) -> float | None:
        query = f"SELECT sent_at FROM statement_mails WHERE {_ONE_MAIL}"
        at: float | None = self._database.value(query, recipient)
        return at
