"""Plain spans, as programs save them, with the usual spellings of each field."""

from collections.abc import Iterator
from datetime import timedelta

import msgspec

from fleetlens.replay.files.readers.attributes import read_attributes
from fleetlens.replay.files.readers.otlp import (
    SERVICE_NAME,
    Attributes,
    Document,
    Event,
    Reader,
    Span,
    trace_requests,
)
from fleetlens.replay.files.readers.values import (
    MICROSECOND,
    MILLISECOND,
    Fields,
    Warn,
    nanoseconds,
    number,
    span_id,
    trace_id,
    unit_of_time,
)
from fleetlens_collector.otlp.errors import MalformedError
from fleetlens_core.clock import SECOND

_UNITS = {
    **dict.fromkeys(("ns", "nano", "nanos", "unix_nano"), 1),
    **dict.fromkeys(("us", "micros"), MICROSECOND),
    **dict.fromkeys(("ms", "millis"), MILLISECOND),
    **dict.fromkeys(("s", "sec", "seconds"), SECOND),
}


def _time_keys(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}_{unit}" for unit in ("", *_UNITS, "iso") for name in names)


_START = _time_keys("start_time", "start", "started_at", "start_timestamp", "time_start", "timestamp")
_END = _time_keys("end_time", "end", "ended_at", "end_timestamp", "time_end", "finish_time")
_EVENT_TIME = _time_keys("timestamp", "time")
_DURATIONS = {f"{name}_{suffix}": unit for name in ("duration", "latency") for suffix, unit in _UNITS.items()}
_NAME = ("name", "span_name", "operation_name")
_ATTRIBUTES = ("attributes", "span_attributes", "attrs", "tags")
_CONTEXT = ("context", "span_context")
_SCOPE = ("scope", "instrumentation_scope", "instrumentation_library", "instrumentation_info")
_PARENT = ("parent_span_id", "parent_id", "parent", "parent_span_context", "parent_context")
_CHILDREN = ("child_spans", "children", "spans")
_STATUSES = {"1": "OK", "OK": "OK", "SUCCESS": "OK", "2": "ERROR", "ERROR": "ERROR", "FAILED": "ERROR"}
_NO_STATUS = ("", "0", "UNSET", "NONE")

INHERITED = ("trace_id", "resource", "resource_attributes", "service_name", *_SCOPE)
"""Fields that may be stated once, beside a list of spans."""


class SpanList:
    """Reads one file's spans. A span that is there unfinished is read only when it comes again, finished."""

    def __init__(self) -> None:
        self.reader = Reader("A list of spans", lambda record: _is_span(Fields(record)), self._read)
        self.unfinished: set[tuple[str, str]] = set()

    def _read(self, records: list[Document], warn: Warn) -> Iterator[Document]:
        spans = [each for record in records for each in _with_children(Fields(record))]
        finished = {_ids(each): each for each in spans if _is_finished(each)}
        self.unfinished.update(_ids(each) for each in spans if not _is_finished(each))
        self.unfinished.difference_update(finished)
        return trace_requests(_span(each, warn) for each in finished.values())


def _is_span(record: Fields) -> bool:
    """A log line may have ids, a name and a time too, but it has no end."""
    timed = record.has(*_START) and record.has(*_END, *_DURATIONS, "duration")
    return timed and record.has(*_NAME) and all(_ids(record))


def _is_finished(record: Fields) -> bool:
    return record.get(*_END) not in (None, 0, "0") or record.get(*_DURATIONS, "duration") is not None


def _ids(record: Fields) -> tuple[str, str]:
    context = Fields(record.get(*_CONTEXT))
    trace = context.get("trace_id") or record.get("trace_id", "context.trace_id")
    return trace_id(trace), span_id(context.get("span_id") or record.get("span_id", "context.span_id", "id"))


def _with_children(record: Fields) -> Iterator[Fields]:
    """Yield a span, and the spans that are nested in it."""
    yield record
    trace, parent = _ids(record)
    for child in record.objects(*_CHILDREN):
        stated = {key: value for key, value in child.original.items() if value is not None}
        implied = {key: record.get(key) for key in INHERITED} | {"trace_id": trace, "parent_context": parent}
        yield from _with_children(Fields(implied | stated))


def _span(record: Fields, warn: Warn) -> Span:
    trace, own_id = _ids(record)
    parent = record.get(*_PARENT)
    scope = Fields(record.get(*_SCOPE))
    start = nanoseconds(record.get(*_START), warn)
    status, message = _status(record, warn)
    kind = record.get("kind", "span_kind")
    return Span(
        trace_id=trace,
        span_id=own_id,
        parent_id=_ids(Fields(parent))[1] if isinstance(parent, dict) else span_id(parent),
        name=str(record.get(*_NAME) or ""),
        kind=kind if isinstance(kind, int | str) else "",
        start=start,
        end=nanoseconds(record.get(*_END), warn) or start + _duration(record, warn),
        attributes=_attributes(record, warn),
        resource=read_resource(record),
        scope=scope.text("name") or record.text("scope_name", *_SCOPE),
        scope_version=scope.text("version") or record.text("scope_version"),
        status=status,
        status_message=message,
        events=[
            Event(
                event.text("name", "event_name"),
                nanoseconds(event.get(*_EVENT_TIME), warn),
                {"body": event.get("body")} | read_attributes(event.get("attributes")),
            )
            for event in record.objects("events", "span_events")
        ],
        links=[link for link in map(_ids, record.objects("links")) if all(link)],
    )


def read_resource(record: Fields) -> Attributes:
    resource = record.get("resource", "resource_attributes")
    wrapped = Fields(resource)
    attributes = read_attributes(wrapped.get("attributes") if wrapped.has("attributes") else resource)
    return {SERVICE_NAME: record.text("service_name", "service") or None, **attributes}


def _attributes(record: Fields, warn: Warn) -> Attributes:
    # A data frame has a column for each attribute, with NaN where a span lacks it.
    columns = {
        key.removeprefix("attributes."): value
        for key, value in record.original.items()
        if key.startswith("attributes.") and value == value
    }
    if not columns and not record.has(*_ATTRIBUTES):
        warn("Some spans have no `attributes`. Models, tokens and messages in other fields are not read.")
    attributes = read_attributes(record.get(*_ATTRIBUTES)) | read_attributes(columns)
    # Phoenix moves this attribute to a field, where other programs put OpenTelemetry's span kind.
    if (kind := record.text("span_kind")) in ("LLM", "TOOL", "AGENT", "CHAIN", "RETRIEVER", "EMBEDDING"):
        attributes.setdefault("openinference.span.kind", kind)
    return attributes


def _status(record: Fields, warn: Warn) -> tuple[str, str]:
    status = Fields(record.get("status"))
    code = status.get("status_code", "code") if status.original else record.get("status_code", "status")
    word = str(code).upper().removeprefix("STATUS_CODE_").removeprefix("STATUSCODE.")
    if word not in _STATUSES and word not in _NO_STATUS:
        warn(f"The status {code!r:.40} is not OK, ERROR or UNSET, and was read as UNSET.")
    message = status.text("description", "message") or record.text("status_message", "status_description")
    return _STATUSES.get(word, ""), message


def _duration(record: Fields, warn: Warn) -> int:
    for key, unit in _DURATIONS.items():
        if (count := number(record.get(key))) is not None:
            return int(count * unit)
    duration = record.get("duration")
    count, start = number(duration), number(record.get(*_START))
    if isinstance(duration, list):
        return nanoseconds(duration, warn)
    if count is not None and start is not None:
        warn("`duration` names no unit, and was read in the unit of the start time.")
        return int(count * unit_of_time(start))
    if str(duration).startswith("P"):  # ISO 8601
        return msgspec.convert(duration, timedelta) // timedelta(microseconds=1) * MICROSECOND
    stated = record.get("duration", *_DURATIONS)
    raise MalformedError(
        f"The duration {stated!r:.40} is not a number with a known unit. Give duration_ns, duration_us,"
        " duration_ms, duration_s or end_time."
    )
