import json
import random
from base64 import b64encode

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.decoding import decode_batch, decode_logs, decode_spans
from fleetlens_collector.record import Record, Signal
from fleetlens_core.model.score import Source
from testkit.traces import Trace, any_value, key_values
from tests.support.otlp import random_request, record_of


def matches(text, value):
    """Return True if the text stands for the value that the official parser read."""
    match field := value.WhichOneof("value"):
        case None:
            return text is None
        case "double_value":
            return repr(float(text)) == repr(value.double_value)
        case "bytes_value":
            return text == b64encode(value.bytes_value).decode()
        case "array_value":
            return len(json.loads(text)) == len(value.array_value.values)
        case "kvlist_value":
            return set(json.loads(text)) == {pair.key for pair in value.kvlist_value.values}
    return text == (value.string_value if field == "string_value" else json.dumps(getattr(value, field)))


@pytest.mark.parametrize("seed", range(5))
def test_the_frames_agree_with_the_official_parser(seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(30)]
    frames = decode_spans([record_of(each, received_at=at) for at, each in enumerate(requests)])
    expected = [
        (at, resource_spans.resource, scope_spans.scope, span)
        for at, request in enumerate(requests)
        for resource_spans in request.resource_spans
        for scope_spans in resource_spans.scope_spans
        for span in scope_spans.spans
    ]
    for row, (at, resource, scope, span) in zip(frames.spans.to_dicts(), expected, strict=True):
        assert (row["received_at"], row["scope_name"], row["name"]) == (at, scope.name, span.name)
        assert (row["span_id"], row["parent_span_id"]) == (span.span_id.hex(), span.parent_span_id.hex())
        assert (row["start"], row["end"]) == (span.start_time_unix_nano, span.end_time_unix_nano)
        assert (row["status_code"], row["status_message"]) == (span.status.code, span.status.message)
        valued = {pair.key: pair.value for pair in resource.attributes if pair.value.WhichOneof("value")}
        assert all(matches(frames.resources[row["resource"]][key], valued[key]) for key in valued)
    spans = [span for *_, span in expected]
    events = [(row, event) for row, span in enumerate(spans) for event in span.events]
    assert frames.events.rows() == [(at, row, e.name, e.time_unix_nano) for at, (row, e) in enumerate(events)]
    for frame, owners in ((frames.attributes, spans), (frames.event_attributes, [e for _, e in events])):
        pairs = [(at, pair) for at, owner in enumerate(owners) for pair in owner.attributes]
        for (owner, key, text), (at, pair) in zip(frame.rows(), pairs, strict=True):
            assert (owner, key) == (at, pair.key)
            assert matches(text, pair.value)


@pytest.mark.parametrize("requests", [[], [ExportTraceServiceRequest()], [Trace().request()]])
def test_a_batch_without_spans_has_the_same_columns(requests):
    frames = decode_spans([record_of(each) for each in requests])
    assert frames.spans.is_empty()
    usual = decode_spans([record_of(Trace().llm().root(scores={"ok": 1.0}).request())])
    for name in ("spans", "attributes", "events", "event_attributes"):
        assert getattr(frames, name).schema == getattr(usual, name).schema


def test_unknown_fields_and_enum_values_are_accepted():
    trace = Trace().span("future", {"k": "v"})
    trace.spans[0].kind = 77
    trace.spans[0].MergeFromString(b"\xf8\x07\x01")
    payload = trace.request().SerializeToString() + b"\xfa\x07\x02hi"
    frames = decode_spans([Record(signal=Signal.TRACES, payload=payload, items=1, received_at=0)])
    assert frames.attributes.rows() == [(0, "k", "v")]


def test_a_nul_is_replaced():
    frames = decode_spans([record_of(Trace().span("a\0", {"k\0": "v\0", "n": 1}, error="e\0").request())])
    assert frames.spans.select("name", "status_message").rows() == [("a\ufffd", "e\ufffd")]
    assert frames.attributes.rows() == [(0, "k\ufffd", "v\ufffd"), (0, "n", "1")]


def test_a_nul_in_a_schema_url_is_replaced():
    request = Trace().span("a").request()
    request.resource_spans[0].schema_url = request.resource_spans[0].scope_spans[0].schema_url = "\0"
    columns = decode_batch([record_of(request)])[1].table()
    assert [columns[f"{of}_schema_url"][0].as_py() for of in ("resource", "scope")] == ["\ufffd"] * 2


def test_a_log_record_is_named_and_timed_by_whichever_field_it_has():
    request = ExportLogsServiceRequest()
    request.resource_logs.add().scope_logs.add().log_records.add(
        observed_time_unix_nano=7,
        trace_id=b"\1" * 16,
        body=any_value({"parts": [1, True]}),
        attributes=key_values({"event.name": "gen_ai.choice", "done": True}),
    )
    (event,) = decode_logs([record_of(request, Signal.LOGS, source=Source.GRADER)])
    assert (event.name, event.time, event.trace_id, event.span_id) == ("gen_ai.choice", 7, "01" * 16, "")
    assert (event.body, event.attributes["done"]) == ('{"parts":[1,true]}', "true")
    assert event.source is Source.GRADER
