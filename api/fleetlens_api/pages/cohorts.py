"""The Cohorts page, and the list of prompt variants."""

from collections.abc import Sequence
from typing import Literal

from fastapi import APIRouter, Request, Response

from fleetlens_analytics.cohorts.compare.sides import Sides
from fleetlens_analytics.cohorts.metrics import LATENCY, SCORE, is_share, metric_named
from fleetlens_analytics.cohorts.query import CohortLevel, CohortSort
from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_analytics.cohorts.selection import check_dimensions, parse_cohort
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.pages import heat_map
from fleetlens_api.pages.charts import Line, metric_points, over_time
from fleetlens_api.pages.cohort_forms import form_values
from fleetlens_api.pages.forms import FormRoute, Mistake, checking, on_mistake
from fleetlens_api.pages.names import short_names
from fleetlens_api.pages.parameters import CohortWhereDep, FormText, PeriodDep, time_step
from fleetlens_api.pages.rendering import render
from fleetlens_api.services import prompts
from fleetlens_api.services.cohorts import (
    Selection,
    query_cohorts_by_time_steps,
    sides_by_age,
    time_with_values,
)

router = APIRouter(route_class=FormRoute)

_MAX_COHORTS = 500
_MAX_LINES = 6  # as many as a reader can tell apart by colour
_MAX_LINES_WITH_INTERVALS = 3
_CHART_TIME_STEPS = 24
_HEAT_MAP_TIME_STEPS = 14
_MAX_ZOOM = 20  # zooming further would exceed the number of steps and points that one query may have

_TableSort = Literal["", "value", "-value", "total", "-total", "runs", "-runs"]


@router.get("/prompts")
def show_prompts(request: Request, store: StoreDep, settings: SettingsDep, agent: FormText = "") -> Response:
    agents = prompts.list_agents(store, settings)
    variants = prompts.list_variants(store, settings, agent or next(iter(agents), ""))
    return render(request, "prompts.html", agents=agents, variants=variants)


def _show_form(request: Request, mistake: Mistake) -> Response:
    form = form_values(request, None, None)
    chosen = {"metric": next(iter(form["metrics"])), "by": "agent", "across": ""}
    chosen |= {name: mistake.given[name] for name in chosen if mistake.given.get(name)}
    return render(request, "cohorts.html", status=mistake.status, mistake=mistake, sort="", **chosen, **form)


@router.get("/cohorts")
@on_mistake(_show_form)
def show_cohorts(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    period: PeriodDep,
    where: CohortWhereDep,
    metric: FormText = "",
    by: FormText = "agent",
    across: FormText = "",
    sort: _TableSort = "",
) -> Response:
    """The heat map's rows are the values of `by`. Its columns are the values of `across`, or else times."""
    form = form_values(request, period, where)
    metric, by = metric or next(iter(form["metrics"])), by or "agent"
    across = "" if across == by else across
    with checking("metric"):
        metric_named(metric)
    for field, names in (("by", [by]), ("across", [across] if across else [])):
        with checking(field):
            check_dimensions(names, settings)
    form |= {"metric": metric, "by": by, "across": across, "sort": sort}
    cohort = parse_cohort(where)
    selection = Selection(period.since, period.until, cohort)

    # Choose time steps for the part of the period that has runs. In a new installation that part is short.
    with_runs = time_with_values(store, settings, metric, selection)
    length = max(with_runs, (period.until - period.since) // _MAX_ZOOM)
    chart_step, column_step = time_step(length, _CHART_TIME_STEPS), time_step(length, _HEAT_MAP_TIME_STEPS)
    has_totals = not is_share(metric) and metric != LATENCY
    sorts: list[CohortSort] = ["worst", "total", "runs"] if has_totals else ["worst", "runs"]
    found = query_cohorts_by_time_steps(
        store,
        settings,
        metric,
        by=[by, across] if across else [by],
        time_steps=[chart_step] if across or column_step == chart_step else [chart_step, column_step],
        sorts=sorts,
        limit=_MAX_COHORTS,
        charted=heat_map.MAX_ROWS,
        where=cohort,
        since=period.since,
        until=period.until,
    )
    results, closed_runs, overall = found.answers, found.closed_runs, found.overall
    if not closed_runs:
        return render(request, "cohorts.html", closed_runs=0, **form)
    items = results[0].items
    form |= {"found": results[0], "overall": overall, "closed_runs": closed_runs, "has_totals": has_totals}
    if overall is None or not items:
        return render(request, "cohorts.html", cohorts=[], **form)

    def worse_first(some: Sequence[CohortLevel]) -> list[CohortLevel]:
        return heat_map.worse_first(some, overall.value, metric)

    if across:
        grid = heat_map.by_two_dimensions(items, overall.value, metric, period)
    else:
        rows = worse_first(results[-1].items[: heat_map.MAX_ROWS])
        grid = heat_map.by_time(rows, overall.value, metric, column_step, period)
    unit, listed = score_unit(metric, settings), worse_first(items)
    if key := sort.removeprefix("-"):
        is_inverted = key == "value" and unit is not None and not unit.higher_is_better
        listed.sort(key=lambda item: getattr(item, key) or 0, reverse=sort.startswith("-") != is_inverted)
    values = short_names(sorted({item.cohort[by] for item in items}))
    by_age = sides_by_age(store, settings, by, list(values), selection)
    return render(
        request,
        "cohorts.html",
        cohorts=[(item, heat_map.shade(item, overall.value, metric)) for item in listed],
        grid=grid,
        chart=over_time(_lines(worse_first(items[: heat_map.MAX_ROWS]), chart_step), metric, unit=unit),
        step=chart_step,
        comparable={f"{by}={value}": label for value, label in values.items()},
        sides=by_age or _sides_by_level(items, by, metric),
        sides_by_age=by_age is not None,
        **form,
    )


def _lines(items: Sequence[CohortLevel], step: int) -> list[Line]:
    drawn = items[:_MAX_LINES]
    labels = {name: short_names(item.cohort[name] for item in drawn) for name in drawn[0].cohort}
    return [
        Line(
            " / ".join(labels[name][value] for name, value in item.cohort.items()),
            f"s{index}",
            metric_points(item.series, step, intervals=len(items) <= _MAX_LINES_WITH_INTERVALS),
        )
        for index, item in enumerate(drawn)
    ]


def _sides_by_level(items: Sequence[CohortLevel], by: str, metric: str) -> Sides | None:
    """Pair the worst cohort, which is the first item, with the largest other. The worse is the candidate."""
    worst = items[0]
    others = [item for item in items if item.cohort[by] != worst.cohort[by]]
    if not others:
        return None
    pair = [max(others, key=lambda item: item.runs), worst]
    pair.sort(key=lambda item: -item.value if metric.startswith(SCORE) else item.value)
    return Sides(*(item.cohort[by] for item in pair))
