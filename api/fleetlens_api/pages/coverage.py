"""The Coverage page."""

from fastapi import APIRouter, Request, Response

from fleetlens_analytics.coverage.report import coverage
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.pages.periods import PeriodDep
from fleetlens_api.pages.rendering import render

router = APIRouter()


@router.get("/coverage")
def show_coverage(request: Request, store: StoreDep, limits: LimitsDep, period: PeriodDep) -> Response:
    report = coverage(store, period.since, period.until, limits=limits)
    return render(request, "coverage.html", period=period, report=report)
