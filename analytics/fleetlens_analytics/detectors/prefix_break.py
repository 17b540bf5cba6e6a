"""The `prefix_break` detector: a prompt does not extend the previous one, so the cached prefix is billed
again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import isclose

import msgspec

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.screens import (
    AGENT_STEP,
    LLM_STEP,
    MAX_NAMES,
    TOOL_STEP,
    Screen,
    ScreenContext,
    ToolUse,
)
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.prices import cost
from fleetlens_analytics.runs.threads import Thread, is_compaction, is_measured, threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import MINUTE
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings

# OpenAI and Anthropic do not cache shorter prefixes, and keep a prefix at least this long after its last use.
_MIN_CACHED_TOKENS = 1024
_CACHE_LIFETIME = 5 * MINUTE
# Caches work in blocks and lag by one turn, so only losing more than half of a cache counts as a collapse.
_HALF = 0.5
# A timestamp or a counter changes the length of a system prompt by less than this share.
_EDITED_SHARE = 0.02
_MAX_LISTED_CALLS = 10


@dataclass(frozen=True)
class _Break:
    call: Step
    before: Step
    first_differing: int | None
    """The index of the first changed message, where 0 is the system prompt. None if it is not known."""
    cache_collapsed: bool
    wasted_tokens: int


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    measured = [call for call in view.calls if is_measured(call)]
    if len(measured) < 2:
        return Assessment()
    if not any(_cached(call) or _messages(call) for call in measured):
        reported = any(call.cache_read_tokens is not None for call in measured)
        return Assessment(gaps=[] if reported else [Gap.NO_PROMPT_PREFIX.value])
    by_model: dict[str, list[_Break]] = {}
    for thread in threads(view):
        for found in _breaks(thread):
            by_model.setdefault(found.call.model, []).append(found)
    return Assessment(findings=[_finding(view.run.trace_id, each, settings) for each in by_model.values()])


def _breaks(thread: Thread) -> Iterator[_Break]:
    most_cached: Step | None = None
    for before, call in pairwise(thread.measured):
        if most_cached is None or _cached(before) > _cached(most_cached):
            most_cached = before
        if _cache_cannot_apply(before, call):
            most_cached = None
            continue
        size, read = before.input_tokens or 0, call.cache_read_tokens or 0
        # If only the system prompt was ever cached, do not expect the conversation to be cached.
        expected = (
            size if _cached(most_cached) >= (most_cached.input_tokens or 0) * _HALF else _cached(most_cached)
        )
        reported = call.cache_read_tokens is not None or not call.dropped_attributes
        collapsed = (
            reported and _cached(most_cached) >= _MIN_CACHED_TOKENS and read < _cached(most_cached) * _HALF
        )
        earlier, later = _messages(before), _messages(call)
        index = next((i for i, (a, b) in enumerate(zip(earlier, later, strict=False)) if a != b), None)
        if earlier and later and index is None and _same_tools(before, call):
            continue  # the prompt is intact, so the provider caused any cache miss
        if collapsed:
            yield _Break(call, before, index, True, expected - read)
        elif index is not None and read < size * _HALF and _diverges_early(before, call, index):
            # Only the messages' hashes are stored, so assume that all messages have the same size.
            wasted = size * (len(earlier) - index) // len(earlier) - read
            if wasted >= _MIN_CACHED_TOKENS:
                yield _Break(call, before, index, False, wasted)


def _cache_cannot_apply(before: Step, call: Step) -> bool:
    """Return True if the cache from `before` could not be expected to serve `call`."""
    earlier, later = _messages(before), _messages(call)
    return (
        (call.input_tokens or 0) <= (before.input_tokens or 0)
        or is_compaction(before, call)
        or (len(earlier) > 2 and 0 < len(later) <= len(earlier))  # a sliding window
        or (call.model, call.response_model) != (before.model, before.response_model)
        or call.started_at - before.started_at > _CACHE_LIFETIME
    )


def _diverges_early(before: Step, call: Step, index: int) -> bool:
    """Return True if both prompts are the same growing conversation, and its first half was edited."""
    earlier, later = _messages(before), _messages(call)
    # A system prompt of a very different size may belong to another role that shares the history.
    same_role = isclose(_chars(before, "system"), _chars(call, "system"), rel_tol=_EDITED_SHARE)
    rest_kept = any(a == b for a, b in zip(earlier[index + 1 :], later[index + 1 :], strict=False))
    return same_role and rest_kept and len(later) > len(earlier) and index <= len(earlier) * _HALF


def _same_tools(before: Step, call: Step) -> bool:
    """Return True if the tool definitions, which come first in the cached prefix, have the same size."""
    return _chars(before, "tool_definitions") == _chars(call, "tool_definitions")


def _chars(call: Step, source: str) -> int:
    return call.content.filled.get(source, 0) if call.content else 0


def _cached(call: Step) -> int:
    return (call.cache_read_tokens or 0) + (call.cache_write_tokens or 0)


def _messages(call: Step) -> tuple[int, ...]:
    return call.content.messages if call.content else ()


def _wasted_usd(found: _Break, settings: Settings) -> float | None:
    """Return the call's cost, minus what it would have cost if the wasted tokens had come from the cache."""
    call = msgspec.structs.replace(found.call, stated_cost=None)  # it would be the same without the break
    intact = msgspec.structs.replace(
        call,
        cache_read_tokens=(call.cache_read_tokens or 0) + found.wasted_tokens,
        cache_write_tokens=max(0, (call.cache_write_tokens or 0) - found.wasted_tokens),
    )
    paid, without_break = cost(call, settings), cost(intact, settings)
    return None if paid is None or without_break is None else max(0.0, paid - without_break)


def _finding(trace_id: str, breaks: list[_Break], settings: Settings) -> Finding:
    breaks.sort(key=lambda each: each.call.ended_at)
    first, model = breaks[0], breaks[0].call.model
    tokens = sum(each.wasted_tokens for each in breaks)
    costs = [usd for each in breaks if (usd := _wasted_usd(each, settings)) is not None]
    usd = round(sum(costs), 6) if costs else None
    confirmed = any(each.cache_collapsed and each.first_differing is not None for each in breaks)
    where = "" if first.first_differing is None else f", first at message {first.first_differing}"
    basis = "cache reads" if first.cache_collapsed else "the messages"
    return Finding(
        id=finding_id(Kind.PREFIX_BREAK, trace_id, model),
        kind=Kind.PREFIX_BREAK,
        summary=f"The prompt to {model} did not extend the previous prompt on {len(breaks)}"
        f" call{'s' if len(breaks) > 1 else ''}{where}: about {tokens:,} tokens"
        f"{f' (${usd:,.4f})' if usd else ''} could have come from the cache."
        f"{'' if confirmed else f' This is a heuristic, from {basis} alone.'}",
        detected_at=first.call.ended_at,
        evidence={
            "model": model,
            "heuristic": not confirmed,
            "breaks": len(breaks),
            "first_differing_message": first.first_differing,
            "wasted_tokens": tokens,
            "wasted_usd": usd,
            "calls": [
                {
                    "span_id": each.call.span_id,
                    "previous_span_id": each.before.span_id,
                    "input_tokens": each.call.input_tokens,
                    "cache_read_tokens": each.call.cache_read_tokens,
                    "first_differing_message": each.first_differing,
                    "wasted_tokens": each.wasted_tokens,
                }
                for each in breaks[:_MAX_LISTED_CALLS]
            ],
        },
        confidence=Confidence.HIGH if confirmed else Confidence.LOW,
        # Caching is best effort, so a single unexplained miss sends no alert.
        informational=len(breaks) == 1 and not confirmed,
        onset=first.call.started_at,
        subject=model,
        wasted_usd=usd,
        span_id=first.call.span_id,
    )


class PrefixScreen(Screen):
    """Fires when cache reads fall by more than half, or when a prompt does not extend the previous one."""

    calls: int = 0
    most_cached_tokens: int = 0
    prompts: dict[int | None, tuple[int, int]] | None = None
    """For each system prompt: the number of messages in its latest prompt, and their hash."""

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        fired = False
        if step.kind is LLM_STEP:
            self.calls += 1
            read = step.cache_read_tokens or 0
            fired = 2 * read < self.most_cached_tokens
            if (cached := read + (step.cache_write_tokens or 0)) > self.most_cached_tokens:
                self.most_cached_tokens = cached
        content = step.content
        if content and content.messages and step.kind not in (TOOL_STEP, AGENT_STEP):
            fired |= self._breaks_prefix(content.system, content.messages)
        return fired

    def _breaks_prefix(self, system: int | None, messages: tuple[int, ...]) -> bool:
        prompts = self.prompts = self.prompts or {}
        length, prefix = prompts.get(system, (0, 0))
        prompts[system] = len(messages), hash(messages)
        if len(prompts) > MAX_NAMES:
            del prompts[next(iter(prompts))]
        # A new system prompt after the first call may be an edit of an earlier one.
        return hash(messages[:length]) != prefix if length else self.calls > 1


DETECTOR = Detector(
    kind=Kind.PREFIX_BREAK,
    title="Prompts are breaking their cached prefix",
    subject_format=" on {}",
    usual_severity=Severity.INFO,
    only_costs_money=True,
    raises_cost=True,
    rate=RateMetric("prefix_break_rate"),
    blinded_by=(
        Gap.NO_MODEL_CALLS,
        Gap.NO_TOKEN_COUNTS,
        Gap.NO_PROMPT_PREFIX,
        Gap.DROPPED_ATTRIBUTES,
        Gap.ONE_TRACE_PER_CALL,
    ),
    screen=PrefixScreen,
    assess=assess,
)
