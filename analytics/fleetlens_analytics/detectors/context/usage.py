"""How a thread used its window: the size of each prompt, and what filled it. Findings and pages show both."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fleetlens_analytics.detectors.context.forecast import windows_of
from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_analytics.runs.threads import Thread, is_compaction, is_measured, threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import NO_CONTENT, ErrorClass, Step
from fleetlens_core.settings import Settings

_MAX_SOURCES = 6


@dataclass(frozen=True)
class Point:
    """One model call."""

    span_id: str
    ended_at: int
    tokens: int | None
    """None if the call failed or did not report its usage."""
    limit: int | None
    compacted: bool
    """True for the first call after a compaction."""
    error: ErrorClass


@dataclass(frozen=True)
class Series:
    """The model calls of one thread."""

    agent: str
    model: str
    points: list[Point]


def thread_series(view: RunView, settings: Settings, learned: Learned) -> list[Series]:
    found = []
    for thread in threads(view):
        windows = windows_of(thread, settings, learned)
        compacted = {call.span_id for call in thread.compactions}
        points = [
            Point(
                span_id=call.span_id,
                ended_at=call.ended_at,
                tokens=call.input_tokens if is_measured(call) else None,
                limit=window.input_limit(call) if (window := windows[model_of(call)]) else None,
                compacted=call.span_id in compacted,
                error=call.error,
            )
            for call in thread.calls
        ]
        found.append(Series(thread.agent, model_of(thread.calls[0]), points))
    return found


def filled_by(thread: Thread, call: Step, unsent_tokens: int, until: int) -> list[dict[str, Any]]:
    """Estimate the tokens from each source, such as the system prompt or a tool, largest first.

    The estimate covers the prompt of `call`, and `unsent_tokens` from the tools that followed it and ended by
    `until`.
    """
    size = call.input_tokens or 0
    shown = call.content.filled if call.content and not call.dropped_attributes else {}
    # If there are fewer characters than tokens, the messages were truncated or the prompt is mostly not text.
    tokens = _split_by_weight(size, shown) if sum(shown.values()) >= size else _from_growth(thread, call)
    if unsent_tokens:
        tools = [tool for tool in thread.tools.get(call.span_id, ()) if tool.ended_at <= until]
        tokens.update(_split_by_weight(unsent_tokens, _result_sizes(tools)))
    total = tokens.total()
    return [
        {"source": source, "tokens": count, "share": round(count / total, 3)}
        for source, count in tokens.most_common(_MAX_SOURCES)
        if count > 0
    ]


def _from_growth(thread: Thread, until: Step) -> Counter[str]:
    """Estimate from the token counts, by attributing each increase to the reply and to what followed it."""
    calls = [call for call in thread.measured if call.started_at <= until.started_at]
    tokens = Counter({"first_prompt": calls[0].input_tokens or 0})
    for before, call in pairwise(calls):
        if is_compaction(before, call):
            tokens = Counter({"compacted_history": call.input_tokens or 0})
            continue
        rise = max(0, (call.input_tokens or 0) - (before.input_tokens or 0))
        reply = min(rise, before.output_tokens or 0)
        tokens["assistant"] += reply
        tokens.update(_split_by_weight(rise - reply, _added(thread, before, call)))
    return tokens


def _added(thread: Thread, before: Step, call: Step) -> dict[str, int]:
    """Return weights for what was added between two calls: by tool spans, messages or the tools requested."""
    if tools := thread.tools.get(before.span_id):
        return _result_sizes(tools)
    earlier, later = before.content or NO_CONTENT, call.content or NO_CONTENT
    added = Counter(later.filled) - Counter(earlier.filled)
    del added["assistant"]
    return added or Counter(f"tool:{each.tool}" for each in earlier.requests) or {"unknown": 1}


def _result_sizes(tools: list[Step]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tool in tools:
        result = tool.content.result if tool.content else None
        sizes[f"tool:{tool.tool}"] += max(1, result.chars if result else 0)
    return sizes or {"unknown": 1}


def _split_by_weight(tokens: int, weights: dict[str, int]) -> Counter[str]:
    total = sum(weights.values())
    return Counter({source: tokens * weight // total for source, weight in weights.items()})
