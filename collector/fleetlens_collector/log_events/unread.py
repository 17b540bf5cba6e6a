"""Leaves a sign of the model calls that an unknown agent logs, so that coverage lists its service."""

import re
from collections.abc import Iterator, Sequence

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.log_events.agent_spans import has_own_events, known_name
from fleetlens_collector.log_events.requests import span_id_from, time_of, trace_id_from
from fleetlens_core.clock import HOUR
from fleetlens_core.conventions.vocabulary import TOKEN_COUNT_PATTERN

_NAME = "fleetlens.unread_log_events"
_TOKEN_COUNT = re.compile(TOKEN_COUNT_PATTERN)


def unread_signs(events: Sequence[LogEvent]) -> Iterator[tuple[LogEvent, Span]]:
    """Yield one empty trace for each service and hour. An event in a trace is left to that trace's spans."""
    seen: set[bytes] = set()
    for event in events:
        is_known = known_name(event) or has_own_events(event)
        if event.trace_id or is_known or not any(map(_TOKEN_COUNT.search, event.attributes)):
            continue
        service = [
            each.value.string_value for each in event.resource.attributes if each.key == "service.name"
        ]
        at = time_of(event)
        if (trace_id := trace_id_from(_NAME, service, at // HOUR)) not in seen:
            seen.add(trace_id)
            span = Span(trace_id=trace_id, span_id=span_id_from(trace_id), name=_NAME)
            span.start_time_unix_nano = span.end_time_unix_nano = at
            yield event, span
