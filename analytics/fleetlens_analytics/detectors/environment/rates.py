"""How often the environment usually fails an agent's runs, and the test for a rise in that rate."""

import math
from collections import deque
from dataclasses import dataclass, field

from fleetlens_core.clock import MINUTE
from fleetlens_core.model.blame import AGENT, NODE, EnvironmentRun, Suspect

MILD, SEVERE = 4, 30
"""The two sizes of rise that are tested for, as odds ratios."""

_MIN_USUAL_RATE = 0.01  # so that two unlucky runs after a perfect history are not a fault
_MAX_USUAL_RATE = 0.25  # so that something which has always been broken is still found
_MAX_USUAL_NODE_RATE = 0.9
_HALVE_COUNTS_AFTER = 8000  # runs of one agent; halving makes old runs count less
_RECENT_RUNS = 1000  # runs of one agent that are kept for deciding which suspect is at fault
_RETRIES_WITHIN = 5 * MINUTE
_MAX_SESSIONS = 1000


def raised(rate: float, odds: float) -> float:
    """Return the rate whose odds are `odds` times the odds of `rate`."""
    return odds * rate / (1 - rate + odds * rate)


def log_ratio(failed: bool, rate: float, against: float) -> float:
    """Return the log likelihood ratio of one run's outcome, for the failure rate `rate` over `against`."""
    return math.log(rate / against if failed else (1 - rate) / (1 - against))


class AgentHistory:
    """One agent's recent runs, and how often each suspect has failed them."""

    def __init__(self, agent: str) -> None:
        self.recent: deque[EnvironmentRun] = deque(maxlen=_RECENT_RUNS)
        self._agent = Suspect(AGENT, agent)
        self._runs: dict[Suspect, float] = {}
        self._failures: dict[Suspect, float] = {}
        self._failed_sessions: dict[str, int] = {}

    def is_retry(self, failure: EnvironmentRun) -> bool:
        """Record a failure, and return True if its session failed a moment ago. Retries count only once."""
        if not failure.session_id:
            return False
        last = self._failed_sessions.get(failure.session_id)
        if last is not None and abs(failure.at - last) < _RETRIES_WITHIN:
            return True
        self._failed_sessions[failure.session_id] = failure.at
        if len(self._failed_sessions) > _MAX_SESSIONS:
            del self._failed_sessions[next(iter(self._failed_sessions))]
        return False

    def add(self, outcomes: dict[Suspect, bool]) -> None:
        for suspect, failed in outcomes.items():
            self._runs[suspect] = self._runs.get(suspect, 0) + 1
            if failed:
                self._failures[suspect] = self._failures.get(suspect, 0) + 1
        if self._runs[self._agent] > _HALVE_COUNTS_AFTER:
            self._runs = {suspect: runs / 2 for suspect, runs in self._runs.items() if runs > 1}
            self._failures = {s: count / 2 for s, count in self._failures.items() if s in self._runs}

    def usual_rate(self, suspect: Suspect) -> float:
        """Return a high estimate of the suspect's usual failure rate: the mean plus two standard errors.

        Nodes should all behave alike, so a node is compared with the other nodes. Tools and providers
        naturally differ, so each is compared with its own history.
        """
        runs, failures, most = self._runs.get(suspect, 0), self._failures.get(suspect, 0), _MAX_USUAL_RATE
        if suspect.kind == NODE:
            runs = self._runs.get(self._agent, 0) - runs
            failures, most = self._failures.get(self._agent, 0) - failures, _MAX_USUAL_NODE_RATE
        mean = (failures + 1) / (runs + 2)
        return min(max(mean + 2 * math.sqrt(mean * (1 - mean) / (runs + 3)), _MIN_USUAL_RATE), most)


@dataclass(slots=True)
class RiseTest:
    """Page's CUSUM of Bernoulli log likelihood ratios, for a mild and for a severe rise in a failure rate.

    While runs fail independently and no more often than usual, each likelihood ratio is a nonnegative
    supermartingale. So by Ville's inequality, a sum that starts at a given run ever reaches h with a
    probability of at most exp(-h), however often it is checked.
    """

    mild: float = 0
    severe: float = 0
    mild_since: int = 0
    severe_since: int = 0
    usual: dict[str, float] = field(default_factory=dict)
    """Each agent's usual rate when the rise began. It is fixed so that a fault cannot raise its baseline."""

    @property
    def evidence(self) -> float:
        return max(self.mild, self.severe)

    @property
    def onset(self) -> int:
        return self.severe_since if self.severe >= self.mild else self.mild_since

    def add(self, failed: bool, usual: float, at: int) -> None:
        if failed:
            self.mild_since = min(self.mild_since, at) if self.mild else at
            self.severe_since = min(self.severe_since, at) if self.severe else at
        self.mild = max(0, self.mild + log_ratio(failed, raised(usual, MILD), usual))
        self.severe = max(0, self.severe + log_ratio(failed, raised(usual, SEVERE), usual))
