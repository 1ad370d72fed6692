"""A real PostgreSQL on loopback, and a fixture that runs a test on both databases."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.labs.support import free_port, require

# Debian keeps the server's programs off PATH.
PATH = os.pathsep.join([*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]])


class Postgres:
    def __init__(self):
        self.prefix = ()  # A command that the server is started through.
        require("initdb", "pg_ctl", path=PATH)
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        self._user = None if os.geteuid() else "nobody"  # It refuses to run as root.
        self._numbers = itertools.count()

    def __enter__(self):
        if self._user:
            shutil.chown(self.folder, self._user)
        options = ["--auth=trust", "--username=lab", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self._run("initdb", *options, "--wal-segsize=1")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "-w", "-o", f"{options} -c fsync=off", "-l", "/dev/null")

    def stop(self, check=True):
        """As in a crash: without a checkpoint, and cutting off every client."""
        self._run("pg_ctl", "stop", "-m", "immediate", check=check)

    def database(self, folder=None):
        """The URL of a new, empty one; its tables can be put in a `folder` of their own."""
        import psycopg

        name, server = f"store{next(self._numbers)}", f"postgresql://lab@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            if folder:
                connection.execute(f"CREATE TABLESPACE {name} LOCATION '{folder}'")
            connection.execute(f"CREATE DATABASE {name} TABLESPACE {name if folder else 'DEFAULT'}")
        return f"{server}/{name}"

    def _run(self, program, *arguments, check=True):
        command = [shutil.which(program, path=PATH), "-D", self.folder / "data", *arguments]
        as_user = ["setpriv", f"--reuid={self._user}"] if self._user else []
        command = [*self.prefix, *as_user, *command]
        done = subprocess.run(command, cwd=self.folder, env={"PATH": PATH}, capture_output=True)
        assert done.returncode == 0 or not check, done.stderr.decode()


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it starts it again."""
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_location(request, tmp_path):
    """What to give --store, for a store that is not made yet."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    return request.getfixturevalue("postgres").database()
