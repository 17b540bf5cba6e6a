"""Learns how many equal results each tool gives in runs that end well, as a poll or a scroll does.

Tools are told apart by service, because an open run may not know its agent yet. A loop that was proved is
never learned from, so a bug that lasts does not become normal.
"""

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_core.clock import DAY
from fleetlens_core.model.learned import Learned
from fleetlens_core.queries.learned import learn
from fleetlens_core.queries.summaries.baselines import RecentRuns, count_traces
from fleetlens_core.queries.summaries.loops import healthy_repeats

USUAL_REPEATS = "usual_repeats"

_MIN_RUNS = 10


def usual_rounds(learned: Learned, service: str, tool: str) -> int:
    """Return 0 if nothing has been learned about the tool."""
    return learned.get(USUAL_REPEATS, f"{service}\n{tool}", int) or 0


class UsualRepeats(Learner):
    name = "usual_repeats"
    window = DAY

    def learn(self, recent: RecentRuns) -> int:
        found = healthy_repeats(self.store, recent, _MIN_RUNS)
        learn(self.store, USUAL_REPEATS, {f"{service}\n{tool}": rounds for service, tool, rounds in found})
        return count_traces(self.store, recent)
