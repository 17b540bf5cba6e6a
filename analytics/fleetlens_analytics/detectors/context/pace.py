"""How fast a thread grows, and how large its next prompt will be."""

from collections import deque

import msgspec

from fleetlens_analytics.runs.threads import was_cut

# Prose has about four characters a token; code, logs and JSON have about three.
CHARS_PER_TOKEN = 3.5
# Each step weighs this much of the next, so the pace is that of the last ten calls or so.
_MEMORY = 0.9
# A lone step of over a fifth of the limit is one big document and no pace. It counts as a brisk step.
_LEAP = 0.2
_BRISK = 0.05
_RESIDUALS = 5


class Forecast(msgspec.Struct, frozen=True, gc=False):
    limit: int
    next_tokens: int
    """The expected size of the next prompt."""
    unsent_tokens: int
    """The part of that which is tool results the model has yet to see."""
    growth: float
    """Tokens a call."""

    @property
    def calls_left(self) -> int | None:
        """How many more calls fit, the next included. None if the thread is not growing."""
        if self.next_tokens > self.limit:
            return 0
        return 1 + int((self.limit - self.next_tokens) / self.growth) if self.growth >= 1 else None


class Pace:
    """Told of a thread's prompts, replies and tool results in order, it can forecast after any of them."""

    def __init__(self) -> None:
        self._size = 0
        self._reply: int | None = None
        self._result_chars = 0
        self._total = self._weight = 0.0
        self._largest = 0
        self._clips_at: int | None = None
        # Growth that neither replies nor tool spans explain: users' turns, or results that are not traced.
        self._residuals: deque[int] = deque(maxlen=_RESIDUALS)

    def prompt(self, tokens: int, reply: int | None, limit: int) -> None:
        if was_cut(self._size, tokens):
            self._total = self._weight = 0.0
        elif self._size:
            self._observe(tokens - self._size, limit)
        self._size, self._reply, self._result_chars = tokens, reply, 0

    def result(self, chars: int) -> None:
        self._result_chars += chars

    def forecast(self, limit: int) -> Forecast:
        unsent = self._unsent()
        step = (self._reply or 0) + unsent
        if self._residuals:
            step = max(0, step + sorted(self._residuals)[(len(self._residuals) - 1) // 2])
        elif self._weight:
            step = max(step, round(self._total / self._weight))
        growth = (self._total * _MEMORY + self._tamed(step, limit)) / (self._weight * _MEMORY + 1)
        return Forecast(limit, self._size + step, unsent, growth)

    def _observe(self, step: int, limit: int) -> None:
        tamed, unsent = self._tamed(step, limit), self._unsent()
        if unsent > limit * _BRISK and 0 <= step < unsent / 2:
            self._clips_at = max(step, self._largest)  # the harness shortens what its tools return
        elif self._reply is not None and tamed == step:
            self._residuals.append(step - self._reply - unsent)
        if self._clips_at is not None:
            self._clips_at = max(self._clips_at, step)
        self._total = self._total * _MEMORY + tamed
        self._weight = self._weight * _MEMORY + 1
        self._largest = max(self._largest, step)

    def _unsent(self) -> int:
        tokens = round(self._result_chars / CHARS_PER_TOKEN)
        return tokens if self._clips_at is None else min(tokens, self._clips_at)

    def _tamed(self, step: int, limit: int) -> float:
        lone_leap = step > limit * _LEAP and step > 2 * self._largest
        return max(self._largest, limit * _BRISK) if lone_leap else step
