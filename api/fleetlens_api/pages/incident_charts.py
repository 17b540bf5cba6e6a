"""The charts that show an incident or a cohort's finding over time."""

from dataclasses import dataclass
from datetime import datetime

from fleetlens_analytics.cohorts.metrics import rate_metric_name
from fleetlens_analytics.cohorts.query import TimeStepMean
from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_api.models.findings import Finding
from fleetlens_api.pages import formats
from fleetlens_api.pages.charts import (
    COUNTS_ALL_RUNS,
    Chart,
    Line,
    Point,
    metric_points,
    over_time,
    run_count_points,
)
from fleetlens_api.pages.parameters import time_step
from fleetlens_api.services.cohorts import query_means
from fleetlens_api.services.parameters import dimension_names
from fleetlens_core.clock import DAY, HOUR, SECOND, from_datetime
from fleetlens_core.model.incident import Incident
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.text import plural

_CHART_TIME_STEPS = 48
_LONGEST_RANGE = 30 * DAY


@dataclass(frozen=True)
class RateChart:
    title: str
    metric: str
    """Empty if the chart shows the number of runs."""
    chart: Chart


def cohort_chart(finding: Finding, settings: Settings) -> Chart | None:
    """Chart a cohort's metric against the values that the cohort scan expected, and the fleet's average."""
    series = {from_datetime(datetime.fromisoformat(row["at"])): row for row in finding.metric_series}
    rows = series.items()
    expected = [Point(at, row["expected"], row["low"], row["high"]) for at, row in rows]
    observed = [Point(at, row["observed"], note=plural(row["runs"], "run")) for at, row in rows]
    lines = [Line("Expected, with its 95% band", "expected", expected)]
    if any(row["fleet"] not in (None, row["observed"]) for row in series.values()):
        lines.append(Line("Fleet average", "fleet", [Point(at, row["fleet"]) for at, row in rows]))
    lines.append(Line(formats.cohort(finding.cohort or {}), "bad", observed))
    marks = [(from_datetime(finding.onset), "Onset")] if finding.onset else []
    metric = finding.metric or ""
    return over_time(lines, metric, unit=score_unit(metric, settings), marks=marks)


def chart_range(incident: Incident, now: int) -> tuple[int, int]:
    """Return the incident's time range, extended on each side by its own length or at least an hour."""
    margin = max(HOUR, (incident.ended_at or now) - incident.started_at)
    until = min(now, (incident.ended_at or now) + margin)
    return max(0, min(incident.started_at, until) - margin, until - _LONGEST_RANGE), until


def affected_dimensions(incident: Incident, settings: Settings) -> dict[str, str]:
    """Return the dimension values that select the incident's runs.

    An incident's cohort may also name a tool. That is left out, because a tool is not a dimension of a run.
    """
    agent_dimension = "service" if incident.agent_unknown else "agent"
    values = {agent_dimension: incident.agent, "environment": incident.environment} | incident.cohort
    return {name: value for name, value in values.items() if value and name in dimension_names(settings)}


def rate_chart(store: Store, settings: Settings, incident: Incident) -> RateChart | None:
    """Chart the share of runs that have this kind of problem. If the kind has no rate, count the runs."""
    since, until = chart_range(incident, store.clock.now())
    step, affected = time_step(until - since, _CHART_TIME_STEPS), affected_dimensions(incident, settings)
    label = formats.cohort(affected)

    def series(metric: str, where: dict[str, str]) -> list[list[TimeStepMean]]:
        """Return a list with the metric's series, or an empty list if no run has the metric."""
        means = query_means(store, settings, [metric], where=where, since=since, until=until, step=step)
        return list(means.series.values())

    if metric := rate_metric_name(incident.kind) or "":
        title = formats.metric_label(metric)
        fleet = series(metric, {}) if affected else []
        everyone = "All your runs" if store.within else "Fleet average"
        lines = [Line(everyone, "fleet", metric_points(each, step)) for each in fleet]
        lines += [Line(label, "bad", metric_points(each, step)) for each in series(metric, affected)]
    else:
        title = f"Runs per {formats.duration(step / SECOND)}"
        counts = series(COUNTS_ALL_RUNS, affected)
        lines = [Line(label, "s0", run_count_points(each, step, until)) for each in counts]
    marks = [(incident.started_at, "Onset")] if since <= incident.started_at <= until else []
    chart = over_time(lines, metric, marks=marks, from_zero=True)
    return RateChart(title, metric, chart) if chart else None
