"""Measures metrics by cohort, and compares two cohorts."""

from fleetlens_analytics.cohorts.compare.gate import Question
from fleetlens_analytics.cohorts.compare.report import Comparison
from fleetlens_analytics.cohorts.compare.runs import compare_stored
from fleetlens_analytics.cohorts.compare.sides import common_values, sides_by_age
from fleetlens_analytics.cohorts.query import (
    Cohorts,
    metric_names,
    query_cohorts,
    query_cohorts_by_time_steps,
    query_means,
    time_with_values,
)
from fleetlens_analytics.cohorts.selection import parse_cohort
from fleetlens_api.models.reports import CohortQuery, CompareQuery
from fleetlens_api.services.parameters import time_range, to_nanoseconds
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.queries.summaries.cohorts import Selection
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# The pages use these imports too. The functions already have the form of a service, so they need no wrapper.
__all__ = [
    "Selection", "common_values", "compare_cohorts", "list_cohorts", "metric_names",
    "query_cohorts_by_time_steps", "query_means", "sides_by_age", "time_with_values",
]  # fmt: skip


def list_cohorts(store: Store, settings: Settings, query: CohortQuery) -> Cohorts:
    since, _ = time_range(query.since, query.until)
    until = to_nanoseconds(query.until) if query.until else max(store.clock.now(), since)
    return query_cohorts(
        store,
        settings,
        query.metric,
        by=query.by,
        where=parse_cohort(query.where),
        since=since if query.since else max(until - DAY, 0),
        until=until,
        step=query.step * SECOND if query.step else None,
        sort=query.sort,
        limit=query.limit,
    )


def compare_cohorts(store: Store, settings: Settings, query: CompareQuery) -> Comparison:
    baseline, candidate = parse_cohort(query.baseline), parse_cohort(query.candidate)
    question = Question(baseline, candidate, query.metric, query.margin, settings.cohorts)
    since, until = time_range(query.since, query.until)
    where, limits = parse_cohort(query.where), settings.queries.limits()
    return compare_stored(store, settings, question, where=where, since=since, until=until, limits=limits)
