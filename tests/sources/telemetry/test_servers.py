"""Real Prometheus and VictoriaMetrics servers with simulated samples, and servers that fail."""

import base64
import json
import re
import ssl
import time
from contextlib import contextmanager
from urllib.parse import unquote_plus

import pytest
import trustme

from gputally.dataset.connect.telemetry import CleanedFeed
from gputally.model.allocations import allocation_of
from gputally.model.errors import SourceError
from gputally.model.facts import GPU_READINGS
from gputally.model.pseudonyms import Pseudonyms
from gputally.model.readings import Holder, Reading
from gputally.model.remarks import Remarks
from gputally.model.telemetry import Query
from gputally.model.window import Window
from gputally.pipeline.run_usage import usage_of
from gputally.pipeline.surroundings import Surroundings
from gputally.sources.kubernetes.history.series import Series
from gputally.sources.promql import any_of, batches
from gputally.sources.telemetry import history
from gputally.sources.telemetry.feed import ExporterFeed
from gputally.sources.telemetry.settings import MappedMetric, TelemetrySettings
from tests.labs.dialects import form_of, get_only, google, google_error, in_front_of
from tests.labs.prometheus import Exporter, Prometheus, VictoriaMetrics, card, exposition, series
from tests.labs.support import free_port
from tests.pipeline.simulated import HOUR, A, B, dev, job, reply

NOW = time.time() // 60 * 60 - 120
START = NOW - 4 * HOUR
RUN = job("1", START, 4 * HOUR)
HELD = A | {"hpc_job": "1", "cluster": "alpha", "instance": "10.0.0.1:9400", "team": "ann's"}
POD = {"exported_pod": "secret-model", "exported_namespace": "anns-lab", "pod": "dcgm-exporter-x"}
ODD = [
    'a"} or {b="',
    "a\\",
    ".*",
    "a|b",
    "two\nlines",
    "Zürich 東京 🚀",
    "(?i)[",
    "$1`'",
    "\ufffd",
    "a\tb",
]
SAMPLES = [
    dev("GPU_UTIL", HELD, [100] * 120 + [20] * 360, START),
    dev("GPU_UTIL", HELD | {"replica": "b"}, [100] * 120 + [20] * 360, START + 7),
    dev("FB_USED", HELD, [1024] * 333 + [40960] + [1024] * 146, START),
    dev(
        "GPU_UTIL", card("n2", 0, cluster="beta", instance="10.0.0.2:9400", **POD), [5] * 480, START
    ),
    series("kube_pod_info", {"pod": "p"}, START, range(480)),
    *(series("odd", {"name": name}, NOW - 60, [1]) for name in ("plain", *ODD)),
]


@pytest.fixture(scope="module", params=[Prometheus, VictoriaMetrics])
def server(request):
    with request.param() as running:
        running.load(SAMPLES)
        yield running


@pytest.fixture(scope="module")
def backend():
    with Prometheus(prefix="/select/0/prometheus") as running:
        running.load(SAMPLES)
        yield running


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("gputally.sources.retry.FIRST_PAUSE_SECONDS", 0.001)


class Reader:
    def __init__(self, url=None, *, exporters=(), saved=(), timeout=None, **settings):
        self.remarks = Remarks()
        self.feed = ExporterFeed(
            TelemetrySettings(**settings),
            self.remarks,
            NOW,
            prometheus=url,
            exporters=exporters,
            saved=saved,
            timeout=timeout,
        )
        self.telemetry = CleanedFeed(self.feed, self.remarks, 180)

    @property
    def problems(self):
        return " ".join(problem.message for problem in self.remarks.problems)

    def nodes(self, **query):
        return sorted(each.node for each in self.telemetry.latest(Query(**query)).devices)

    def figures(self):
        chunks = self.telemetry.history(
            Query(readings=GPU_READINGS | {Reading.HELD}), [Window(START, NOW)]
        )
        [usage] = usage_of([allocation_of(RUN, NOW)], chunks, NOW, Surroundings())
        return [(round(gpu.util_pct, 1), gpu.mem_peak_gib, gpu.coverage) for gpu in usage.gpus]


def test_a_jobs_figures_are_exact_across_chunks_and_replicas(server, monkeypatch):
    monkeypatch.setattr(history, "SAMPLES_PER_CHUNK", 500)
    reading = Reader(server.url)
    assert (reading.figures(), reading.problems) == ([(40, 40, 1)], "")


@pytest.mark.parametrize("empty_seconds", [500, 3 * HOUR, 200 * HOUR])
def test_chunks_stay_small_after_a_time_without_samples(server, monkeypatch, empty_seconds):
    """Three series have 1,440 samples in all. A chunk's two margins add up to 39 to its own."""
    monkeypatch.setattr(history, "SAMPLES_PER_CHUNK", 130)
    query, window = Query(readings={Reading.UTIL_PCT}), Window(START - empty_seconds, NOW)
    sizes = [each.frame.height for each in Reader(server.url).feed.samples(query, [window])]
    assert sum(sizes) >= 1440
    assert max(sizes) <= 130 + 39


def test_the_selector_and_the_query_narrow_what_is_read(server):
    assert Reader(server.url).nodes() == ["n1", "n2"]
    assert Reader(server.url, selector='{cluster="beta"}').nodes() == ["n2"]
    assert Reader(server.url).nodes(nodes=("N1.example.org",)) == ["n1"]
    assert Reader(server.url).nodes(nodes=("renamed",), holders=(Holder(job="1"),)) == ["n1"]
    assert Reader(server.url).nodes(nodes=('n1"} or {a="',)) == ["n1", "n2"]


def test_any_metric_can_be_selected_without_repeats(server):
    feed = Reader(server.url).feed
    pieces = feed.select("kube_pod_info", Window(START, NOW), {"pod": "p|q"})
    assert [value for piece in pieces for _, value in piece.samples] == list(range(480))
    assert list(feed.select("kube_pod_info", Window(START, NOW), {"pod": "q"})) == []
    assert feed.evaluate("max_over_time(kube_pod_info[1h])")[0].samples[0][1] == 479


def test_any_text_selects_itself_and_nothing_else(server):
    feed, window = Reader(server.url).feed, Window(NOW - 120, NOW)
    for name in ODD:
        matching = {"name": any_of([name])}
        assert [each.labels["name"] for each in feed.select("odd", window, matching)] == [name]
        [(labels, _)] = Series(feed, "").latest(["odd"], window, matching)
        assert labels["name"] == name
    assert list(feed.select("odd", window, {"name": any_of(["\udcff-not-utf-8"])})) == []


def test_many_long_names_stay_within_a_servers_longest_query(server):
    series_of, window = Series(Reader(server.url).feed, ""), Window(NOW - 120, NOW)
    names = ["plain", *(f"{n}.{'x' * 60}" for n in range(400))]
    found = [
        labels["name"]
        for batch in batches(names)
        for labels, _ in series_of.seen(max, "odd", window, {"name": batch}, 15)
    ]
    assert found == ["plain"]


def test_names_with_dots_are_quoted_as_prometheus_3_wants(exporter):
    def answer(request):
        listed = {"__name__/values": ["gpu.busy"], "/series": []}
        data = next((v for path, v in listed.items() if path in request.path), {"result": []})
        return json.dumps({"status": "success", "data": data})

    exporter.text = answer
    mapped = {"gpu.busy": MappedMetric(reading="util_pct")}
    settings = {"labels": {"node": "k8s.node.name"}, "selector": '"k8s.cluster.name"="a"'}
    Reader(exporter.base, metrics=mapped, **settings).nodes(nodes=("n1",))
    asked = [unquote_plus(each.path + each.body) for each in exporter.requests]
    assert ',"k8s.node.name"=~"' in asked[1]
    assert 'query={__name__="gpu.busy","k8s.cluster.name"="a"}[' in asked[2]


def test_endpoints_name_the_metrics_and_the_clock(server):
    [endpoint] = Reader(server.url).feed.endpoints()
    assert set(endpoint.metrics) == {"DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_FB_USED"}
    assert abs(endpoint.clock_ahead_seconds) < 5


def test_a_recording_replays_and_can_leave_names_out(backend):
    feed = Reader(backend.url).feed
    assert Reader(saved=feed.record(Window(START, NOW), None)).figures() == [(40, 40, 1)]
    [hidden] = feed.record(Window(START, NOW), Pseudonyms())
    assert not any(name in hidden.text for name in ("secret-model", "anns-lab", "ann's"))
    replay = Reader(saved=[hidden])
    assert replay.figures() == [(40, 40, 1)]
    holders = {point.series_key.holder for point in replay.telemetry.latest(Query()).points}
    assert {holder.id for holder in holders if holder} == {"1", "namespace1/pod1"}


def test_a_query_that_is_too_large_is_split(start_prometheus):
    strict = start_prometheus(flags=["--query.max-samples=100"])
    strict.load(SAMPLES)
    reading = Reader(strict.url)
    assert (reading.figures(), reading.problems) == ([(40, 40, 1)], "")


@pytest.mark.parametrize(
    "refusal",
    [(400, "the query time range exceeds the limit"), (504, "context deadline exceeded")],
)
def test_a_frontend_that_refuses_in_plain_text_gets_shorter_queries(backend, exporter, refusal):
    def answer(request):
        seconds = re.search(r"%5B(\d+)s%5D", request.path)
        return refusal if seconds and int(seconds[1]) > 2 * HOUR else in_front_of(backend)(request)

    exporter.text = answer
    reading = Reader(exporter.base)
    assert (reading.figures(), reading.problems) == ([(40, 40, 1)], "")


def test_a_hint_is_no_warning(backend, exporter):
    hint = {"warnings": ["PromQL info: metric might not be a counter"], "infos": ["x"]}
    exporter.text = lambda request: json.dumps(json.loads(in_front_of(backend)(request)[1]) | hint)
    reading = Reader(exporter.base)
    assert (reading.nodes(), reading.problems) == (["n1", "n2"], "")


def test_an_empty_server_is_a_problem(prometheus):
    reading = Reader(prometheus.url)
    assert reading.nodes() == []
    assert "has no GPU samples" in reading.problems


def test_a_passing_failure_is_retried(backend, exporter):
    forward = in_front_of(backend)
    exporter.text = lambda r: forward(r) if len(exporter.requests) > 2 else (502, "<html>")
    reading = Reader(exporter.base)
    assert (reading.nodes(), reading.problems) == (["n1", "n2"], "")


def test_retries_have_a_cap(exporter):
    exporter.text = 503, "<html>"
    reading = Reader(exporter.base, retries=3)
    assert reading.figures() == []
    assert len(exporter.requests) == 4
    assert "503" in reading.problems


def test_what_was_read_before_a_server_died_stands(backend, exporter):
    forward = in_front_of(backend)
    exporter.text = lambda r: forward(r) if len(exporter.requests) <= 3 else (500, "")
    reading = Reader(exporter.base)
    assert reading.figures() == [(100, 1, pytest.approx(600 / (4 * HOUR), abs=0.003))]
    assert "Nothing after" in reading.problems


def test_a_server_that_only_answers_queries_will_do(backend, exporter):
    forward = in_front_of(backend)
    exporter.text = lambda r: forward(r) if "/query" in r.path else (404, "")
    reading = Reader(exporter.base)
    assert (reading.nodes(nodes=("n1",)), reading.problems) == (["n1", "n2"], "")


def only_queries(request):
    return None if "/query" in request.path else (403, "")


@pytest.mark.parametrize(
    ("dialects", "narrowed"),
    [
        ([google], False),
        ([google, only_queries], False),
        ([only_queries], False),
        ([google, get_only()], False),
        *(([get_only(status)], True) for status in (403, 404, 405, 501)),
        ([get_only(longest_url=1500)], False),
    ],
)
def test_what_a_service_or_a_proxy_refuses_is_asked_another_way(
    backend, exporter, dialects, narrowed
):
    exporter.text = in_front_of(backend, *dialects)
    reading = Reader(exporter.base)
    assert reading.figures() == [(40, 40, 1)]
    assert reading.nodes(nodes=("n1",)) in (["n1"], ["n1"] if narrowed else ["n1", "n2"])
    [endpoint] = reading.feed.endpoints()
    assert set(endpoint.metrics) == {"DCGM_FI_DEV_GPU_UTIL", "DCGM_FI_DEV_FB_USED"}
    assert reading.problems == ""


def test_long_patterns_get_through_a_proxy_without_post(backend, exporter):
    exporter.text = in_front_of(backend, get_only(longest_url=4096))
    feed, window = Reader(exporter.base).feed, Window(NOW - 120, NOW)
    matching = {"name": any_of([*ODD, *(f"{n}.{'x' * 60}" for n in range(100))])}
    assert sorted(each.labels["name"] for each in feed.select("odd", window, matching)) == sorted(
        ODD
    )
    found = Series(feed, "").seen(max, "odd", window, matching, 15)
    assert sorted(labels["name"] for labels, _ in found) == sorted(ODD)


def test_prometheus_itself_is_asked_once_for_each_thing(backend, exporter):
    exporter.text = in_front_of(backend)
    Reader(exporter.base).nodes(nodes=("n1",))
    paths = [each.path.partition("?")[0].removeprefix("/api/v1/") for each in exporter.requests]
    assert paths == ["label/__name__/values", "series", "query", "query"]
    assert form_of(exporter.requests[-1])["max_source_resolution"] == ["0s"]


@pytest.mark.parametrize(
    "copied",
    [
        "/query",
        "/query/",
        "/query?g0.expr=up&g0.show_tree=0&g0.tab=table",
        "/graph?g0.expr=up&g0.tab=1",
        "/vmui/#/?g0.expr=up",
        "/api/v1/",
        "/api/v1/query?query=up&time=1&limit=1",
        "/api/v1/query_range?query=up&start=1&end=2&step=1",
    ],
)
def test_a_url_may_be_copied_from_a_page_or_a_request(backend, exporter, copied):
    exporter.text = in_front_of(backend, google)  # It minds a stray parameter.
    reading = Reader(exporter.base + copied)
    assert (reading.nodes(), reading.problems) == (["n1", "n2"], "")


def test_a_sites_own_prefix_and_parameters_stay(backend, exporter):
    def answer(request):
        if not request.path.startswith("/query/api/") or form_of(request)["key"] != ["k"]:
            return 404, ""
        request.path = request.path.removeprefix("/query")
        return in_front_of(backend)(request)

    exporter.text = answer
    for ending in ("/query?key=k", "/query/api/v1/query?key=k", "/query/graph?g0.tab=1&key=k"):
        assert Reader(exporter.base + ending).nodes() == ["n1", "n2"]


@pytest.mark.parametrize("mark", [{"warnings": ["store 3 is down"]}, {"isPartial": True}])
def test_a_partial_answer_is_used_and_called_partial(backend, exporter, mark):
    forward = in_front_of(backend)
    exporter.text = lambda request: json.dumps(json.loads(forward(request)[1]) | mark)
    reading = Reader(exporter.base)
    assert reading.nodes() == ["n1", "n2"]
    assert "partial answer" in reading.problems


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ("<!DOCTYPE html><title>Sign in</title>", "web page"),
        ("", "empty answer"),
        (reply(SAMPLES)[:500], "cut off"),
        ((401, "bad token s3cret"), "telemetry.token"),
        ((404, ""), "path prefix"),
        (google_error(400, "Project 7 is not found"), "400 Bad Request: Project 7 is not found"),
        (google_error(400, "Project 7 is not found")[1], "gave no data: Project 7 is not found"),
        (google_error(401, "Expected OAuth 2 access token"), "roles/monitoring.viewer"),
        ((403, '{"message":"Missing Authentication Token"}'), "aws-sigv4-proxy"),
    ],
)
def test_a_bad_answer_is_a_named_problem(exporter, answer, said):
    exporter.text = answer
    reading = Reader(exporter.base.replace("//", "//ann:s3cret@") + "?key=s3cret")
    assert reading.nodes() == []
    assert said in reading.problems
    assert "s3cret" not in reading.problems
    with pytest.raises(SourceError):
        list(reading.feed.select("up", Window(START, NOW)))


def test_a_server_that_hangs_is_given_up(exporter):
    exporter.text = lambda _: time.sleep(0.5) or ""
    reading = Reader(exporter.base, timeout=0.05)
    assert reading.nodes() == []
    assert "did not answer within" in reading.problems


def test_credentials_go_to_prometheus_and_not_to_exporters(backend, exporter, tmp_path):
    (tmp_path / "token").write_text("s3cret\n", encoding="utf-16")
    exporter.text = in_front_of(backend)
    with Exporter(exposition([("DCGM_FI_DEV_GPU_UTIL", card("n3", 0), 1)])) as other:
        settings = {"token_file": str(tmp_path / "token"), "tenant": "a|b", "headers": {"X-A": "1"}}
        assert Reader(exporter.base, exporters=[other.url], **settings).nodes() == [
            "n1",
            "n2",
            "n3",
        ]
    sent = [
        [r.headers[name] for name in ("Authorization", "X-Scope-OrgID", "X-A")]
        for r in (exporter.requests[-1], *other.requests)
    ]
    assert sent == [["Bearer s3cret", "a|b", "1"], [None, None, None]]
    Reader(exporter.base, username="ann", password="pw").nodes()
    assert (
        exporter.requests[-1].headers["Authorization"]
        == f"Basic {base64.b64encode(b'ann:pw').decode()}"
    )


def test_a_private_ca_and_a_client_certificate(backend, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    files = {"ca_file": str(tmp_path / "ca"), "client_cert": str(tmp_path / "me")}
    authority.cert_pem.write_to_path(files["ca_file"])
    authority.issue_cert("ann").private_key_and_cert_chain_pem.write_to_path(files["client_cert"])
    with Exporter(in_front_of(backend), tls) as front:
        assert Reader(front.base, **files).nodes() == ["n1", "n2"]
        assert Reader(front.base, ca_file=files["ca_file"]).nodes() == []
        untrusted = Reader(front.base, client_cert=files["client_cert"])
        assert untrusted.nodes() == []
        assert "ca-file" in untrusted.problems


WHOLE = exposition([("DCGM_FI_DEV_GPU_UTIL", A, 80), ("DCGM_FI_DEV_GPU_UTIL", B, 95)])


@pytest.mark.parametrize(
    ("text", "values", "said"),
    [
        (WHOLE[:-2], [80], "cut off"),
        (WHOLE[:-30], [80], "cut off"),
        ("", [], "no GPU metrics"),
        ("go_goroutines 7\n", [], "no GPU metrics"),
        ("<html>Exporter</html>", [], "web page"),
        ((500, "boom"), [], "500"),
    ],
)
def test_a_bad_scrape_is_a_named_problem_and_the_others_stand(exporter, text, values, said):
    exporter.text = text
    with Exporter(exposition([("DCGM_FI_DEV_GPU_UTIL", card("n2", 0), 7)])) as good:
        dead = f"127.0.0.1:{free_port()}"
        reading = Reader(exporters=[exporter.url, good.base, dead])
        points = reading.telemetry.latest(Query(readings=GPU_READINGS | {Reading.HELD})).points
    assert sorted(point.value for point in points) == [7, *values]
    assert said in reading.problems
    assert f"Cannot reach the exporter at http://{dead}/metrics" in reading.problems


def test_a_long_read_reports_its_progress(backend):
    steps = []

    @contextmanager
    def progress(label, count):
        steps.append(count)
        yield lambda: steps.append(None)

    feed = ExporterFeed(
        TelemetrySettings(), Remarks(), NOW, prometheus=backend.url, progress=progress
    )
    done = [len(steps) - 1 for _ in feed.samples(Query(), [Window(START, NOW)])]
    assert 0 < done[-1] < steps[0] == len(steps) - 1


def test_a_recording_is_not_mixed_with_the_configs_server(backend, ask, exporter):
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n3", 0), 1)])
    ask("record", "made.json", "--scrape", exporter.url)
    config = f"prometheus: {backend.url}"
    outcome = ask("gpus", "--from", "made.json", config=config)
    assert [row["node"] for row in outcome.rows("cards")] == ["n3"]
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n4", 0), 1)])
    outcome = ask("gpus", "--from", "made.json", "--scrape", exporter.url)
    assert [row["node"] for row in outcome.rows("cards")] == ["n3", "n4"]
