"""Works out which runs an incident is about, which runs they are compared with, and what makes a run bad."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fleetlens_analytics.cohorts.metrics import (
    ENVIRONMENT_FAILURE_RATE,
    SCORE,
    Scale,
    configured_metrics,
    metric_named,
)
from fleetlens_analytics.cohorts.releases import is_release_dimension
from fleetlens_core.clock import DAY, END_OF_TIME, HOUR
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import FINDING_KINDS, Kind
from fleetlens_core.model.symptom import SYMPTOM, SYMPTOM_RATE, description
from fleetlens_core.queries.summaries import bad_runs
from fleetlens_core.queries.summaries.bad_runs import Problem
from fleetlens_core.queries.summaries.cohort_runs import EXCLUDED
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# The compared runs come from the shortest of these periods before the onset that has enough of them.
_LOOKBACKS = (6 * HOUR, 2 * DAY, 14 * DAY)
_ENOUGH_EARLIER_RUNS = 500
_USUAL_QUANTILE = 0.9
_FLEET_DIMENSIONS = ("agent", "service", "environment")


@dataclass(frozen=True)
class IncidentRuns:
    problem: Problem
    bad_means: str
    """Words that complete "a run is bad if". Empty if the incident is not about bad runs."""
    narrowed_by: Mapping[str, str]
    """The cohort's values that are not releases, such as a tenant. They are not in `problem`, so that they
    can be found as the cause, or be shown to stand in for a better one."""

    @property
    def in_cohort(self) -> Problem:
        """The problem with only the runs that have all of the cohort's values."""
        return replace(self.problem, where={**self.problem.where, **self.narrowed_by})


def runs_of(store: Store, settings: Settings, incident: Incident) -> IncidentRuns:
    known = {*BUILT_IN_DIMENSIONS, *settings.dimensions}
    cohort = {name: value for name, value in incident.cohort.items() if name in known}
    release = {name: value for name, value in cohort.items() if is_release_dimension(name, settings.cohorts)}
    where = {"environment": incident.environment} if incident.environment else {}
    where |= {name: cohort[name] for name in _FLEET_DIMENSIONS if name in cohort}
    if incident.agent_unknown:
        where["service"] = incident.service
    problem = Problem(
        agents=(),
        onset=incident.started_at,
        until=incident.ended_at or END_OF_TIME,
        where=where,
        release=release,
        badness="0",
    )
    problem = _with_period(
        store, settings, replace(problem, agents=_agents(store, settings, incident, problem))
    )
    problem, bad_means = _with_badness(store, settings, problem, incident)
    others = {name: value for name, value in cohort.items() if name not in release and name not in where}
    return IncidentRuns(problem, bad_means, others)


def _agents(store: Store, settings: Settings, incident: Incident, problem: Problem) -> list[str]:
    """An incident lists only its first agents, and none if its cohort spans them."""
    if incident.agent and not incident.agent_unknown and incident.agents in ([], [incident.agent]):
        return [incident.agent]
    if not incident.standing:
        return []
    in_cohort = replace(problem, since=problem.onset, where={**problem.where, **problem.release})
    return list(bad_runs.agents_and_runs(store, in_cohort, settings.queries.limits())) or incident.agents


def _with_period(store: Store, settings: Settings, problem: Problem) -> Problem:
    for lookback in _LOOKBACKS:
        problem = replace(problem, since=max(problem.onset - lookback, 0))
        earlier = replace(problem, until=problem.onset)
        if sum(bad_runs.agents_and_runs(store, earlier, settings.queries.limits()).values()) >= (
            _ENOUGH_EARLIER_RUNS
        ):
            break
    return problem


def _with_badness(
    store: Store, settings: Settings, problem: Problem, incident: Incident
) -> tuple[Problem, str]:
    if (
        incident.is_flood
        or incident.kind not in FINDING_KINDS
        or incident.kind is Kind.SUSPICIOUS_IMPROVEMENT
    ):
        return problem, ""
    if not incident.standing:
        kinds = {"kinds": sorted({incident.kind.value, *incident.kinds})}
        problem = replace(problem, badness=bad_runs.HAS_FINDING, parameters=kinds, incident_id=incident.id)
        return problem, "it has a finding in this incident"
    if incident.metric == ENVIRONMENT_FAILURE_RATE:
        return replace(problem, badness=bad_runs.BLOCKED_BY_ENVIRONMENT), "its environment stopped it"
    return with_metric(store, settings, problem, incident.metric) if incident.metric else (problem, "")


def with_metric(store: Store, settings: Settings, problem: Problem, name: str) -> tuple[Problem, str]:
    """Make a run bad if it is worse than nine in ten compared runs, or in the worse half of a score's scale.

    Also return that rule in words. The runs that the cohort scan leaves out are left out here too.
    """
    metric = configured_metrics(settings).get(name) or metric_named(name)
    badness = f"1 - {metric.sql}" if metric.scale is Scale.SCORE else metric.sql
    problem = replace(problem, badness=f"if({EXCLUDED}, NULL, {badness})", parameters=metric.parameters)
    if name == SYMPTOM_RATE:
        return problem, "it has a symptom"
    if name.startswith(SYMPTOM):
        return problem, description(name.removeprefix(SYMPTOM))
    words = name.removeprefix(SCORE).replace("_", " ")
    if metric.scale is Scale.RATE:
        return problem, f"it counts towards the {words}"
    usual = bad_runs.usual_badness(store, problem, _USUAL_QUANTILE, settings.queries.limits())
    if metric.scale is Scale.AMOUNT:
        if usual is None:
            return problem, ""
        figure = f"{usual:,.0f}" if usual >= 100 else f"{usual:.3g}"
        return replace(problem, threshold=usual), f"its figure for {words} is above {figure}"
    if usual is None or usual >= problem.threshold:
        return problem, f"its {words} score is in the worse half of the scale"
    return replace(problem, threshold=usual), f"its {words} score is worse than in nine of ten compared runs"
