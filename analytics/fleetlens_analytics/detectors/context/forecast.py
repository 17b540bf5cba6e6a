"""Forecasts when a thread will fill its model's context window.

`follow_thread` goes through a thread span by span, so each warning is based only on the spans that had ended
by then. `GrowthEstimator` predicts the size of the next prompt.
"""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from fleetlens_analytics.baselines.overflow_history import OverflowHistory, compaction_still_expected
from fleetlens_analytics.detectors.context.windows import Window, model_of, window_for
from fleetlens_analytics.runs.threads import Thread, is_compaction, is_measured, was_cut
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import ErrorClass, Step
from fleetlens_core.settings import Settings

# Prose has about four characters a token; code, logs and JSON have about three.
CHARS_PER_TOKEN = 3.5
# Each call has 0.9 times the weight of the next, so the average covers about the last ten calls.
_DECAY = 0.9
# A single increase of more than `_OUTLIER_SHARE` of the limit is probably one large document, which says
# little about later growth. It counts as `_LARGE_INCREASE_SHARE`, or as the largest earlier increase if that
# is more.
_OUTLIER_SHARE = 0.2
_LARGE_INCREASE_SHARE = 0.05
_MAX_RESIDUALS = 5


class Forecast(msgspec.Struct, frozen=True, gc=False):
    limit: int
    next_tokens: int
    """The expected size of the next prompt."""
    unsent_tokens: int
    """The part of `next_tokens` that is tool results which the model has not seen yet."""
    growth: float
    """The average increase in tokens per call."""

    @property
    def calls_left(self) -> int | None:
        """The number of calls that still fit, including the next. None if the thread is not growing."""
        if self.next_tokens > self.limit:
            return 0
        return 1 + int((self.limit - self.next_tokens) / self.growth) if self.growth >= 1 else None


class GrowthEstimator:
    """Takes a thread's prompts and tool results in order, and can make a forecast after each."""

    def __init__(self) -> None:
        self._size = 0
        self._reply: int | None = None
        self._result_chars = 0
        self._weighted_growth = self._weight = 0.0
        self._largest_growth = 0
        # The most tokens that tool results can add, once the agent has been seen to truncate them.
        self._truncates_at: int | None = None
        # Growth that replies and tool spans do not explain, such as user messages or untraced tool results.
        self._residuals: deque[int] = deque(maxlen=_MAX_RESIDUALS)

    def add_prompt(self, tokens: int, reply: int | None, limit: int) -> None:
        if was_cut(self._size, tokens):
            self._weighted_growth = self._weight = 0.0
        elif self._size:
            self._add_growth(tokens - self._size, limit)
        self._size, self._reply, self._result_chars = tokens, reply, 0

    def add_result(self, chars: int) -> None:
        self._result_chars += chars

    def forecast(self, limit: int) -> Forecast:
        """The next prompt is the last prompt, plus its reply, the new tool results and the median residual.

        For example, 50,000 + 300 + 2,000 + 100 = 52,400 tokens. While there are no residuals, the increase is
        taken to be at least the average so far.
        """
        unsent = self._unsent()
        increase = (self._reply or 0) + unsent
        if self._residuals:
            increase = max(0, increase + sorted(self._residuals)[(len(self._residuals) - 1) // 2])
        elif self._weight:
            increase = max(increase, round(self._weighted_growth / self._weight))
        counted = self._without_outlier(increase, limit)
        growth = (self._weighted_growth * _DECAY + counted) / (self._weight * _DECAY + 1)
        return Forecast(limit, self._size + increase, unsent, growth)

    def _add_growth(self, increase: int, limit: int) -> None:
        counted, unsent = self._without_outlier(increase, limit), self._unsent()
        if unsent > limit * _LARGE_INCREASE_SHARE and 0 <= increase < unsent / 2:
            # The prompt grew by less than half of a large tool result, so the agent truncates such results.
            self._truncates_at = max(increase, self._largest_growth)
        elif self._reply is not None and counted == increase:
            self._residuals.append(increase - self._reply - unsent)
        if self._truncates_at is not None:
            self._truncates_at = max(self._truncates_at, increase)
        self._weighted_growth = self._weighted_growth * _DECAY + counted
        self._weight = self._weight * _DECAY + 1
        self._largest_growth = max(self._largest_growth, increase)

    def _unsent(self) -> int:
        tokens = round(self._result_chars / CHARS_PER_TOKEN)
        return tokens if self._truncates_at is None else min(tokens, self._truncates_at)

    def _without_outlier(self, increase: int, limit: int) -> float:
        is_outlier = increase > limit * _OUTLIER_SHARE and increase > 2 * self._largest_growth
        return max(self._largest_growth, limit * _LARGE_INCREASE_SHARE) if is_outlier else increase


@dataclass(frozen=True)
class RiskWarning:
    step: Step
    """The model call or tool call after which the forecast reached the warning level."""
    call: Step
    forecast: Forecast
    window: Window


@dataclass
class ThreadState:
    """What is known about a thread's use of its window after its latest span."""

    thread: Thread
    windows: dict[str, Window | None]
    """The window of each model that the thread calls."""
    last: Step | None = None
    """The latest successful call whose prompt size is known."""
    forecast: Forecast | None = None
    """The current forecast. None if the window is unknown."""
    at_risk: bool = False
    was_at_risk: bool = False
    """True if the forecast ever reached the warning level, even if no warning was given."""
    peak_share: float | None = None
    compactions: int = 0
    compacted_from: float | None = None
    """The highest share of the limit at which the thread was compacted while it was at risk."""
    warning: RiskWarning | None = None
    """The first warning that no compaction has resolved or is expected to resolve."""
    informational_warning: RiskWarning | None = None
    """The first warning that a compaction has resolved or is expected to resolve."""
    failed_call_forecasts: dict[str, Forecast] = field(default_factory=dict)
    """The forecast just before each failed or unmeasured call, by the call's span id."""


def follow_thread(
    thread: Thread, earlier_prompts: list[int], history: OverflowHistory, settings: Settings, learned: Learned
) -> ThreadState:
    """Return the thread's state. `earlier_prompts` are its prompt sizes in the session's earlier traces."""
    follower = _ThreadFollower(
        ThreadState(thread, windows_of(thread, settings, learned)), earlier_prompts, history, settings
    )
    for call in thread.calls:
        follower.add_call(call)
    return follower.state


def windows_of(thread: Thread, settings: Settings, learned: Learned) -> dict[str, Window | None]:
    """Return the window of each model in the thread, given the largest prompt that the model accepted."""
    largest: dict[str, tuple[Step, int]] = {}
    for call in thread.calls:
        model, accepted = model_of(call), (call.input_tokens or 0) if is_measured(call) else 0
        if model not in largest or accepted > largest[model][1]:
            largest[model] = call, accepted
    return {
        model: window_for(call, accepted, settings, learned) for model, (call, accepted) in largest.items()
    }


class _ThreadFollower:
    def __init__(
        self, state: ThreadState, earlier_prompts: list[int], history: OverflowHistory, settings: Settings
    ) -> None:
        self.state = state
        self._settings = settings.context
        self._history = history
        self._compacts_at = history.compacts_at()
        self._estimator = GrowthEstimator()
        self._last_earlier_prompt = earlier_prompts[-1] if earlier_prompts else 0
        self._in_session = bool(earlier_prompts)
        self._reports_tool_calls = False
        self._refused = False
        self._reached_warning_level = False
        first = state.thread.calls[0]
        if earlier_prompts and (window := state.windows[model_of(first)]):
            limit = window.input_limit(first)
            for size in earlier_prompts:
                self._estimator.add_prompt(size, None, limit)
            state.forecast = self._estimator.forecast(limit)
            self._reached_warning_level = self._reaches_warning_level(state.forecast)

    def add_call(self, call: Step) -> None:
        state = self.state
        if not is_measured(call):
            if state.forecast:
                state.failed_call_forecasts[call.span_id] = state.forecast
            self._refused |= call.error is ErrorClass.CONTEXT_LENGTH
            return
        size = call.input_tokens or 0
        before = (state.last.input_tokens or 0) if state.last else self._last_earlier_prompt
        if is_compaction(state.last, call) or (state.last is None and was_cut(before, size)):
            self._add_compaction(before)
        state.last, self._refused = call, False
        window = state.windows[model_of(call)]
        if window is None:
            state.forecast, state.at_risk = None, False
            return
        limit = window.input_limit(call)
        state.peak_share = max(state.peak_share or 0.0, size / limit)
        self._estimator.add_prompt(size, call.output_tokens, limit)
        # If this thread's calls report when they request a tool, a call that just stops is the final answer.
        answered = self._reports_tool_calls and call.finish_reason == "stop" and not self._in_session
        self._reports_tool_calls |= call.finish_reason == "tool_calls"
        self._update_forecast(call, call, window, limit, answered=answered)
        for tool in state.thread.tools.get(call.span_id, ()):
            if tool.content and tool.content.result:
                self._estimator.add_result(tool.content.result.chars)
                self._update_forecast(tool, call, window, limit, answered=False)

    def _add_compaction(self, before: int) -> None:
        state = self.state
        state.compactions += 1
        if self._reached_warning_level and state.forecast and not self._refused:
            share = before / state.forecast.limit
            state.compacted_from = max(state.compacted_from or 0.0, share)
            self._compacts_at = max(self._compacts_at or 0.0, share)
            state.informational_warning, state.warning = state.informational_warning or state.warning, None
        self._reached_warning_level = False

    def _reaches_warning_level(self, forecast: Forecast) -> bool:
        if forecast.next_tokens < forecast.limit * self._settings.warn_share:
            return False
        left = forecast.calls_left
        return left is not None and left <= self._settings.warn_calls

    def _update_forecast(self, step: Step, call: Step, window: Window, limit: int, *, answered: bool) -> None:
        state = self.state
        forecast = state.forecast = self._estimator.forecast(limit)
        state.at_risk = False
        if answered or not self._reaches_warning_level(forecast):
            return
        self._reached_warning_level = state.was_at_risk = True
        share = (call.input_tokens or 0) / limit
        if forecast.calls_left and self._history.finishes_from(share):
            return
        state.at_risk = True
        if compaction_still_expected(share, self._compacts_at):
            state.informational_warning = state.informational_warning or RiskWarning(
                step, call, forecast, window
            )
        else:
            state.warning = state.warning or RiskWarning(step, call, forecast, window)
