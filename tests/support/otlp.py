"""Builds random OTLP requests, and compares requests field by field."""

import math

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue, KeyValueList

from fleetlens_collector.loader import Loader
from fleetlens_collector.record import Record, Signal
from fleetlens_core.store.feeds import new_batch_id
from testkit.traces import START

_TEXTS = ["", "plain", "25", "true", '["a"]', "'; DROP TABLE spans; --", '<b>"\\\n', "naïve 日本 🙂", "$map"]
_DOUBLES = [0.0, -0.0, 25.0, 0.1, 1e300, 5e-324, -1.5e-7, 1e16, math.inf, -math.inf, math.nan]
_INTS = [0, 25, -1, 2**63 - 1, -(2**63)]


def record_of(message, signal=Signal.TRACES, **fields):
    items = len(by_span(message)) if signal is Signal.TRACES else 1
    fields = {"received_at": START, **fields}
    return Record(signal=signal, payload=message.SerializeToString(), items=items, **fields)


def load(settings, store, *requests):
    Loader(settings, store).load(new_batch_id(store.clock.now()), [record_of(each) for each in requests])


def random_value(rng, depth=0):
    kinds = [
        lambda: AnyValue(string_value=rng.choice(_TEXTS)),
        lambda: AnyValue(int_value=rng.choice(_INTS)),
        lambda: AnyValue(double_value=rng.choice([*_DOUBLES, rng.random()])),
        lambda: AnyValue(bool_value=rng.random() < 0.5),
        lambda: AnyValue(bytes_value=rng.randbytes(rng.randrange(5))),
        AnyValue,
        lambda: AnyValue(array_value=ArrayValue(values=[random_value(rng, depth + 1) for _ in _few(rng)])),
        lambda: AnyValue(kvlist_value=KeyValueList(values=random_pairs(rng, depth + 1))),
    ]
    return rng.choice(kinds if depth < 3 else kinds[:-2])()


def random_pairs(rng, depth=0):
    keys = [*_TEXTS, "$bytes", "$double"]
    return [KeyValue(key=rng.choice(keys), value=random_value(rng, depth)) for _ in _few(rng)]


def random_request(rng, trace_id=None):
    """Return a request that uses every field of the protocol, with awkward values."""
    request = ExportTraceServiceRequest()
    for _ in range(rng.randint(1, 3)):
        resource_spans = request.resource_spans.add(schema_url=rng.choice(_TEXTS))
        _fill(rng, resource_spans.resource)
        if rng.random() < 0.3:
            resource_spans.resource.entity_refs.add(type="service", id_keys=["service.name"])
        for _ in _few(rng):
            scope_spans = resource_spans.scope_spans.add(schema_url=rng.choice(_TEXTS))
            _fill(rng, scope_spans.scope, name=rng.choice(_TEXTS), version=rng.choice(_TEXTS))
            for _ in _few(rng):
                _fill_span(rng, scope_spans.spans.add(trace_id=trace_id or rng.randbytes(16)))
    return request


def by_span(*requests):
    """Return each span with its resource and scope, as text, by trace id and span id."""
    found = {}
    for resource_spans in (each for request in requests for each in request.resource_spans):
        for scope_spans in resource_spans.scope_spans:
            origin = resource_spans.resource, resource_spans.schema_url, scope_spans.scope
            for span in scope_spans.spans:
                whole = type(span)()
                whole.CopyFrom(span)
                whole.status.SetInParent()  # an empty status and none mean the same
                fields = (*origin, scope_spans.schema_url, whole)
                found[span.trace_id.hex(), span.span_id.hex()] = "\n".join(map(str, fields))
    return found


def _few(rng):
    return range(rng.randrange(4))


def _fill(rng, message, **fields):
    dropped = rng.choice([0, 7, 2**32 - 1])
    message.MergeFrom(type(message)(attributes=random_pairs(rng), dropped_attributes_count=dropped, **fields))


def _fill_span(rng, span):
    times = [0, START, START + rng.randrange(10**12), 2**64 - 1]
    _fill(
        rng,
        span,
        span_id=rng.randbytes(8),
        parent_span_id=rng.choice([b"", rng.randbytes(8)]),
        trace_state=rng.choice(["", "vendor=x"]),
        flags=rng.choice([0, 0x101, 0x301]),
        name=rng.choice(_TEXTS),
        kind=rng.randrange(6),
        start_time_unix_nano=rng.choice(times),
        end_time_unix_nano=rng.choice(times),
        dropped_events_count=rng.randrange(3),
        dropped_links_count=rng.randrange(3),
        status=rng.choice([None, {"code": 1}, {"code": 2, "message": rng.choice(_TEXTS)}]),
    )
    for _ in _few(rng):
        _fill(rng, span.events.add(), name=rng.choice(_TEXTS), time_unix_nano=rng.choice(times))
    for _ in _few(rng):
        ids = {"trace_id": rng.randbytes(16), "span_id": rng.randbytes(8)}
        _fill(rng, span.links.add(), **ids, trace_state=rng.choice(["", "a=b"]), flags=rng.randrange(2))
