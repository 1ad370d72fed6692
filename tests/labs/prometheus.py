"""Real Prometheus and VictoriaMetrics on loopback, and an exporter that serves simulated GPUs.

    prometheus.load([series("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), start, [90] * 120)])
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 90)])

`prometheus` and `victoria_metrics` are empty servers for one test; `start_prometheus` also takes
exporters to scrape and flags. Outside pytest, use the classes as context managers.
"""

import shutil
import struct
import subprocess
import tempfile
import threading
import uuid
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from tests.labs.support import free_port, require, wait_until

SAMPLES_PER_WRITE = 200_000


def card(node, index, model="NVIDIA A100-SXM4-80GB", **more):
    """dcgm-exporter's labels for a simulated card."""
    return {
        "gpu": str(index),
        "UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}/{index}')}",
        "device": f"nvidia{index}",
        "modelName": model,
        "Hostname": node,
        **more,
    }


def series(name, labels, start, values, step=30):
    """One value every `step` seconds from `start`; None leaves a gap."""
    samples = [(start + n * step, value) for n, value in enumerate(values) if value is not None]
    return {"__name__": name, **labels}, samples


def exposition(lines):
    """Exporter text for (name, labels, value) lines."""

    def quoted(text):
        return str(text).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")

    return "".join(
        name + "{" + ",".join(f'{k}="{quoted(v)}"' for k, v in labels.items()) + f"}} {value}\n"
        for name, labels, value in lines
    )


class Exporter:
    """Serves `text`: a string, or a function of the request that returns one or (status, text)."""

    def __init__(self, text="", tls=None, host="127.0.0.1"):
        self.text = text
        self.requests = []
        exporter = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                exporter.requests.append(self)
                answer = exporter.text(self) if callable(exporter.text) else exporter.text
                status, text = answer if isinstance(answer, tuple) else (200, answer)
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.send_header("Content-Length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((host, 0), Handler)
        self.host, self.port = host, self._server.server_port
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.base = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self.url = f"{self.base}/metrics"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Server:
    program: str

    def __init__(self, flags=(), prefix="", host="127.0.0.1"):
        require(self.program)
        self._path = shutil.which(self.program) or self.program  # A test may change PATH.
        self.host, self.port = host, free_port(host)
        self.url = f"http://{host}:{self.port}{prefix}"
        self._flags = list(flags)
        self._folder = tempfile.TemporaryDirectory(prefix="gputally-lab-")
        self.folder = Path(self._folder.name)
        self._http = httpx.Client(timeout=120, trust_env=False)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._http.close()
        self._folder.cleanup()

    def start(self):
        """Also after `stop`, with the same port and data."""
        with (self.folder / "log").open("ab") as log:
            command = [self._path, *self._arguments(), *self._flags]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._ready, self.program, seconds=60)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def query(self, expression, at=None):
        form = {"query": expression, "nocache": 1} | ({} if at is None else {"time": at})
        answer = self._http.post(f"{self.url}/api/v1/query", data=form)
        return answer.raise_for_status().json()["data"]["result"]

    def own_metrics(self):
        return self._http.get(f"{self.url}/metrics").text.splitlines()

    def load(self, all_series):
        """Store (labels, [(seconds, value), ...]) pairs, up to 40 days old.

        One series must be loaded oldest first; different series may come in any order.
        """
        batch, count = [], 0
        for labels, samples in all_series:
            batch.append(_field(1, _time_series(labels, samples)))
            count += len(samples)
            if count >= SAMPLES_PER_WRITE:
                self._write(b"".join(batch))
                batch, count = [], 0
        if batch:
            self._write(b"".join(batch))

    def _write(self, message):
        # Snappy allows a block that is one uncompressed literal.
        body = _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message
        headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
        answer = self._http.post(f"{self.url}/api/v1/write", content=body, headers=headers)
        assert answer.is_success, answer.text

    def _ready(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            return self._http.get(f"{self.url}/api/v1/query?query=1").is_success
        except httpx.TransportError:
            return False


class Prometheus(_Server):
    """`scrape` lists exporters' URLs, or whole scrape configs. Scraping begins within 6 s."""

    program = "prometheus"

    def __init__(self, scrape=(), flags=(), prefix="", interval="1s", host="127.0.0.1"):
        super().__init__(flags, prefix, host)
        jobs = [
            target
            if isinstance(target, dict)
            else {"job_name": f"gpu{n}", "static_configs": [{"targets": [urlsplit(target).netloc]}]}
            for n, target in enumerate(scrape)
        ]
        config = {"global": {"scrape_interval": interval}, "scrape_configs": jobs}
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def _arguments(self):
        return [
            f"--config.file={self.folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={self.folder / 'data'}",
            f"--web.listen-address={self.host}:{self.port}",
            f"--web.external-url={self.url}",
            "--web.enable-remote-write-receiver",
            # The head takes samples as old as half a block.
            "--storage.tsdb.min-block-duration=90d",
            "--storage.tsdb.max-block-duration=90d",
            "--storage.tsdb.retention.time=400d",
        ]


class VictoriaMetrics(_Server):
    program = "victoria-metrics"

    def load(self, all_series):
        all_series = [each for each in all_series if each[1]]
        super().load(all_series)
        labels, samples = all_series[-1]
        selector = ",".join(f'{key}="{value}"' for key, value in labels.items())

        def visible():
            self._http.get(f"{self.url}/internal/force_flush")
            return self.query(f"{{{selector}}}[1m]", at=samples[-1][0] + 1)

        wait_until(visible, "VictoriaMetrics to show the samples")

    def _arguments(self):
        return [
            f"-storageDataPath={self.folder / 'data'}",
            f"-httpListenAddr={self.host}:{self.port}",
            "-retentionPeriod=13",
            "-search.disableCache",
            "-memory.allowedBytes=200000000",
        ]


def _varint(number):
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def _field(number, payload):
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


_stamps = {}


def _time_series(labels, samples):
    parts = [
        _field(1, _field(1, key.encode()) + _field(2, str(value).encode()))
        for key, value in sorted(labels.items())
        if value != ""
    ]
    pack = struct.Struct("<3sd").pack
    for seconds, value in samples:
        if seconds not in _stamps:
            stamp = b"\x10" + _varint(round(seconds * 1000))
            _stamps[seconds] = bytes([0x12, 9 + len(stamp), 0x09]), stamp
        head, stamp = _stamps[seconds]
        parts.append(pack(head, value) + stamp)
    return b"".join(parts)


@pytest.fixture
def start_prometheus():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Prometheus(**options))


@pytest.fixture
def prometheus(start_prometheus):
    return start_prometheus()


@pytest.fixture
def victoria_metrics():
    with VictoriaMetrics() as server:
        yield server


@pytest.fixture
def exporter():
    with Exporter() as server:
        yield server
