"""`gputally demo` against the release's: until it serves, and until its first page has come.

python -m bench.demo [ROUNDS]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx

from bench import release
from bench.timing import verdict
from tests.labs.support import free_port


def start_seconds(tree: Path, home: str) -> tuple[float, float]:
    port, began = free_port(), time.perf_counter()
    command = [*release.python_of(tree), "-c", release.MAIN, "demo", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL) as demo,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):

        def answered(path: str) -> float:
            while demo.poll() is None:
                with suppress(httpx.ConnectError):
                    http.get(path).raise_for_status()
                    return time.perf_counter() - began
                time.sleep(0.1)
            raise SystemExit(f"The demo of {tree} ended with {demo.returncode}.")

        try:
            return answered("/healthz"), answered("/")
        finally:
            demo.terminate()


def main(rounds: int = 5) -> bool:
    with tempfile.TemporaryDirectory() as home:
        trees = release.ROOT, release.checkout(Path(home))
        pairs = [[start_seconds(tree, home) for tree in trees] for _ in range(rounds)]
    met = []
    for place, what in enumerate(("serving", "the first page")):
        ours, theirs = (statistics.median(pair[side][place] for pair in pairs) for side in (0, 1))
        print(f"Until {what}: {ours:.1f} s, and {theirs:.1f} s in the release")
        met.append(verdict("times the release", ours / theirs, at_most=1))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
