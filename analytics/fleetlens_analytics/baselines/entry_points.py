"""Learns which services are entry points: their callers pass a trace context, but never export spans.

A span of such a service whose remote parent is missing is a root, not an orphan.
"""

from fleetlens_analytics.baselines.learner import Learner
from fleetlens_analytics.runs.tree import ENTRY_POINTS
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.queries.learned import learn
from fleetlens_core.queries.summaries.baselines import RecentRuns, count_traces, remote_parent_shares

_MIN_TRACES = 20  # if none of 20 parents arrived, at least 85% never do, at 95% confidence
_MAX_ARRIVED_SHARE = 0.01


class EntryPoints(Learner):
    """Only closed traces count, because the caller of an open trace may not have finished yet."""

    name = "entry_points"
    window = 6 * HOUR
    min_wait = max_wait = 5 * MINUTE  # until it is learned, every trace of the service looks incomplete

    def learn(self, recent: RecentRuns) -> int:
        traces = count_traces(self.store, recent)
        if traces >= _MIN_TRACES:
            shares = remote_parent_shares(self.store, recent, _MIN_TRACES)
            is_entry_point = {service: share <= _MAX_ARRIVED_SHARE for service, share in shares.items()}
            learn(self.store, ENTRY_POINTS, is_entry_point)
        return traces
