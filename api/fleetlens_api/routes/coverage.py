"""What the detectors cannot see."""

from dataclasses import asdict
from datetime import datetime

from fastapi import APIRouter

from fleetlens_analytics.coverage.ids_in_names import Attribute
from fleetlens_analytics.coverage.report import coverage
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_api.dependencies import LimitsDep, StoreDep
from fleetlens_api.models import Model
from fleetlens_api.models.kinds import FindingKind
from fleetlens_api.parameters import Since, Text, Until, time_range
from fleetlens_core.clock import DAY, to_datetime

router = APIRouter(prefix="/api/v1", tags=["coverage"])


class BlindSpot(Model):
    gap: Gap
    runs: int
    """How many of the agent's runs have this gap."""
    problem: str
    blinds: list[FindingKind]
    """The findings that may be missed in these runs."""
    fix: str
    models: list[str]
    """The commonest models in these runs."""
    example: str
    """The trace id of one of them."""


class AgentCoverage(Model):
    agent: str
    """Agents whose names hold an id are listed as one, under their pattern in `ids_in_names`."""
    runs: int
    blind_spots: list[BlindSpot]
    """Commonest first."""


class IdInName(Model):
    """Names that many runs should share, but that differ from run to run."""

    attribute: Attribute
    names: int
    """How many such names there are."""
    patterns: list[str]
    """The names with `<id>` in place of what varies, commonest first."""
    example_name: str
    example: str
    """The id of a trace with that name."""
    problem: str
    fix: str


class ClockSkew(Model):
    """A service that sends spans from a clock which is steadily wrong, or with a steady delay."""

    service: str
    offset_seconds: float
    """Its clock minus Fleetlens's, so negative is behind. The median, if its hosts differ."""
    runs: int
    """How many runs have spans from such a clock."""
    nodes: list[str]
    """Up to five of those runs' nodes, where they are known."""
    last_seen: datetime
    example: str
    """The trace id of the latest of them."""
    problem: str
    fix: str


class Coverage(Model):
    items: list[AgentCoverage]
    """The 1,000 agents with the most runs, by name."""
    ids_in_names: list[IdInName]
    """At most one for each attribute. Empty when `agent` is given."""
    clock_skews: list[ClockSkew]
    """Up to 100, those with the most runs first."""


@router.get("/coverage")
def get_coverage(
    store: StoreDep, limits: LimitsDep, since: Since = None, until: Until = None, agent: Text | None = None
) -> Coverage:
    """For each agent, which detectors are blind and the fix; and any ids in names or wrong clocks.

    `since` and `until` apply to when runs first arrived. Without `since` the period is one day.
    """
    start, end = time_range(since, until)
    if since is None:
        start = max(0, min(end, store.clock.now()) - DAY)
    report = coverage(store, start, end, agent=agent or "", limits=limits)
    return Coverage(
        items=[AgentCoverage.model_validate(asdict(each)) for each in report.agents],
        ids_in_names=[IdInName.model_validate(each, from_attributes=True) for each in report.ids_in_names],
        clock_skews=[
            ClockSkew.model_validate(asdict(each) | {"last_seen": to_datetime(each.last_seen)})
            for each in report.clock_skews
        ],
    )
