"""Builds the ids of spans that are made from log events, and the trace request that holds the spans."""

from collections.abc import Sequence
from itertools import groupby

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from xxhash import xxh3_128_digest

from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.record import Record, Signal
from fleetlens_core.clock import plausible


def trace_id_from(*parts: object) -> bytes:
    """The same parts give the same id on every collector, so an event that is sent twice counts once."""
    return xxh3_128_digest(msgspec.msgpack.encode(parts, order="sorted"))


def span_id_from(*parts: object) -> bytes:
    return trace_id_from(*parts)[:8]


def time_of(event: LogEvent) -> int:
    return event.time if plausible(event.time, event.received_at) else event.received_at


def text_attribute(key: str, text: str) -> KeyValue:
    return KeyValue(key=key, value=AnyValue(string_value=text))


def as_records(spans: Sequence[tuple[LogEvent, Span]]) -> list[Record]:
    """Return a record for each time of arrival. Each span gets the resource and scope of its event."""
    requests: dict[int, ExportTraceServiceRequest] = {}
    origins = groupby(spans, lambda each: (each[0].received_at, each[0].resource, each[0].scope))
    for (received_at, resource, scope), group in origins:
        request = requests.setdefault(received_at, ExportTraceServiceRequest())
        request.resource_spans.add(resource=resource).scope_spans.add(
            scope=scope, spans=[s for _, s in group]
        )
    return [
        Record(
            signal=Signal.TRACES,
            payload=request.SerializeToString(),
            items=sum(len(each.scope_spans[0].spans) for each in request.resource_spans),
            received_at=received_at,
        )
        for received_at, request in requests.items()
    ]
