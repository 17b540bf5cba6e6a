"""Traces and their spans, and the requests to pin or erase traces."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import model_validator

from fleetlens_api.models.base import Model, Text, TraceId
from fleetlens_core.clock import SECOND, to_datetime
from fleetlens_core.model.erasure import Target
from fleetlens_core.model.span import StoredSpan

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
    """A span as it was received, after redaction.

    In attributes, bytes are written as base64, and NaN and infinity are written as text.
    """

    span_id: str
    parent_span_id: str | None
    orphan: bool | None
    """True if the span's parent never arrived. Null while the trace is open, as the parent may yet come."""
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
    """The attributes of the span's resource."""
    scope: InstrumentationScope


class MissingParent(Model):
    """A span that other spans name as their parent, but that has not arrived or would form a cycle."""

    span_id: str
    children: list[str]
    """The ids of its children on this page."""


class TracePage(Model):
    """One page of a trace's spans, sorted by span id. Only spans that were received are listed."""

    trace_id: str
    total_spans: int
    """The number of spans on all pages together."""
    shared: bool
    """True if the trace has spans that are outside the caller's limits. Those are not listed or counted."""
    spans: list[Span]
    missing_parents: list[MissingParent]
    next: str | None
    """Pass this as `cursor` to get the next page. Null on the last page."""


class Pinned(Model):
    trace_id: str
    received: bool
    """True if Fleetlens has analysed any span of the trace. A trace can be pinned before it arrives."""
    pinned: bool
    final: bool
    """True if the trace has left the hot window. Its spans then stay or are gone, whether pinned or not."""


class NewErasure(Model):
    """What to erase. Give exactly one of the fields."""

    trace_id: TraceId | None = None
    session_id: Text | None = None
    user_id: Text | None = None
    tenant: Text | None = None

    @model_validator(mode="after")
    def _check_one_target(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of trace_id, session_id, user_id and tenant")
        return self


class Erasure(Model):
    id: str
    target: Target
    requested_at: datetime
    traces: int
    """How many traces have been erased so far."""
    done_at: datetime | None
    """When the last trace was erased. Null while a large erasure continues in the background."""
    skipped: int
    """How many matching runs were left, because they may hold data that is outside the caller's limits."""
    warning: str | None
    """Why runs were skipped, and what to do. Null if none was."""


def span_model(span: StoredSpan, *, orphan: bool | None) -> Span:
    return Span(
        span_id=span.span_id,
        parent_span_id=span.parent_span_id or None,
        orphan=orphan,
        name=span.name,
        kind=_KINDS.get(span.kind, "unspecified"),
        started_at=_time_or_none(span.start_time),
        ended_at=_time_or_none(span.end_time),
        duration_seconds=span.duration / SECOND if span.start_time and span.end_time else None,
        status=_STATUSES.get(span.status_code, "unset"),
        status_message=span.status_message or None,
        attributes=span.attributes,
        events=[
            SpanEvent(time=_time_or_none(event.time), name=event.name, attributes=event.attributes)
            for event in span.events
        ],
        links=[
            SpanLink(trace_id=link.trace_id, span_id=link.span_id, attributes=link.attributes)
            for link in span.links
        ],
        resource=span.resource.attributes,
        scope=InstrumentationScope(
            name=span.scope.name or None, version=span.scope.version or None, attributes=span.scope.attributes
        ),
    )


def _time_or_none(nanoseconds: int) -> datetime | None:
    return to_datetime(nanoseconds) if nanoseconds else None
