"""A real Alertmanager on loopback. It forwards nothing."""

import subprocess

import httpx
import pytest

from tests.labs.support import free_port, require, wait_until


class Alertmanager:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def alerts(self):
        """Those that are active; None until it answers."""
        try:
            return httpx.get(f"{self.url}/api/v2/alerts", trust_env=False).json()
        except httpx.TransportError:
            return None


@pytest.fixture
def alertmanager(tmp_path_factory):
    require("prometheus-alertmanager")
    folder, lab = tmp_path_factory.mktemp("alertmanager"), Alertmanager()
    (folder / "config.yml").write_text("route: {receiver: none}\nreceivers: [{name: none}]\n")
    flags = [f"--config.file={folder / 'config.yml'}", f"--storage.path={folder}"]
    flags += [f"--web.listen-address=127.0.0.1:{lab.port}", "--cluster.listen-address="]
    with subprocess.Popen(["prometheus-alertmanager", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: lab.alerts() is not None, "Alertmanager")
            yield lab
        finally:
            server.terminate()
