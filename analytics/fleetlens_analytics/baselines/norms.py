"""Learns each agent's usual number of calls, tokens, cost and duration."""

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_core.clock import DAY
from fleetlens_core.model.norm import NORMS
from fleetlens_core.queries.learned import learn
from fleetlens_core.queries.summaries.baselines import RecentRuns, norms_by_agent, settled_services

_MIN_RUNS = 30
# Short runs finish first. While many runs are open, the finished ones would make every long run look
# unusual. The share is measured by service, because an open run may not know its agent yet.
_MAX_OPEN_SHARE = 0.2


class Norms(Learner):
    name = "norms"
    window = DAY

    def learn(self, recent: RecentRuns) -> int:
        runs, services = settled_services(self.store, recent, _MAX_OPEN_SHARE)
        if runs >= _MIN_RUNS and services:
            learn(self.store, NORMS, norms_by_agent(self.store, recent, services, _MIN_RUNS))
        return runs
