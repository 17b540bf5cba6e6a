"""Finds prompts that a server cut without an error: the messages keep growing, and the token count does not.

Only calls that repeat every earlier message are compared. An agent that trims, masks or summarises its own
history changes those messages, so it is never taken for a truncated one.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from fleetlens_analytics.detectors.context.windows import SMALLEST_WINDOW, Window, model_of
from fleetlens_analytics.runs.threads import Thread, history
from fleetlens_core.model.step import Step

_PROSE = 4  # characters a token, in English
_DENSEST = 1  # the same in Chinese
_STALLED = 0.25  # a count that grew by a smaller share of the new text has not kept up with it
_MIN_NEW_CHARS = 100
# A server keeps at least half of its window. A count that falls further has left out cached tokens.
_LEAST_KEPT = 0.45
# Windows are mostly powers of two. A server cuts to the window or to half of it, give or take a few tokens.
_CUT_SLACK = 5
# Only their makers serve these models, always with the whole window. Far below it, a count that stalls comes
# from a feature such as context editing.
_CLOSED_MODEL = re.compile(r"claude|gemini|grok|\bgpt-\d|\bo\d\b", re.IGNORECASE)
_NEARLY_FULL = 0.8


@dataclass(frozen=True)
class Truncation:
    first: Step
    """The first call that was cut."""
    proof: Step
    """The call that made it clear."""
    ended: bool
    """True if the thread's latest prompt is shorter than the first one that was cut."""


def chars_of(call: Step) -> int:
    return sum(call.content.filled.values()) if call.content else 0


def has_stalled(new_chars: int, new_tokens: int, chars_a_token: float = _PROSE) -> bool:
    return new_chars >= _MIN_NEW_CHARS and new_tokens < _STALLED * new_chars / chars_a_token


def is_cut_to_size(call: Step) -> bool:
    """Return True if the count is one that servers cut to, and far too small for the text."""
    return _is_round(_count(call)) and chars_of(call) > 2 * _PROSE * _count(call)


def truncation_of(thread: Thread, windows: dict[str, Window | None]) -> Truncation | None:
    for calls in _growing_stretches(thread):
        if found := _first_cut(calls, windows[model_of(calls[0])]):
            return Truncation(*found, ended=0 < chars_of(thread.measured[-1]) < chars_of(found[0]))
    return None


def _growing_stretches(thread: Thread) -> Iterator[list[Step]]:
    """Yield each series of calls in which every call repeats the messages of the one before."""
    calls: list[Step] = []
    earlier: tuple[int, ...] = ()
    for call in thread.measured:
        messages = () if call.dropped_attributes or call.compacted else history(call)
        if calls and messages[: len(earlier)] != earlier:
            yield calls
            calls = []
        if messages:
            calls.append(call)
        earlier = messages
    if calls:
        yield calls


def _first_cut(calls: list[Step], window: Window | None) -> tuple[Step, Step] | None:
    """Return the first call that was cut, and the call that proves it.

    One stall may be dropped reasoning or images, after which the count grows with the text again. So it takes
    two stalls with no such growth between them, or one at a count that servers cut to.
    """
    is_closed = window is not None and _CLOSED_MODEL.search(model_of(calls[0]))
    least_peak = window.tokens * _NEARLY_FULL if window and is_closed else SMALLEST_WINDOW
    peak = calls[0].input_tokens or 0
    if peak >= least_peak and is_cut_to_size(calls[0]):
        return calls[0], calls[0]
    first: Step | None = None
    stopped_rising = False
    rates: deque[float] = deque(maxlen=9)  # characters a token, in the latest text that was counted
    for before, call in pairwise(calls):
        count, chars = _count(call), chars_of(call)
        new_chars, new_tokens = chars - chars_of(before), count - (before.input_tokens or 0)
        peak = max(peak, call.input_tokens or 0)
        if new_tokens > 0 and _DENSEST <= new_chars / new_tokens <= 2 * _PROSE and first is None:
            rates.append(new_chars / new_tokens)
        rate = min(_PROSE, median_low(rates)) if rates else _PROSE
        # With under two characters a token, the count may be mostly images, which come and go unseen.
        if peak < least_peak or count < peak * _LEAST_KEPT or chars < 2 * count:
            continue
        repeats_round = new_tokens == 0 and _is_round(count)
        if not has_stalled(new_chars, new_tokens) or (
            _counts_only_new_text(count, new_chars, calls[0]) and not repeats_round
        ):
            continue
        if is_cut_to_size(call) or (_is_round(count) and new_tokens <= 0):
            return first or call, call
        # An image that is recorded as text adds few tokens for its length, but it always adds some.
        stopped_rising |= new_tokens <= 0
        if first is None or not has_stalled(chars - chars_of(first), count - _count(first), rate):
            first, stopped_rising = call, new_tokens <= 0
        elif stopped_rising and (count == _count(first) or (chars - chars_of(first)) / rate >= peak / 4):
            return first, call
    return None


def _count(call: Step) -> int:
    """Return the most tokens that the call may have had. Some providers leave the cache out of the input."""
    return (call.input_tokens or 0) + (call.cache_read_tokens or 0) + (call.cache_write_tokens or 0)


def _is_round(count: int) -> bool:
    power = 1 << ((count + _CUT_SLACK).bit_length() - 1)
    return power > SMALLEST_WINDOW and count - power <= _CUT_SLACK


def _counts_only_new_text(count: int, new_chars: int, whole: Step) -> bool:
    """Return True if the count fits the new messages alone, as when the rest came from an unreported cache.

    `whole` is a call that was counted in full, which shows the characters a token in this language.
    """
    rates = _PROSE, chars_of(whole) / _count(whole)
    return any(0.6 * new_chars <= count * rate <= 1.4 * new_chars for rate in rates)
