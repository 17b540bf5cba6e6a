"""Keeps the content that log events add to a span, in a child of that span. See `CONTENT_SPAN`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.log_events.requests import span_id_from, text_attribute, time_of
from fleetlens_core.conventions import events as names
from fleetlens_core.conventions.messages import as_text
from fleetlens_core.model.span import CONTENT_SPAN


def content_spans(
    events: Sequence[LogEvent], owners: Set[tuple[str, str]]
) -> Iterator[tuple[LogEvent, Span]]:
    """Yield one span for each of the `owners`: the trace ids and span ids to which the events add content."""
    by_owner: dict[tuple[str, str], list[LogEvent]] = defaultdict(list)
    for event in events:
        if event.name in names.CONTENT_EVENTS and (event.trace_id, event.span_id) in owners:
            by_owner[event.trace_id, event.span_id].append(event)
    for (trace_id, span_id), sent in by_owner.items():
        distinct = {(event.time, event.name, event.body): event for event in sent}
        own = sorted(distinct.values(), key=time_of)
        span = Span(
            trace_id=bytes.fromhex(trace_id),
            span_id=span_id_from(span_id, list(distinct)),
            parent_span_id=bytes.fromhex(span_id),
            name=CONTENT_SPAN,
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=time_of(own[0]),
            end_time_unix_nano=time_of(own[-1]),
        )
        for event in own:
            if attributes := _attributes(event):
                pairs = [text_attribute(key, text) for key, text in attributes.items()]
                span.events.add(name=event.name, time_unix_nano=time_of(event), attributes=pairs)
        yield own[0], span


def _attributes(event: LogEvent) -> dict[str, str]:
    """Return the attributes of the span event that says the same as the log event."""
    if event.name in names.DETAIL_EVENTS:
        return event.attributes
    is_reply = event.name == names.CHOICE_EVENT
    message = names.logged_reply(event.body) if is_reply else names.logged_message(event.name, event.body)
    if message is None:
        return {}
    return {names.EVENT_CONTENT: as_text(message if isinstance(message, dict) else {"content": message})}
