"""The Comparison page, which asks whether a candidate cohort is worse than a baseline."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from fleetlens_analytics.cohorts.compare.gate import MARGIN
from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_analytics.cohorts.compare.runs import check_gates
from fleetlens_analytics.cohorts.selection import check_dimensions, parse_cohort
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.reports import CompareQuery
from fleetlens_api.pages.cohort_forms import form_values
from fleetlens_api.pages.formats import metric_label
from fleetlens_api.pages.forms import FormRoute, Mistake, checking, on_mistake
from fleetlens_api.pages.parameters import CohortWhereDep, FormText, Period, PeriodDep
from fleetlens_api.pages.rendering import pairs, render
from fleetlens_api.services.cohorts import Selection, common_values, compare_cohorts, sides_by_age
from fleetlens_core.clock import to_datetime
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings

router = APIRouter(route_class=FormRoute)

_Conditions = Annotated[tuple[FormText, ...], Query(max_length=8)]


def _form(request: Request, period: Period | None = None, where: list[str] | None = None) -> dict[str, Any]:
    given, form = request.query_params, form_values(request, period, where)
    gates = list(filter(None, given.getlist("metric")))
    return form | {
        "metrics": form["metrics"] | {name: metric_label(name) for name in gates},
        "gates": gates,
        "sides": {side: list(filter(None, given.getlist(side))) for side in ("baseline", "candidate")},
        "margin": given.get("margin") or MARGIN,
        "suggestions": [],
        "comparison": None,
    }


def _show_form(request: Request, mistake: Mistake) -> Response:
    return render(request, "comparison.html", status=mistake.status, mistake=mistake, **_form(request))


@router.get("/cohorts/compare")
@on_mistake(_show_form)
def show_comparison(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    period: PeriodDep,
    where: CohortWhereDep,
    baseline: _Conditions = (),
    candidate: _Conditions = (),
    metric: Annotated[tuple[FormText, ...], Query(max_length=20)] = (),
    margin: FormText = "",
) -> Response:
    form = _form(request, period, where)
    if not baseline and not candidate:
        return render(request, "comparison.html", **form)
    old, new = _side("baseline", baseline, settings), _side("candidate", candidate, settings)
    if old == new:
        raise ApiError(Code.INVALID, "candidate: this is the same cohort as the baseline.")
    with checking("metric"):
        check_gates(form["gates"], settings)
    query = CompareQuery(
        baseline=pairs(old),
        candidate=pairs(new),
        where=where,
        metric=form["gates"],
        margin=_margin(margin),
        since=to_datetime(period.since),
        until=to_datetime(period.until),
    )
    comparison = compare_cohorts(store, settings, query)
    selection = Selection(period.since, period.until, parse_cohort(where))
    dimension = next((name for name in new if old.get(name) != new[name]), next(iter(new)))
    values = [old.get(dimension, ""), new[dimension]]
    by_age = sides_by_age(store, settings, dimension, values, selection)
    form |= {
        "comparison": comparison,
        "summary": _with_labels(comparison),
        "baseline_is_newer": by_age is not None and by_age.candidate == old.get(dimension),
        "suggestions": [
            f"{dimension}={each}" for each in common_values(store, settings, dimension, selection)
        ],
    }
    return render(request, "comparison.html", **form)


def _side(field: str, conditions: Sequence[str], settings: Settings) -> dict[str, str]:
    with checking(field):
        if not (cohort := parse_cohort(filter(None, conditions))):
            raise FleetlensError("name a cohort, such as prompt_version=v2.")
        check_dimensions(cohort, settings)
    return cohort


def _margin(text: str) -> float:
    """Read `0.05` or `5%`."""
    number = text.strip().removesuffix("%")
    try:
        margin = float(number) / (100 if "%" in text else 1) if number else MARGIN
    except ValueError:
        margin = 0
    if not 0.001 <= margin <= 1:
        raise ApiError(Code.INVALID, "margin: give a number from 0.001 to 1, or a percentage such as 5%.")
    return margin


def _with_labels(comparison: Comparison) -> str:
    """Return the summary with each metric named as in the table, and not as on the command line."""
    names = sorted((each.metric for each in comparison.metrics if not each.metric.isalpha()), key=len)
    if not names:
        return comparison.summary
    pattern = rf"(?<![\w:])(?:{'|'.join(map(re.escape, reversed(names)))})(?!\w)"
    return re.sub(pattern, lambda name: f"“{metric_label(name[0])}”", comparison.summary)
