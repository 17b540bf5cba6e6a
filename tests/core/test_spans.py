import random

import pyarrow as pa
import pytest

from fleetlens_collector.decoding import decode_batch
from fleetlens_core.spans import read_spans, select_spans, to_otlp
from tests.support.otlp import by_span, random_request, record_of
from tests.support.traces import Trace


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
