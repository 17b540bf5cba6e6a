"""The output of Python's console exporters, which is mixed with whatever else the program printed.

Its spans are plain spans, so `span_list.py` reads them. This file finds them, and reads the log records.
"""

import re
from collections.abc import Iterator

from fleetlens.replay.files.readers.attributes import read_attributes
from fleetlens.replay.files.readers.otlp import Document, Reader, any_value, key_values, log_request
from fleetlens.replay.files.readers.span_list import read_resource
from fleetlens.replay.files.readers.values import Fields, Warn, nanoseconds, span_id, trace_id

_SPAN = r'"name":\s*"(?:[^"\\]|\\.){0,2000}",\s*"context":\s*\{\s*"trace_id":\s*"0x'
SIGN = re.compile(rf'\{{\s*{_SPAN}|"dropped_attributes":\s*\d+,\s*"timestamp"')
"""Shows that a file is console output."""
DOCUMENT_START = re.compile(rf'\{{\s*({_SPAN}|"body":|"resource(Spans|Logs|_spans|_logs)":)')


def _read(records: list[Document], warn: Warn) -> Iterator[Document]:
    for record in map(Fields, records):
        converted = {
            "traceId": trace_id(record.get("trace_id")),
            "spanId": span_id(record.get("span_id")),
            "timeUnixNano": nanoseconds(record.get("timestamp"), warn),
            "observedTimeUnixNano": nanoseconds(record.get("observed_timestamp"), warn),
            "severityText": record.text("severity_text"),
            "eventName": record.text("event_name"),
            "body": any_value(record.get("body")),
            "attributes": key_values(read_attributes(record.get("attributes"))),
        }
        scope = Fields(record.get("instrumentation_scope")).text("name")
        yield log_request([converted], read_resource(record), scope)


READER = Reader(
    "A log record", lambda record: {"body", "severity_number", "trace_id"} <= record.keys(), _read
)
