"""Builds the coverage report: what each agent's spans lack, which detectors that affects, and the fix."""

from dataclasses import dataclass
from itertools import groupby

from fleetlens_analytics.coverage.advice import ADVICE, fix_for
from fleetlens_analytics.coverage.clock_skews import ClockSkew, clock_skews
from fleetlens_analytics.coverage.ids_in_names import IdInName, ids_in_names
from fleetlens_analytics.coverage.unrecognised import UnrecognisedService, unrecognised_services
from fleetlens_analytics.coverage.unused_mappings import UnusedMapping, unused_mappings
from fleetlens_analytics.detectors.registry import kinds_blinded_by
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.summaries.coverage import GapCount, Period, agents_without_runs, gap_counts
from fleetlens_core.settings import Settings
from fleetlens_core.settings.ceilings import OTHER_AGENTS
from fleetlens_core.store import Store, Values


@dataclass(frozen=True, kw_only=True)
class BlindSpot:
    gap: Gap
    runs: int
    problem: str
    blinds: tuple[Kind, ...]
    """The kinds of finding that may be missed in these runs."""
    fix: str
    models: list[str]
    """The most common models in these runs."""
    instrumentations: list[str]
    """The most common scope names of the spans that have the gap, where the fix depends on them."""
    example: str
    """A trace id."""


@dataclass(frozen=True, kw_only=True)
class AgentCoverage:
    agent: str
    runs: int
    blind_spots: list[BlindSpot]


@dataclass(frozen=True, kw_only=True)
class Coverage:
    agents: list[AgentCoverage]
    """The agents with the most runs, sorted by name."""
    ids_in_names: list[IdInName]
    clock_skews: list[ClockSkew]
    unused_ceilings: list[str]
    """The names under the setting `ceilings` that are the agent of no run."""
    unused_mappings: list[UnusedMapping]
    unrecognised_services: list[UnrecognisedService]


def coverage(
    store: Store,
    settings: Settings,
    since: int = 0,
    until: int = END_OF_TIME,
    *,
    agent: str = "",
    limits: Values = None,
) -> Coverage:
    """Report on the runs that first arrived in the period.

    A report on one agent leaves out what concerns the whole fleet: names, mappings and other services.
    """
    with_ceilings = {name for name in settings.ceilings if name != OTHER_AGENTS and agent in ("", name)}
    period = Period(since, until, agent)
    with_ids = [] if agent else ids_in_names(store, period, limits)
    # Agents whose names hold an id are listed as one agent, under their pattern.
    of_agents = [entry for entry in with_ids if entry.attribute in ("agent", "service")]
    patterns = [pattern for entry in of_agents for pattern in entry.patterns]
    starts = [start for entry in of_agents for start in entry.starts]
    counts = gap_counts(store, period, patterns, starts, limits)
    return Coverage(
        agents=[_agent_coverage(*own) for _, own in groupby(counts, lambda count: count.agent)],
        ids_in_names=with_ids,
        clock_skews=clock_skews(store, period, limits),
        # The settings may name other teams' agents, and attributes that only their spans have.
        unused_ceilings=[] if store.within else agents_without_runs(store, period, with_ceilings, limits),
        unused_mappings=[] if agent or store.within else unused_mappings(store, settings, period, limits),
        unrecognised_services=[] if agent else unrecognised_services(store, period, limits),
    )


def _agent_coverage(total: GapCount, *counts: GapCount) -> AgentCoverage:
    spots = []
    for count in counts:
        # An open run's parents may still arrive, so orphans are measured against the closed runs.
        runs = total.closed_runs if count.gap == Gap.ORPHANS else total.runs
        if count.gap in ADVICE and count.runs >= ADVICE[Gap(count.gap)].min_share * runs:
            spots.append(_blind_spot(count))
    spots.sort(key=lambda spot: -spot.runs)
    return AgentCoverage(agent=total.agent, runs=total.runs, blind_spots=spots)


def _blind_spot(count: GapCount) -> BlindSpot:
    gap, models = Gap(count.gap), [model for model in count.models if model]
    problem, fix = ADVICE[gap].problem, fix_for(gap, count.sources)
    if len(models) == 1:
        fix = fix.replace("models.<name>", f"models.{models[0]}")
    return BlindSpot(
        gap=gap,
        runs=count.runs,
        problem=problem,
        blinds=kinds_blinded_by(gap),
        fix=fix,
        models=models,
        instrumentations=[scope for scope in count.sources if scope],
        example=count.example_trace,
    )
