"""The route for judges."""

from fastapi import APIRouter

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.base import Since, Until
from fleetlens_api.services import judges

router = APIRouter()


@router.get("/judges", tags=["judges"])
def list_judges(
    store: StoreDep, settings: SettingsDep, since: Since = None, until: Until = None
) -> judges.Judges:
    """Get each judge's calls, failures, tokens and cost.

    `since` and `until` apply to the start of a call. Without `since`, the range is one day.
    """
    return judges.list_judges(store, settings, since, until)
