"""One run of the real command, whose store the demo's tests and the manual's all read."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

NOW = 1_750_239_000  # A Wednesday morning.
EXTRAS = "authlib fastapi highspy itsdangerous jinja2 numpy plotly psycopg pymysql uvicorn".split()
# The core install, at a fixed time, on a machine where opening a connection is a crash.
PROGRAM = f"""
import sys, types
sys.modules.update(dict.fromkeys({EXTRAS}))
def refuse(event, details):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        raise SystemError(event)
sys.addaudithook(refuse)
from gputally.cli.commands import demo
demo.time = types.SimpleNamespace(time=lambda: {NOW})
from gputally.cli.main import main
main()
"""


@pytest.fixture(scope="session")
def demo(tmp_path_factory, pytestconfig):
    folder = pytestconfig.getoption("--keep-demo") or tmp_path_factory.mktemp("demo")
    home, printed = folder.absolute() / "home", folder / "printed.txt"
    if not printed.exists():
        printed.write_text(run_demo(home))
    config = home / "demo.db.d/config.yaml"
    return SimpleNamespace(home=home, stdout=printed.read_text(), config=config)


def run_demo(home):
    """Amid a user's own settings and systems, each of which would break it or leave a trace."""
    for name in (".config/gputally/config.yaml", ".kube/config"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("{ not: [ yaml")
    (home / "bin").mkdir(exist_ok=True)
    for name in ("scontrol", "sacct", "squeue", "sacctmgr", "kubectl"):
        (home / "bin" / name).write_text(f"#!/bin/sh\n: > {home}/asked\n")
        (home / "bin" / name).chmod(0o755)
    environment = {"HOME": str(home), "PATH": str(home / "bin"), "TZ": "UTC", "LANG": "C.UTF-8"}
    environment |= {"GPUTALLY_STORE": str(home / "own.db"), "GPUTALLY_CLUSTER": "own"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, "demo", "--no-serve", "--store", "demo.db"],
        env=environment,
        cwd=home,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
