"""Metrics by cohort, and accepting a cohort's new level."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fleetlens_analytics.cohorts.acceptance import request_acceptance
from fleetlens_analytics.cohorts.query import Cohorts, query_cohorts
from fleetlens_analytics.cohorts.selection import parse_cohort
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Finding, Model
from fleetlens_api.parameters import DimensionValue, Since, Text, Until, instant, time_range
from fleetlens_api.queries.findings import get_finding
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.rows.finding import FindingStatus

router = APIRouter(prefix="/api/v1", tags=["cohorts"])


class CohortQuery(Model, extra="forbid"):
    metric: Text = "failure_rate"
    """`score:<name>`, `failure_rate`, `loop_rate`, `tokens`, `cost_usd`, `latency_seconds` and others."""
    by: list[Text] = Field(default=[], max_length=2)
    """Dimensions. With none there is one item, for all the runs."""
    where: list[DimensionValue] = Field(default=[], max_length=8)
    """`DIMENSION=VALUE`, which every run has to match."""
    since: Since = None
    until: Until = None
    step: int | None = Field(default=None, ge=1, le=366 * 86_400)
    """Seconds between the points of each cohort's series. At most 1,000 steps."""
    limit: int = Field(default=50, ge=1, le=1000)


@router.get("/cohorts")
def list_cohorts(store: StoreDep, settings: SettingsDep, query: Annotated[CohortQuery, Query()]) -> Cohorts:
    """A metric for each cohort, over every closed run that started in the last day, or the time given."""
    since, _ = time_range(query.since, query.until)
    until = instant(query.until) if query.until else max(store.clock.now(), since)
    return query_cohorts(
        store,
        settings,
        query.metric,
        by=query.by,
        where=parse_cohort(query.where),
        since=since if query.since else max(until - DAY, 0),
        until=until,
        step=query.step * SECOND if query.step else None,
        limit=query.limit,
    )


@router.post("/findings/{finding_id}/accept", status_code=202)
def accept_level(store: StoreDep, settings: SettingsDep, finding_id: Text) -> Finding:
    """Make a cohort finding's level the normal one. The scan resolves the finding at its next tick."""
    finding = get_finding(store, settings, finding_id)
    if not finding.metric:
        raise ApiError(Code.CONFLICT, "Only a finding on a cohort's metric has a level to accept.")
    if finding.status == FindingStatus.ACTIVE:
        request_acceptance(store, finding_id)
    elif finding.evidence.get("resolution") != "accepted":
        raise ApiError(Code.CONFLICT, "This finding has already ended.")
    return finding
