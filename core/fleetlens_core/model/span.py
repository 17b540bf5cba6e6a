"""A whole span, in the form in which it is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.attribute_values import to_python

STATUS_OK, STATUS_ERROR = 1, 2  # OTLP's status codes

CONTENT_SPAN = "fleetlens.log_events"
"""The name of a stored span that holds, as its events, the content that log events added to its parent.

It has no step of its own, so it is in no count.
"""


def _attributes(keys: Sequence[str], types: Sequence[int], values: Sequence[str]) -> dict[str, Any]:
    return {key: to_python(kind, text) for key, kind, text in zip(keys, types, values, strict=True)}


class Origin(msgspec.Struct, kw_only=True, omit_defaults=True, frozen=True):
    """A resource or a scope. Many spans share one, so it is stored as JSON in a dictionary-encoded column."""

    name: str = ""
    """The scope's name. It is empty for a resource."""
    version: str = ""
    keys: tuple[str, ...] = ()
    types: tuple[int, ...] = ()
    values: tuple[str, ...] = ()
    dropped: int = 0
    entities: tuple[bytes, ...] = ()
    """A resource's entity references, in protobuf. They hold attribute names but no values."""

    @property
    def attributes(self) -> dict[str, Any]:
        return _attributes(self.keys, self.types, self.values)


@dataclass(frozen=True)
class Event:
    time: int
    name: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Link:
    trace_id: str
    span_id: str
    trace_state: str
    attributes: dict[str, Any]


class StoredSpan(Row, kw_only=True):
    """The properties return values as JSON types. `to_otlp` returns them exactly as they were received."""

    json_fields = ("resource", "scope")

    trace_id: str
    span_id: str
    parent_span_id: str = ""
    trace_state: str = ""
    flags: int = 0
    name: str = ""
    kind: int = 0
    start_time: int = 0
    end_time: int = 0
    """Both times are as sent, even if they are implausible."""
    status_code: int = 0
    status_message: str = ""
    span_keys: tuple[str, ...] = ()
    span_types: tuple[int, ...] = ()
    span_values: tuple[str, ...] = ()
    span_dropped: int = 0
    """The number of attributes that the sender dropped. Events and links have the same four fields."""
    event_times: tuple[int, ...] = ()
    event_names: tuple[str, ...] = ()
    event_keys: tuple[tuple[str, ...], ...] = ()
    event_types: tuple[tuple[int, ...], ...] = ()
    event_values: tuple[tuple[str, ...], ...] = ()
    event_dropped: tuple[int, ...] = ()
    dropped_events: int = 0
    link_trace_ids: tuple[str, ...] = ()
    link_span_ids: tuple[str, ...] = ()
    link_trace_states: tuple[str, ...] = ()
    link_flags: tuple[int, ...] = ()
    link_keys: tuple[tuple[str, ...], ...] = ()
    link_types: tuple[tuple[int, ...], ...] = ()
    link_values: tuple[tuple[str, ...], ...] = ()
    link_dropped: tuple[int, ...] = ()
    dropped_links: int = 0
    resource: Origin = Origin()
    resource_schema_url: str = ""
    scope: Origin = Origin()
    scope_schema_url: str = ""

    @property
    def duration(self) -> int:
        """The duration in nanoseconds. It is never negative, and is 0 if the start is unknown."""
        return max(self.end_time - self.start_time, 0) if self.start_time else 0

    @property
    def attributes(self) -> dict[str, Any]:
        return _attributes(self.span_keys, self.span_types, self.span_values)

    @property
    def events(self) -> list[Event]:
        attributes = map(_attributes, self.event_keys, self.event_types, self.event_values)
        return list(map(Event, self.event_times, self.event_names, attributes))

    @property
    def links(self) -> list[Link]:
        attributes = map(_attributes, self.link_keys, self.link_types, self.link_values)
        return list(map(Link, self.link_trace_ids, self.link_span_ids, self.link_trace_states, attributes))
