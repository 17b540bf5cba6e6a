"""The Cohorts page, the page that compares two cohorts, and the list of prompt variants."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from fleetlens_analytics.cohorts.query import CohortLevel
from fleetlens_analytics.cohorts.selection import check_dimensions, parse_cohort
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.base import DimensionValue
from fleetlens_api.models.reports import CompareQuery
from fleetlens_api.pages import heat_map
from fleetlens_api.pages.charts import Line, metric_points, over_time
from fleetlens_api.pages.parameters import PERIODS, FormText, PeriodDep, WhereDep, time_step
from fleetlens_api.pages.rendering import render
from fleetlens_api.services import prompts
from fleetlens_api.services.cohorts import (
    compare_cohorts,
    metric_names,
    query_cohorts_by_time_steps,
    query_means,
)
from fleetlens_api.services.parameters import dimension_names
from fleetlens_core.clock import from_datetime, to_datetime

router = APIRouter()

_MAX_COHORTS = 500
_MAX_LINES = 6  # as many as a reader can tell apart by colour
_MAX_LINES_WITH_INTERVALS = 3
_SEARCH_TIME_STEPS = 96  # the resolution at which the time of the first run is found
_CHART_TIME_STEPS = 24
_HEAT_MAP_TIME_STEPS = 14
_MAX_ZOOM = 20  # zooming further would exceed the number of steps and points that one query may have

_CohortConditions = Annotated[list[DimensionValue], Query(min_length=1, max_length=8)]


@router.get("/prompts")
def show_prompts(request: Request, store: StoreDep, settings: SettingsDep, agent: FormText = "") -> Response:
    agents = prompts.list_agents(store, settings)
    variants = prompts.list_variants(store, settings, agent or next(iter(agents), ""))
    return render(request, "prompts.html", agents=agents, variants=variants)


@router.get("/cohorts")
def show_cohorts(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    period: PeriodDep,
    where: WhereDep,
    metric: FormText = "",
    by: FormText = "agent",
    across: FormText = "",
) -> Response:
    """The heat map's rows are the values of `by`. Its columns are the values of `across`, or else times."""
    metrics = metric_names(store, settings, period.since, period.until)
    metric, by = metric or metrics[0], by or "agent"
    group_by = [by, across] if across not in ("", by) else [by]
    selection: dict[str, Any] = {"where": parse_cohort(where), "since": period.since, "until": period.until}
    form: dict[str, Any] = {
        "period": period,
        "where": where,
        "metric": metric,
        "metrics": metrics if metric in metrics else [metric, *metrics],
        "group_by": group_by,
        "dimensions": dimension_names(settings),
    }
    means = query_means(store, settings, [metric], step=period.step(_SEARCH_TIME_STEPS), **selection)
    if (overall := means.overall.get(metric)) is None:
        check_dimensions(group_by, settings)
        return render(request, "cohorts.html", overall=None, **form)

    # Choose time steps for the part of the period that has runs. In a new installation that part is short.
    first_run = from_datetime(means.series[metric][0].at)
    length = max(period.until - first_run, PERIODS[period.name] // _MAX_ZOOM)
    chart_step, column_step = time_step(length, _CHART_TIME_STEPS), time_step(length, _HEAT_MAP_TIME_STEPS)
    one_is_enough = len(group_by) == 2 or column_step == chart_step
    time_steps = [chart_step] if one_is_enough else [chart_step, column_step]
    results = query_cohorts_by_time_steps(
        store,
        settings,
        metric,
        by=group_by,
        time_steps=time_steps,
        limit=_MAX_COHORTS,
        charted=heat_map.MAX_ROWS,
        **selection,
    )
    cohorts = results[0].items
    if len(group_by) == 2:
        grid = heat_map.by_two_dimensions(cohorts, overall.value, metric)
    else:
        rows = results[-1].items[: heat_map.MAX_ROWS]
        grid = heat_map.by_time(rows, overall.value, metric, column_step, period)
    return render(
        request,
        "cohorts.html",
        overall=overall,
        cohorts=[(item, heat_map.shade(item, overall.value, metric)) for item in cohorts],
        truncated=results[0].truncated,
        grid=grid,
        chart=over_time(_lines(cohorts[: heat_map.MAX_ROWS], overall.value, metric, chart_step), metric),
        step=chart_step,
        comparable=list(dict.fromkeys(f"{by}={item.cohort[by]}" for item in cohorts)),
        **form,
    )


def _lines(items: list[CohortLevel], overall: float, metric: str, step: int) -> list[Line]:
    """Return lines for the cohorts that are clearly worse, and then for the largest cohorts."""
    chosen = sorted(items, key=lambda item: not heat_map.shade(item, overall, metric).startswith("worse"))
    return [
        Line(
            " / ".join(value or "(none)" for value in item.cohort.values()),
            f"s{index}",
            metric_points(item.series, step, intervals=len(items) <= _MAX_LINES_WITH_INTERVALS),
        )
        for index, item in enumerate(sorted(chosen[:_MAX_LINES], key=lambda item: -item.runs))
    ]


@router.get("/cohorts/compare")
def show_comparison(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    period: PeriodDep,
    where: WhereDep,
    baseline: _CohortConditions,
    candidate: _CohortConditions,
) -> Response:
    since, until = to_datetime(period.since), to_datetime(period.until)
    query = CompareQuery(baseline=baseline, candidate=candidate, where=where, since=since, until=until)
    comparison = compare_cohorts(store, settings, query)
    return render(request, "comparison.html", period=period, where=where, comparison=comparison)
