"""Validates the body of a request, and returns it as protobuf with valid ids.

An *item* is a span or a log record. Items are counted before the request is parsed, because a parsed request
takes far more memory than its bytes.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from fleetlens_collector.otlp import json_request, wire
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError
from fleetlens_collector.record import Signal
from fleetlens_core.settings.intake import LimitSettings

REQUESTS: dict[Signal, type[Message]] = {
    Signal.TRACES: ExportTraceServiceRequest,
    Signal.LOGS: ExportLogsServiceRequest,
}

_ZERO_TRACE_ID, _ZERO_SPAN_ID = bytes(16), bytes(8)
_IDS = attrgetter("trace_id", "span_id", "parent_span_id")

_ITEM_PATH = (1, 2, 2)  # field numbers of resources, scopes and items; the same for traces and logs
_MIN_ITEM_BYTES = 2
_MAX_FIELDS_PER_ITEM = 7  # for an item that has its own resource and scope


@dataclass(frozen=True, slots=True)
class Parsed:
    payload: bytes
    """Protobuf that the official parser accepts. Every id in a span or log record is valid or absent."""
    items: int
    """The number of spans or log records in the payload."""
    rejected: int = 0
    message: str = ""
    """A message for the sender: a warning, or the reason why items were rejected."""


def parse_request(signal: Signal, body: bytes, *, json: bool, limits: LimitSettings) -> Parsed:
    """Parse a request within the limits, or raise `MalformedError` or `TooLargeError`.

    Protobuf that needs no fixing is returned as the same bytes, without being encoded again.
    """
    if len(body) > limits.request_bytes:
        raise TooLargeError(limits.request_bytes)
    if json:
        document = json_request.load(body) if body.strip() else {}
        _check_json_count(document, limits.request_spans)
        return parse_document(signal, document)
    _check_protobuf_count(body, limits.request_spans)
    parsed = parse_protobuf(signal, body)
    _check_count(parsed.items, limits.request_spans)
    return parsed


def parse_document(signal: Signal, document: object) -> Parsed:
    """Parse a request from JSON that is already loaded. No limits are applied."""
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
    """Parse a protobuf request, and repair it if necessary. No limits are applied."""
    request_type = REQUESTS[signal]
    try:
        request = request_type.FromString(body)
    except DecodeError:
        body = wire.repair(request_type, body)
        try:
            request = request_type.FromString(body)
        except DecodeError:
            raise MalformedError(f"Not an OTLP {signal} request in protobuf.") from None
    return _check_spans(request, body) if signal is Signal.TRACES else _check_logs(request, body)


def _check_spans(request: Any, body: bytes) -> Parsed:
    items = rejected = 0
    changed = False
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            spans = scope.spans
            if spans and not _all_ids_valid(spans):
                changed = True
                rejected += _drop_invalid_ids(scope)
            items += len(scope.spans)
    message = f"Spans refused for a missing, all-zero or malformed trace or span id: {rejected}."
    return Parsed(
        request.SerializeToString() if changed else body, items, rejected, message if rejected else ""
    )


def _all_ids_valid(spans: Any) -> bool:
    """Check a scope's ids quickly. This is written so that every loop runs in C."""
    trace_ids, span_ids, parent_ids = zip(*map(_IDS, spans), strict=True)
    return (
        set(map(len, trace_ids)) == {16}
        and set(map(len, span_ids)) == {8}
        and set(map(len, parent_ids)) <= {0, 8}
        and _ZERO_TRACE_ID not in trace_ids
        and _ZERO_SPAN_ID not in span_ids
        and _ZERO_SPAN_ID not in parent_ids
    )


def _drop_invalid_ids(scope: Any) -> int:
    """Remove spans with an invalid trace or span id, clear invalid parent ids, and count the removed."""
    valid = [
        s for s in scope.spans if _is_id(s.trace_id, _ZERO_TRACE_ID) and _is_id(s.span_id, _ZERO_SPAN_ID)
    ]
    for span in valid:
        if not _is_id(span.parent_span_id, _ZERO_SPAN_ID):
            span.parent_span_id = b""
    rejected = len(scope.spans) - len(valid)
    if rejected:
        scope.ClearField("spans")
        scope.spans.extend(valid)
    return rejected


def _check_logs(request: Any, body: bytes) -> Parsed:
    """Clear invalid ids, but keep the log records: a score can also name its call by response id."""
    items = 0
    changed = False
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            items += len(scope.log_records)
            for record in scope.log_records:
                if record.trace_id and not _is_id(record.trace_id, _ZERO_TRACE_ID):
                    record.trace_id, changed = b"", True
                if record.span_id and not _is_id(record.span_id, _ZERO_SPAN_ID):
                    record.span_id, changed = b"", True
    return Parsed(request.SerializeToString() if changed else body, items)


def _is_id(value: bytes, zero: bytes) -> bool:
    return len(value) == len(zero) and value != zero


def _check_count(items: int, limit: int) -> None:
    if items > limit:
        raise TooLargeError(limit, "limits.request_spans", "spans or log records")


def _check_protobuf_count(body: bytes, limit: int) -> None:
    """Raise as soon as the count passes the limit. Malformed bytes are left for the parser to report."""
    if len(body) <= _MIN_ITEM_BYTES * limit:
        return
    items = 0
    with suppress(MalformedError):
        for fields, is_item in enumerate(_walk(memoryview(body), _ITEM_PATH)):
            items += is_item
            _check_count(max(items, fields // _MAX_FIELDS_PER_ITEM), limit)


def _check_json_count(document: object, limit: int) -> None:
    """Count the entries of every list at each level, because the lists have several accepted names."""
    level = [document]
    for _ in _ITEM_PATH:
        values = (value for each in level if isinstance(each, dict) for value in each.values())
        level = [child for value in values if isinstance(value, list) for child in value]
        _check_count(len(level), limit)


def _walk(message: memoryview, path: tuple[int, ...]) -> Iterator[bool]:
    """Yield once for each field down to the level of the items: True for an item, False otherwise."""
    for number, wire_type, content in wire.fields(message):
        on_path = number == path[0] and wire_type == wire.DELIMITED
        yield on_path and len(path) == 1
        if on_path and len(path) > 1:
            yield from _walk(content, path[1:])
