"""Tool executions, each counted once, from their spans or else from the messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleetlens_analytics.runs.lineage import Lineage
from fleetlens_analytics.runs.merging import failed, merged
from fleetlens_core.model.step import Content, ErrorClass, Step, StepKind, ToolRequest, ToolReturn


class _Exchange(NamedTuple):
    """A tool call as the messages show it."""

    call: Step
    request: ToolRequest
    returned: ToolReturn | None


def distinct_tools(
    steps: Mapping[str, Step], calls: Sequence[Step], lineage: Mapping[str, Lineage]
) -> list[Step]:
    """In order of start. A tool that paused for approval is counted when it is resumed."""
    spans = [step for step in steps.values() if step.kind is StepKind.TOOL]
    tools = [
        tool for tool in _without_duplicates(spans, lineage) if tool.error is not ErrorClass.CONTROL_FLOW
    ]
    exchanges = list(_exchanges(calls, lineage))
    if not exchanges:
        return tools
    by_id = {exchange.request.call_id: exchange for exchange in exchanges if exchange.request.call_id}
    if len(by_id) == sum(bool(exchange.request.call_id) for exchange in exchanges):  # mocks reuse ids
        tools = [_completed(tool, by_id.get(tool.tool_call_id)) for tool in tools]
    # Where some tools have spans, a request may just be waiting for its own, or go by another name there.
    traced = {span.tool for span in spans} | {span.tool_call_id for span in spans if span.tool_call_id}
    asked = {exchange.request.tool for exchange in exchanges}
    named_alike = all(span.tool in asked or span.tool_call_id for span in spans)
    tools += [
        _recovered(exchange)
        for exchange in exchanges
        if not spans
        or (
            named_alike
            and exchange.returned
            and traced.isdisjoint((exchange.request.tool, exchange.request.call_id))
        )
    ]
    return sorted(tools, key=lambda tool: tool.started_at)


def _without_duplicates(spans: list[Step], lineage: Mapping[str, Lineage]) -> list[Step]:
    """A tool's span directly inside one of the same name, or overlapping one with its id, is a copy."""
    kept: dict[str, Step] = {}
    kept_as: dict[str, str] = {}
    by_call: dict[str, str] = {}
    for span in sorted(spans, key=lambda span: (span.started_at, lineage[span.span_id].depth)):
        twin = kept.get(kept_as.get(lineage[span.span_id].enclosing, ""))
        if twin is None and (twin := kept.get(by_call.get(span.tool_call_id, ""))):
            twin = twin if span.started_at < twin.ended_at else None
        if twin is not None and twin.tool == span.tool and _ids_agree(twin, span):
            kept[twin.span_id] = merged(twin, span)
            kept_as[span.span_id] = twin.span_id
            continue
        kept[span.span_id] = span
        kept_as[span.span_id] = span.span_id
        if span.tool_call_id:
            by_call[span.tool_call_id] = span.span_id
    return list(kept.values())


def _ids_agree(one: Step, other: Step) -> bool:
    return not one.tool_call_id or not other.tool_call_id or one.tool_call_id == other.tool_call_id


def _exchanges(calls: Sequence[Step], lineage: Mapping[str, Lineage]) -> Iterator[_Exchange]:
    """A result is the next one with the request's id, or without ids the one in its place."""
    found: list[_Exchange] = []
    by_id: dict[str, ToolReturn] = {}
    next_returns: dict[str, tuple[ToolReturn, ...]] = {}
    for call in reversed(calls):
        if call.content is None:
            continue
        scope = lineage[call.span_id].scope
        following = next_returns.get(scope, ())
        requests = () if failed(call) else call.content.requests or _lost_requests(call, following)
        for at, request in reversed(list(enumerate(requests))):
            returned = by_id.pop(request.call_id, None)
            if returned is None and len(following) == len(requests):
                returned = None if request.call_id and following[at].call_id else following[at]
            found.append(_Exchange(call, request, returned))
        next_returns[scope] = call.content.returns
        by_id.update((each.call_id, each) for each in call.content.returns if each.call_id)
    return reversed(found)


def _lost_requests(call: Step, following: Sequence[ToolReturn]) -> tuple[ToolRequest, ...]:
    """Where a reply is missing, the next call's history repeats it, or at least the finish reason tells."""
    if call.content and call.content.output:
        return ()
    repeated = tuple(
        ToolRequest(call_id=each.call_id, tool=each.tool, arguments=each.arguments)
        for each in following
        if each.tool
    )
    return repeated or ((ToolRequest(),) if call.finish_reason == "tool_calls" else ())


def _completed(tool: Step, exchange: _Exchange | None) -> Step:
    own = tool.content or Content()
    if exchange is None or (own.arguments and own.result):
        return tool
    result = own.result or (exchange.returned.result if exchange.returned else None)
    return replace(
        tool, content=Content(arguments=own.arguments or exchange.request.arguments, result=result)
    )


def _recovered(exchange: _Exchange) -> Step:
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
