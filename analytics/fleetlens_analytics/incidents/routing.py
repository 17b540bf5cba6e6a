"""Which incidents a destination takes."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from fleetlens_core.model.incident import Incident
from fleetlens_core.settings.alerts import DestinationSettings


def takes(destination: DestinationSettings, incident: Incident) -> bool:
    """A cohort that spans agents or environments concerns each of them."""
    every_agent = not incident.agent and not incident.agents
    every_environment = bool(incident.cohort or incident.metric) and not incident.environment
    return (
        incident.severity.rank >= destination.min_severity.rank
        and (not destination.kinds or incident.kind in destination.kinds)
        and (every_agent or _any_match([incident.agent, *incident.agents], destination.agents))
        and (every_environment or _any_match([incident.environment], destination.environments))
    )


def routed_agents(destinations: Iterable[DestinationSettings], agents: Sequence[str]) -> list[str]:
    """Return, for each destination that is routed by agent, the first of `agents` that it takes."""
    firsts = (
        next((agent for agent in agents if _any_match([agent], each.agents)), None)
        for each in destinations
        if each.agents
    )
    return [agent for agent in firsts if agent]


def _any_match(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return not patterns or any(
        name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns
    )
