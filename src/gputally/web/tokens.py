"""Tokens for people, scripts and Prometheus. Only their hashes are kept."""

import fcntl
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from gputally.model.errors import GputallyError, UsageError
from gputally.sources.files import write_whole


class Token(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    sha256: str
    user: str | None = None
    admin: bool = False
    created_at: float | None = None
    expires_at: float | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


def digest_of(secret: str) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_secret() -> str:
    return f"gt_{secrets.token_urlsafe(32)}"


class TokenFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def all(self) -> list[Token]:
        """Read each time, so that a revoked token stops working at once."""
        try:
            return msgspec.json.decode(self.path.read_bytes() or b"[]", type=list[Token])
        except FileNotFoundError:
            return []
        except OSError as error:
            cause = error.strerror
        except msgspec.DecodeError as error:
            cause = str(error)
        raise UsageError(
            f"Cannot read the tokens in {self.path}: {cause}. Mend the file, or name another with "
            "serve.tokens-file."
        )

    def find(self, digest: str) -> Token | None:
        return next(
            (each for each in self.all() if each.sha256 == digest and not each.expired), None
        )

    def create(self, name: str, *, user: str | None, admin: bool, seconds: float | None) -> str:
        secret, now = new_secret(), round(time.time())
        with self._changing() as tokens:
            if any(each.name == name for each in tokens):
                raise UsageError(f"There is a token {name!r}. Revoke it, or choose another name.")
            tokens.append(
                Token(
                    name=name,
                    sha256=digest_of(secret),
                    user=user,
                    admin=admin,
                    created_at=now,
                    expires_at=None if seconds is None else now + seconds,
                )
            )
        return secret

    def revoke(self, name: str) -> None:
        with self._changing() as tokens:
            if all(each.name != name for each in tokens):
                raise UsageError(f"There is no token {name!r}. `gputally token list` names them.")
            tokens[:] = [each for each in tokens if each.name != name]

    @contextmanager
    def _changing(self) -> Iterator[list[Token]]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(f"{self.path}.lock", os.O_CREAT | os.O_WRONLY, 0o600)
            with os.fdopen(lock, "w"):
                fcntl.flock(lock, fcntl.LOCK_EX)
                tokens = self.all()
                yield tokens
                self.path.touch(0o600)
                write_whole(self.path, msgspec.json.format(msgspec.json.encode(tokens)) + b"\n")
        except OSError as error:
            raise GputallyError(
                f"Cannot write {self.path}: {error.strerror}. Name another with serve.tokens-file."
            ) from None
