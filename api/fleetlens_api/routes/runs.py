"""Runs."""

from typing import Annotated

from fastapi import APIRouter, Query

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models import Run
from fleetlens_api.paging import Page
from fleetlens_api.parameters import TraceId
from fleetlens_api.services import runs

router = APIRouter(prefix="/api/v1", tags=["runs"])


@router.get("/runs")
def list_runs(store: StoreDep, settings: SettingsDep, query: Annotated[runs.RunQuery, Query()]) -> Page[Run]:
    """Every run, kept or not, newest first. `since` and `until` apply to `started_at`."""
    return runs.list_runs(store, settings, query)


@router.get("/runs/{trace_id}")
def get_run(store: StoreDep, settings: SettingsDep, trace_id: TraceId) -> Run:
    """One run, open or closed, with the detectors' live verdicts."""
    return runs.get_run(store, settings, trace_id)
