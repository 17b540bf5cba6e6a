"""Follows a thread span by span, and decides when to warn.

Each warning is based only on the spans that had ended by then.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from fleetlens_analytics.baselines.overflow_history import OverflowHistory, compaction_still_expected
from fleetlens_analytics.detectors.context.chance import (
    CALIBRATED_FROM_SHARE,
    Forecast,
    GrowthEstimator,
    odds_with,
)
from fleetlens_analytics.detectors.context.truncation import Truncation, truncation_of
from fleetlens_analytics.detectors.context.windows import Window, model_of, window_for
from fleetlens_analytics.runs.threads import Thread, is_compaction, is_measured, was_cut
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import ErrorClass, Step
from fleetlens_core.settings import Settings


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
    truncation: Truncation | None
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
    forecasts: dict[str, Forecast] = field(default_factory=dict)
    """The forecast after each span, by span id. A failed or unmeasured call leaves it as it was."""


def follow_thread(
    thread: Thread, earlier_prompts: list[int], history: OverflowHistory, settings: Settings, learned: Learned
) -> ThreadState:
    """Return the thread's state. `earlier_prompts` are its prompt sizes in the session's earlier traces."""
    windows = windows_of(thread, settings, learned)
    state = ThreadState(thread, windows, truncation_of(thread, windows))
    follower = _ThreadFollower(state, earlier_prompts, history, settings)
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
        self._is_conversation = bool(earlier_prompts)
        self._answered = False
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
                state.forecasts[call.span_id] = state.forecast
            self._refused |= call.error is ErrorClass.CONTEXT_LENGTH
            return
        size = call.input_tokens or 0
        before = (state.last.input_tokens or 0) if state.last else self._last_earlier_prompt
        shrank = is_compaction(state.last, call) or (state.last is None and was_cut(before, size))
        if shrank and not (state.truncation and call is state.truncation.first):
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
        # In a conversation, the user may reply to it.
        self._is_conversation |= self._answered
        self._answered = self._reports_tool_calls and call.finish_reason == "stop"
        answered = self._answered and not self._is_conversation
        self._reports_tool_calls |= call.finish_reason == "tool_calls"
        self._update_forecast(call, call, window, limit, answered=answered)
        for tool in state.thread.tools.get(call.span_id, ()):
            if tool.content and tool.content.result and Mark.ENCODED not in tool.content.result.marks:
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
        forecast = self._estimator.forecast(limit, answered=answered)
        share = (call.input_tokens or 0) / limit
        if self._history.precedents and limit * CALIBRATED_FROM_SHARE <= forecast.next_tokens <= limit:
            forecast = replace(forecast, discount=self._history.discount(share))
        state.forecast = state.forecasts[step.span_id] = forecast
        state.at_risk = False
        if answered or not self._reaches_warning_level(forecast):
            return
        self._reached_warning_level = state.was_at_risk = True
        if forecast.odds < odds_with(self._settings.warn_calls):
            return  # the agent's history makes an overflow less likely than it is at the warning level
        state.at_risk = True
        if compaction_still_expected(share, self._compacts_at):
            state.informational_warning = state.informational_warning or RiskWarning(
                step, call, forecast, window
            )
        else:
            state.warning = state.warning or RiskWarning(step, call, forecast, window)
