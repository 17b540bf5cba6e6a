"""Jaeger's JSON, from its download button or from `/api/traces`. Times are in microseconds."""

from collections.abc import Iterator
from typing import Any

import msgspec

from fleetlens.replay.files.readers.otlp import (
    SERVICE_NAME,
    Attributes,
    Document,
    Event,
    Reader,
    Span,
    read_otel_tags,
    trace_requests,
)
from fleetlens.replay.files.readers.values import MICROSECOND, Warn, span_id, trace_id

_IDS = {"trace": "traceID", "span": "spanID", "parent": "parentSpanID", "process_id": "processID"}


class _Tag(msgspec.Struct):
    key: str
    value: Any = None


class _Process(msgspec.Struct, rename="camel"):
    service_name: str | None = None
    tags: list[_Tag] | None = None


class _Log(msgspec.Struct):
    timestamp: int
    fields: list[_Tag] | None = None


class _Reference(msgspec.Struct, rename={**_IDS, "type": "refType"}):
    span: str
    trace: str = ""
    type: str = "CHILD_OF"


class _Span(msgspec.Struct, rename={**_IDS, "name": "operationName", "start": "startTime"}):
    span: str
    start: int
    name: str | None = None
    duration: int = 0
    trace: str = ""
    parent: str | None = None
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None
    process_id: str | None = None
    process: _Process | None = None


class _Trace(msgspec.Struct, rename=_IDS):
    spans: list[_Span]
    trace: str = ""
    processes: dict[str, _Process] | None = None


def _is_span(record: object) -> bool:
    return isinstance(record, dict) and {"spanID", "operationName"} <= record.keys()


def _recognises(record: Document) -> bool:
    spans = record.get("spans")
    return _is_span(spans[0] if isinstance(spans, list) and spans else record)


def _read(records: list[Document], _: Warn) -> Iterator[Document]:
    traces = (
        msgspec.convert({"spans": [record]} if _is_span(record) else record, _Trace, strict=False)
        for record in records
    )
    return trace_requests(_span(span, trace) for trace in traces for span in trace.spans)


def _span(span: _Span, trace: _Trace) -> Span:
    own_trace = trace_id(span.trace or trace.trace)
    # As in Jaeger, a span that only follows from another span of its trace is that span's child.
    references = sorted(span.references or (), key=lambda each: each.type != "CHILD_OF")
    targets = [(trace_id(each.trace) or own_trace, span_id(each.span)) for each in references]
    parent = next((target for in_trace, target in targets if in_trace == own_trace), span_id(span.parent))
    process = span.process or (trace.processes or {}).get(span.process_id or "") or _Process()
    tags = _attributes(span.tags)
    failed = str(tags.get("error")).lower() == "true"
    if failed:
        del tags["error"]
    return read_otel_tags(
        Span(
            trace_id=own_trace,
            span_id=span_id(span.span),
            parent_id=parent,
            name=span.name or "",
            start=span.start * MICROSECOND,
            end=(span.start + span.duration) * MICROSECOND,
            attributes=tags,
            resource={**_attributes(process.tags), SERVICE_NAME: process.service_name},
            status="ERROR" if failed else "",
            events=[_event(log) for log in span.logs or ()],
            links=[target for target in targets if target != (own_trace, parent)],
        )
    )


def _event(log: _Log) -> Event:
    fields = _attributes(log.fields)
    return Event(str(fields.pop("event", "")), log.timestamp * MICROSECOND, fields)


def _attributes(tags: list[_Tag] | None) -> Attributes:
    return {tag.key: tag.value for tag in tags or ()}


READER = Reader("Jaeger", _recognises, _read)
