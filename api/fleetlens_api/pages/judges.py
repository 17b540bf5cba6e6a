"""The Judges page, which shows what judging costs and why calls fail."""

from fastapi import APIRouter, Request, Response

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.pages.parameters import PeriodDep
from fleetlens_api.pages.rendering import render
from fleetlens_api.services.judges import list_judges
from fleetlens_core.clock import to_datetime

router = APIRouter()


@router.get("/judges")
def show_judges(request: Request, store: StoreDep, settings: SettingsDep, period: PeriodDep) -> Response:
    report = list_judges(store, settings, to_datetime(period.since), to_datetime(period.until))
    return render(request, "judges.html", period=period, judges=report.items)
