"""What every lab needs: its programs, free ports, and a way to wait."""

import os
import random
import shutil
import socket
import time

import pytest


def unavailable(why):
    """Under CI every server must be there, so that a green run means that all tests ran."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def require(*programs, path=None):
    search = os.pathsep.join(filter(None, [path and str(path), os.environ["PATH"], "/usr/sbin"]))
    if missing := [name for name in programs if not shutil.which(name, path=search)]:
        unavailable(f"needs {', '.join(missing)}; .ci/run installs the lab servers")


def free_port(host="127.0.0.1"):
    with socket.socket() as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def free_ports(count):
    """The first of `count` free ports in a row, below the range that the kernel hands out."""
    while True:
        first = random.SystemRandom().randrange(10_000, 32_000 - count)
        try:
            for port in range(first, first + count):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        return first


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)
    return outcome
