"""The list of findings, and a finding's own page."""

from typing import Literal

from fastapi import APIRouter, Request, Response

from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.kinds import FindingKind
from fleetlens_api.pages.filters import Field
from fleetlens_api.pages.incident_charts import expected_band
from fleetlens_api.pages.rendering import render
from fleetlens_api.paging import Cursor
from fleetlens_api.parameters import Text
from fleetlens_api.services.findings import FindingQuery, get_finding, list_findings

router = APIRouter()

_PAGE = 50


@router.get("/findings")
def show_findings(
    request: Request,
    store: StoreDep,
    settings: SettingsDep,
    kind: FindingKind | Literal[""] = "",
    agent: Field = "",
    sort: Literal["detected_at", "-detected_at", "wasted_usd", "-wasted_usd"] = "-detected_at",
    cursor: Cursor = None,
) -> Response:
    kinds = [kind] if kind else []
    query = FindingQuery(kind=kinds, agent=agent or None, sort=sort, limit=_PAGE, cursor=cursor)
    page = list_findings(store, settings, query)
    return render(request, "findings.html", page=page, query=query, kind=kind, kinds=list(FindingKind))


@router.get("/findings/{finding_id}")
def show_finding(request: Request, store: StoreDep, settings: SettingsDep, finding_id: Text) -> Response:
    finding = get_finding(store, settings, finding_id)
    chart = expected_band(finding) if finding.evidence.get("series") else None
    return render(request, "finding.html", finding=finding, chart=chart)
