"""An address of this machine that is not loopback, which the API server's proxy refuses to dial."""

import os
import secrets
import shutil
import subprocess

import pytest

from tests.labs.support import require, unavailable


@pytest.fixture(scope="module")
def own_address():
    """On an interface that leads nowhere. The range is reserved for tests, by RFC 2544."""
    require("ip")
    program = shutil.which("ip", path=f"{os.defpath}:/usr/sbin")
    number = secrets.token_bytes(2)
    name, address = f"gputally{number.hex()}", f"198.19.{number[0]}.{1 + number[1] % 254}"

    def ip(*words, check=True):
        return subprocess.run([program, *words], check=check, capture_output=True).returncode

    # A bridge without ports is the same, for a kernel that lacks the dummy driver.
    if all(ip("link", "add", name, "type", kind, check=False) for kind in ("dummy", "bridge")):
        unavailable("needs the right to add a network interface")
    try:
        ip("address", "add", f"{address}/32", "dev", name)
        ip("link", "set", name, "up")
        yield address
    finally:
        ip("link", "delete", name)
