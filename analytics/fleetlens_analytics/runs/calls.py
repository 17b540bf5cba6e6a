"""Finds a run's model calls, and counts each once.

Several spans can record one call: a framework and its client library may both be instrumented, and a
streamed call may have one span for the request and another for the reply.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter

from msgspec.structs import replace

from fleetlens_analytics.runs.merging import by_start, failed, merged
from fleetlens_analytics.runs.tree import Ancestry
from fleetlens_core.clock import SECOND
from fleetlens_core.model.step import Step, StepKind

_SLACK = SECOND // 100  # how much the timestamps of two instrumentations in one process may differ
_MAX_STREAM_DELAY = 2 * SECOND  # from creating a lazy stream to sending its request, including client set-up
_MAX_COMPARED = 16  # keeps the work linear for many identical parallel calls
_MAX_PASSED_UP = 1000  # keeps the work linear for deeply nested wrapper spans
_PREPARATION_SHARE = 0.05  # a span under this share of the quickest real call never reached a provider

# Identifies the instrumentation that recorded a span.
_recorder = attrgetter("instrumentation", "dialect")


def distinct_calls(steps: Mapping[str, Step], ancestry: Mapping[str, Ancestry]) -> list[Step]:
    """Return the model calls in order of start. A merged call keeps the id of its outermost span."""
    spans = [step for step in steps.values() if step.kind is StepKind.LLM]
    if len(spans) < 2:
        return spans
    calls = _merge_nested(_merge_stream_ends(spans), ancestry)
    ids = [call.response_id for call in calls if call.response_id]
    if len(set(ids)) < len(ids):
        calls = _merge_matching(calls, lambda call: call.response_id or None, _same_response)
    if len(set(map(_recorder, calls))) > 1:
        calls = _merge_matching(calls, _usage_key, _same_call_by_time)
    return _without_preparation(calls)


def _usage(call: Step) -> tuple[int | None, int | None]:
    return call.input_tokens, call.output_tokens


def _has_usage(call: Step) -> bool:
    return bool(call.input_tokens or call.output_tokens)


def _answered(call: Step) -> bool:
    """Return True if anything in the span shows that the call reached a provider."""
    if call.response_id or _has_usage(call) or call.finish_reason or failed(call):
        return True
    return bool(call.content and (call.content.output or call.content.requests))


def _same_model(one: Step, other: Step) -> bool:
    """Compare loosely, because only some instrumentations include the provider's prefix and the date."""
    return one.model in other.model or other.model in one.model


def _merge_stream_ends(spans: list[Step]) -> list[Step]:
    """Merge a span that ends at a stream's response headers with the zero-length span that has the reply."""
    if all(span.ended_at > span.started_at for span in spans):
        return spans
    calls: list[Step] = []
    opened: dict[Hashable, list[int]] = defaultdict(list)
    for span in spans:
        request = span.content.messages if span.content else ()
        waiting = opened[_recorder(span), span.parent_span_id, span.model, request]
        if span.ended_at > span.started_at:
            if not _answered(span):
                waiting.append(len(calls))
        elif waiting and (opener := calls[waiting[-1]]).name != span.name:
            calls[waiting.pop()] = replace(
                merged(span, opener), span_id=opener.span_id, name=opener.name, started_at=opener.started_at
            )
            continue
        calls.append(span)
    return calls


def _merge_nested(spans: list[Step], ancestry: Mapping[str, Ancestry]) -> list[Step]:
    """Merge nested spans that record the same call, and drop spans that only wrap other calls.

    If a tool or an agent span lies between two call spans, they are always separate calls.
    """
    ids = {span.span_id for span in spans}
    if not any(ancestry[span_id].enclosing in ids for span_id in ids):
        return spans
    calls: list[Step] = []
    inside: dict[str, list[Step]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -ancestry[span.span_id].depth):
        inner = sorted(inside.pop(span.span_id, ()), key=by_start)
        enclosing = ancestry[span.span_id].enclosing
        above = inside[enclosing] if enclosing in ids else calls
        if inner and _is_wrapper(span, inner):
            (above if len(inner) <= _MAX_PASSED_UP else calls).extend(inner)
            continue
        latest = sorted(inner, key=lambda call: (_answered(call), call.started_at), reverse=True)
        record = next((call for call in latest if _is_inner_record(span, call)), None)
        above.append(merged(span, record) if record else span)
        calls += [call for call in inner if call is not record]
    return sorted(calls, key=by_start)


def _is_wrapper(outer: Step, inner: list[Step]) -> bool:
    """Return True if the outer span only groups other calls. It may repeat their token totals."""
    counted = [call for call in inner if _has_usage(call)]
    if len(counted) < 2:
        return not _answered(outer) and (len(inner) > 1 or failed(inner[0]))
    totals = sum(c.input_tokens or 0 for c in counted), sum(c.output_tokens or 0 for c in counted)
    if any(_usage(call) == _usage(outer) for call in counted):
        return False
    return _usage(outer) == totals or not (outer.response_id or outer.finish_reason)


def _is_inner_record(outer: Step, inner: Step) -> bool:
    """Return True if the inner span records the same call as the outer span."""
    if failed(outer) != failed(inner) or inner.started_at > outer.ended_at + _SLACK:
        return False
    if outer.response_id and outer.response_id == inner.response_id:
        return True
    if _recorder(outer) == _recorder(inner) and _replies_differ(outer, inner):
        return False
    if not (_has_usage(outer) and _has_usage(inner)):
        return _same_model(outer, inner)
    if all(a is None or b is None or a == b for a, b in zip(_usage(outer), _usage(inner), strict=True)):
        return True
    # Two instrumentations may disagree about whether the cache is part of the input.
    return outer.output_tokens == inner.output_tokens and _recorder(outer) != _recorder(inner)


def _replies_differ(one: Step, other: Step) -> bool:
    """Compare two spans of the same instrumentation. Different ones may invent ids or truncate the text."""
    if one.response_id and other.response_id:
        return one.response_id != other.response_id
    texts = [call.content.output.fingerprint for call in (one, other) if call.content and call.content.output]
    return len(set(texts)) > 1 and not (_has_usage(one) and _usage(one) == _usage(other))


def _merge_matching(
    calls: list[Step], key: Callable[[Step], Hashable | None], same: Callable[[Step, Step, int], bool]
) -> list[Step]:
    """Merge the calls that share a key and for which `same(earlier, later, calls with that key)` is True."""
    groups: dict[Hashable | None, list[Step]] = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    distinct = groups.pop(None, [])
    for group in groups.values():
        kept: list[Step] = []
        recorders: list[set[tuple[str, str]]] = []
        for call in group:
            for at in range(max(0, len(kept) - _MAX_COMPARED), len(kept)):
                # An instrumentation records a call once, so identical parallel calls are paired one to one.
                if (len(group) == 2 or _recorder(call) not in recorders[at]) and same(
                    kept[at], call, len(group)
                ):
                    ended_at = max(kept[at].ended_at, call.ended_at)
                    kept[at] = replace(merged(kept[at], call), ended_at=ended_at)
                    recorders[at].add(_recorder(call))
                    break
            else:
                kept.append(call)
                recorders.append({_recorder(call)})
        distinct += kept
    return sorted(distinct, key=by_start)


def _same_response(earlier: Step, later: Step, sharing: int) -> bool:
    """Return True if two spans with one response id are one call. Mocks and caches reuse ids."""
    outputs = earlier.output_tokens, later.output_tokens
    if failed(earlier) != failed(later) or (None not in outputs and outputs[0] != outputs[1]):
        return False
    if _recorder(earlier) != _recorder(later):
        return sharing == 2 or later.started_at < earlier.ended_at or later.started_at == earlier.started_at
    inputs = earlier.input_tokens, later.input_tokens
    return (None in inputs or inputs[0] == inputs[1]) and later.started_at <= earlier.ended_at


def _usage_key(call: Step) -> Hashable | None:
    return "failed" if failed(call) else _usage(call) if _has_usage(call) else None


def _same_call_by_time(earlier: Step, later: Step, _: int) -> bool:
    """Return True if two instrumentations' spans with equal usage are one call, judging by their times."""
    if _recorder(earlier) == _recorder(later) or not _same_model(earlier, later):
        return False
    if earlier.response_id and later.response_id and earlier.response_id != later.response_id:
        return False
    if later.started_at >= earlier.ended_at:
        return _is_lazy_stream(earlier, later)
    return later.ended_at <= earlier.ended_at + _SLACK or later.started_at <= earlier.started_at + _SLACK


def _is_lazy_stream(framework: Step, client: Step) -> bool:
    """Return True if the framework's span only created the stream, and the client's span then ran it."""
    tasks = {
        call.content.task.fingerprint for call in (framework, client) if call.content and call.content.task
    }
    return (
        framework.parent_span_id == client.parent_span_id
        and client.started_at - framework.ended_at <= _MAX_STREAM_DELAY
        and framework.error is client.error
        and len(tasks) < 2
    )


def _without_preparation(calls: list[Step]) -> list[Step]:
    """Drop the spans that only prepare a call.

    A span that shows no answer still counts as a call if its name and duration are like the real calls'.
    """
    real = [call for call in calls if _answered(call)]
    if not real or len(real) == len(calls):
        return calls
    names = {call.name for call in real}
    models = {"", *(call.model for call in real), *(call.response_model for call in real)}
    too_short = _PREPARATION_SHARE * min(call.ended_at - call.started_at for call in real)
    return [
        call
        for call in calls
        if _answered(call)
        or ((call.name in names or call.model not in models) and call.ended_at - call.started_at >= too_short)
    ]
