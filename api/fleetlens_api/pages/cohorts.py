"""The Cohorts page, and the comparison of two cohorts."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from fleetlens_analytics.cohorts.compare.gate import Question
from fleetlens_analytics.cohorts.compare.runs import compare_stored
from fleetlens_analytics.cohorts.means import query_means
from fleetlens_analytics.cohorts.query import CohortLevel, metric_names, query_cohorts_by_steps
from fleetlens_analytics.cohorts.selection import check_dimensions, parse_cohort
from fleetlens_api.dependencies import LimitsDep, SettingsDep, StoreDep
from fleetlens_api.pages import heat
from fleetlens_api.pages.charts import Line, over_time
from fleetlens_api.pages.filters import Field, WhereDep, dimension_names
from fleetlens_api.pages.periods import PERIODS, PeriodDep, step_for
from fleetlens_api.pages.rendering import render
from fleetlens_api.pages.trends import trend
from fleetlens_api.parameters import DimensionValue
from fleetlens_core.clock import from_datetime

router = APIRouter()

_MOST_CELLS = 500
_MOST_LINES = 6  # as many as can be told apart by colour
_MOST_BANDS = 3
_FINE_STEPS = 96
_LINE_STEPS = 24
_HEAT_STEPS = 14
_MOST_ZOOM = 20  # keeps the whole period within the steps and points that one query may have

_Side = Annotated[list[DimensionValue], Query(min_length=1, max_length=8)]


@router.get("/cohorts")
def show_cohorts(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    period: PeriodDep,
    where: WhereDep,
    metric: Field = "",
    by: Field = "agent",
    across: Field = "",
) -> Response:
    metrics = metric_names(store, settings, period.since, period.until)
    metric, by = metric or metrics[0], by or "agent"
    names = [by, across] if across not in ("", by) else [by]
    scope: dict[str, Any] = {"where": parse_cohort(where), "since": period.since, "until": period.until}
    form: dict[str, Any] = {
        "period": period,
        "where": where,
        "metric": metric,
        "metrics": metrics if metric in metrics else [metric, *metrics],
        "names": names,
        "dimensions": dimension_names(settings),
    }
    means = query_means(store, settings, [metric], step=period.step(_FINE_STEPS), **scope)
    if (overall := means.overall.get(metric)) is None:
        check_dimensions(names, settings)
        return render(request, "cohorts.html", overall=None, **form)
    # Steps follow the time that has runs, which in a young fleet is far less than the period.
    first = from_datetime(means.series[metric][0].at)
    covered = max(period.until - first, PERIODS[period.name] // _MOST_ZOOM)
    step, wide = step_for(covered, _LINE_STEPS), step_for(covered, _HEAT_STEPS)
    steps = [step] if len(names) == 2 or wide == step else [step, wide]
    answers = query_cohorts_by_steps(
        store, settings, metric, by=names, steps=steps, limit=_MOST_CELLS, charted=heat.MOST_ROWS, **scope
    )
    found, candidates = answers[0], answers[0].items[: heat.MOST_ROWS]
    if len(names) == 2:
        grid = heat.by_two(found.items, overall.value, metric)
    else:
        grid = heat.by_time(answers[-1].items[: heat.MOST_ROWS], overall.value, metric, wide, period)
    return render(
        request,
        "cohorts.html",
        overall=overall,
        levels=[(item, heat.shade(item, overall.value, metric)) for item in found.items],
        truncated=found.truncated,
        grid=grid,
        chart=over_time(_lines(candidates, overall.value, metric, step), metric),
        step=step,
        sides=list(dict.fromkeys(f"{by}={item.cohort[by]}" for item in found.items)),
        **form,
    )


def _lines(items: list[CohortLevel], overall: float, metric: str, step: int) -> list[Line]:
    """The cohorts that are clearly worse, and then the largest."""
    chosen = sorted(items, key=lambda item: not heat.shade(item, overall, metric).startswith("worse"))
    return [
        Line(
            " / ".join(value or "(none)" for value in item.cohort.values()),
            f"s{place}",
            trend(item.series, step, intervals=len(items) <= _MOST_BANDS),
        )
        for place, item in enumerate(sorted(chosen[:_MOST_LINES], key=lambda item: -item.runs))
    ]


@router.get("/cohorts/compare")
def show_comparison(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    limits: LimitsDep,
    period: PeriodDep,
    where: WhereDep,
    baseline: _Side,
    candidate: _Side,
) -> Response:
    question = Question(parse_cohort(baseline), parse_cohort(candidate), settings=settings.cohorts)
    comparison = compare_stored(
        store,
        settings,
        question,
        where=parse_cohort(where),
        since=period.since,
        until=period.until,
        limits=limits,
    )
    return render(request, "comparison.html", period=period, where=where, comparison=comparison)
