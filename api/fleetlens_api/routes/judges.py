"""The routes for judges, and for how well they and symptoms agree with other scores."""

from fastapi import APIRouter

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.base import Since, Text, Until
from fleetlens_api.services import agreement, judges

router = APIRouter()


@router.get("/judges", tags=["judges"])
def list_judges(
    store: StoreDep, settings: SettingsDep, since: Since = None, until: Until = None
) -> judges.Judges:
    """Get each judge's calls, failures, tokens and cost.

    `since` and `until` apply to the start of a call. Without `since`, the range is one day.
    """
    return judges.list_judges(store, settings, since, until)


@router.get("/agreement", tags=["judges"])
def get_agreement(
    store: StoreDep,
    settings: SettingsDep,
    since: Since = None,
    until: Until = None,
    agent: Text | None = None,
) -> agreement.Agreement:
    """Get how well each symptom and each judge agrees with people's scores, and with each other score.

    `since` and `until` apply to the start of a closed run. Without `since`, the range is one day.
    Runs that people choose to score are not a random sample.
    """
    return agreement.get_agreement(store, settings, since, until, agent)
