"""Decides whether two spans record the same model call. `calls.py` chooses which spans to compare."""

from collections.abc import Mapping
from operator import attrgetter

from fleetlens_analytics.runs.merging import failed
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.step import NO_CONTENT, Step, StepKind

SLACK = SECOND // 100  # how much the timestamps of two instrumentations in one process may differ
_MAX_STREAM_DELAY = 2 * SECOND  # from creating a lazy stream to sending its request, including client set-up
_MAX_CLOCK_ERROR = 2 * MINUTE  # between two services. A larger error is corrected before assembly.
_MAX_HOPS = 16  # spans between a gateway's request and the model server's
_CLOSE_COUNTS = 0.8  # a gateway may count a stream's tokens itself, with another tokeniser
SAME_DURATION = 0.8  # of a framework's span, the share that its client's span fills

recorder = attrgetter("instrumentation", "dialect")
"""Identifies the instrumentation that recorded a span."""


def service(step: Step) -> str:
    return step.resource_labels.get("service", "")


def usage(call: Step) -> tuple[int | None, int | None]:
    return call.input_tokens, call.output_tokens


def has_usage(call: Step) -> bool:
    return bool(call.input_tokens or call.output_tokens)


def is_inner_record(outer: Step, inner: Step) -> bool:
    """Return True if the inner span records the same call as the outer span.

    A gateway or a model server has its own clock, its own ids and its own name for the model.
    """
    is_remote = service(outer) != service(inner)
    if failed(outer) != failed(inner) or (inner.started_at > outer.ended_at + SLACK and not is_remote):
        return False
    if outer.response_id and outer.response_id == inner.response_id:
        return True
    if recorder(outer) == recorder(inner) and not is_remote and _replies_differ(outer, inner):
        return False
    if not (has_usage(outer) and has_usage(inner)):
        return is_remote or _same_model(outer, inner)
    counts = [(a, b) for a, b in zip(usage(outer), usage(inner), strict=True) if None not in (a, b)]
    least_share = _CLOSE_COUNTS if is_remote else 1
    if all(min(a or 0, b or 0) >= least_share * max(a or 0, b or 0) for a, b in counts):
        return True
    # Two instrumentations may disagree about whether the cache is part of the input.
    return outer.output_tokens == inner.output_tokens and recorder(outer) != recorder(inner)


def is_another_record(record: Step, other: Step) -> bool:
    """Of two spans that each match the call around them, return True if the second is no separate attempt."""
    if service(record) != service(other):
        return True
    if not _overlap(record, other):
        return False
    if recorder(record) != recorder(other):
        return True
    is_same_time = abs(record.started_at - other.started_at) + abs(record.ended_at - other.ended_at) <= SLACK
    is_same_id = bool(record.response_id) and record.response_id == other.response_id
    return is_same_id or (is_same_time and has_usage(other) and not _replies_differ(record, other))


def same_response(earlier: Step, later: Step, sharing: int) -> bool:
    """Return True if two of the `sharing` spans with one response id are one call. Mocks reuse ids."""
    outputs = earlier.output_tokens, later.output_tokens
    if failed(earlier) != failed(later) or (None not in outputs and outputs[0] != outputs[1]):
        return False
    if recorder(earlier) != recorder(later):
        return sharing == 2 or _overlap(earlier, later) or service(earlier) != service(later)
    inputs = earlier.input_tokens, later.input_tokens
    return (None in inputs or inputs[0] == inputs[1]) and later.started_at <= earlier.ended_at


def same_by_time(earlier: Step, later: Step) -> bool:
    """Return True if two instrumentations' spans with equal usage are one call, judging by their times."""
    if recorder(earlier) == recorder(later) or not _same_model(earlier, later) or _ids_differ(earlier, later):
        return False
    if later.started_at >= earlier.ended_at:
        return _is_lazy_stream(earlier, later)
    return later.ended_at <= earlier.ended_at + SLACK or later.started_at <= earlier.started_at + SLACK


def same_behind_gateway(earlier: Step, later: Step, steps: Mapping[str, Step]) -> bool:
    """Return True if two spans with equal usage are a gateway's and a model server's record of one call.

    The gateway passes on the context of the request that it serves, so the two spans share that parent.
    """
    if service(earlier) == service(later) or recorder(earlier) == recorder(later):
        return False
    if not (_hangs_beside(earlier, later, steps) or _hangs_beside(later, earlier, steps)):
        return False
    if _overlap(earlier, later):
        return True
    # With clocks that far apart, it must be plain that the parent is a request that the gateway received.
    parents = (steps.get(call.parent_span_id) for call in (earlier, later))
    is_served = any(each and each.kind is StepKind.OTHER and _was_called(each, steps) for each in parents)
    is_near = later.started_at - earlier.ended_at <= _MAX_CLOCK_ERROR
    return is_near and not failed(later) and (is_served or not (earlier.model and later.model))


def same_without_usage(earlier: Step, later: Step) -> bool:
    """Return True if two instrumentations' spans, of which one or both lack usage, are one call."""
    if recorder(earlier) == recorder(later) or (has_usage(earlier) and has_usage(later)):
        return False
    if failed(earlier) or failed(later) or not _same_model(earlier, later) or _tasks_differ(earlier, later):
        return False
    replies = reply_key(earlier), reply_key(later)
    if None not in replies:
        return replies[0] == replies[1] and _overlap(earlier, later)
    shared = min(earlier.ended_at, later.ended_at) - later.started_at
    whole = max(earlier.ended_at, later.ended_at) - earlier.started_at
    is_nested = later.ended_at <= earlier.ended_at + SLACK or later.started_at <= earlier.started_at + SLACK
    return is_nested and shared >= SAME_DURATION * whole and not _ids_differ(earlier, later)


def reply_key(call: Step) -> int | tuple[str, ...] | None:
    """Return what two instrumentations would agree on about a reply, or None if it was not recorded."""
    content = call.content or NO_CONTENT
    if content.requests:
        return tuple(request.tool for request in content.requests)
    return content.output.fingerprint if content.output else None


def _hangs_beside(one: Step, other: Step, steps: Mapping[str, Step]) -> bool:
    """Return True if the parent of `one` is an ancestor of `other`."""
    at: Step | None = other
    for _ in range(_MAX_HOPS):
        if at is None or at.parent_span_id == one.parent_span_id:
            return at is not None
        at = steps.get(at.parent_span_id)
    return False


def _was_called(step: Step, steps: Mapping[str, Step]) -> bool:
    """Return True if the span's parent is in another process."""
    parent = steps.get(step.parent_span_id)
    return step.parent_remote or (parent is not None and service(parent) != service(step))


def _overlap(one: Step, other: Step) -> bool:
    latest_start = max(one.started_at, other.started_at)
    return latest_start < min(one.ended_at, other.ended_at) or one.started_at == other.started_at


def _same_model(one: Step, other: Step) -> bool:
    """Compare loosely, because only some instrumentations include the provider's prefix and the date."""
    return one.model in other.model or other.model in one.model


def _ids_differ(one: Step, other: Step) -> bool:
    return bool(one.response_id and other.response_id) and one.response_id != other.response_id


def _tasks_differ(one: Step, other: Step) -> bool:
    return (
        len({call.content.task.fingerprint for call in (one, other) if call.content and call.content.task})
        > 1
    )


def _replies_differ(one: Step, other: Step) -> bool:
    """Compare two spans of the same instrumentation. Different ones may invent ids or truncate the text."""
    if one.response_id and other.response_id:
        return one.response_id != other.response_id
    texts = [call.content.output.fingerprint for call in (one, other) if call.content and call.content.output]
    return len(set(texts)) > 1 and not (has_usage(one) and usage(one) == usage(other))


def _is_lazy_stream(framework: Step, client: Step) -> bool:
    """Return True if the framework's span only created the stream, and the client's span then ran it."""
    return (
        framework.parent_span_id == client.parent_span_id
        and client.started_at - framework.ended_at <= _MAX_STREAM_DELAY
        and framework.error is client.error
        and not _tasks_differ(framework, client)
    )
