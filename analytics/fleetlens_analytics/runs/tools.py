"""Finds a run's tool calls, and counts each once. They come from tool spans, or else from the messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.tool_spans import distinct_tool_spans, same_name
from fleetlens_analytics.runs.tree import Ancestry
from fleetlens_core.model.step import Content, ErrorClass, Step, StepKind, ToolRequest, ToolReturn

_MAX_RENAMED = 16  # tools whose spans are matched with requests by name, to keep the work linear


class _Exchange(NamedTuple):
    """A tool call as the messages show it: the model's request, and the result that a later prompt holds."""

    call: Step
    request: ToolRequest
    returned: ToolReturn | None


def distinct_tools(
    steps: Mapping[str, Step], calls: Sequence[Step], ancestry: Mapping[str, Ancestry]
) -> list[Step]:
    """Return the tool calls in order of start. A tool that paused for approval counts when it resumes."""
    spans = [step for step in steps.values() if step.kind is StepKind.TOOL]
    tools = [
        tool for tool in distinct_tool_spans(spans, ancestry) if tool.error is not ErrorClass.CONTROL_FLOW
    ]
    exchanges = list(_exchanges(calls, ancestry))
    if not exchanges:
        return tools
    by_id = {exchange.request.call_id: exchange for exchange in exchanges if exchange.request.call_id}
    if len(by_id) == sum(bool(exchange.request.call_id) for exchange in exchanges):  # mocks reuse ids
        tools = [_with_message_content(tool, by_id.get(tool.tool_call_id)) for tool in tools]
    # If some tools have spans, be careful about adding calls from the messages. A request's span may not
    # have arrived yet, or the span may use another name for the tool.
    traced = {span.tool for span in spans} | {span.tool_call_id for span in spans if span.tool_call_id}
    asked = {exchange.request.tool for exchange in exchanges}
    for name in sorted({span.tool for span in spans} - asked)[:_MAX_RENAMED]:
        traced |= {each for each in asked if same_name(each, name)}
    named_alike = all(span.tool in asked or span.tool_call_id for span in spans)
    tools += [
        _step_from_messages(exchange)
        for exchange in exchanges
        if not spans
        or (
            named_alike
            and exchange.returned
            and exchange.request.tool  # a request with no name may be any of the spans
            and traced.isdisjoint((exchange.request.tool, exchange.request.call_id))
        )
    ]
    return sorted(tools, key=lambda tool: tool.started_at)


def _exchanges(calls: Sequence[Step], ancestry: Mapping[str, Ancestry]) -> Iterator[_Exchange]:
    """Pair each request with the next result that has its id. Without ids, pair them by position."""
    found: list[_Exchange] = []
    by_id: dict[str, ToolReturn] = {}
    next_returns: dict[str, tuple[ToolReturn, ...]] = {}
    for call in reversed(calls):
        if call.content is None:
            continue
        scope = ancestry[call.span_id].scope
        following = next_returns.get(scope, ())
        requests = () if failed(call) else call.content.requests or _inferred_requests(call, following)
        for at, request in reversed(list(enumerate(requests))):
            returned = by_id.pop(request.call_id, None)
            if returned is None and len(following) == len(requests):
                returned = None if request.call_id and following[at].call_id else following[at]
            found.append(_Exchange(call, request, returned))
        next_returns[scope] = call.content.returns
        by_id.update((each.call_id, each) for each in call.content.returns if each.call_id)
    return reversed(found)


def _inferred_requests(call: Step, following: Sequence[ToolReturn]) -> tuple[ToolRequest, ...]:
    """Infer the requests of an unrecorded reply from the next call's history, or from the finish reason."""
    if call.content and call.content.output:
        return ()
    repeated = tuple(
        ToolRequest(call_id=each.call_id, tool=each.tool, arguments=each.arguments)
        for each in following
        if each.tool
    )
    return repeated or ((ToolRequest(),) if call.finish_reason == "tool_calls" else ())


def _with_message_content(tool: Step, exchange: _Exchange | None) -> Step:
    """Fill in the arguments or the result that a tool span lacks from the messages."""
    own = tool.content or Content()
    if exchange is None or (own.arguments and own.result):
        return tool
    result = own.result or (exchange.returned.result if exchange.returned else None)
    return replace(
        tool, content=Content(arguments=own.arguments or exchange.request.arguments, result=result)
    )


def _step_from_messages(exchange: _Exchange) -> Step:
    call, request, returned = exchange
    return Step(
        trace_id=call.trace_id,
        span_id=call.span_id,
        parent_span_id=call.parent_span_id,
        name=request.tool,
        kind=StepKind.TOOL,
        started_at=call.ended_at,
        ended_at=call.ended_at,
        agent=call.agent,
        session_id=call.session_id,
        tool=request.tool,
        tool_call_id=request.call_id,
        content=Content(arguments=request.arguments, result=returned.result if returned else None),
    )
