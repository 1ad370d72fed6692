import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

TESTS = Path(__file__).parent
REAL = TESTS.parent.parent / "shared" / "real"

# Set in the shell, it would wrap every table and message that a test reads.
os.environ.pop("COLUMNS", None)

pytest_plugins = [
    f"tests.labs.{file.stem}"
    for file in sorted(TESTS.glob("labs/[a-z]*.py"))
    if file.stem != "support"
]

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="Rewrite expected output.")
    parser.addoption("--keep-demo", type=Path, help="Make the demo's store there, or reuse it.")
    parser.addoption("--sites", type=int, default=2, help="How many tests/agreement/ simulates.")


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.stdout.startswith("{"), f"exit {self.status}: {self.stderr}"
        return json.loads(self.stdout)

    def rows(self, table):
        return self.json["tables"][table]["rows"]

    def total(self, table):
        return self.json["tables"][table]["total"]


@pytest.fixture
def gputally(tmp_path):
    """Runs the real program in tmp_path. It sees no scheduler or config but those in `env`."""

    def run(*arguments, env=None, stdin=None, prefix=(), timeout=120):
        home = tmp_path / "home"
        home.mkdir(exist_ok=True)
        clean = {"PATH": str(home / "bin"), "HOME": str(home), "TZ": "UTC", "LANG": "C.UTF-8"}
        done = subprocess.run(
            [*prefix, sys.executable, "-m", "gputally", *map(os.fspath, arguments)],
            env=clean | (env or {}),
            cwd=tmp_path,
            input=stdin.encode() if isinstance(stdin, str) else stdin or b"",
            capture_output=True,
            timeout=timeout,
        )
        outcome = Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert "Traceback" not in outcome.stderr, outcome.stderr
        return outcome

    return run


@pytest.fixture(scope="session")
def real():
    """Public captures, which are kept beside the repository and not in it."""
    if not REAL.is_dir():
        pytest.skip("the public captures are not at ../shared/real")
    return REAL
