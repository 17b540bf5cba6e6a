"""Finds a run's model calls, and counts each once.

Several spans can record one call: a framework and its client library may both be instrumented, and a
streamed call may have one span for the request and another for the reply. A gateway and its model
server may each record it too. `same_call.py` has the tests for a pair of spans.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from fleetlens_analytics.runs import same_call, tool_loops
from fleetlens_analytics.runs.merging import by_start, failed, merged
from fleetlens_analytics.runs.same_call import has_usage, recorder, service, usage
from fleetlens_analytics.runs.tree import Ancestry, Tree
from fleetlens_core.model.step import Step, StepKind

_MAX_COMPARED = 16  # keeps the work linear for many identical parallel calls
_MAX_PASSED_UP = 1000  # keeps the work linear for deeply nested wrapper spans
_PREPARATION_SHARE = 0.05  # a span under this share of the quickest real call never reached a provider


@dataclass
class Calls:
    calls: list[Step] = field(default_factory=list)
    """In order of start. A merged call keeps the id of its outermost span."""
    groups: list[Step] = field(default_factory=list)
    """The spans that look like a call but cover several: tool loops and wrappers. Their usage is a total."""
    rounds: dict[str, list[str]] = field(default_factory=dict)
    """The ids of the calls of each group. A loop whose rounds have no spans is its own only call."""
    recorders: dict[str, set[Hashable]] = field(default_factory=dict)
    """The instrumentations behind each merged call. One records a call once, so pairing is one to one."""

    def merge(self, call: Step, other: Step) -> Step:
        self.recorders[call.span_id] = self.recorders_of(call) | self.recorders_of(other)
        return merged(call, other)

    def recorders_of(self, call: Step) -> set[Hashable]:
        return self.recorders.get(call.span_id) or {recorder(call)}

    def add_group(self, span: Step, calls: list[Step]) -> None:
        self.groups.append(span)
        self.rounds[span.span_id] = [call.span_id for call in calls]


def distinct_calls(steps: Mapping[str, Step], tree: Tree, ancestry: Mapping[str, Ancestry]) -> Calls:
    found = Calls()
    calls = [step for step in steps.values() if step.kind is StepKind.LLM]
    ids = {call.span_id for call in calls}
    inside: dict[str, list[Step]] = defaultdict(list)  # the tools, agents and calls directly in each call
    for step in steps.values():
        if ancestry[step.span_id].enclosing in ids and step.kind not in (StepKind.CHAIN, StepKind.OTHER):
            inside[ancestry[step.span_id].enclosing].append(step)
    if len(calls) > 1:
        calls = _merge_stream_ends(calls)
        calls = _merge_nested(calls, steps, ancestry, inside, found) if inside else calls
        calls = _without_totals_beside(_merge_side_by_side(calls, steps, ancestry, found), found)
    rounds = {span_id for each in found.rounds.values() for span_id in each}
    found.calls = with_inherited_model(_without_preparation(calls, rounds), steps, tree)
    if inside:
        _mark_whole_loops(found, rounds, inside)
    return found


def with_inherited_model(calls: list[Step], steps: Mapping[str, Step], tree: Tree) -> list[Step]:
    """Give each step that names no model the model and provider of its nearest ancestor that names one."""
    nearest: dict[str, Step | None] = {}

    def inherit(call: Step) -> Step:
        path = [tree.parents.get(call.span_id, "")]
        while (at := path[-1]) in steps and at not in nearest:
            if steps[at].model or steps[at].response_model:
                nearest[at] = steps[at]
                break
            path.append(tree.parents.get(at, ""))
        source = nearest.get(at)
        nearest.update(dict.fromkeys(path, source))
        if source is None:
            return call
        provider = call.provider or source.provider
        return replace(call, model=source.model, response_model=source.response_model, provider=provider)

    return [call if call.model or call.response_model else inherit(call) for call in calls]


def _without_totals_beside(calls: list[Step], found: Calls) -> list[Step]:
    """Move to `found` each span that holds the usage of several calls that are not inside it."""
    uncounted = [call for call in calls if not has_usage(call)]
    if len(uncounted) < 2:
        return calls
    kept = []
    for call in calls:
        if rounds := tool_loops.rounds_beside(call, uncounted):
            found.add_group(call, rounds)
        else:
            kept.append(call)
    return kept


def _mark_whole_loops(found: Calls, rounds: set[str], inside: Mapping[str, list[Step]]) -> None:
    """Move the usage of each span that covers a whole tool loop from the calls to the groups."""
    last_under = {call.parent_span_id: call for call in found.calls}
    ids = {call.span_id for call in found.calls}
    for at, call in enumerate(found.calls):
        if call.span_id in inside and call.span_id not in rounds:
            within = _within(call, inside, ids)
            if tool_loops.is_whole_loop(call, within, is_last=last_under[call.parent_span_id] is call):
                found.add_group(call, [call])
                found.calls[at] = tool_loops.without_usage(call)


def _within(call: Step, inside: Mapping[str, list[Step]], calls: set[str]) -> list[Step]:
    """Return the tools, agents and separate calls inside a call or its inner records, in order of start."""
    found: list[Step] = []
    records = [call]
    for record in records:
        for step in inside.get(record.span_id, ()):
            (records if step.kind is StepKind.LLM and step.span_id not in calls else found).append(step)
    return sorted(found, key=by_start)


def _answered(call: Step) -> bool:
    """Return True if anything in the span shows that the call reached a provider."""
    if call.response_id or has_usage(call) or call.finish_reason or failed(call):
        return True
    return bool(call.content and (call.content.output or call.content.requests))


def _merge_stream_ends(spans: list[Step]) -> list[Step]:
    """Merge a span that ends at a stream's response headers with the zero-length span that has the reply."""
    if all(span.ended_at > span.started_at for span in spans):
        return spans
    calls: list[Step] = []
    opened: dict[Hashable, list[int]] = defaultdict(list)
    for span in spans:
        request = span.content.messages if span.content else ()
        waiting = opened[recorder(span), span.parent_span_id, span.model, request]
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


def _merge_nested(
    spans: list[Step],
    steps: Mapping[str, Step],
    ancestry: Mapping[str, Ancestry],
    inside: Mapping[str, list[Step]],
    found: Calls,
) -> list[Step]:
    """Merge nested spans that record the same call, and move those that only group calls to `found`.

    If a tool or an agent span lies between two call spans, they are always separate calls.
    """
    ids = {span.span_id for span in spans}
    calls: list[Step] = []
    below: dict[str, list[Step]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -ancestry[span.span_id].depth):
        inner = sorted(below.pop(span.span_id, ()), key=by_start)
        enclosing = ancestry[span.span_id].enclosing
        above = below[enclosing] if enclosing in ids else calls
        if len(inner) > 1:
            inner = _merge_side_by_side(inner, steps, ancestry, found)
            within = (step for each in (span, *inner) for step in inside.get(each.span_id, ()))
            if tool_loops.are_rounds(span, inner, runs_tools=any(s.kind is StepKind.TOOL for s in within)):
                found.add_group(span, inner)
                calls += tool_loops.as_rounds(span, inner)
                continue
        if inner and _is_wrapper(span, inner):
            if any(map(has_usage, inner)):
                found.add_group(span, inner)
            (above if len(inner) <= _MAX_PASSED_UP else calls).extend(inner)
            continue
        call, records = span, list[Step]()
        for each in sorted(inner, key=lambda each: (_answered(each), each.started_at), reverse=True):
            is_copy = all(same_call.is_another_record(record, each) for record in records[:_MAX_COMPARED])
            if is_copy and same_call.is_inner_record(call, each):
                call = found.merge(call, each)
                records.append(each)
            else:
                calls.append(each)
        above.append(call)
    return sorted(calls, key=by_start)


def _is_wrapper(outer: Step, inner: list[Step]) -> bool:
    """Return True if the outer span only groups other calls. It may repeat their token totals."""
    counted = [call for call in inner if has_usage(call)]
    totals = sum(c.input_tokens or 0 for c in counted), sum(c.output_tokens or 0 for c in counted)
    # One call in each of several other services is a request that a gateway passed on.
    if len({service(outer), *map(service, inner)}) > len(inner) > 1:
        return len(counted) > 1 and usage(outer) == totals
    if len(counted) < 2:
        return not _answered(outer) and (len(inner) > 1 or failed(inner[0]))
    if any(usage(call) == usage(outer) for call in counted):
        return False
    return usage(outer) == totals or not (outer.response_id or outer.finish_reason)


def _merge_side_by_side(
    calls: list[Step], steps: Mapping[str, Step], ancestry: Mapping[str, Ancestry], found: Calls
) -> list[Step]:
    """Merge the records of one call of which neither is inside the other."""
    ids = [call.response_id for call in calls if call.response_id]
    if len(set(ids)) < len(ids):
        calls = _merge_matching(calls, lambda call: call.response_id or None, same_call.same_response, found)
    if len(set(map(recorder, calls))) < 2:
        return calls
    calls = _merge_matching(calls, _usage_key, lambda a, b, _: same_call.same_by_time(a, b), found)
    if len(set(map(service, calls))) > 1:
        calls = _merge_matching(
            calls,
            lambda call: (key := _usage_key(call)) and (key, call.error, ancestry[call.span_id].enclosing),
            lambda a, b, _: same_call.same_behind_gateway(a, b, steps),
            found,
        )
    if not all(has_usage(call) or failed(call) for call in calls):
        # Matching by reply comes first, so that parallel calls find their own copies.
        for key in (same_call.reply_key, lambda call: True):
            calls = _merge_matching(calls, key, lambda a, b, _: same_call.same_without_usage(a, b), found)
    return calls


def _merge_matching(
    calls: list[Step],
    key: Callable[[Step], Hashable | None],
    same: Callable[[Step, Step, int], bool],
    found: Calls,
) -> list[Step]:
    """Merge the calls that share a key and for which `same(earlier, later, calls with that key)` is True."""
    groups: dict[Hashable | None, list[Step]] = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    distinct = groups.pop(None, [])
    for group in groups.values():
        kept: list[Step] = []
        for call in group:
            for at in range(max(0, len(kept) - _MAX_COMPARED), len(kept)):
                earlier = kept[at]
                is_free = found.recorders_of(earlier).isdisjoint(found.recorders_of(call))
                may_pair = is_free or _is_recorded_twice(earlier, call, len(group))
                if may_pair and same(earlier, call, len(group)):
                    kept[at] = found.merge(earlier, call)
                    if service(earlier) == service(call):  # otherwise the two clocks may differ
                        kept[at].ended_at = max(earlier.ended_at, call.ended_at)
                    break
            else:
                kept.append(call)
        distinct += kept
    return sorted(distinct, key=by_start)


def _is_recorded_twice(earlier: Step, later: Step, sharing: int) -> bool:
    """Return True if one instrumentation seems to have recorded a response twice, as gateways may."""
    is_same_time = (earlier.started_at, earlier.ended_at) == (later.started_at, later.ended_at)
    return (
        bool(later.response_id)
        and later.response_id == earlier.response_id
        and (sharing == 2 or is_same_time)
    )


def _usage_key(call: Step) -> Hashable | None:
    return "failed" if failed(call) else usage(call) if has_usage(call) else None


def _without_preparation(calls: list[Step], rounds: set[str]) -> list[Step]:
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
        or call.span_id in rounds
        or ((call.name in names or call.model not in models) and call.ended_at - call.started_at >= too_short)
    ]
