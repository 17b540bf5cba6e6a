"""The Fleet page: what needs attention, and then how everything is doing."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from fleetlens_analytics.cohorts.means import Mean, Means, query_means
from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, LATENCY, SCORE
from fleetlens_analytics.cohorts.query import metric_names
from fleetlens_analytics.incidents.reads import IncidentFilter, IncidentView, list_incidents
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.errors import STATUS, explain
from fleetlens_api.models.incident import Incident, incident_model
from fleetlens_api.pages.charts import Chart, Line, over_time
from fleetlens_api.pages.formats import metric_label
from fleetlens_api.pages.periods import Period, PeriodDep
from fleetlens_api.pages.pipeline import Faults, faults, pipeline_health
from fleetlens_api.pages.rendering import render
from fleetlens_api.pages.trends import EVERY_RUN, run_counts, trend
from fleetlens_api.services.runs import RunQuery, list_runs
from fleetlens_core.model.incident import IncidentStatus, Severity
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import OverLimitError, StoreError

router = APIRouter()

_MOST_INCIDENTS = 15
_MOST_AGENTS = 25
_STEPS = 96
_GOING_ON = (IncidentStatus.OPEN, IncidentStatus.ACKNOWLEDGED)


@dataclass(frozen=True)
class Tile:
    metric: str
    level: Mean | None
    chart: Chart | None


@dataclass(frozen=True)
class Figures:
    runs: Tile
    tiles: list[Tile]
    sessions: int | None
    columns: list[str]
    agents: list[tuple[str, int, dict[str, Mean]]]
    """The busiest, each with its runs and its means by metric."""


@router.get("/")
def show_fleet(request: Request, store: StoreDep, settings: SettingsDep, period: PeriodDep) -> Response:
    found = faults(store, settings, request.app.state.stalls())
    try:
        return _show(request, store, settings, period, found)
    except StoreError as error:
        if not (found.stalls or found.damage):
            raise
        code, message = explain(error)
        return render(request, "unavailable.html", status=STATUS[code], faults=found, message=message)


def _show(request: Request, store: Store, settings: Settings, period: Period, found: Faults) -> Response:
    pipeline, incidents = pipeline_health(store, settings), _open_incidents(store, settings)
    latest = list_runs(store, settings, RunQuery(limit=1)).items
    if not latest and not incidents:
        return render(
            request, "connect.html", pipeline=pipeline, faults=found, endpoint=_endpoint(request, settings)
        )
    try:
        figures = _figures(store, settings, period)
    except OverLimitError:
        figures = None  # the incidents matter more, and must still show
    return render(
        request,
        "fleet.html",
        period=period,
        pipeline=pipeline,
        faults=found,
        incidents=incidents[:_MOST_INCIDENTS],
        more_incidents=len(incidents) > _MOST_INCIDENTS,
        latest=latest[0] if latest else None,
        figures=figures,
    )


def _open_incidents(store: Store, settings: Settings) -> list[Incident]:
    """The gravest first, and of those the ones that nobody has acknowledged."""

    def read(*severities: Severity) -> list[IncidentView]:
        wanted = IncidentFilter(statuses=_GOING_ON, severities=severities, hide_flooded=True)
        return list_incidents(store, wanted, limit=_MOST_INCIDENTS + 1, limits=settings.queries.limits())

    views = read()
    if len(views) > _MOST_INCIDENTS:  # many new and mild ones must not hide an old and grave one
        views = [view for severity in Severity for view in read(severity)]
    found = map(incident_model, views)
    return sorted(found, key=lambda each: (-each.severity.rank, each.status is not IncidentStatus.OPEN))


def _figures(store: Store, settings: Settings, period: Period) -> Figures:
    commonest = metric_names(store, settings, period.since, period.until)[0]
    quality = [commonest] if commonest.startswith(SCORE) else []
    metrics = [*quality, FAILURE_RATE, "cost_usd", EVERY_RUN, "exhaustion_rate"]
    columns, step = [*metrics, LATENCY], period.step(_STEPS)
    means = query_means(
        store,
        settings,
        columns,
        since=period.since,
        until=period.until,
        step=step,
        agents=_MOST_AGENTS,
        sessions=True,
    )
    if not means.overall:
        return Figures(Tile("runs", None, None), [], 0, [], [])
    counts = Line("Runs", "s0", run_counts(means.series[EVERY_RUN], step, period.until))
    return Figures(
        runs=Tile("runs", means.overall[EVERY_RUN], over_time([counts], "runs", from_zero=True)),
        tiles=[_tile(means, metric, step) for metric in metrics],
        sessions=means.sessions,
        columns=columns,
        agents=[(agent, levels[EVERY_RUN].runs, levels) for agent, levels in means.agents.items()],
    )


def _tile(means: Means, metric: str, step: int) -> Tile:
    if metric not in means.overall:
        return Tile(metric, None, None)
    line = Line(metric_label(metric), "s0", trend(means.series[metric], step))
    return Tile(metric, means.overall[metric], over_time([line], metric, from_zero=True))


def _endpoint(request: Request, settings: Settings) -> str:
    """Where agents should send. Only a process that is also the collector knows the host."""
    host = (request.url.hostname or settings.host) if Role.COLLECTOR in settings.roles else "COLLECTOR_HOST"
    scheme = "https" if settings.access.tls else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.otlp_http_port}"
