"""Runs the program in one child with little memory and time: a refusal must need neither."""

import json
import subprocess
import sys

from tests.conftest import Outcome

# RLIMIT_DATA, because Polars and its threads reserve gigabytes of addresses that they never use.
_CHILD = """
import contextlib, io, json, resource, sys
from gputally.cli.main import run
mib, seconds, calls = json.load(sys.stdin)
resource.setrlimit(resource.RLIMIT_DATA, (mib << 20, mib << 20))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
for words in calls:
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run(words)
    texts = [each.detach().getvalue().decode() for each in (out, err)]
    print(json.dumps([status, *texts]), flush=True)
"""


def run_capped(calls, folder, *, mib=768, cpu_seconds=30):
    """An Outcome for each list of arguments. The caps are for all of them together."""
    env = {"PATH": str(folder / "bin"), "HOME": str(folder), "TZ": "UTC", "POLARS_MAX_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", _CHILD],
        input=json.dumps([mib, cpu_seconds, calls]),
        env=env,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    outcomes = [Outcome(*json.loads(line)) for line in done.stdout.splitlines()]
    assert done.returncode == 0, (calls[len(outcomes) :][:1], done.returncode, done.stderr[-2000:])
    return outcomes
