"""Zipkin's v2 JSON. Times are in microseconds."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from fleetlens.replay.files.readers.otlp import (
    SERVICE_NAME,
    Document,
    Event,
    Reader,
    Span,
    read_otel_tags,
    trace_requests,
)
from fleetlens.replay.files.readers.values import MICROSECOND, Warn, decoded, span_id, trace_id

_OTHER_FORMATS = {"attributes", "spanId", "startTime", "binaryAnnotations", "dataType", "source"}
# An event's name and attributes, as OpenTelemetry's specification and its Collector write them.
_EVENT = re.compile(r'"([^"]*)": ?(\{.*\})|([^|]*)\|(\{.*\})\|\d+', re.DOTALL)


class _Endpoint(msgspec.Struct, rename="camel"):
    service_name: str | None = None


class _Annotation(msgspec.Struct):
    timestamp: int
    value: str


class _Span(msgspec.Struct, rename="camel"):
    trace_id: str
    id: str
    parent_id: str | None = None
    name: str | None = None
    kind: str | None = None
    timestamp: int | None = None
    duration: int | None = None
    shared: bool | None = None
    local_endpoint: _Endpoint | None = None
    annotations: list[_Annotation] | None = None
    tags: dict[str, Any] | None = None

    @property
    def key(self) -> tuple[str, str]:
        return trace_id(self.trace_id), span_id(self.id)

    @property
    def service(self) -> str | None:
        return self.local_endpoint.service_name if self.local_endpoint else None


_ById = dict[tuple[str, str], _Span]


def _recognises(record: Document) -> bool:
    keys = record.keys()
    own = keys & {"localEndpoint", "duration", "tags", "annotations"}
    return {"traceId", "id"} <= keys and bool(own) and not keys & _OTHER_FORMATS


def _read(records: list[Document], _: Warn) -> Iterator[Document]:
    """A client and a server may share one span id. OTLP forbids that, so the server's half gets its own."""
    spans = [msgspec.convert(record, _Span, strict=False) for record in records]
    clients = {span.key for span in spans if span.kind == "CLIENT"}
    owners: _ById = {}
    sharers: _ById = {}
    for span in spans:
        shares = span.shared or (span.kind == "SERVER" and span.key in clients)
        _merge(span, sharers if shares else owners)

    def parent_of(span: _Span) -> str:
        key = span.key[0], span_id(span.parent_id)
        client, server = owners.get(key), sharers.get(key)
        in_client = client and server and span.service == client.service != server.service
        return _server_id(server) if server and not in_client else key[1]

    converted = [_span(span, key[1], parent_of(span)) for key, span in owners.items()]
    for key, span in sharers.items():
        converted.append(_span(span, _server_id(span), key[1] if key in owners else parent_of(span)))
    return trace_requests(converted)


def _server_id(span: _Span) -> str:
    return span_id(f"server of {span.key[1]}")


def _merge(part: _Span, spans: _ById) -> None:
    """A span may be reported in several parts."""
    span = spans.setdefault(part.key, part)
    if span is not part:
        span.tags = {**(span.tags or {}), **(part.tags or {})}
        known = span.annotations or []
        span.annotations = known + [each for each in part.annotations or () if each not in known]
        for name in span.__struct_fields__:
            setattr(span, name, getattr(span, name) or getattr(part, name))


def _span(span: _Span, own_id: str, parent_id: str) -> Span:
    events = [_event(annotation) for annotation in span.annotations or ()]
    start = (span.timestamp or 0) * MICROSECOND or min((event.time for event in events), default=0)
    tags = dict(span.tags or {})
    # Any `error` tag marks a failure, even an empty one. Its value is the message.
    error = str(tags.pop("error", "false"))
    failed = error.lower() != "false"
    return read_otel_tags(
        Span(
            trace_id=span.key[0],
            span_id=own_id,
            parent_id=parent_id,
            name=span.name or "",
            kind=span.kind or "",
            start=start,
            end=start + (span.duration or 0) * MICROSECOND,
            attributes=tags,
            resource={SERVICE_NAME: span.service},
            status="ERROR" if failed else "",
            status_message=error if failed and error.lower() != "true" else "",
            events=events,
        )
    )


def _event(annotation: _Annotation) -> Event:
    parts = _EVENT.fullmatch(annotation.value)
    named = (
        {parts[1] or parts[3] or "": decoded(parts[2] or parts[4])} if parts else decoded(annotation.value)
    )
    if isinstance(named, dict) and len(named) == 1:  # Python's exporter writes {name: attributes}
        ((name, attributes),) = named.items()
        if isinstance(attributes, dict):
            return Event(name, annotation.timestamp * MICROSECOND, attributes)
    return Event(annotation.value, annotation.timestamp * MICROSECOND, {})


READER = Reader("Zipkin", _recognises, _read)
