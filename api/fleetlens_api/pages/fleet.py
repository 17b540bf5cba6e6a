"""The Fleet page: what needs attention, and then how everything is doing."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, LATENCY, SCORE
from fleetlens_analytics.cohorts.query import CohortLevel, metric_names, query_cohorts
from fleetlens_analytics.incidents.reads import IncidentFilter, list_incidents
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.incident_models import Incident, incident_model
from fleetlens_api.pages.charts import Chart, Line, over_time
from fleetlens_api.pages.formats import metric_label
from fleetlens_api.pages.periods import Period, PeriodDep
from fleetlens_api.pages.pipeline import pipeline_health
from fleetlens_api.pages.rendering import render
from fleetlens_api.pages.trends import EVERY_RUN, run_counts, trend
from fleetlens_api.queries.runs import RunQuery, list_runs
from fleetlens_core.rows.incident import IncidentStatus, Severity
from fleetlens_core.settings import Role, Settings
from fleetlens_core.store import Store

router = APIRouter()

_MOST_INCIDENTS = 15
_MOST_AGENTS = 25
_EVERY_AGENT = 1000
_STEPS = 96
_GOING_ON = (IncidentStatus.OPEN, IncidentStatus.ACKNOWLEDGED)


@dataclass(frozen=True)
class Tile:
    metric: str
    level: CohortLevel | None
    chart: Chart | None


@router.get("/")
def show_fleet(request: Request, store: StoreDep, settings: SettingsDep, period: PeriodDep) -> Response:
    pipeline, incidents = pipeline_health(store, settings), _open_incidents(store, settings)
    latest = list_runs(store, settings, RunQuery(limit=1)).items
    if not latest and not incidents:
        return render(request, "connect.html", pipeline=pipeline, endpoint=_endpoint(request, settings))
    commonest = metric_names(store, settings, period.since, period.until)[0]
    quality = [commonest] if commonest.startswith(SCORE) else []
    metrics = [*quality, FAILURE_RATE, "cost_usd", EVERY_RUN, "exhaustion_rate"]
    tiles = {metric: _tile(store, settings, metric, period) for metric in metrics}
    everything, step = tiles[EVERY_RUN].level, period.step(_STEPS)
    counts = run_counts(everything, step, period.until) if everything else []
    columns = {
        metric: _by_agent(store, settings, metric, period) for metric in [*metrics, LATENCY] if everything
    }
    return render(
        request,
        "fleet.html",
        period=period,
        step=step,
        pipeline=pipeline,
        incidents=incidents[:_MOST_INCIDENTS],
        more_incidents=len(incidents) > _MOST_INCIDENTS,
        latest=latest[0] if latest else None,
        everything=everything,
        runs_chart=over_time([Line("Runs", "s0", counts)], "runs", from_zero=True),
        tiles=list(tiles.values()),
        columns=columns,
        agents=list(columns.get(EVERY_RUN, {}).items())[:_MOST_AGENTS],
    )


def _open_incidents(store: Store, settings: Settings) -> list[Incident]:
    """The gravest first. Each severity is read alone, so that many mild ones cannot hide a grave one."""
    found: list[Incident] = []
    for severity in reversed(Severity):
        wanted = IncidentFilter(statuses=_GOING_ON, severities=[severity])
        views = list_incidents(store, wanted, limit=_MOST_INCIDENTS + 1, limits=settings.queries.limits())
        found += sorted(map(incident_model, views), key=lambda each: each.status is not IncidentStatus.OPEN)
    return found


def _tile(store: Store, settings: Settings, metric: str, period: Period) -> Tile:
    step = period.step(_STEPS)
    items = query_cohorts(store, settings, metric, since=period.since, until=period.until, step=step).items
    if not items:
        return Tile(metric, None, None)
    line = Line(metric_label(metric), "s0", trend(items[0], step))
    return Tile(metric, items[0], over_time([line], metric, from_zero=True))


def _by_agent(store: Store, settings: Settings, metric: str, period: Period) -> dict[str, CohortLevel]:
    found = query_cohorts(
        store, settings, metric, by=["agent"], since=period.since, until=period.until, limit=_EVERY_AGENT
    )
    return {item.cohort["agent"]: item for item in found.items}


def _endpoint(request: Request, settings: Settings) -> str:
    """Where agents should send. Only a process that is also the collector knows the host."""
    host = (request.url.hostname or settings.host) if Role.COLLECTOR in settings.roles else "COLLECTOR_HOST"
    scheme = "https" if settings.access.tls else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.otlp_http_port}"
