"""The release gate."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from fleetlens_analytics.cohorts.compare.gate import MARGIN, Question
from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_analytics.cohorts.compare.runs import compare_stored
from fleetlens_analytics.cohorts.selection import parse_cohort
from fleetlens_api.dependencies import LimitsDep, SettingsDep, StoreDep
from fleetlens_api.models import Model
from fleetlens_api.parameters import DimensionValue, Since, Text, Until, time_range

router = APIRouter(prefix="/api/v1", tags=["cohorts"])


class CompareQuery(Model, extra="forbid"):
    baseline: list[DimensionValue] = Field(min_length=1, max_length=8)
    """`DIMENSION=VALUE`. Repeat it for runs that match several."""
    candidate: list[DimensionValue] = Field(min_length=1, max_length=8)
    """As `baseline`."""
    where: list[DimensionValue] = Field(default=[], max_length=8)
    """Narrows both sides."""
    metric: list[Text] = Field(default=[], max_length=20)
    """The metrics that gate. By default the scores and `failure_rate`."""
    margin: float = Field(default=MARGIN, ge=0.001, le=1)
    """The overall loss that a pass has to rule out: 0.1 is 10 points, or 10% more tokens, cost or latency."""
    since: Since = None
    until: Until = None


@router.get("/compare")
def compare_cohorts(
    store: StoreDep, settings: SettingsDep, limits: LimitsDep, query: Annotated[CompareQuery, Query()]
) -> Comparison:
    """Whether the candidate is worse than the baseline on the same work, overall and by task category."""
    sides = parse_cohort(query.baseline), parse_cohort(query.candidate)
    question = Question(*sides, query.metric, query.margin, settings.cohorts)
    since, until = time_range(query.since, query.until)
    where = parse_cohort(query.where)
    return compare_stored(store, settings, question, where=where, since=since, until=until, limits=limits)
