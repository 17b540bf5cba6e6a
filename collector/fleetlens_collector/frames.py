"""Decoded requests, as the dialects see them.

Values are text: numbers as decimals, booleans as `true` and `false`, bytes as base64, arrays and
maps as plain JSON. An attribute with no value is null. Ids are lower-case hex, or "" if absent.
"""

from dataclasses import dataclass

import polars as pl

from fleetlens_core.model.score import Source

SPAN_SCHEMA = pl.Schema(
    {
        "row": pl.UInt32,  # its position in the frame
        "trace_id": pl.String,
        "span_id": pl.String,
        "parent_span_id": pl.String,
        "trace_state": pl.String,
        "flags": pl.UInt32,
        "name": pl.String,
        "start": pl.UInt64,  # as sent, however implausible
        "end": pl.UInt64,
        "status_code": pl.Int32,
        "status_message": pl.String,
        "dropped_attributes": pl.UInt32,
        "scope_name": pl.String,
        "resource": pl.UInt32,  # its position in `resources`
        "received_at": pl.Int64,
        "source": pl.String,
    }
)
ATTRIBUTE_SCHEMA = pl.Schema({"row": pl.UInt32, "key": pl.String, "value": pl.String})
EVENT_SCHEMA = pl.Schema({"event": pl.UInt32, "row": pl.UInt32, "name": pl.String, "time": pl.UInt64})
EVENT_ATTRIBUTE_SCHEMA = pl.Schema({"event": pl.UInt32, "key": pl.String, "value": pl.String})


@dataclass(frozen=True)
class SpanFrames:
    """Attributes and events are in the order sent. The frames may have further columns."""

    spans: pl.DataFrame
    attributes: pl.DataFrame
    events: pl.DataFrame
    event_attributes: pl.DataFrame
    resources: list[dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class LogEvent:
    name: str
    """The record's `event_name`, or its `event.name` attribute."""
    trace_id: str
    span_id: str
    time: int
    body: str | None
    attributes: dict[str, str]
    received_at: int
    source: Source
