"""The live verdict, kept in a run's `details["context"]`."""

from enum import StrEnum

import msgspec

from fleetlens_analytics.baselines.overflow_history import Ending
from fleetlens_analytics.detectors.context.course import Course
from fleetlens_analytics.detectors.context.exhaustion import Exhaustion
from fleetlens_analytics.detectors.context.sessions import TAIL
from fleetlens_analytics.detectors.context.windows import WindowSource, model_of

_MOST_THREADS = 4


class Status(StrEnum):
    """Worst first."""

    EXHAUSTED = "exhausted"
    AT_RISK = "at_risk"
    UNKNOWN = "unknown"
    """The window or the prompt sizes are not known."""
    OK = "ok"


class ThreadVerdict(msgspec.Struct, kw_only=True):
    status: Status
    agent: str
    model: str
    calls: int
    tokens: int | None
    """The latest prompt."""
    peak_tokens: int | None
    limit: int | None
    """Input tokens, after reserved output."""
    window_source: WindowSource | None
    share: float | None
    """Of `limit`, in the latest prompt."""
    next_tokens: int | None
    growth_per_call: int | None
    calls_left: int | None
    """None also when the thread is not growing."""
    compactions: int
    recent_prompts: list[int]
    stated_limit: int | None
    """As given by the provider's error."""


class ContextVerdict(msgspec.Struct, kw_only=True):
    status: Status
    """The worst thread's, as things stand now. Findings remember what came before."""
    calls_left: int | None
    """The fewest of any thread."""
    compactions: int
    compacted_from: float | None
    """The highest share of its limit from which a thread at risk was compacted in time."""
    thread_count: int
    threads: list[ThreadVerdict]
    """The worst and fullest few."""
    ending: Ending | None
    """If a thread was ever forecast to fill up: how that has turned out so far."""


def verdict(courses: list[Course], exhaustions: list[Exhaustion | None]) -> ContextVerdict:
    found = [_of_thread(course, each) for course, each in zip(courses, exhaustions, strict=True)]
    order = list(Status)
    found.sort(key=lambda thread: (order.index(thread.status), -(thread.peak_tokens or 0)))
    return ContextVerdict(
        status=found[0].status,
        calls_left=min((t.calls_left for t in found if t.calls_left is not None), default=None),
        compactions=sum(course.compactions for course in courses),
        compacted_from=round(max(course.compacted_from or 0 for course in courses), 3) or None,
        thread_count=len(found),
        threads=found[:_MOST_THREADS],
        ending=Ending.FILLED if any(exhaustions) else _ending(courses),
    )


def _of_thread(course: Course, exhaustion: Exhaustion | None) -> ThreadVerdict:
    last, forecast = course.last or course.thread.calls[-1], course.forecast
    prompts = [call.input_tokens or 0 for call in course.thread.measured]
    window = course.windows[model_of(last)]
    status = Status.AT_RISK if course.at_risk else Status.OK if forecast else Status.UNKNOWN
    calls_left = forecast.calls_left if forecast else None
    if exhaustion and not exhaustion.recovered:
        status, calls_left = Status.EXHAUSTED, 0
    return ThreadVerdict(
        status=status,
        agent=course.thread.agent,
        model=model_of(last),
        calls=len(prompts),
        tokens=prompts[-1] if prompts else None,
        peak_tokens=max(prompts, default=None),
        limit=window.input_limit(last) if window else None,
        window_source=window.source if window else None,
        share=round(prompts[-1] / forecast.limit, 3) if prompts and forecast else None,
        next_tokens=forecast.next_tokens if forecast else None,
        growth_per_call=round(forecast.growth) if forecast else None,
        calls_left=calls_left,
        compactions=course.compactions,
        recent_prompts=prompts[-TAIL:],
        stated_limit=exhaustion.stated_limit if exhaustion else None,
    )


def _ending(courses: list[Course]) -> Ending | None:
    if any(course.compacted_from for course in courses):
        return Ending.COMPACTED
    pressed = [course for course in courses if course.pressed]
    if any(c.at_risk and c.forecast and (c.forecast.calls_left or 0) <= 1 for c in pressed):
        return Ending.FILLED
    return Ending.FINISHED if pressed else None
