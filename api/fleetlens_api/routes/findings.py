"""Findings."""

from typing import Annotated

from fastapi import APIRouter, Query

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models import Finding
from fleetlens_api.paging import Page
from fleetlens_api.parameters import Text
from fleetlens_api.services import findings

router = APIRouter(prefix="/api/v1", tags=["findings"])


@router.get("/findings")
def list_findings(
    store: StoreDep, settings: SettingsDep, query: Annotated[findings.FindingQuery, Query()]
) -> Page[Finding]:
    """Findings on runs and on cohorts, newest first. `since` and `until` apply to `detected_at`."""
    return findings.list_findings(store, settings, query)


@router.get("/findings/{finding_id}")
def get_finding(store: StoreDep, settings: SettingsDep, finding_id: Text) -> Finding:
    """One finding, with its evidence."""
    return findings.get_finding(store, settings, finding_id)
