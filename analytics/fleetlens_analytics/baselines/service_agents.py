"""Learns which agents each service runs, so that an open run can be held to its agent's ceilings."""

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_core.clock import DAY
from fleetlens_core.model.learned import Learned
from fleetlens_core.queries.learned import learn, read_learned
from fleetlens_core.queries.summaries.baselines import RecentRuns, agents_by_service, count_traces

UNKNOWN_AGENT = ""
"""In a service's agents, this says that there are too many to list."""

_SERVICE_AGENTS = "service_agents"
_HAS_RUN = "agent_has_run"
_MIN_RUNS = 20  # an agent that is in none of 20 runs has under 15% of the traffic, at 95% confidence
_MAX_AGENTS = 50


def agents_of_service(learned: Learned, service: str) -> set[str]:
    """Return the agents of the service's complete runs. It is empty until the service has had enough runs."""
    return set(learned.get(_SERVICE_AGENTS, service, list[str]) or ())


def has_run(learned: Learned, agent: str) -> bool:
    """Return True if the agent is among any service's agents."""
    return bool(learned.get(_HAS_RUN, agent, bool))


class ServiceAgents(Learner):
    """An agent stays in its service's list after it has left the window, because it may run only weekly."""

    name = "service_agents"
    window = DAY

    def learn(self, recent: RecentRuns) -> int:
        earlier = read_learned(self.store)
        services: dict[str, list[str]] = {}
        for service, runs, agents in agents_by_service(self.store, recent, _MAX_AGENTS + 1):
            before = agents_of_service(earlier, service)
            if before or runs >= _MIN_RUNS:
                names = sorted({*before, *agents})
                services[service] = names if len(names) <= _MAX_AGENTS else [UNKNOWN_AGENT]
        learn(self.store, _SERVICE_AGENTS, services)
        learn(self.store, _HAS_RUN, {agent: True for names in services.values() for agent in names if agent})
        return count_traces(self.store, recent)
