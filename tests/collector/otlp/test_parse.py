import base64
import codecs
import json
import math

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_collector.otlp.parse import parse_request
from fleetlens_collector.otlp.wire import delimited
from fleetlens_collector.record import Signal
from fleetlens_core.settings.intake import LimitSettings
from testkit.traces import Trace, any_value
from tests.support.encodings import otlp_json
from tests.support.requests import logs_request, rich_request, spans_in

REQUEST = rich_request()
CLEAN = REQUEST.SerializeToString()


def parse(body, signal=Signal.TRACES):
    return parse_request(signal, body, json=False, limits=LimitSettings())


def parse_json(document, signal=Signal.TRACES):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return parse_request(signal, body, json=True, limits=LimitSettings())


def with_first_span(**fields):
    document = otlp_json(REQUEST)
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][0].update(fields)
    return document


def first_value(value):
    parsed = parse_json(with_first_span(attributes=[{"key": "k", "value": value}]))
    assert parsed.items == 3
    return spans_in(parsed.payload)[0].attributes[0].value


def test_clean_protobuf_is_passed_on_untouched():
    parsed = parse(CLEAN)
    assert parsed.payload is CLEAN
    assert (parsed.items, parsed.rejected, parsed.message) == (3, 0, "")


JSON_FORMS = {
    "as specified": json.dumps(otlp_json(REQUEST)),
    "upper-case ids": json.dumps(otlp_json(REQUEST, lambda raw: raw.hex().upper())),
    "base64 ids and enum names": MessageToJson(REQUEST),
    "URL-safe ids": json.dumps(
        otlp_json(REQUEST, lambda raw: base64.urlsafe_b64encode(raw).decode().strip("="))
    ),
    "snake_case": MessageToJson(REQUEST, preserving_proto_field_name=True),
    "BOM": codecs.BOM_UTF8.decode() + json.dumps(otlp_json(REQUEST)),
    "CRLF and blank lines": "\r\n" + json.dumps(otlp_json(REQUEST), indent=1).replace("\n", "\r\n\r\n"),
    "unknown keys and nulls": json.dumps(with_first_span(future={"a": [1]}, status=None, events=None)),
    "short enum names": json.dumps(with_first_span(kind="Client")),
    "times as numbers": json.dumps(with_first_span(endTimeUnixNano=spans_in(REQUEST)[0].end_time_unix_nano)),
    "names before 0.15": json.dumps(otlp_json(REQUEST)).replace('"scope', '"instrumentationLibrary'),
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_every_spelling_of_json_reads_as_the_clean_form(form):
    parsed = parse_json(JSON_FORMS[form].encode())
    assert type(REQUEST).FromString(parsed.payload) == REQUEST
    assert parsed.message == ""


@pytest.mark.parametrize("count", ["25", 25, 25.0, "25.0", "2.5e1"])
def test_a_whole_number_is_read_in_any_spelling(count):
    assert first_value({"intValue": count}) == any_value(25)


@pytest.mark.parametrize("count", ["many", 2.5, math.nan, "Infinity", 2**63, "1e999999999", True, [], None])
def test_an_unreadable_number_is_unknown_and_its_span_is_kept(count):
    assert first_value({"intValue": count}).WhichOneof("value") is None


@pytest.mark.parametrize("value", [{}, None, "bare", {"futureValue": 1}])
def test_an_attribute_with_no_value_keeps_its_span(value):
    assert first_value(value).WhichOneof("value") is None


@pytest.mark.parametrize("nan", [math.nan, "NaN"])
def test_nan_is_read_bare_or_quoted(nan):
    assert math.isnan(first_value({"doubleValue": nan}).double_value)


def test_the_sender_is_warned_of_values_left_out():
    parsed = parse_json(with_first_span(startTimeUnixNano="yesterday"))
    assert (parsed.items, parsed.rejected) == (3, 0)
    assert "startTimeUnixNano" in parsed.message


@pytest.mark.parametrize(("field", "size"), [("trace_id", 16), ("span_id", 8)])
@pytest.mark.parametrize("bad", [lambda size: b"", bytes, lambda size: b"\1" * (size + 1)])
def test_a_span_with_a_bad_id_is_refused_and_the_rest_kept(field, size, bad):
    request = type(REQUEST).FromString(CLEAN)
    setattr(spans_in(request)[1], field, bad(size))
    for parsed in (parse(request.SerializeToString()), parse_json(otlp_json(request))):
        assert (parsed.items, parsed.rejected) == (2, 1)
        assert " id" in parsed.message
        assert spans_in(parsed.payload) == spans_in(REQUEST)[::2]


def test_a_span_that_is_no_object_is_counted_as_refused():
    document = otlp_json(REQUEST)
    document["resourceSpans"][0]["scopeSpans"][0]["spans"] += ["span", None]
    parsed = parse_json(document)
    assert (parsed.items, parsed.rejected) == (3, 2)


@pytest.mark.parametrize("parent", ["0" * 16, "abc", "z" * 16, "ab" * 16, 7, "None"])
def test_a_zero_or_malformed_parent_in_json_is_absent(parent):
    parsed = parse_json(with_first_span(parentSpanId=parent))
    assert parsed.rejected == 0
    assert spans_in(parsed.payload)[0].parent_span_id == b""


@pytest.mark.parametrize("parent", [bytes(8), b"abc"])
def test_a_zero_or_malformed_parent_in_protobuf_is_absent(parent):
    trace = Trace().llm(parent=parent.hex()).llm()
    spans = spans_in(parse(trace.request().SerializeToString()).payload)
    assert [span.parent_span_id.hex() for span in spans] == ["", trace.root_id]


@pytest.mark.parametrize("where", [b"shop", b"library", b"search", b"retry", b"timeout", b"quality"])
def test_invalid_utf8_is_replaced_and_nothing_else_changes(where):
    damaged = where[:2] + b"\xff" + where[3:]
    expected = (
        json.dumps(otlp_json(REQUEST)).encode().replace(where, damaged.decode(errors="replace").encode())
    )
    as_json = json.dumps(otlp_json(REQUEST)).encode().replace(where, damaged)
    for parsed in (parse(CLEAN.replace(where, damaged)), parse_json(as_json)):
        assert otlp_json(type(REQUEST).FromString(parsed.payload)) == json.loads(expected)


def test_a_lone_surrogate_is_replaced_and_a_pair_is_kept():
    assert first_value({"stringValue": "\ud83d cut, \U0001f600"}).string_value == "\ufffd cut, \U0001f600"
    in_protobuf = parse(CLEAN.replace(b"search", b"\xed\xa0\xbdrch"))
    assert spans_in(in_protobuf.payload)[1].name == "execute_tool \ufffd\ufffd\ufffdrch"


@pytest.mark.parametrize("nul", [b"\\u0000", b"\0"])
def test_a_nul_costs_no_span(nul):
    assert parse_json(json.dumps(otlp_json(REQUEST)).encode().replace(b"search", nul)).items == 3


def test_a_value_nested_too_deeply_is_cut_with_a_marker():
    value, as_json = b"", {}
    for _ in range(150):
        value, as_json = delimited(5, delimited(1, value)), {"arrayValue": {"values": [as_json]}}
    span = spans_in(REQUEST)[0].SerializeToString() + delimited(9, delimited(1, b"k") + delimited(2, value))
    parsed = parse(CLEAN + delimited(1, delimited(2, delimited(2, span))))
    assert spans_in(parsed.payload)[:3] == spans_in(REQUEST)
    assert "nested too deeply" in str(spans_in(parsed.payload)[3])
    assert "nested too deeply" in str(first_value(as_json))


def test_maps_thirty_deep_are_kept_whole():
    value = "core"
    for _ in range(30):
        value = {"k": value}
    assert first_value(otlp_json(any_value(value))) == any_value(value)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"resourceSpans": [', "line 1"),
        (b"[]", "JSON object"),
        (b'{"resourceSpans": {}}', "resourceSpans must be a list"),
        (b'{"resourceSpans": [{"scopeSpans": [7]}]}', "scopeSpans must be a list"),
        (b'{"resourceSpans": [{"scopeSpans": [{"spans": "x"}]}]}', "spans must be a list"),
        (b'{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_json_with_a_broken_structure_is_refused_with_the_cause(body, cause):
    with pytest.raises(MalformedError, match=cause):
        parse_json(body)


@pytest.mark.parametrize("body", [CLEAN[:-3], b'{"resourceSpans": []}', b"\xff" * 20], ids=range(3))
def test_broken_protobuf_is_refused(body):
    with pytest.raises(MalformedError, match="protobuf"):
        parse(body)


def test_an_empty_request_succeeds():
    for parsed in (parse(b""), parse_json(b""), parse_json({}), parse_json({"resourceSpans": [{}]})):
        assert (parsed.items, parsed.message) == (0, "")


def test_json_of_another_signal_gets_a_warning():
    assert "no resourceSpans" in parse_json(otlp_json(logs_request(Trace(), "event"))).message


def test_a_request_over_the_limit_is_refused():
    with pytest.raises(TooLargeError, match=r"limits\.request_bytes"):
        parse_request(Signal.TRACES, CLEAN, json=False, limits=LimitSettings(request_bytes=len(CLEAN) - 1))


def test_a_log_record_with_a_bad_id_is_kept_without_it():
    request = logs_request(Trace(), "first", "second")
    records = request.resource_logs[0].scope_logs[0].log_records
    records[0].trace_id, records[0].span_id = bytes(16), b"abc"
    results = [parse(request.SerializeToString(), Signal.LOGS), parse_json(otlp_json(request), Signal.LOGS)]
    records[0].trace_id = records[0].span_id = b""
    for parsed in results:
        assert ExportLogsServiceRequest.FromString(parsed.payload) == request
