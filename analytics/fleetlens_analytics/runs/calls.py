"""Model calls, each counted once however many spans record it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter

from msgspec.structs import replace

from fleetlens_analytics.runs.lineage import Lineage
from fleetlens_analytics.runs.merging import by_start, failed, merged
from fleetlens_core.clock import SECOND
from fleetlens_core.model.step import Step, StepKind

_SLACK = SECOND // 100  # how far two instrumentations in one process may disagree about a moment
_HANDOVER = 2 * SECOND  # from the making of a lazy stream to its request, with a client to set up
_MOST_COMPARED = 16  # keeps a run of identical parallel calls linear
_MOST_PASSED_UP = 1000  # and wrappers within wrappers
_PREPARATION_SHARE = 0.05  # of the quickest real call: too short to have reached a provider

_recorder = attrgetter("instrumentation", "dialect")


def distinct_calls(steps: Mapping[str, Step], lineage: Mapping[str, Lineage]) -> list[Step]:
    """In order of start. A merged call keeps the id of its outermost span."""
    spans = [step for step in steps.values() if step.kind is StepKind.LLM]
    if len(spans) < 2:
        return spans
    calls = _without_nesting(_with_closing_records(spans), lineage)
    ids = [call.response_id for call in calls if call.response_id]
    if len(set(ids)) < len(ids):
        calls = _joined(calls, lambda call: call.response_id or None, _same_response)
    if len(set(map(_recorder, calls))) > 1:
        calls = _joined(calls, _signature, _same_moment)
    return _without_preparation(calls)


def _usage(call: Step) -> tuple[int | None, int | None]:
    return call.input_tokens, call.output_tokens


def _counted(call: Step) -> bool:
    return bool(call.input_tokens or call.output_tokens)


def _answered(call: Step) -> bool:
    """Whether anything shows that a provider was reached."""
    if call.response_id or _counted(call) or call.finish_reason or failed(call):
        return True
    return bool(call.content and (call.content.output or call.content.requests))


def _same_model(one: Step, other: Step) -> bool:
    """Instrumentations differ in whether they give the provider's prefix and the date."""
    return one.model in other.model or other.model in one.model


def _with_closing_records(spans: list[Step]) -> list[Step]:
    """A stream's span may end with the response headers, and a record of no duration hold the reply."""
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


def _without_nesting(spans: list[Step], lineage: Mapping[str, Lineage]) -> list[Step]:
    """A call with a tool or an agent between it and the call above is always one of its own."""
    ids = {span.span_id for span in spans}
    if not any(lineage[span_id].enclosing in ids for span_id in ids):
        return spans
    calls: list[Step] = []
    inside: dict[str, list[Step]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -lineage[span.span_id].depth):
        inner = sorted(inside.pop(span.span_id, ()), key=by_start)
        enclosing = lineage[span.span_id].enclosing
        above = inside[enclosing] if enclosing in ids else calls
        if inner and _is_wrapper(span, inner):
            (above if len(inner) <= _MOST_PASSED_UP else calls).extend(inner)
            continue
        latest = sorted(inner, key=lambda call: (_answered(call), call.started_at), reverse=True)
        record = next((call for call in latest if _is_inner_record(span, call)), None)
        above.append(merged(span, record) if record else span)
        calls += [call for call in inner if call is not record]
    return sorted(calls, key=by_start)


def _is_wrapper(outer: Step, inner: list[Step]) -> bool:
    """Whether the span only stands around other calls, perhaps repeating their totals."""
    counted = [call for call in inner if _counted(call)]
    if len(counted) < 2:
        return not _answered(outer) and (len(inner) > 1 or failed(inner[0]))
    totals = sum(c.input_tokens or 0 for c in counted), sum(c.output_tokens or 0 for c in counted)
    if any(_usage(call) == _usage(outer) for call in counted):
        return False
    return _usage(outer) == totals or not (outer.response_id or outer.finish_reason)


def _is_inner_record(outer: Step, inner: Step) -> bool:
    if failed(outer) != failed(inner) or inner.started_at > outer.ended_at + _SLACK:
        return False
    if outer.response_id and outer.response_id == inner.response_id:
        return True
    if _recorder(outer) == _recorder(inner) and _replies_differ(outer, inner):
        return False
    if not (_counted(outer) and _counted(inner)):
        return _same_model(outer, inner)
    if all(a is None or b is None or a == b for a, b in zip(_usage(outer), _usage(inner), strict=True)):
        return True
    # Two instrumentations may disagree about whether the cache is part of the input.
    return outer.output_tokens == inner.output_tokens and _recorder(outer) != _recorder(inner)


def _replies_differ(one: Step, other: Step) -> bool:
    """Only one instrumentation's word counts for this: another may make up ids, or cut the text."""
    if one.response_id and other.response_id:
        return one.response_id != other.response_id
    texts = [call.content.output.fingerprint for call in (one, other) if call.content and call.content.output]
    return len(set(texts)) > 1 and not (_counted(one) and _usage(one) == _usage(other))


def _joined(
    calls: list[Step], key: Callable[[Step], Hashable | None], same: Callable[[Step, Step, int], bool]
) -> list[Step]:
    """Merges calls that share a key and pass `same`, which is also told how many share it."""
    groups: dict[Hashable | None, list[Step]] = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    distinct = groups.pop(None, [])
    for group in groups.values():
        kept: list[Step] = []
        recorders: list[set[tuple[str, str]]] = []
        for call in group:
            for at in range(max(0, len(kept) - _MOST_COMPARED), len(kept)):
                # An instrumentation records a call once, so parallel look-alikes pair off one to one.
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
    """Mocks and caches give one id to many calls, so the id alone is not enough."""
    outputs = earlier.output_tokens, later.output_tokens
    if failed(earlier) != failed(later) or (None not in outputs and outputs[0] != outputs[1]):
        return False
    if _recorder(earlier) != _recorder(later):
        return sharing == 2 or later.started_at < earlier.ended_at or later.started_at == earlier.started_at
    inputs = earlier.input_tokens, later.input_tokens
    return (None in inputs or inputs[0] == inputs[1]) and later.started_at <= earlier.ended_at


def _signature(call: Step) -> Hashable | None:
    return "failed" if failed(call) else _usage(call) if _counted(call) else None


def _same_moment(earlier: Step, later: Step, _: int) -> bool:
    """Equal usage from two instrumentations, one within the time of the other or handing over to it."""
    if _recorder(earlier) == _recorder(later) or not _same_model(earlier, later):
        return False
    if earlier.response_id and later.response_id and earlier.response_id != later.response_id:
        return False
    if later.started_at >= earlier.ended_at:
        return _hands_over(earlier, later)
    return later.ended_at <= earlier.ended_at + _SLACK or later.started_at <= earlier.started_at + _SLACK


def _hands_over(framework: Step, client: Step) -> bool:
    """A framework's span may last only until its stream is made, and be given the outcome afterwards."""
    tasks = {
        call.content.task.fingerprint for call in (framework, client) if call.content and call.content.task
    }
    return (
        framework.parent_span_id == client.parent_span_id
        and client.started_at - framework.ended_at <= _HANDOVER
        and framework.error is client.error
        and len(tasks) < 2
    )


def _without_preparation(calls: list[Step]) -> list[Step]:
    """A span with no sign of an answer is still a call if it is named, and lasts, like the real ones."""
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
