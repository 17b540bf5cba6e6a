"""Decodes log requests. Log events are rare compared with spans, so this uses objects and not columns."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from fleetlens_collector.record import Record
from fleetlens_core.conventions.events import EVENT_NAME
from fleetlens_core.model.attribute_values import nested_texts
from fleetlens_core.model.score import Source


@dataclass(frozen=True, kw_only=True)
class LogEvent:
    """One log record. Its body and attribute values are text, in the same form as in `SpanFrames`."""

    name: str
    """The record's `event_name`, or else its `event.name` attribute."""
    trace_id: str
    span_id: str
    time: int
    body: str | None
    attributes: dict[str, str]
    received_at: int
    source: Source
    sent: LogRecord = field(default_factory=LogRecord)
    resource: Resource = field(default_factory=Resource)
    scope: InstrumentationScope = field(default_factory=InstrumentationScope)
    """These three are as they were sent, for an event that is stored in a span."""


def decode_logs(records: Sequence[Record]) -> list[LogEvent]:
    return [
        _event(log, resource_logs.resource, scope_logs.scope, record)
        for record in records
        for resource_logs in ExportLogsServiceRequest.FromString(record.payload).resource_logs
        for scope_logs in resource_logs.scope_logs
        for log in scope_logs.log_records
    ]


def _event(log: LogRecord, resource: Resource, scope: InstrumentationScope, record: Record) -> LogEvent:
    attributes = {pair.key: text for pair in log.attributes if (text := _text(pair.value)) is not None}
    return LogEvent(
        name=log.event_name or attributes.get(EVENT_NAME, ""),
        trace_id=_hex_id(log.trace_id, 16),
        span_id=_hex_id(log.span_id, 8),
        time=log.time_unix_nano or log.observed_time_unix_nano,
        body=_text(log.body),
        attributes=attributes,
        received_at=record.received_at,
        source=record.source,
        sent=log,
        resource=resource,
        scope=scope,
    )


def _hex_id(raw: bytes, size: int) -> str:
    return raw.hex() if len(raw) == size and any(raw) else ""


def _text(value: AnyValue) -> str | None:
    match kind := value.WhichOneof("value"):
        case "string_value":
            return value.string_value.replace("\0", "\N{REPLACEMENT CHARACTER}")
        case "int_value" | "double_value":
            return str(getattr(value, kind))
        case "bool_value":
            return "true" if value.bool_value else "false"
        case "bytes_value":
            return b64encode(value.bytes_value).decode()
        case "array_value" | "kvlist_value":
            return nested_texts(value)[0]
    return None
