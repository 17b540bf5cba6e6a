"""A thread followed span by span, so that each warning rests only on what had ended by then."""

from dataclasses import dataclass, field

from fleetlens_analytics.baselines.overflow_history import Habit, compaction_is_due
from fleetlens_analytics.detectors.context.pace import Forecast, Pace
from fleetlens_analytics.detectors.context.windows import Window, model_of, window_for
from fleetlens_analytics.runs.threads import Thread, is_compaction, is_measured, was_cut
from fleetlens_core.model.step import ErrorClass, Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings


@dataclass(frozen=True)
class Alarm:
    step: Step
    """The call or the tool at whose end the forecast crossed the line."""
    call: Step
    forecast: Forecast
    window: Window


@dataclass
class Course:
    thread: Thread
    windows: dict[str, Window | None]
    """By model."""
    last: Step | None = None
    """The latest measured call."""
    forecast: Forecast | None = None
    """As things stand. None if the window is unknown."""
    at_risk: bool = False
    pressed: bool = False
    """Whether the forecast ever crossed the line, whatever the agent's habits made of that."""
    peak_share: float | None = None
    compactions: int = 0
    compacted_from: float | None = None
    """The highest share from which it was compacted while at risk."""
    alarm: Alarm | None = None
    """The first that nothing excuses."""
    excused: Alarm | None = None
    """The first that a compaction answered, or is expected to."""
    refusals: dict[str, Forecast] = field(default_factory=dict)
    """What was expected of each failed call, by its span id."""


def follow(thread: Thread, carried: list[int], habit: Habit, settings: Settings, learned: Learned) -> Course:
    """`carried` is the thread's prompt sizes in earlier traces."""
    walk = _Walk(Course(thread, windows_of(thread, settings, learned)), carried, habit, settings)
    for call in thread.calls:
        walk.take(call)
    return walk.course


def windows_of(thread: Thread, settings: Settings, learned: Learned) -> dict[str, Window | None]:
    largest: dict[str, tuple[Step, int]] = {}
    for call in thread.calls:
        model, served = model_of(call), (call.input_tokens or 0) if is_measured(call) else 0
        if model not in largest or served > largest[model][1]:
            largest[model] = call, served
    return {model: window_for(call, served, settings, learned) for model, (call, served) in largest.items()}


class _Walk:
    def __init__(self, course: Course, carried: list[int], habit: Habit, settings: Settings) -> None:
        self.course = course
        self._settings = settings.context
        self._habit = habit
        self._compacts_at = habit.compacts_at()
        self._pace = Pace()
        self._carried = carried
        self._in_session = bool(carried)
        self._signals_tools = False
        self._refused = False
        self._crossed = False
        first = course.thread.calls[0]
        if carried and (window := course.windows[model_of(first)]):
            limit = window.input_limit(first)
            for size in carried:
                self._pace.prompt(size, None, limit)
            course.forecast = self._pace.forecast(limit)
            self._crossed = self._crosses(course.forecast)

    def take(self, call: Step) -> None:
        course = self.course
        if not is_measured(call):
            if course.forecast:
                course.refusals[call.span_id] = course.forecast
            self._refused |= call.error is ErrorClass.CONTEXT_LENGTH
            return
        size = call.input_tokens or 0
        before = (course.last.input_tokens or 0) if course.last else self._carried[-1] if self._carried else 0
        if is_compaction(course.last, call) or (course.last is None and was_cut(before, size)):
            self._compacted(before)
        course.last, self._refused = call, False
        window = course.windows[model_of(call)]
        if window is None:
            course.forecast, course.at_risk = None, False
            return
        limit = window.input_limit(call)
        course.peak_share = max(course.peak_share or 0.0, size / limit)
        self._pace.prompt(size, call.output_tokens, limit)
        # Where calls say when they want a tool, one that does not has given the answer.
        answered = self._signals_tools and call.finish_reason == "stop" and not self._in_session
        self._signals_tools |= call.finish_reason == "tool_calls"
        self._judge(call, call, window, limit, answered=answered)
        for tool in course.thread.tools.get(call.span_id, ()):
            if tool.content and tool.content.result:
                self._pace.result(tool.content.result.chars)
                self._judge(tool, call, window, limit, answered=False)

    def _compacted(self, before: int) -> None:
        course = self.course
        course.compactions += 1
        if self._crossed and course.forecast and not self._refused:
            share = before / course.forecast.limit
            course.compacted_from = max(course.compacted_from or 0.0, share)
            self._compacts_at = max(self._compacts_at or 0.0, share)
            course.excused, course.alarm = course.excused or course.alarm, None
        self._crossed = False

    def _crosses(self, forecast: Forecast) -> bool:
        if forecast.next_tokens < forecast.limit * self._settings.warn_share:
            return False
        left = forecast.calls_left
        return left is not None and left <= self._settings.warn_calls

    def _judge(self, step: Step, call: Step, window: Window, limit: int, *, answered: bool) -> None:
        course = self.course
        forecast = course.forecast = self._pace.forecast(limit)
        course.at_risk = False
        if answered or not self._crosses(forecast):
            return
        self._crossed = course.pressed = True
        share = (call.input_tokens or 0) / limit
        if forecast.calls_left and self._habit.finishes_from(share):
            return
        course.at_risk = True
        if compaction_is_due(share, self._compacts_at):
            course.excused = course.excused or Alarm(step, call, forecast, window)
        else:
            course.alarm = course.alarm or Alarm(step, call, forecast, window)
