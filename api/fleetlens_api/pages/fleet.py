"""The Fleet page, which shows open incidents and overall metrics, and the Coverage page."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, LATENCY, SCORE, SYMPTOM_RATE
from fleetlens_analytics.cohorts.query import Mean, Means
from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.error_responses import HTTP_STATUS, describe_error
from fleetlens_api.models.runs import RunQuery
from fleetlens_api.pages.charts import (
    COUNTS_ALL_RUNS,
    Chart,
    Line,
    metric_points,
    over_time,
    run_count_points,
)
from fleetlens_api.pages.formats import metric_label
from fleetlens_api.pages.parameters import Period, PeriodDep
from fleetlens_api.pages.rendering import render
from fleetlens_api.services import cohorts
from fleetlens_api.services.incidents import most_urgent_incidents
from fleetlens_api.services.pipeline import Faults, current_faults, pipeline_health
from fleetlens_api.services.reports import get_coverage
from fleetlens_api.services.runs import list_runs
from fleetlens_core.clock import to_datetime
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import OverLimitError, StoreError

router = APIRouter()

_MAX_INCIDENTS = 15
_MAX_AGENTS = 25
_CHART_TIME_STEPS = 96
_HEADLINE_METRICS = (FAILURE_RATE, "cost_usd", "loop_rate", "exhaustion_rate")


@dataclass(frozen=True)
class Tile:
    """A card that shows the mean of one metric above a small chart."""

    metric: str
    mean: Mean | None
    chart: Chart | None


@dataclass(frozen=True)
class FleetMetrics:
    runs: Tile
    tiles: list[Tile]
    sessions: int | None
    columns: list[str]
    """The metrics in the table of agents."""
    agents: list[tuple[str, int, dict[str, Mean]]]
    """For each of the busiest agents: its name, its number of runs, and the mean of each metric."""


@router.get("/")
def show_fleet(request: Request, store: StoreDep, settings: SettingsDep, period: PeriodDep) -> Response:
    faults = current_faults(store, settings, request.app.state.stalls())
    try:
        return _render_fleet(request, store, settings, period, faults)
    except StoreError as error:
        if not (faults.stalls or faults.damage):
            raise
        # The faults may explain why ClickHouse failed, so show them with the error.
        code, message = describe_error(error)
        return render(request, "unavailable.html", status=HTTP_STATUS[code], faults=faults, message=message)


@router.get("/coverage")
def show_coverage(request: Request, store: StoreDep, settings: SettingsDep, period: PeriodDep) -> Response:
    report = get_coverage(store, settings, to_datetime(period.since), to_datetime(period.until))
    return render(request, "coverage.html", period=period, report=report)


def _render_fleet(
    request: Request, store: Store, settings: Settings, period: Period, faults: Faults
) -> Response:
    pipeline = pipeline_health(store, settings)
    incidents, more_incidents = most_urgent_incidents(store, settings, _MAX_INCIDENTS)
    latest = list_runs(store, settings, RunQuery(limit=1)).items
    if not latest and not incidents:
        endpoint = _otlp_endpoint(request, settings)
        return render(request, "connect.html", pipeline=pipeline, faults=faults, endpoint=endpoint)
    try:
        metrics = _fleet_metrics(store, settings, period)
    except OverLimitError:
        metrics = None  # the incidents matter more, so the page must still show them
    return render(
        request,
        "fleet.html",
        period=period,
        pipeline=pipeline,
        faults=faults,
        incidents=incidents,
        more_incidents=more_incidents,
        latest=latest[0] if latest else None,
        metrics=metrics,
    )


def _fleet_metrics(store: Store, settings: Settings, period: Period) -> FleetMetrics:
    # If the runs have any scores, the first name is the most common score.
    first = cohorts.metric_names(store, settings, period.since, period.until)[0]
    metrics = [first if first.startswith(SCORE) else SYMPTOM_RATE, *_HEADLINE_METRICS]
    columns, step = [*metrics, LATENCY], period.step(_CHART_TIME_STEPS)
    means = cohorts.query_means(
        store,
        settings,
        columns,
        since=period.since,
        until=period.until,
        step=step,
        agents=_MAX_AGENTS,
        sessions=True,
    )
    if not means.overall:
        return FleetMetrics(Tile("runs", None, None), tiles=[], sessions=0, columns=[], agents=[])
    counts = Line("Runs", "s0", run_count_points(means.series[COUNTS_ALL_RUNS], step, period.until))
    return FleetMetrics(
        runs=Tile("runs", means.overall[COUNTS_ALL_RUNS], over_time([counts], "runs", from_zero=True)),
        tiles=[_tile(means, metric, step, settings) for metric in metrics],
        sessions=means.sessions,
        columns=columns,
        agents=[
            (agent, by_metric[COUNTS_ALL_RUNS].runs, by_metric) for agent, by_metric in means.agents.items()
        ],
    )


def _tile(means: Means, metric: str, step: int, settings: Settings) -> Tile:
    if metric not in means.overall:
        return Tile(metric, None, None)
    line = Line(metric_label(metric), "s0", metric_points(means.series[metric], step))
    chart = over_time([line], metric, unit=score_unit(metric, settings), from_zero=True)
    return Tile(metric, means.overall[metric], chart)


def _otlp_endpoint(request: Request, settings: Settings) -> str:
    """Return the URL that agents should send to. Only a process that is also a collector knows the host."""
    host = (request.url.hostname or settings.host) if Role.COLLECTOR in settings.roles else "COLLECTOR_HOST"
    scheme = "https" if settings.access.tls else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.otlp_http_port}"
