"""What filled a thread's window."""

from collections import Counter
from itertools import pairwise
from typing import Any

from fleetlens_analytics.runs.threads import Thread, is_compaction
from fleetlens_core.model.step import Step

_MOST_SOURCES = 6


def filled_by(thread: Thread, call: Step, unsent_tokens: int, until: int) -> list[dict[str, Any]]:
    """Estimated tokens by source, largest first, in `call`'s prompt and in the results that followed it."""
    size = call.input_tokens or 0
    shown = call.content.filled if call.content and not call.dropped_attributes else {}
    # Fewer characters than tokens means that the messages were cut, or that most of the prompt is not text.
    tokens = _shared_out(size, shown) if sum(shown.values()) >= size else _from_growth(thread, call)
    if unsent_tokens:
        tools = [tool for tool in thread.tools.get(call.span_id, ()) if tool.ended_at <= until]
        tokens.update(_shared_out(unsent_tokens, _result_sizes(tools)))
    total = tokens.total()
    return [
        {"source": source, "tokens": count, "share": round(count / total, 3)}
        for source, count in tokens.most_common(_MOST_SOURCES)
        if count > 0
    ]


def _from_growth(thread: Thread, until: Step) -> Counter[str]:
    """Without the messages, each rise is put down to the reply and the tools that came before it."""
    calls = [call for call in thread.measured if call.started_at <= until.started_at]
    tokens = Counter({"first_prompt": calls[0].input_tokens or 0})
    for before, call in pairwise(calls):
        if is_compaction(before, call):
            tokens = Counter({"compacted_history": call.input_tokens or 0})
            continue
        rise = max(0, (call.input_tokens or 0) - (before.input_tokens or 0))
        reply = min(rise, before.output_tokens or 0)
        tokens["assistant"] += reply
        tokens.update(_shared_out(rise - reply, _result_sizes(thread.tools.get(before.span_id, []))))
    return tokens


def _result_sizes(tools: list[Step]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tool in tools:
        result = tool.content.result if tool.content else None
        sizes[f"tool:{tool.tool}"] += max(1, result.chars if result else 0)
    return sizes or {"unknown": 1}


def _shared_out(tokens: int, weights: dict[str, int]) -> Counter[str]:
    total = sum(weights.values())
    return Counter({source: tokens * weight // total for source, weight in weights.items()})
