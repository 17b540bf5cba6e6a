"""Spans as the API shows them."""

from datetime import datetime
from typing import Any, Literal

from fleetlens_api.models.base import Model
from fleetlens_core.clock import SECOND, to_datetime
from fleetlens_core.queries.spans import StoredSpan

SpanKind = Literal["unspecified", "internal", "server", "client", "producer", "consumer"]
SpanStatus = Literal["unset", "ok", "error"]

_KINDS: dict[int, SpanKind] = {1: "internal", 2: "server", 3: "client", 4: "producer", 5: "consumer"}
_STATUSES: dict[int, SpanStatus] = {1: "ok", 2: "error"}


class SpanEvent(Model):
    time: datetime | None
    name: str
    attributes: dict[str, Any]


class SpanLink(Model):
    trace_id: str
    span_id: str
    attributes: dict[str, Any]


class InstrumentationScope(Model):
    name: str | None
    version: str | None
    attributes: dict[str, Any]


class Span(Model):
    """As received, after redaction. In attributes, bytes are base64, and a NaN or infinity is text."""

    span_id: str
    parent_span_id: str | None
    orphan: bool | None
    """Whether its parent never arrived. Null while the trace is open and the parent may yet come."""
    name: str
    kind: SpanKind
    started_at: datetime | None
    ended_at: datetime | None
    duration_seconds: float | None
    status: SpanStatus
    status_message: str | None
    attributes: dict[str, Any]
    events: list[SpanEvent]
    links: list[SpanLink]
    resource: dict[str, Any]
    """Its resource's attributes."""
    scope: InstrumentationScope


class MissingParent(Model):
    """A span that was named as a parent and has not arrived, or that closes a cycle of parents."""

    span_id: str
    children: list[str]
    """The ids of its children on this page."""


class TracePage(Model):
    """Spans in the order of their ids. Only spans that were received are listed."""

    trace_id: str
    total_spans: int
    """On all pages together."""
    spans: list[Span]
    missing_parents: list[MissingParent]
    next: str | None
    """The `cursor` of the next page, or null on the last."""


def span_model(span: StoredSpan, *, orphan: bool | None) -> Span:
    return Span(
        span_id=span.span_id,
        parent_span_id=span.parent_span_id or None,
        orphan=orphan,
        name=span.name,
        kind=_KINDS.get(span.kind, "unspecified"),
        started_at=_moment(span.start_time),
        ended_at=_moment(span.end_time),
        duration_seconds=span.duration / SECOND if span.start_time and span.end_time else None,
        status=_STATUSES.get(span.status_code, "unset"),
        status_message=span.status_message or None,
        attributes=span.attributes,
        events=[SpanEvent(time=_moment(e.time), name=e.name, attributes=e.attributes) for e in span.events],
        links=[SpanLink(trace_id=k.trace_id, span_id=k.span_id, attributes=k.attributes) for k in span.links],
        resource=span.resource.attributes,
        scope=InstrumentationScope(
            name=span.scope.name or None, version=span.scope.version or None, attributes=span.scope.attributes
        ),
    )


def _moment(instant: int) -> datetime | None:
    return to_datetime(instant) if instant else None
