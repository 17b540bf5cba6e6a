"""An incident over time."""

from dataclasses import dataclass
from datetime import datetime

from fleetlens_analytics.cohorts.means import StepMean, query_means
from fleetlens_analytics.cohorts.metrics import ENVIRONMENT_FAILURE_RATE, METRICS
from fleetlens_api.models import Finding
from fleetlens_api.pages.charts import Chart, Line, Point, over_time
from fleetlens_api.pages.filters import dimension_names
from fleetlens_api.pages.formats import cohort, counted, duration, metric_label
from fleetlens_api.pages.periods import step_for
from fleetlens_api.pages.trends import EVERY_RUN, run_counts, trend
from fleetlens_core.clock import DAY, HOUR, SECOND, from_datetime
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_STEPS = 48
_LONGEST = 30 * DAY
_RATES = {
    Kind.CONTEXT_EXHAUSTED: "exhaustion_rate",
    Kind.ENVIRONMENT_FAULT: ENVIRONMENT_FAILURE_RATE,
}


@dataclass(frozen=True)
class RateChart:
    title: str
    metric: str
    chart: Chart


def expected_band(finding: Finding) -> Chart | None:
    """A cohort against what the scan expected of it, and the fleet on the same scale."""
    series = {from_datetime(datetime.fromisoformat(row["at"])): row for row in finding.evidence["series"]}
    rows = series.items()
    expected = [Point(at, row["expected"], row["low"], row["high"]) for at, row in rows]
    observed = [Point(at, row["observed"], note=counted(row["runs"], "run")) for at, row in rows]
    lines = [Line("Expected, with its 95% band", "expected", expected)]
    if any(row["fleet"] != row["observed"] for row in series.values()):
        lines.append(Line("Fleet average", "fleet", [Point(at, row["fleet"]) for at, row in rows]))
    lines.append(Line(cohort(finding.cohort or {}), "bad", observed))
    marks = [(from_datetime(finding.onset), "Onset")] if finding.onset else []
    return over_time(lines, finding.metric or "", marks=marks)


def surroundings(incident: Incident, now: int) -> tuple[int, int]:
    """The incident's time, with as much again before and after it."""
    margin = max(HOUR, (incident.ended_at or now) - incident.started_at)
    until = min(now, (incident.ended_at or now) + margin)
    return max(0, min(incident.started_at, until) - margin, until - _LONGEST), until


def runs_concerned(incident: Incident, settings: Settings) -> dict[str, str]:
    """As dimensions. A cohort may also name a tool, which is none."""
    who = "service" if incident.provisional else "agent"
    values = {who: incident.agent, "environment": incident.environment} | incident.cohort
    return {name: value for name, value in values.items() if value and name in dimension_names(settings)}


def rate_chart(store: Store, settings: Settings, incident: Incident) -> RateChart | None:
    """The share of the runs concerned that have this kind of trouble or, if it has no rate, their number."""
    since, until = surroundings(incident, store.clock.now())
    step, where = step_for(until - since, _STEPS), runs_concerned(incident, settings)
    marks = [(incident.started_at, "Onset")] if since <= incident.started_at <= until else []

    def series(metric: str, among: dict[str, str]) -> list[list[StepMean]]:
        means = query_means(store, settings, [metric], where=among, since=since, until=until, step=step)
        return list(means.series.values())

    metric = _RATES.get(incident.kind, f"{incident.kind}_rate")
    if metric in METRICS:
        title = metric_label(metric)
        fleet = series(metric, {}) if where else []
        lines = [Line("Fleet average", "fleet", trend(each, step)) for each in fleet]
        lines += [Line(cohort(where), "bad", trend(each, step)) for each in series(metric, where)]
    else:
        title, metric = f"Runs per {duration(step / SECOND)}", ""
        lines = [Line(cohort(where), "s0", run_counts(e, step, until)) for e in series(EVERY_RUN, where)]
    chart = over_time(lines, metric, marks=marks, from_zero=True)
    return RateChart(title, metric, chart) if chart else None
