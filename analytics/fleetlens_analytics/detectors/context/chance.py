"""Forecasts a thread's next prompt, its pace, and the chance that it outgrows its limit."""

import msgspec

from fleetlens_analytics.runs.threads import was_cut

# Prose has about four characters a token; code, logs and JSON have about three.
CHARS_PER_TOKEN = 3.5

# The two fitted constants. `python -m benchmarks.context_forecast` fits them again, and prints them.
EVEN_AT_CALLS = 5.2
"""With room for this many calls, half of all threads overflow and the other half finish first."""
STEEPNESS = 0.47
"""The odds of overflow are `(EVEN_AT_CALLS / room) ** STEEPNESS`."""

CALIBRATED_FROM_SHARE = 0.5
"""An emptier thread gets no chance. Runs read a lot when they start, so their early pace is a poor guide."""
LEAST_ROOM = 0.05
"""In calls. Even a prompt that will not fit is not certain to overflow, because the run may end first."""

# Each call has 0.9 times the weight of the next, so the pace covers about the last ten calls.
_DECAY = 0.9
# A sudden increase of over `_OUTLIER_SHARE` of the limit is probably one large document, which says little
# about later calls. It counts as `_LARGE_SHARE`, or as the largest earlier increase if that is more.
_OUTLIER_SHARE = 0.2
_LARGE_SHARE = 0.05


def odds_with(room: float) -> float:
    """Return the odds that a thread with room for this many calls overflows before its run ends.

    This is a logistic regression on the logarithm of the room. It counts calls and not tokens, so it does not
    depend on the size of the window.
    """
    return float((EVEN_AT_CALLS / max(room, LEAST_ROOM)) ** STEEPNESS)


class Forecast(msgspec.Struct, frozen=True, gc=False):
    limit: int
    next_tokens: int
    """The expected size of the next prompt."""
    unsent_tokens: int
    """The part of `next_tokens` that is tool results which the model has not seen yet."""
    growth: float
    """The pace: the average increase in tokens per call."""
    answered: bool = False
    """True if the last reply seems to be the final answer."""
    discount: float = 1.0
    """What the odds are multiplied by, for an agent whose runs mostly finish in time."""

    @property
    def calls_left(self) -> int | None:
        """The number of calls that still fit, including the next. None if the thread is not growing."""
        if self.next_tokens > self.limit:
            return 0
        return 1 + int(self.room) if self.growth >= 1 else None

    @property
    def room(self) -> float:
        """The space that is left after the next prompt, in calls at the current pace."""
        return (self.limit - self.next_tokens) / max(self.growth, 1)

    @property
    def odds(self) -> float:
        return odds_with(self.room) * self.discount

    @property
    def chance(self) -> float | None:
        """The chance that the thread outgrows its limit, unless it is compacted. None if too early to say."""
        if self.next_tokens < self.limit * CALIBRATED_FROM_SHARE:
            return None
        return round(self.odds / (1 + self.odds), 2)


class GrowthEstimator:
    """Takes a thread's prompts and tool results in order, and can make a forecast after each."""

    def __init__(self) -> None:
        self._size = self._reply = self._largest_increase = 0
        self._results = 0.0
        self._weighted_growth = self._weight = 0.0
        self._offered_by_kept = self._offered_squared = 0.0

    def add_prompt(self, tokens: int, reply: int | None, limit: int) -> None:
        if was_cut(self._size, tokens):
            self._weighted_growth = self._weight = 0.0
        elif self._size:
            increase, offered = tokens - self._size, self._reply + self._results
            self._weighted_growth = self._weighted_growth * _DECAY + self._capped(increase, limit)
            self._weight = self._weight * _DECAY + 1
            self._largest_increase = max(self._largest_increase, increase)
            self._offered_by_kept += offered * min(max(increase, 0), offered)
            self._offered_squared += offered * offered
        self._size, self._reply, self._results = tokens, reply or 0, 0.0

    def add_result(self, chars: int) -> None:
        self._results += chars / CHARS_PER_TOKEN

    def forecast(self, limit: int, *, answered: bool = False) -> Forecast:
        """The next prompt adds the reply and the new tool results, or the usual increase if that is more."""
        kept = self._kept_share(limit)
        usual = self._weighted_growth / self._weight if self._weight else 0.0
        increase = max(usual, kept * (self._reply + self._results))
        growth = (self._weighted_growth * _DECAY + self._capped(increase, limit)) / (
            self._weight * _DECAY + 1
        )
        return Forecast(limit, self._size + round(increase), round(kept * self._results), growth, answered)

    def _kept_share(self, limit: int) -> float:
        """Return how much of its replies and results the agent sends on. It may drop reasoning, or cut logs.

        This is a least-squares slope, so large results count most. Its prior is one result kept whole.
        """
        prior = (limit * _LARGE_SHARE) ** 2
        return (self._offered_by_kept + prior) / (self._offered_squared + prior)

    def _capped(self, increase: float, limit: int) -> float:
        is_outlier = increase > max(limit * _OUTLIER_SHARE, 2 * self._largest_increase)
        return max(self._largest_increase, limit * _LARGE_SHARE) if is_outlier else increase
