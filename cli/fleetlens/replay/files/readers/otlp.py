"""What the readers return, and how it becomes an OTLP/JSON request."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any

from fleetlens.replay.files.readers.values import Warn

Document = dict[str, Any]
Attributes = dict[str, Any]
"""Plain JSON values. A null is left out."""

SERVICE_NAME = "service.name"
_SPANS_PER_REQUEST = 500
_KINDS = ("INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER")


@dataclass(frozen=True)
class Reader:
    """One format. A *record* is the JSON object that the format repeats, such as a span or a trace."""

    name: str
    recognises: Callable[[Document], bool]
    read: Callable[[list[Document], Warn], Iterable[Document]]
    """Turns neighbouring records into OTLP/JSON requests. Raises `MalformedError` for a broken record."""


@dataclass
class Event:
    name: str
    time: int
    attributes: Attributes


@dataclass(kw_only=True)
class Span:
    """Ids are hex, and times are nanoseconds since 1970."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start: int
    end: int
    attributes: Attributes
    resource: Attributes
    kind: str | int = ""
    """OTLP's number, or a name such as `client`."""
    status: str = ""
    """`OK`, `ERROR` or empty."""
    status_message: str = ""
    scope: str = ""
    scope_version: str = ""
    trace_state: str = ""
    events: list[Event] = field(default_factory=list)
    links: list[tuple[str, str]] = field(default_factory=list)
    """Trace ids and span ids."""


def read_otel_tags(span: Span) -> Span:
    """Move to its own field each tag that OpenTelemetry writes for a format that has no such field."""

    def take(*keys: str) -> str:
        values = [span.attributes.pop(key, None) for key in keys]
        return next((str(value) for value in values if value), "")

    span.kind = take("span.kind") or span.kind
    span.scope = take("otel.scope.name", "otel.library.name")
    span.scope_version = take("otel.scope.version", "otel.library.version")
    span.trace_state = take("w3c.tracestate")
    status = take("otel.status_code").upper()
    span.status = span.status or status
    span.status_message = take("otel.status_description") or span.status_message
    return span


def trace_requests(spans: Iterable[Span]) -> Iterator[Document]:
    remaining = iter(spans)
    while some := list(islice(remaining, _SPANS_PER_REQUEST)):
        sources = groupby(some, lambda span: (span.resource, span.scope, span.scope_version))
        yield {
            "resourceSpans": [
                {
                    "resource": {"attributes": key_values(resource)},
                    "scopeSpans": [
                        {"scope": {"name": scope, "version": version}, "spans": [*map(_span, group)]}
                    ],
                }
                for (resource, scope, version), group in sources
            ]
        }


def log_request(records: list[Document], resource: Attributes, scope: str = "") -> Document:
    scope_logs = [{"scope": {"name": scope}, "logRecords": records}]
    return {"resourceLogs": [{"resource": {"attributes": key_values(resource)}, "scopeLogs": scope_logs}]}


def _span(span: Span) -> Document:
    named_kind = next((kind for kind in _KINDS if str(span.kind).upper().endswith(kind)), None)
    return {
        "traceId": span.trace_id,
        "spanId": span.span_id,
        "parentSpanId": span.parent_id,
        "traceState": span.trace_state,
        "name": span.name,
        "kind": span.kind if isinstance(span.kind, int) else named_kind,
        "startTimeUnixNano": span.start,
        "endTimeUnixNano": span.end,
        "attributes": key_values(span.attributes),
        "status": {"code": span.status or None, "message": span.status_message},
        "events": [
            {"name": event.name, "timeUnixNano": event.time, "attributes": key_values(event.attributes)}
            for event in span.events
        ],
        "links": [{"traceId": trace, "spanId": linked} for trace, linked in span.links],
    }


def key_values(attributes: Mapping[str, Any]) -> list[Document]:
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items() if value is not None]


def any_value(value: object) -> Document:
    match value:
        case None:
            return {}
        case bool():
            return {"boolValue": value}
        case int() if -(2**63) <= value < 2**63:
            return {"intValue": value}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": [any_value(each) for each in value]}}
        case dict():
            return {"kvlistValue": {"values": [{"key": k, "value": any_value(v)} for k, v in value.items()]}}
    return {"stringValue": str(value)}
