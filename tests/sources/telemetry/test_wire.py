import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from gputally.model.errors import SourceError
from gputally.sources.telemetry.saved import recognize
from gputally.sources.telemetry.wire import encode_reply, parse_reply, parse_text
from tests.labs.prometheus import exposition

TEXTS = st.text(st.sampled_from('ab ,{}"\\\n=#é'), min_size=1, max_size=8)
LABELS = st.dictionaries(st.sampled_from(["a", "b_1", "UUID"]), TEXTS, min_size=1)
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)


def listed(batch):
    return [(each.labels, each.samples) for each in batch.series()]


def envelope(result, kind="matrix", **more):
    return {"status": "success", "data": {"resultType": kind, "result": result}, **more}


@given(LABELS, NUMBERS)
def test_text_is_read_as_prometheus_own_client_reads_it(labels, value):
    text = exposition([("m_x", labels, value)])
    [[sample]] = [family.samples for family in text_string_to_metric_families(text)]
    expected = {"__name__": sample.name, **sample.labels}, [(5, sample.value)]
    assert listed(parse_text(text, "x", 5)) == [expected]


@pytest.mark.parametrize(
    ("line", "labels", "sample"),
    [
        ("m 1.4183038976e+10", {}, (5, 14183038976)),
        ('m{a="1",} 2\r', {"a": "1"}, (5, 2)),
        ('m{a=""} 2', {}, (5, 2)),
        ('{"m", a = "1"} 2', {"a": "1"}, (5, 2)),
        ("m 2 1790000000500", {}, (1790000000.5, 2)),
        ('m 2 1790000000.5 # {trace="x"} 1', {}, (1790000000.5, 2)),
    ],
)
def test_every_form_of_a_line(line, labels, sample):
    assert listed(parse_text(line, "x", 5)) == [({"__name__": "m", **labels}, [sample])]


@pytest.mark.parametrize(
    "bad", ['m{a="1', "m{a=1} 2", 'm{a="1"}', 'm{a="1"} x', "m 1 1e300", "{} 1"]
)
def test_a_garbled_line_costs_only_itself(bad):
    batch = parse_text(f"good 1\n{bad}\n", "x", 5)
    assert [each["__name__"] for each in batch.labels] == ["good"]
    assert "line 2" in batch.doubts[0]


@given(st.lists(st.lists(NUMBERS, max_size=4), max_size=4), st.sampled_from([None, 2]))
def test_a_reply_is_read_as_json_reads_it(rows, indent):
    series = [
        ({"n": str(n)}, [(t + 0.25, v) for t, v in enumerate(row)]) for n, row in enumerate(rows)
    ]
    result = [{"metric": m, "values": [[t, repr(v)] for t, v in each]} for m, each in series]
    batch = parse_reply(json.dumps(envelope(result), indent=indent).encode(), "x")
    assert listed(batch) == [each for each in series if each[1]]
    assert listed(parse_reply(encode_reply(batch).encode(), "x")) == listed(batch)


def test_samples_are_put_in_order_once_each_and_impossible_times_dropped():
    values = [[3, "3"], [1, "1"], [1, "1"], [1790000000000, "9"], [2, "2"]]
    batch = parse_reply(json.dumps(envelope([{"values": values}])).encode(), "x")
    assert listed(batch) == [({}, [(1, 1), (2, 2), (3, 3)])]


def test_special_values_and_a_scalar():
    values = [[1, "NaN"], [2, "+Inf"], [3, "-Inf"]]
    [(_, samples)] = listed(parse_reply(json.dumps(envelope([{"values": values}])).encode(), "x"))
    assert not any(math.isfinite(value) for _, value in samples)
    scalar = json.dumps(envelope([7, "3"], "scalar")).encode()
    assert listed(parse_reply(scalar, "x")) == [({}, [(7, 3)])]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>",
        b"[]",
        b'{"status":"success","data":{"resultType":"matrix","result":[{"metric":{},"val',
        b'{"status":"error","error":"boom"}',
        b'{"status":"success","data":{"resultType":"matrix","result":3}}',
        b'{"status":"success","data":{"result":[{"values":[[1,"2","3","4"]]}]}}',
        b'{"status":"success"}',
    ],
)
def test_what_is_no_reply_is_named(body):
    with pytest.raises(SourceError, match="the origin"):
        parse_reply(body, "the origin")


@pytest.mark.parametrize(
    "text",
    [
        "JobID|User\n1|ann\n",
        "NodeName=a01 Gres=gpu:4\n",
        '{"kind":"List"}',
        "a01 4\n",
        "gpu_1 idle\n",
    ],
)
def test_other_sources_files_are_not_claimed(text):
    assert recognize(text, "x") == []
