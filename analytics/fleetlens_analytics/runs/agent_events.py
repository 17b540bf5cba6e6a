"""Counts a coding agent's work once, although its log events and its spans may both record it.

This file merges the two within one trace. `second_records.py` finds those that are in separate traces.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec.structs import replace

from fleetlens_analytics.runs.merging import failed, merged
from fleetlens_core.conventions.registry import CODING_AGENTS
from fleetlens_core.model.step import LoggedAs, Step, StepKind

# An event and a span are paired by the first of these that they share. None matches nothing. Both are in
# order of time, so the last keys pair the first event that is left with the first span.
_KEYS: dict[StepKind, tuple[Callable[[Step], Hashable | None], ...]] = {
    StepKind.LLM: (lambda call: call.input_tokens or None, failed),
    StepKind.TOOL: (lambda tool: tool.tool_call_id or None, lambda tool: tool.tool, lambda tool: True),
}
_PLACE_IN_TRACE = ("span_id", "parent_span_id", "parent_remote", "name", "started_at", "ended_at")


def with_events_merged(spans: dict[str, Step]) -> dict[str, Step]:
    """Merge each event into the span that records the same call. The event stays, as a step of no kind."""
    if not any(step.dialect in CODING_AGENTS for step in spans.values()):
        return spans
    spans = dict(spans)
    for event_id, span_id in merges_into(spans).items():
        event, span = spans[event_id], spans[span_id]
        if event.logged_as is LoggedAs.REPLY:
            spans[span_id] = replace(merged(span, event), logged_as=span.logged_as)
        else:  # only the event has all the tokens, and knows that a tool failed
            place = {name: getattr(span, name) for name in _PLACE_IN_TRACE}
            spans[span_id] = replace(merged(event, span), **place, logged_as=LoggedAs.NOTHING)
        spans[event_id] = without_kind(event)
    # A reply without its call is not counted as one. A prompt that is only a command, like /exit, is no run.
    did_work = any(step.kind in _KEYS and step.logged_as is not LoggedAs.REPLY for step in spans.values())
    return {
        span_id: without_kind(step) if step.logged_as is LoggedAs.REPLY or not did_work else step
        for span_id, step in spans.items()
    }


def without_kind(step: Step) -> Step:
    """Return a step that keeps its place in the trace and its dimensions, but counts as nothing."""
    return replace(step, kind=StepKind.OTHER, content=None)


def merges_into(spans: Mapping[str, Step]) -> dict[str, str]:
    """Return, by an event's span id, the id of the span that records the same call."""
    steps = sorted((s for s in spans.values() if s.dialect in CODING_AGENTS), key=lambda step: step.ended_at)
    pairs: dict[str, str] = {}
    for kind, keys in _KEYS.items():
        events = [s for s in steps if s.kind is kind and s.logged_as in (LoggedAs.CALL, LoggedAs.TOOL)]
        sent = [s for s in steps if s.kind is kind and not s.logged_as]
        for key in keys:
            taken = set(pairs.values())
            left = [span for span in sent if span.span_id not in taken]
            pairs |= _pair([event for event in events if event.span_id not in pairs], left, key)
    calls = [
        s for s in steps if s.kind is StepKind.LLM and s.logged_as is not LoggedAs.REPLY and not failed(s)
    ]
    for reply in (step for step in steps if step.logged_as is LoggedAs.REPLY):
        at = bisect_left(calls, reply.ended_at, key=lambda call: call.ended_at)
        if near := calls[max(0, at - 1) : at + 1]:
            call = min(near, key=lambda call: abs(call.ended_at - reply.ended_at))
            pairs[reply.span_id] = pairs.get(call.span_id, call.span_id)
    return pairs


def _pair(
    events: Sequence[Step], spans: Sequence[Step], key: Callable[[Step], Hashable | None]
) -> dict[str, str]:
    waiting: dict[Hashable | None, deque[Step]] = defaultdict(deque)
    for span in spans:
        waiting[key(span)].append(span)
    waiting.pop(None, None)
    pairs = {}
    for event in events:
        if (same := waiting.get(key(event))) and not _differ(event, same[0]):
            pairs[event.span_id] = same.popleft().span_id
    return pairs


def _differ(event: Step, span: Step) -> bool:
    facts = (event.input_tokens, span.input_tokens), (event.tool_call_id, span.tool_call_id)
    return any(logged and sent and logged != sent for logged, sent in facts)


def has_unknown_end(spans: Mapping[str, Step]) -> bool:
    """Return True if the root span is a logged prompt. It comes first, and nothing marks the run's end."""
    return any(step.logged_as is LoggedAs.PROMPT and not step.parent_span_id for step in spans.values())
