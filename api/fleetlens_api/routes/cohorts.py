"""Metrics by cohort, and accepting a cohort's new level."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fleetlens_analytics.cohorts.acceptance import accepted_among, request_acceptance
from fleetlens_analytics.cohorts.query import Cohorts, query_cohorts
from fleetlens_analytics.cohorts.selection import parse_cohort
from fleetlens_analytics.incidents import members
from fleetlens_analytics.incidents.actions import act
from fleetlens_analytics.incidents.reads import standing_levels
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Finding, Model
from fleetlens_api.models.incident import Remark
from fleetlens_api.parameters import DimensionValue, Since, Text, Until, instant, time_range
from fleetlens_api.services.findings import get_finding
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import ActionKind
from fleetlens_core.store import Store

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
def accept_level(
    store: StoreDep, settings: SettingsDep, finding_id: Text, remark: Remark | None = None
) -> Finding:
    """Make a cohort finding's level the normal one. The scan resolves the finding at its next tick."""
    finding = get_finding(store, settings, finding_id)
    if not finding.metric:
        raise ApiError(Code.CONFLICT, "Only a finding on a cohort's metric has a level to accept.")
    if finding.status == FindingStatus.ACTIVE:
        _accept(store, finding_id, remark or Remark())
    elif finding.evidence.get("resolution") != "accepted":
        raise ApiError(Code.CONFLICT, "This finding has already ended.")
    return finding


def _accept(store: Store, finding_id: str, remark: Remark) -> None:
    """Record it on the finding's incident, which ends once all its levels are accepted."""
    member = members.known(store, [finding_id]).get(finding_id)
    levels = {finding_id, *(standing_levels(store, member.incident_id) if member else ())}
    left = levels.difference(accepted_among(store, levels))
    if finding_id not in left:
        return
    if member:  # recorded first, so that a retry after a failure does not skip it
        kind = ActionKind.ACCEPT if left == {finding_id} else ActionKind.ACCEPT_FINDING
        author, note = remark.author or "", remark.note or ""
        act(store, member.incident_id, kind, author=author, note=note, about=finding_id)
    request_acceptance(store, finding_id)
