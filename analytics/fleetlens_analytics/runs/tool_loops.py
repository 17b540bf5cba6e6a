"""Tells a span that covers a whole tool loop from one that records a single model call.

Such a span looks like a call, but its usage is the sum over several. Taken for one prompt, that sum would
seem to fill the context window.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice, pairwise, takewhile

from msgspec.structs import replace

from fleetlens_analytics.runs.merging import failed, merged
from fleetlens_analytics.runs.same_call import SLACK, has_usage, recorder, usage
from fleetlens_core.clock import SECOND
from fleetlens_core.model.step import NO_CONTENT, Content, Step, StepKind

# A pause is long enough to be a model call if it lasts this long, and this share of the loop's first call.
_SHORTEST_CALL = SECOND // 20
_SHARE_OF_FIRST_CALL = 0.2
_SURELY_A_CALL = SECOND


def are_rounds(outer: Step, inner: Sequence[Step], *, runs_tools: bool) -> bool:
    """Return True if the calls directly inside a span are the rounds of its loop. They are in order."""
    rounds = [call for call in inner if not failed(call)]
    if len(rounds) < 2 or any(has_usage(call) and usage(call) == usage(outer) for call in rounds):
        return False
    in_turn = all(a.name == b.name and a.ended_at <= b.started_at + SLACK for a, b in pairwise(rounds))
    return in_turn and (runs_tools or (has_usage(outer) and not any(map(has_usage, rounds))))


def rounds_beside(total: Step, calls: Sequence[Step]) -> list[Step]:
    """Return the calls with no usage that a span beside them sums up, or none. `calls` are in order of start.

    Such a span is of another name, has usage but no reply, and lasts from the first call to the last.
    """
    if not has_usage(total) or total.response_id or total.finish_reason or total.content:
        return []
    first = bisect_left(calls, total.started_at - SLACK, key=lambda call: call.started_at)
    during = takewhile(lambda call: call.ended_at <= total.ended_at + SLACK, islice(calls, first, None))
    rounds = [call for call in during if call.name != total.name and recorder(call) == recorder(total)]
    return rounds if are_rounds(total, rounds, runs_tools=False) else []


def as_rounds(loop: Step, inner: Sequence[Step]) -> list[Step]:
    """Give the first round the loop's prompt, and the last its reply. A failure that none shows is kept."""
    first, *middle, last = inner
    content, bare = loop.content or NO_CONTENT, Step(trace_id=loop.trace_id, span_id=loop.span_id)
    if loop.content:
        first = merged(first, replace(bare, content=replace(content, output=None, blank=None, requests=())))
    if failed(loop):
        return [first, *middle, last, *([] if failed(last) else [without_usage(loop)])]
    reply = Content(output=content.output, blank=content.blank, symptom_patterns=content.symptom_patterns)
    ending = replace(bare, content=reply if loop.content else None, finish_reason=loop.finish_reason)
    return [first, *middle, merged(last, ending)]


def is_whole_loop(call: Step, inside: Sequence[Step], *, is_last: bool) -> bool:
    """Return True if the span ran tools and then asked the model again, with no span for each round.

    `inside` has the tools, agents and other calls directly inside it, in order of start. `is_last` says that
    no later call could have read the tools' results.

    Some frameworks put the tools that one call asked for under that call's span, which ends when they do.
    A finish reason of `stop` does not tell the two apart, because Gemini gives it when it asks for tools.
    """
    tools = [step for step in inside if step.kind is StepKind.TOOL]
    if not tools or failed(call):
        return False
    reply = call.content or NO_CONTENT
    asked_for_all = len(reply.requests) >= len(tools)
    if asked_for_all and not reply.output:
        return False
    if reply.output and not reply.requests and call.finish_reason != "tool_calls" and is_last:
        return True
    first_call = tools[0].started_at - call.started_at
    long_enough = min(max(_SHORTEST_CALL, _SHARE_OF_FIRST_CALL * first_call), _SURELY_A_CALL)
    pauses, busy_until = 0, tools[0].ended_at
    for step in inside:
        pauses += step.started_at - busy_until >= long_enough
        busy_until = max(busy_until, step.ended_at)
    if call.finish_reason == "tool_calls":
        # It was cut off. One pause is not enough, since tools may start while a reply is still streamed.
        return pauses >= 2 and not asked_for_all
    answers = call.ended_at - busy_until >= long_enough
    if call.finish_reason or reply.output:
        return answers
    return answers and has_usage(call) and (is_last or pauses > 0)


def without_usage(call: Step) -> Step:
    return replace(
        call,
        input_tokens=None,
        output_tokens=None,
        cache_read_tokens=None,
        cache_write_tokens=None,
        hour_cache_write_tokens=None,
        stated_cost=None,
    )
