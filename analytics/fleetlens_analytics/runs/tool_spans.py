"""Merges the spans that record one tool call: a framework's, an MCP client's and an MCP server's."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping

from fleetlens_analytics.runs.merging import by_start, failed, merged
from fleetlens_analytics.runs.same_call import SAME_DURATION, SLACK, recorder, service
from fleetlens_analytics.runs.tree import Ancestry
from fleetlens_core.clock import SECOND
from fleetlens_core.conventions import mcp
from fleetlens_core.model.step import NO_CONTENT, Step

_SEPARATORS = re.compile(r"[\W_]+")
_CLOCK_ERROR = SECOND // 20  # between a client and a server that have no span in common to go by
_MAX_COMPARED = 16  # keeps the work linear for many parallel calls


def distinct_tool_spans(spans: list[Step], ancestry: Mapping[str, Ancestry]) -> list[Step]:
    """Merge the spans that record one tool call. The outermost gives it its name, id and times."""
    if len(spans) < 2:
        return spans
    ids = {span.span_id for span in spans}
    tools: list[Step] = []
    below: dict[str, list[Step]] = defaultdict(list)
    # The tree decides what is inside what. A server's clock may put its span before its client's.
    for span in sorted(spans, key=lambda span: -ancestry[span.span_id].depth):
        inner = _merge_side_by_side(below.pop(span.span_id, []))
        records = [each for each in inner if _is_inner_record(span, each)]
        # Several are attempts, or calls of their own. The one that gave the tool its outcome is merged.
        record = max(records, key=lambda each: (failed(each) == failed(span), by_start(each)), default=None)
        tools += [each for each in inner if each is not record]
        enclosing = ancestry[span.span_id].enclosing
        below[enclosing if enclosing in ids else ""].append(merged(span, record) if record else span)
    return sorted(tools + _merge_side_by_side(below[""]), key=by_start)


def _is_inner_record(outer: Step, inner: Step) -> bool:
    if not _ids_agree(outer, inner):
        return False
    is_other_layer = _layer(outer) != _layer(inner) or _is_mcp(inner)
    if outer.tool == inner.tool:
        return is_other_layer or not _contents_differ(outer, inner)
    # `cached_search` may well call `search`, so a prefix counts only between two layers.
    return is_other_layer and same_name(outer.tool, inner.tool) and not _contents_differ(outer, inner)


def _merge_side_by_side(tools: list[Step]) -> list[Step]:
    """Merge the records of one call of which neither is inside the other, one from each layer."""
    ids = [tool.tool_call_id for tool in tools if tool.tool_call_id]
    if len(set(ids)) == len(ids) and len(set(map(_layer, tools))) < 2:
        return tools
    kept: list[Step] = []
    layers: list[set[Hashable]] = []
    by_call: dict[str, int] = {}
    for tool in sorted(tools, key=lambda tool: (tool.started_at, -tool.ended_at, tool.span_id)):
        at = by_call.get(tool.tool_call_id)
        if at is None or tool.started_at >= kept[at].ended_at or not same_name(kept[at].tool, tool.tool):
            recent = range(max(0, len(kept) - _MAX_COMPARED), len(kept))
            at = next((n for n in recent if _layer(tool) not in layers[n] and _coincide(kept[n], tool)), None)
        if at is None:
            at = len(kept)
            kept.append(tool)
            layers.append(set())
        else:
            outer, inner = sorted((kept[at], tool), key=_longest_first)
            kept[at] = merged(outer, inner)
        layers[at].add(_layer(tool))
        if tool.tool_call_id:
            by_call[tool.tool_call_id] = at
    return kept


def _layer(tool: Step) -> Hashable:
    return recorder(tool), service(tool), _is_mcp(tool)


def _coincide(one: Step, other: Step) -> bool:
    """Return True if two layers' spans have one tool and its arguments, and one runs during the other."""
    if not same_name(one.tool, other.tool) or not _ids_agree(one, other) or _arguments_differ(one, other):
        return False
    outer, inner = sorted((one, other), key=_longest_first)
    is_remote = service(one) != service(other)
    if not (_is_mcp(one) or _is_mcp(other)):
        fills = inner.ended_at - inner.started_at >= SAME_DURATION * (outer.ended_at - outer.started_at)
        if is_remote or one.tool != other.tool or not fills:
            return False
    if is_remote and one.parent_remote and other.parent_remote:
        return False  # two servers that offer the same tool
    slack = _CLOCK_ERROR if is_remote else SLACK
    is_during = outer.started_at - slack <= inner.started_at and inner.ended_at <= outer.ended_at + slack
    return is_during and failed(one) == failed(other) and (is_remote or inner.started_at < outer.ended_at)


def _longest_first(tool: Step) -> int:
    return tool.started_at - tool.ended_at


def _is_mcp(tool: Step) -> bool:
    """MCP's spans are named after the protocol's method, whichever convention gave them their kind."""
    return tool.dialect == mcp.CONVENTION.name or mcp.TOOL_CALL in tool.name


def same_name(one: str, other: str) -> bool:
    """Frameworks add an MCP server's name before or after a tool's, and replace characters in both."""
    if one == other:
        return True
    short, long = sorted((_SEPARATORS.sub("_", name.lower()) for name in (one, other)), key=len)
    return bool(short) and (short == long or long.endswith(f"_{short}") or long.startswith(f"{short}_mcp_"))


def _contents_differ(one: Step, other: Step) -> bool:
    """Two layers may write the same arguments in different ways. An equal result then shows one call."""
    first, second = one.content or NO_CONTENT, other.content or NO_CONTENT
    if first.result and second.result and first.result.fingerprint == second.result.fingerprint:
        return recorder(one) == recorder(other) and _arguments_differ(one, other)
    return _arguments_differ(one, other)


def _arguments_differ(one: Step, other: Step) -> bool:
    given = ((tool.content or NO_CONTENT).arguments for tool in (one, other))
    return len({arguments.fingerprint for arguments in given if arguments}) > 1


def _ids_agree(one: Step, other: Step) -> bool:
    return not one.tool_call_id or not other.tool_call_id or one.tool_call_id == other.tool_call_id
