import json
import random

import pyarrow as pa
import pytest

from fleetlens_collector.decoding import decode_batch
from fleetlens_core.model.span_export import to_otlp
from fleetlens_core.queries.spans import read_spans, select_spans
from testkit.traces import START, Trace, key_values
from tests.support.otlp import by_span, random_request, record_of


def insert(store, *requests, table="hot_spans"):
    rows = decode_batch([record_of(each) for each in requests])[1].table()
    store.insert_arrow(table, rows.append_column("batch_id", pa.repeat("b", rows.num_rows)))


@pytest.mark.parametrize("seed", range(3))
def test_every_field_comes_back_exactly_as_it_was_received(store, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(60)]
    insert(store, *requests)
    assert by_span(to_otlp(select_spans(store, "1", {}))) == by_span(*requests)
    assert len(store.arrow("SELECT * FROM otel_traces")) == len(by_span(*requests))


def test_a_key_without_a_value_comes_back_without_one(store):
    trace = Trace().span("s")
    trace.spans[0].attributes.add(key="bare")
    insert(store, trace.request())
    (span,) = read_spans(store, trace.id, limit=1)
    assert span.attributes == {"bare": None}
    assert by_span(to_otlp([span])) == by_span(trace.request())


def test_attributes_are_read_in_the_types_of_json(store):
    plain = {"s": "25", "i": 25, "d": 25.0, "b": True, "list": ["a", 1], "map": {"k": {"n": 0.5}}}
    trace = Trace().span("s", {**plain, "raw": b"\xff", "nan": float("nan"), "mixed": [b"\xff"]})
    insert(store, trace.request())
    (span,) = read_spans(store, trace.id, limit=1)
    assert repr(span.attributes) == repr({**plain, "raw": "/w==", "nan": "nan", "mixed": ["/w=="]})
    assert span.resource.attributes == {"service.name": "shop"}


def test_pages_hold_each_span_once_across_both_tables(store):
    trace, other = Trace(), Trace().llm()
    for _ in range(25):
        trace.llm()
    insert(store, trace.request(trace.spans[:20]), trace.request(trace.spans[:5]), other.request())
    insert(store, trace.request(trace.spans[10:]), table="spans")
    ids = []
    while page := read_spans(store, trace.id, after=ids[-1] if ids else "", limit=7):
        assert len(page) == min(7, 25 - len(ids))
        ids += [span.span_id for span in page]
    assert ids == sorted(span.span_id.hex() for span in trace.spans)
    assert store.scalar("SELECT count() FROM otel_traces WHERE TraceId = {t:String}", {"t": trace.id}) == 25


def test_the_view_has_the_columns_of_the_collectors_exporter(store):
    trace = Trace(resource={"cloud.region": "eu"}).span("s", {"n": 1, "l": ["a"]}, seconds=2, error="no")
    span = trace.spans[0]
    span.kind = span.SPAN_KIND_CLIENT
    span.events.add(name="e", time_unix_nano=START + 5, attributes=key_values({"ok": True}))
    span.links.add(trace_id=b"\1" * 16, span_id=b"\2" * 8, trace_state="a=b")
    request = trace.request()
    request.resource_spans[0].scope_spans[0].scope.name = "library"
    insert(store, request)
    row = store.scalar(
        "SELECT formatRow('JSONEachRow', *) FROM otel_traces SETTINGS session_timezone = 'UTC'"
    )
    assert json.loads(row) == {
        "Timestamp": "2026-01-01 00:00:00.000000000",
        "TraceId": trace.id,
        "SpanId": trace.last_id,
        "ParentSpanId": trace.root_id,
        "TraceState": "",
        "SpanName": "s",
        "SpanKind": "Client",
        "ServiceName": "shop",
        "ResourceAttributes": {"service.name": "shop", "cloud.region": "eu"},
        "ScopeName": "library",
        "ScopeVersion": "",
        "SpanAttributes": {"n": "1", "l": '["a"]'},
        "Duration": 2_000_000_000,
        "StatusCode": "Error",
        "StatusMessage": "no",
        "Events.Timestamp": ["2026-01-01 00:00:00.000000005"],
        "Events.Name": ["e"],
        "Events.Attributes": [{"ok": "true"}],
        "Links.TraceId": ["01" * 16],
        "Links.SpanId": ["02" * 8],
        "Links.TraceState": ["a=b"],
        "Links.Attributes": [{}],
    }


def test_a_span_that_ends_before_it_starts_or_has_no_start_lasts_no_time(store):
    trace = Trace().span("backwards", seconds=-5).span("unstarted", start=0, seconds=10**9)
    insert(store, trace.request())
    assert store.rows("SELECT Duration FROM otel_traces") == [(0,), (0,)]
    assert [span.duration for span in read_spans(store, trace.id, limit=2)] == [0, 0]


@pytest.mark.parametrize("condition", ["TraceId = {id:String}", "Timestamp < '2026-01-01 12:00:00'"])
def test_the_view_reads_only_the_granules_that_a_trace_or_a_time_needs(store, condition):
    wanted, other = Trace().llm(), Trace(at=START + 10**15)
    for _ in range(3000):
        other.span("s")
    insert(store, other.request())
    insert(store, wanted.request(), table="spans")
    query = f"SELECT SpanName, SpanAttributes FROM otel_traces WHERE {condition}"
    assert len(store.rows(query, {"id": wanted.id}, {"max_rows_to_read": 100})) == 1
