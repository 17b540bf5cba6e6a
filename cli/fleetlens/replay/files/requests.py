"""Parses one request from a file, and detects whether it holds traces or logs. A file does not say."""

from dataclasses import dataclass

from fleetlens_collector.otlp import wire
from fleetlens_collector.otlp.parse import Parsed, parse_document, parse_protobuf
from fleetlens_collector.record import Signal

OTLP_KEYS = {
    "resourceSpans": Signal.TRACES,
    "resource_spans": Signal.TRACES,
    "resourceLogs": Signal.LOGS,
    "resource_logs": Signal.LOGS,
}
NEITHER = Parsed(b"", 0, message="Skipped, as it holds neither traces nor logs in a known format.")
# Spans, log records and metrics are wrapped in the same field numbers. These fields of the items themselves,
# as (number, wire type), tell them apart.
_SPAN_FIELDS = {(6, wire.VARINT), (7, wire.FIXED64), (8, wire.FIXED64), (16, wire.FIXED32)}
_LOG_FIELDS = {(1, wire.FIXED64), (2, wire.VARINT), (6, wire.DELIMITED), (11, wire.FIXED64)}


class BrokenFileError(Exception):
    """The file holds traces or logs, but it cannot be read from this place on."""

    def __init__(self, place: str, reason: object) -> None:
        super().__init__(f"{place}: {reason}")
        self.place = place


class BrokenRecordError(BrokenFileError):
    """The JSON is valid and its format was recognised, but a record breaks that format."""


@dataclass(frozen=True)
class Request:
    place: str
    """Where the request is in the file, such as `line 3`."""
    signal: Signal | None
    """None if the request holds neither traces nor logs, for example metrics."""
    parsed: Parsed


def warning(place: str, message: str) -> Request:
    """Return a request that holds only a message for the user."""
    return Request(place, None, Parsed(b"", 0, message=message))


def from_document(place: str, document: object) -> list[Request]:
    keys = document if isinstance(document, dict) else {}
    signals = dict.fromkeys(signal for key, signal in OTLP_KEYS.items() if key in keys)
    requests = [Request(place, signal, parse_document(signal, document)) for signal in signals]
    return requests or [Request(place, None, Parsed(b"", 0) if document == {} else NEITHER)]


def from_protobuf(place: str, body: bytes) -> Request:
    items = 0
    for resource in _children(body, 1):
        for scope in _children(resource, 2):
            for item in _children(scope, 2):
                items += 1
                if signal := _signal(item):
                    return Request(place, signal, parse_protobuf(signal, body))
    return Request(place, None, NEITHER if items else Parsed(b"", 0))


def _children(message: bytes, wanted: int) -> list[bytes]:
    fields = wire.fields(message)
    return [content for number, kind, content in fields if (number, kind) == (wanted, wire.DELIMITED)]


def _signal(item: bytes) -> Signal | None:
    fields = {(number, kind): content for number, kind, content in wire.fields(item)}
    ids = [len(fields.get((number, wire.DELIMITED), b"")) for number in (1, 2)]
    if fields.keys() & _SPAN_FIELDS or ids == [16, 8]:
        return Signal.TRACES
    return Signal.LOGS if fields.keys() & _LOG_FIELDS else None
