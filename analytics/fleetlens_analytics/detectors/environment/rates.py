"""How often the environment usually fails an agent's runs, and the evidence that it now does so more."""

import math
from collections import deque
from dataclasses import dataclass, field

from fleetlens_analytics.detectors.environment.trials import AGENT, NODE, Suspect, Trial
from fleetlens_core.clock import MINUTE

MILD, SEVERE = 4, 30
"""The rises that are looked for, as ratios of odds."""

_LEAST_USUAL = 0.01  # a spotless past must not make two unlucky runs a fault
_MOST_USUAL = 0.25  # no past excuses more than this, so what is broken from the first run is found too
_MOST_AMONG_NODES = 0.9
_MEMORY = 8000  # runs of an agent, after which its counts are halved
_RECENT = 1000  # runs of an agent that attribution can look back on
_RETRIES_WITHIN = 5 * MINUTE
_MOST_SESSIONS = 1000


def raised(rate: float, odds: float) -> float:
    return odds * rate / (1 - rate + odds * rate)


def log_ratio(failed: bool, rate: float, against: float) -> float:
    return math.log(rate / against if failed else (1 - rate) / (1 - against))


class Record:
    """One agent's past."""

    def __init__(self, agent: str) -> None:
        self.recent: deque[Trial] = deque(maxlen=_RECENT)
        self._whole = Suspect(AGENT, agent)
        self._runs: dict[Suspect, float] = {}
        self._failures: dict[Suspect, float] = {}
        self._failed_sessions: dict[str, int] = {}

    def is_retry(self, failure: Trial) -> bool:
        """One user who tries again and again is one witness."""
        if not failure.session_id:
            return False
        last = self._failed_sessions.get(failure.session_id)
        if last is not None and abs(failure.at - last) < _RETRIES_WITHIN:
            return True
        self._failed_sessions[failure.session_id] = failure.at
        if len(self._failed_sessions) > _MOST_SESSIONS:
            del self._failed_sessions[next(iter(self._failed_sessions))]
        return False

    def add(self, outcomes: dict[Suspect, bool]) -> None:
        for suspect, failed in outcomes.items():
            self._runs[suspect] = self._runs.get(suspect, 0) + 1
            if failed:
                self._failures[suspect] = self._failures.get(suspect, 0) + 1
        if self._runs[self._whole] > _MEMORY:
            self._runs = {suspect: runs / 2 for suspect, runs in self._runs.items() if runs > 1}
            self._failures = {s: count / 2 for s, count in self._failures.items() if s in self._runs}

    def usual(self, suspect: Suspect) -> float:
        """A high estimate: two standard errors up. Nodes should be alike, so a node is judged by the
        others. Tools and providers differ by nature, so each is judged by its own past."""
        runs, failures, most = self._runs.get(suspect, 0), self._failures.get(suspect, 0), _MOST_USUAL
        if suspect.kind == NODE:
            runs = self._runs.get(self._whole, 0) - runs
            failures, most = self._failures.get(self._whole, 0) - failures, _MOST_AMONG_NODES
        mean = (failures + 1) / (runs + 2)
        return min(max(mean + 2 * math.sqrt(mean * (1 - mean) / (runs + 3)), _LEAST_USUAL), most)


@dataclass(slots=True)
class Rise:
    """Page's CUSUM of Bernoulli log likelihood ratios, for a mild and for a severe rise.

    While runs fail independently and no more often than usual, each ratio is a nonnegative
    supermartingale. By Ville's inequality, one that starts at a given run ever reaches h with a
    chance of at most exp(-h), however often it is looked at.
    """

    mild: float = 0
    severe: float = 0
    mild_since: int = 0
    severe_since: int = 0
    usual: dict[str, float] = field(default_factory=dict)
    """By agent, as it stood when the rise began, so that a fault does not raise its own bar."""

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
