"""Routes for reports that are computed over many runs."""

from typing import Annotated

from fastapi import APIRouter, Query

from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_analytics.cohorts.query import Cohorts
from fleetlens_api.dependencies import SettingsDep, StoreDep
from fleetlens_api.models.base import Since, Text, Until
from fleetlens_api.models.prompts import PromptVariants
from fleetlens_api.models.reports import (
    Budget,
    CohortQuery,
    CompareQuery,
    ContextQuality,
    ContextQualityQuery,
    Coverage,
)
from fleetlens_api.services import cohorts, prompts, reports

router = APIRouter()


@router.get("/cohorts", tags=["cohorts"])
def list_cohorts(store: StoreDep, settings: SettingsDep, query: Annotated[CohortQuery, Query()]) -> Cohorts:
    """Get a metric for each cohort, from all closed runs that started in the time range.

    The default range is the last day.
    """
    return cohorts.list_cohorts(store, settings, query)


@router.get("/compare", tags=["cohorts"])
def compare_cohorts(
    store: StoreDep, settings: SettingsDep, query: Annotated[CompareQuery, Query()]
) -> Comparison:
    """Test whether the candidate is worse than the baseline on the same work, overall and by category."""
    return cohorts.compare_cohorts(store, settings, query)


@router.get("/prompt-variants", tags=["cohorts"])
def list_prompt_variants(store: StoreDep, settings: SettingsDep, agent: Text) -> PromptVariants:
    """List an agent's prompt variants, each with its redacted templates and what changed in it."""
    return prompts.list_variants(store, settings, agent)


@router.get("/budgets", tags=["budgets"])
def get_budget(
    store: StoreDep, settings: SettingsDep, agent: Text, task_category: Text | None = None
) -> Budget:
    """Estimate how many calls and tokens, and how much money and time, an agent's next run will need.

    The estimate uses the agent's latest 5,000 closed runs from the last 30 days. Runs that failed because of
    the environment are left out.
    """
    return reports.get_budget(store, settings, agent, task_category)


@router.get("/context/quality", tags=["context"])
def get_context_quality(
    store: StoreDep, settings: SettingsDep, query: Annotated[ContextQualityQuery, Query()]
) -> ContextQuality:
    """Show how the quality of closed runs changes as they use more of the context window.

    There is one curve for each agent, model and metric. `since` and `until` apply to the end of a run.
    Without `since`, the range is the seven days before `until`.

    Hard tasks both fill the window and fail more often, so a full window may not be the cause of a drop.
    """
    return reports.get_context_quality(store, settings, query)


@router.get("/coverage", tags=["coverage"])
def get_coverage(
    store: StoreDep,
    settings: SettingsDep,
    since: Since = None,
    until: Until = None,
    agent: Text | None = None,
) -> Coverage:
    """Report what each agent's spans are missing, which findings may be missed as a result, and the fix.

    The report also lists names that contain ids, and services with wrong clocks. `since` and `until` apply to
    the time when a run first arrived. Without `since`, the range is one day.
    """
    return reports.get_coverage(store, settings, since, until, agent)
