"""The Judges page: what judging costs, why calls fail, and how well judges and symptoms agree with scores."""

from fastapi import APIRouter, Request, Response

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.pages.parameters import FormText, PeriodDep
from fleetlens_api.pages.rendering import render
from fleetlens_api.services.agreement import get_agreement
from fleetlens_api.services.judges import list_judges
from fleetlens_core.clock import to_datetime
from fleetlens_core.store.errors import OverLimitError

router = APIRouter()


@router.get("/judges")
def show_judges(
    request: Request, store: StoreDep, settings: SettingsDep, period: PeriodDep, agent: FormText = ""
) -> Response:
    since, until = to_datetime(period.since), to_datetime(period.until)
    try:
        agreement = get_agreement(store, settings, since, until, agent.strip() or None)
    except OverLimitError:
        agreement = None  # the page must still show whether the judges work
    return render(
        request,
        "judges.html",
        period=period,
        judges=[] if store.within else list_judges(store, settings, since, until).items,
        agent=agent.strip(),
        agreement=agreement,
    )
