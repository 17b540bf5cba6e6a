"""Each thread's prompts against its window, with where they are heading and what fills them."""

from dataclasses import dataclass
from typing import Any

from fleetlens_analytics.detectors.context.filling import filled_by
from fleetlens_analytics.detectors.context.series import Series, thread_series
from fleetlens_analytics.detectors.context.verdict import Status
from fleetlens_analytics.runs.threads import Thread, threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_api.models import Finding, Run
from fleetlens_api.models.live import LiveThread
from fleetlens_api.pages.charts import Chart, Line, Point, over_calls
from fleetlens_core.model.run import State
from fleetlens_core.model.step import ErrorClass
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

_MOST_THREADS = 4
_MOST_MARKS = 8
_LEAST_FORECAST = 3  # calls ahead; a longer thread is forecast for half its length


@dataclass(frozen=True)
class ThreadPlot:
    series: Series
    peak: int
    limit: int | None
    live: LiveThread | None
    calls_left: int | None
    """Only where there is a forecast, and room has not already run out."""
    chart: Chart | None
    filled: list[dict[str, Any]]
    """Sources of the latest prompt, largest first."""


def thread_plots(
    view: RunView, run: Run, findings: list[Finding], settings: Settings, learned: Learned
) -> tuple[list[ThreadPlot], int]:
    """The fullest threads, and how many have known prompt sizes."""
    both = zip(threads(view), thread_series(view, settings, learned), strict=True)
    measured = [(thread, series) for thread, series in both if thread.measured]
    measured.sort(
        key=lambda pair: max((p.tokens or 0) / (p.limit or 1e9) for p in pair[1].points), reverse=True
    )
    return [_plot(*pair, run, findings) for pair in measured[:_MOST_THREADS]], len(measured)


def _plot(thread: Thread, series: Series, run: Run, findings: list[Finding]) -> ThreadPlot:
    calls = list(enumerate(series.points, 1))
    sizes = [(number, point.tokens) for number, point in calls if point.tokens]
    peak, (last, latest) = max(tokens for _, tokens in sizes), sizes[-1]
    limit = series.points[last - 1].limit
    verdicts = run.context.threads if run.context else []
    live = next(
        (v for v in verdicts if (v.agent, v.tokens, v.peak_tokens) == (series.agent, latest, peak)), None
    )
    lines = [Line("Prompt tokens", "s0", [Point(number, tokens) for number, tokens in sizes])]
    matters = live is not None and (run.state is State.OPEN or live.status is not Status.OK)
    if ahead := _forecast(live, last, latest) if matters else []:
        lines.append(Line("Forecast", "forecast", ahead))
    limits = [Point(number, point.limit) for number, point in calls]
    limits += [Point(point.x, limit) for point in ahead[1:] if point.x > len(calls)]
    if limit:
        # One call alone would make the limit a dot.
        lines.append(Line("Input limit", "limit", limits if limits[1:] else [*limits, Point(2, limit)]))
    warned = {each.span_id for each in findings if each.kind == "context_risk"}
    marks = [
        (number, label)
        for number, point in calls
        for label, holds in (
            ("Compacted", point.compacted),
            ("Refused", point.error is ErrorClass.CONTEXT_LENGTH),
            ("Warned", not warned.isdisjoint(_ids_around(thread, point.span_id))),
        )
        if holds
    ]
    call = thread.measured[-1]
    chart = over_calls(lines, marks[-_MOST_MARKS:])
    left = live.calls_left if live and matters and live.status is not Status.EXHAUSTED else None
    return ThreadPlot(series, peak, limit, live, left, chart, filled_by(thread, call, 0, call.ended_at))


def _ids_around(thread: Thread, span_id: str) -> list[str]:
    return [span_id, *(tool.span_id for tool in thread.tools.get(span_id, ()))]


def _forecast(live: LiveThread | None, last: int, latest: int) -> list[Point]:
    """From the latest prompt to the first that would not fit, or a little way towards it."""
    if live is None or live.next_tokens is None or live.calls_left is None:
        return []
    ahead = min(live.calls_left + 1, max(_LEAST_FORECAST, last // 2))
    growth = live.growth_per_call or 0
    return [Point(last, latest), *(Point(last + 1 + n, live.next_tokens + n * growth) for n in range(ahead))]
