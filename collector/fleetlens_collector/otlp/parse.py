"""From a request's body to a payload that the rest of the pipeline can trust."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.otlp import counting, json_request
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_collector.otlp.repair import repair
from fleetlens_collector.record import Signal
from fleetlens_core.settings.intake import LimitSettings

REQUESTS: dict[Signal, type[Message]] = {
    Signal.TRACES: ExportTraceServiceRequest,
    Signal.LOGS: ExportLogsServiceRequest,
}

_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_IDS = attrgetter("trace_id", "span_id", "parent_span_id")


@dataclass(frozen=True, slots=True)
class Parsed:
    payload: bytes
    """Protobuf that the official parser accepts. An id in a span or log record is valid or absent."""
    items: int
    """Spans or log records in the payload."""
    rejected: int = 0
    message: str = ""
    """For the sender: why items were rejected, or a warning."""


def parse_request(signal: Signal, body: bytes, *, json: bool, limits: LimitSettings) -> Parsed:
    """Raises `MalformedError` or `TooLargeError`. Clean protobuf is passed on as the same bytes."""
    if len(body) > limits.request_bytes:
        raise TooLargeError(limits.request_bytes)
    if json:
        document = json_request.load(body) if body.strip() else {}
        counting.check_json(document, limits.request_spans)
        return parse_document(signal, document)
    counting.check_protobuf(body, limits.request_spans)
    parsed = parse_protobuf(signal, body)
    counting.check_count(parsed.items, limits.request_spans)
    return parsed


def parse_document(signal: Signal, document: object) -> Parsed:
    """The same for JSON that has been loaded already, without the limits."""
    encoder = json_request.JsonEncoder()
    parsed = parse_protobuf(signal, encoder.encode(REQUESTS[signal], document))
    if encoder.unreadable:
        warning = (
            f"Unreadable values left out: {encoder.unreadable}, the first in {encoder.first_unreadable}."
        )
        return replace(parsed, message=f"{parsed.message} {warning}".strip())
    field = REQUESTS[signal].DESCRIPTOR.fields[0]
    if isinstance(document, dict) and document and not document.keys() & {field.name, field.json_name}:
        return replace(parsed, message=f"Nothing was stored: the request has no {field.json_name}.")
    return parsed


def parse_protobuf(signal: Signal, body: bytes) -> Parsed:
    """The same for protobuf, without the limits."""
    kind = REQUESTS[signal]
    try:
        request = kind.FromString(body)
    except DecodeError:
        body = repair(kind, body)
        try:
            request = kind.FromString(body)
        except DecodeError:
            raise MalformedError(f"Not an OTLP {signal} request in protobuf.") from None
    return _check_spans(request, body) if signal is Signal.TRACES else _check_logs(request, body)


def _check_spans(request: Any, body: bytes) -> Parsed:
    items = rejected = 0
    changed = False
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            spans = scope.spans
            if spans and not _all_valid(spans):
                changed = True
                rejected += _mend_ids(scope)
            items += len(scope.spans)
    message = f"Spans refused for a missing, all-zero or malformed trace or span id: {rejected}."
    return Parsed(
        request.SerializeToString() if changed else body, items, rejected, message if rejected else ""
    )


def _all_valid(spans: Any) -> bool:
    """Every loop here runs in C."""
    trace_ids, span_ids, parent_ids = zip(*map(_IDS, spans), strict=True)
    return (
        set(map(len, trace_ids)) == {16}
        and set(map(len, span_ids)) == {8}
        and set(map(len, parent_ids)) <= {0, 8}
        and _NO_TRACE not in trace_ids
        and _NO_SPAN not in span_ids
        and _NO_SPAN not in parent_ids
    )


def _mend_ids(scope: Any) -> int:
    valid = [s for s in scope.spans if _is_id(s.trace_id, _NO_TRACE) and _is_id(s.span_id, _NO_SPAN)]
    for span in valid:
        if not _is_id(span.parent_span_id, _NO_SPAN):
            span.parent_span_id = b""
    rejected = len(scope.spans) - len(valid)
    if rejected:
        scope.ClearField("spans")
        scope.spans.extend(valid)
    return rejected


def _check_logs(request: Any, body: bytes) -> Parsed:
    """A log record needs no ids, so a bad one is cleared: a score may still name its call by response id."""
    items = 0
    changed = False
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            items += len(scope.log_records)
            for record in scope.log_records:
                if record.trace_id and not _is_id(record.trace_id, _NO_TRACE):
                    record.trace_id, changed = b"", True
                if record.span_id and not _is_id(record.span_id, _NO_SPAN):
                    record.span_id, changed = b"", True
    return Parsed(request.SerializeToString() if changed else body, items)


def _is_id(value: bytes, zero: bytes) -> bool:
    return len(value) == len(zero) and value != zero
