"""The context charts on the Run page.

Each chart shows one thread's prompt sizes against the model's input limit, with a forecast of the next calls.
"""

from dataclasses import dataclass
from typing import Any

from fleetlens_analytics.detectors.context.status import Status
from fleetlens_analytics.detectors.context.usage import Series, filled_by, thread_series
from fleetlens_analytics.runs.threads import Thread, threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_api.models.findings import Finding
from fleetlens_api.models.runs import LiveThread, Run
from fleetlens_api.pages.charts import Chart, Line, Point, over_calls
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import State
from fleetlens_core.model.step import ErrorClass
from fleetlens_core.settings import Settings

_MAX_THREADS = 4
_MAX_MARKS = 8
_MIN_FORECAST_CALLS = 3  # the forecast for a long thread may be up to half as long as the thread


@dataclass(frozen=True)
class ThreadChart:
    series: Series
    peak: int
    limit: int | None
    live: LiveThread | None
    """The context detector's current status for this thread, if the run's summary lists the thread."""
    calls_left: int | None
    """None if there is no forecast, or if the context is already exhausted."""
    chart: Chart | None
    sources: list[dict[str, Any]]
    """Where the tokens in the latest prompt came from, largest source first."""


def thread_charts(
    view: RunView, run: Run, findings: list[Finding], settings: Settings, learned: Learned
) -> tuple[list[ThreadChart], int]:
    """Return charts for the fullest threads, and the number of threads whose prompt sizes are known."""
    both = zip(threads(view), thread_series(view, settings, learned), strict=True)
    measured = [(thread, series) for thread, series in both if thread.measured]
    measured.sort(key=lambda pair: _fullness(pair[1]), reverse=True)
    return [_thread_chart(*pair, run, findings) for pair in measured[:_MAX_THREADS]], len(measured)


def _fullness(series: Series) -> float:
    """Return the largest fraction of the limit that a prompt used. An unknown limit counts as huge."""
    return max((point.tokens or 0) / (point.limit or 1e9) for point in series.points)


def _thread_chart(thread: Thread, series: Series, run: Run, findings: list[Finding]) -> ThreadChart:
    calls = list(enumerate(series.points, 1))
    sizes = [(number, point.tokens) for number, point in calls if point.tokens]
    peak, (last_call, last_tokens) = max(tokens for _, tokens in sizes), sizes[-1]
    limit = series.points[last_call - 1].limit
    statuses = run.context.threads if run.context else []
    live = next(
        (
            each
            for each in statuses
            if (each.agent, each.tokens, each.peak_tokens) == (series.agent, last_tokens, peak)
        ),
        None,
    )
    lines = [Line("Prompt tokens", "s0", [Point(number, tokens) for number, tokens in sizes])]
    # A run that ended with room to spare needs no forecast.
    show_forecast = live is not None and (run.state is State.OPEN or live.status is not Status.OK)
    forecast = _forecast(live, last_call, last_tokens) if show_forecast else []
    if forecast:
        lines.append(Line("Forecast", "forecast", forecast))
    limits = [Point(number, point.limit) for number, point in calls]
    limits += [Point(point.x, limit) for point in forecast[1:] if point.x > len(calls)]
    if limit:
        # A thread with only one call needs a second point, or the limit would be drawn as a dot.
        lines.append(Line("Input limit", "limit", limits if limits[1:] else [*limits, Point(2, limit)]))
    warned = {each.span_id for each in findings if each.kind is Kind.CONTEXT_RISK}
    marks = [
        (number, label)
        for number, point in calls
        for label, applies in (
            ("Compacted", point.compacted),
            ("Refused", point.error is ErrorClass.CONTEXT_LENGTH),
            ("Warned", not warned.isdisjoint(_call_and_tool_ids(thread, point.span_id))),
        )
        if applies
    ]
    call = thread.measured[-1]
    chart = over_calls(lines, marks[-_MAX_MARKS:])
    calls_left = live.calls_left if live and show_forecast and live.status is not Status.EXHAUSTED else None
    return ThreadChart(
        series, peak, limit, live, calls_left, chart, filled_by(thread, call, 0, call.ended_at)
    )


def _call_and_tool_ids(thread: Thread, span_id: str) -> list[str]:
    return [span_id, *(tool.span_id for tool in thread.tools.get(span_id, ()))]


def _forecast(live: LiveThread | None, last_call: int, last_tokens: int) -> list[Point]:
    """Return points from the latest prompt to the first that would not fit, or fewer if that is far away."""
    if live is None or live.next_tokens is None or live.calls_left is None:
        return []
    ahead = min(live.calls_left + 1, max(_MIN_FORECAST_CALLS, last_call // 2))
    growth = live.growth_per_call or 0
    expected = [Point(last_call + 1 + n, live.next_tokens + n * growth) for n in range(ahead)]
    return [Point(last_call, last_tokens), *expected]
