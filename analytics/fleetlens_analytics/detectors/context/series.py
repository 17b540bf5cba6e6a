"""Every thread's prompts against its window, for a page to draw."""

from dataclasses import dataclass

from fleetlens_analytics.detectors.context.course import windows_of
from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_analytics.runs.threads import is_measured, threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.step import ErrorClass
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings


@dataclass(frozen=True)
class Point:
    span_id: str
    ended_at: int
    tokens: int | None
    """None for a call that failed or gave no usage."""
    limit: int | None
    compacted: bool
    """It is the first call after a compaction."""
    error: ErrorClass


@dataclass(frozen=True)
class Series:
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
