"""Makes a span of each prompt, model call and tool call that a coding agent logs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.log_events.requests import span_id_from, text_attribute, trace_id_from
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.conventions import events as names
from fleetlens_core.conventions.convention import AgentEvent, CodingAgent
from fleetlens_core.conventions.envelopes import is_withheld
from fleetlens_core.conventions.logged import LOGGED_AS, TRACE_SOURCE
from fleetlens_core.conventions.registry import CODING_AGENTS
from fleetlens_core.model.step import LoggedAs, TraceSource

_AGENT_BY_EVENT = {name: agent for agent in CODING_AGENTS.values() for name in agent.events}
_REQUEST_EVENTS = {
    name: key for agent in CODING_AGENTS.values() for name, key in agent.request_events.items()
}


def agent_spans(events: Sequence[LogEvent]) -> Iterator[tuple[LogEvent, Span]]:
    """Yield the spans for the events of one request."""
    seen: Counter[bytes] = Counter()
    for event in events:
        name = known_name(event)
        if name is None or not _counts(event, (agent := _AGENT_BY_EVENT[name]).events[name]):
            continue
        # Parallel tool calls can be logged at the same instant, with the same attributes.
        identity = span_id_from(name, event.time, event.attributes)
        seen[identity] += 1
        yield event, _span(event, name, agent, span_id_from(identity, seen[identity]))


def known_name(event: LogEvent) -> str | None:
    """Return the full name of a coding agent's event. Each agent puts it somewhere else."""
    places = (event.attributes.get(names.EVENT_NAME), event.name, event.body)
    return next((each for each in places if each in _AGENT_BY_EVENT), None)


def has_own_events(event: LogEvent) -> bool:
    """Return True if the sender is a coding agent that logs its work in events of its own."""
    return any(agent.events and agent.sent("", event.scope.name) for agent in CODING_AGENTS.values())


def as_standard_events(events: Sequence[LogEvent]) -> Iterator[LogEvent]:
    """Yield the events, with the content that a coding agent adds to its spans in the standard form.

    The agent's own standard events are left out. They repeat the others, and may name the wrong span.
    """
    for event in events:
        if (key := _REQUEST_EVENTS.get(event.name)) and (request := event.attributes.get(key)):
            yield replace(event, name=names.DETAILS_EVENT, attributes={names.INPUT_MESSAGES: request})
        elif event.name not in names.CONTENT_EVENTS or not has_own_events(event):
            yield event


def _counts(event: LogEvent, declared: AgentEvent) -> bool:
    values = (event.attributes.get(key) for key in declared.needs)
    return not declared.needs or any(each not in ("", "0") and not is_withheld(each) for each in values)


def _span(event: LogEvent, name: str, agent: CodingAgent, span_id: bytes) -> Span:
    logged_as = agent.events[name].logged_as
    trace_id, source = _trace_of(event, agent, is_prompt=logged_as is LoggedAs.PROMPT)
    parent_id = bytes.fromhex(event.span_id) if source is TraceSource.SENT else span_id_from(trace_id)
    if logged_as is LoggedAs.PROMPT and source is not TraceSource.SENT:
        span_id, parent_id = parent_id, b""
    end = event.time or event.received_at
    marks = text_attribute(LOGGED_AS, logged_as), text_attribute(TRACE_SOURCE, source)
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_span_id=parent_id,
        name=name,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=max(0, end - _duration(event)),
        end_time_unix_nano=end,
        attributes=[*marks, *event.sent.attributes],
        dropped_attributes_count=event.sent.dropped_attributes_count,
        status=_status(event),
    )


def _trace_of(event: LogEvent, agent: CodingAgent, *, is_prompt: bool) -> tuple[bytes, TraceSource]:
    """With the source `SESSION`, the id of any event but a prompt applies only if no prompt is found."""
    if event.trace_id and event.span_id:
        return bytes.fromhex(event.trace_id), TraceSource.SENT
    session, prompt = (event.attributes.get(key, "") for key in (agent.session_id, agent.prompt_id))
    if prompt and agent.prompt_id_is_exact:
        return trace_id_from(session, prompt), TraceSource.PROMPT_ID
    # Without a session, only the resource tells one sender from another.
    sender = session or event.resource.SerializeToString(deterministic=True)
    return trace_id_from(sender, prompt, event.time if is_prompt and session else 0), TraceSource.SESSION


def _duration(event: LogEvent) -> int:
    try:
        nanoseconds = float(event.attributes.get(names.EVENT_DURATION_MS, 0)) * SECOND / 1000
    except ValueError:
        return 0
    return int(nanoseconds) if 0 < nanoseconds < DAY else 0


def _status(event: LogEvent) -> Status | None:
    message = next(filter(None, map(event.attributes.get, names.EVENT_ERRORS)), "")
    failed = message or event.attributes.get(names.EVENT_SUCCESS, "").lower() == "false"
    return Status(code=Status.STATUS_CODE_ERROR, message=message) if failed else None
