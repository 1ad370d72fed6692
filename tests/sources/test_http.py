"""Servers that send too much, too slowly or for ever, or that quote our credentials."""

import base64
import gzip
import json
import logging
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from gputally.sources.kubernetes.access import api
from tests.capped import run_capped
from tests.labs.kube import GPU, node, pod
from tests.labs.prometheus import card, exposition

SCRAPE = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 7)]).encode()
OK = b"HTTP/1.1 200 OK\r\n"
PACKED = OK + b"Content-Encoding: gzip\r\n"
DEEP = b'{"status": "success", "error": "", "x": ' + b"[" * 100_000
OBJECTS = {"nodes": [node("n")], "pods": [pod(f"p{n}", {GPU: 1}, "n") for n in range(3)]}


def whole(body, head=OK):
    return [head + b"Content-Length: %d\r\n\r\n" % len(body) + body]


def for_ever(head, piece, pause=0.0):
    yield head
    while True:
        time.sleep(pause)
        yield piece


ANSWERS = {
    "good": lambda: whole(SCRAPE),
    "members": lambda: whole(gzip.compress(SCRAPE[:9]) + gzip.compress(SCRAPE[9:]), PACKED),
    "cut": lambda: whole(gzip.compress(SCRAPE)[:-9], PACKED),
    "endless": lambda: for_ever(OK + b"\r\n", b" " * 2**20),
    "bomb": lambda: for_ever(PACKED + b"\r\n", gzip.compress(b" " * 2**24, 1)),
    "drip": lambda: for_ever(OK + b"\r\n", b" ", 0.02),
    "head": lambda: for_ever(OK + b"X: ", b"x", 0.02),
    "continue": lambda: for_ever(b"", b"HTTP/1.1 100 Continue\r\n\r\n", 0.02),
    "deep": lambda: whole(DEEP),
    "deep-refusal": lambda: whole(DEEP, b"HTTP/1.1 400 No\r\n"),
    "lines": lambda: whole(b"a 1\n" * 1_000_001),
    "long": lambda: whole(b'DCGM_FI_DEV_GPU_UTIL{gpu="1",a="%s"} 1\n' % (b"x" * 2**24) + SCRAPE),
}


@pytest.fixture
def server():
    """The first word of a path picks the answer, unless the test sets `answer`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with suppress(OSError):
                for piece in self.server.answer(self):
                    self.wfile.write(piece)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.answer = lambda request: ANSWERS[request.path.split("/")[1]]()
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def kubeconfig(folder, url, name="kubeconfig"):
    entries = {
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "users": [{"name": "u", "user": {"token": "s3cret"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
    }
    (folder / name).write_text(json.dumps(entries | {"current-context": "c"}))
    return str(folder / name)


def test_each_is_refused_in_little_memory_and_time_and_the_other_exporter_stands(server, tmp_path):
    late = "did not answer"
    cases = [
        ("--scrape", "bomb", "more than 128 MiB"),
        ("--scrape", "endless", "more than 128 MiB"),
        ("--scrape", "cut", "compressed body is cut off"),
        ("--scrape", "lines", "more than 1,000,000 lines"),
        ("--scrape", "long", "over 65,536 characters"),
        *(("--scrape", how, late) for how in ("drip", "head", "continue")),
        ("--prometheus", "drip", late),
        ("--prometheus", "deep", "nests too deeply"),
        ("--prometheus", "deep-refusal", "answered 400"),
        ("--prometheus", "good", "--scrape"),
        ("--kubeconfig", "bomb", "more than 256 MiB"),
        ("--kubeconfig", "drip", late),
        ("--kubeconfig", "head", late),
        ("--kubeconfig", "deep", "not what Kubernetes sends"),
    ]
    (tmp_path / "good").write_bytes(SCRAPE)
    (tmp_path / "config").write_text("telemetry: {retries: 0}")
    calls = []
    for option, how, said in cases:
        url = f"{server.url}/{how}"
        given = kubeconfig(tmp_path, url, how) if option == "--kubeconfig" else url
        words = ["--timeout", "0.2" if said == late else "100", "--config", "config", "-o", "json"]
        calls.append(["gpus", option, given, "--from", "good", *words])
    for (*case, said), outcome in zip(cases, run_capped(calls, tmp_path), strict=True):
        assert said in str(outcome.json["problems"]), case
        assert (outcome.status, [row["util_pct"] for row in outcome.rows("cards")]) == (3, [7])


def test_a_compressed_answer_is_read_whole(ask, server):
    assert ask("gpus", "--scrape", f"{server.url}/members").rows("cards")[0]["util_pct"] == 7


def cluster(pods):
    """An API server whose pods come from `pods(limit, token)`, as items and the next token."""

    def answer(request):
        path, _, query = request.path.partition("?")
        asked = dict(pair.split("=") for pair in query.split("&") if pair)
        kind = path.rpartition("/")[2]
        items, token = OBJECTS.get(kind, []), ""
        if kind == "pods":
            items, token = pods(int(asked["limit"]), int(asked.get("continue", 0)))
        page = {"groups": [], "items": items, "metadata": {"continue": str(token)}}
        return whole(json.dumps(page).encode(), OK + b"Connection: close\r\n")

    return answer


@pytest.mark.parametrize(("limit", "value"), [("MAX_LIST_PAGES", 20), ("MAX_LIST_BYTES", 10_000)])
def test_a_list_that_never_ends(ask, server, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(api, limit, value)
    tokens = count(1)
    server.answer = cluster(lambda *_: (OBJECTS["pods"], next(tokens)))
    outcome = ask("free", "--kubeconfig", kubeconfig(tmp_path, server.url))
    assert (outcome.status, "has not ended" in outcome.stderr) == (1, True)
    assert next(tokens) <= 21


def test_a_page_that_is_too_large_is_asked_for_in_smaller_ones(ask, server, tmp_path, monkeypatch):
    def pods(limit, start):
        return OBJECTS["pods"][start : start + limit], start + limit if start + limit < 3 else ""

    monkeypatch.setattr(api, "MAX_REPLY_BYTES", 2 * len(json.dumps(OBJECTS["pods"][0])))
    server.answer = cluster(pods)
    outcome = ask("free", "--kubeconfig", kubeconfig(tmp_path, server.url))
    assert (outcome.status, outcome.rows("nodes")[0]["allocated"]) == (0, 3)


@pytest.mark.parametrize("status", [b"400 No", b"302 Go", b"garbled"])
def test_a_server_that_quotes_the_request_gives_no_secret_away(
    ask, server, tmp_path, caplog, status
):
    sent = []

    def quote(request):
        sent.append(request.headers["Authorization"])
        said = f"{request.path} {sent[-1]}"
        head = b"HTTP/1.1 %s %s\r\n" % (status, said.encode() * (status == b"garbled"))
        head += b"Location: https://ann:s3cret@login.example.org/?key=s3cret\r\n"
        return whole(json.dumps({"error": said, "message": said}).encode(), head)

    server.answer = quote
    caplog.set_level(logging.INFO)
    inline = server.url.replace("//", "//ann:s3cret@")
    encoded = base64.b64encode(b"ann:s3cret").decode()
    for option, given, config in [
        ("--prometheus", inline, ""),
        ("--prometheus", server.url, "token: s3cret"),
        ("--scrape", inline, ""),
        ("--kubeconfig", kubeconfig(tmp_path, server.url), ""),
        ("--kubeconfig", kubeconfig(tmp_path, inline, "inline"), ""),
    ]:
        outcome = ask("doctor", option, given, config=f"telemetry: {{retries: 0, {config}}}")
        shown = outcome.stdout + outcome.stderr + caplog.text
        assert (outcome.status, "s3cret" in shown, encoded in shown) == (1, False, False), shown
    assert set(sent) == {f"Basic {encoded}", "Bearer s3cret"}
    keyed = ask(
        "doctor", "--prometheus", f"{server.url}?key=s3cret", config="telemetry: {retries: 0}"
    )
    assert "s3cret" not in keyed.stdout


def test_a_password_that_breaks_its_url_is_not_shown(ask, tmp_path):
    url = "https://ann:s3cret/x@127.0.0.1:1"
    for option, given in (("--kubeconfig", kubeconfig(tmp_path, url)), ("--prometheus", url)):
        outcome = ask("free", option, given)
        assert outcome.status in (1, 2)
        assert "s3cret" not in outcome.stdout + outcome.stderr
