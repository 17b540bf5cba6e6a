"""Predicts the smallest loss that the scan would find, from an agent's traffic. This module does no I/O.

Method: apply the rules of `confirmation.py` to the result that a given loss would exceed with a probability
of `CHANCE`, by a normal approximation.

Assumptions: the loss comes with a release that gets `AFFECTED_SHARE` of the agent's sessions, traffic is
steady, and values are known when a run ends. It guarantees nothing. `benchmarks/cohorts/power.py` measures
how well it predicts the real scan.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from statistics import NormalDist

from fleetlens_analytics.cohorts.scan.confirmation import MIN_SESSIONS, NO_CONTROL_FACTOR, STANDS_OUT_ERRORS
from fleetlens_analytics.cohorts.scan.predictor import DRIFT_PRIOR, DRIFT_TIME, PERIOD_BEFORE_ONSET
from fleetlens_analytics.statistics.sequential import shift_evidence
from fleetlens_core.clock import DAY

AFFECTED_SHARE = 0.4
CHANCE = 0.8
MIN_EARLIER_RUNS = 200
"""The scan starts on a metric when this many runs have a value for it."""

_BAD_LUCK = NormalDist().inv_cdf(CHANCE)  # standard errors by which the loss may seem smaller than it is
# The predictor fits a level for every tenant, task and pair, so it is less certain than one plain mean. In
# simulated fleets of a few thousand runs, it was as certain as the mean of about this share of them.
_REFERENCE_WORTH = 0.5
_RUNS_A_DAY = [tens * 10**zeros for zeros in range(1, 5) for tens in range(10, 100)]


@dataclass(frozen=True)
class Traffic:
    """One agent's runs that have a value for one metric, which is a score or a rate."""

    runs_a_day: float
    earlier_runs: float
    """How many of them the scan holds in memory."""
    badness: float
    """Their mean badness."""
    inflation: float
    """The variance of their mean, over that of as many independent runs that are each 0 or 1."""
    session_runs: float
    """The size of the session that a typical run is in."""


@dataclass(frozen=True)
class Rules:
    threshold: float
    """The evidence, in nats, that a release needs."""
    min_effect: float


def smallest_loss(traffic: Traffic, rules: Rules, within: int) -> float | None:
    """Return the smallest rise in badness that is found `within` this time, in whole percentage points.

    Return None if even a release whose runs are all bad would not be found.
    """
    losses = [points / 100 for points in range(1, int(100 * (1 - traffic.badness) + 1e-9) + 1)]
    first = bisect_left(losses, True, key=lambda loss: _is_found(loss, traffic, rules, within))
    return losses[first] if first < len(losses) else None


def runs_a_day_needed(loss: float, traffic: Traffic, rules: Rules) -> int | None:
    """Return about how many runs a day need a value for `loss` to be found in a day, after a day of them."""

    def is_enough(runs: int) -> bool:
        more = replace(traffic, runs_a_day=runs, earlier_runs=max(traffic.earlier_runs, runs))
        return _is_found(loss, more, rules, DAY)

    first = bisect_left(_RUNS_A_DAY, True, key=is_enough)
    return _RUNS_A_DAY[first] if first < len(_RUNS_A_DAY) and traffic.badness + loss <= 1 else None


def _is_found(loss: float, traffic: Traffic, rules: Rules, within: int) -> bool:
    runs = traffic.runs_a_day * within / DAY
    sessions = AFFECTED_SHARE * runs / traffic.session_runs
    if sessions - _BAD_LUCK * math.sqrt(sessions) < MIN_SESSIONS:
        return False
    before, after = traffic.badness, min(traffic.badness + loss, 1)
    # These three are effective numbers of independent runs.
    affected = AFFECTED_SHARE * runs / traffic.inflation
    others = (1 - AFFECTED_SHARE) * runs / traffic.inflation
    reference = _REFERENCE_WORTH * (others + _worth_of_past(traffic, within) / traffic.inflation)
    affected_variance, run_variance = after * (1 - after) / affected, before * (1 - before)
    error = math.sqrt(affected_variance + run_variance / reference)
    # Luck also decides how many sessions the release gets, and the evidence grows with their number.
    seen = loss - _BAD_LUCK * math.hypot(error, loss / 2 / math.sqrt(sessions))
    if seen <= 0 or shift_evidence(before + seen, affected, before, reference, True) < rules.threshold:
        return False
    stands_out = (1 - AFFECTED_SHARE) * runs >= 3 * MIN_SESSIONS and seen > STANDS_OUT_ERRORS * math.sqrt(
        affected_variance + run_variance / others
    )
    if stands_out:
        return seen - 2 * error >= rules.min_effect
    return seen - 3 * error >= NO_CONTROL_FACTOR * rules.min_effect


def _worth_of_past(traffic: Traffic, within: int) -> float:
    """Return how many concurrent runs would say as much about the normal level as the earlier runs do.

    The predictor lets the level drift shortly before an onset and again at it, so the past counts for less.
    """
    drift = DRIFT_PRIOR * traffic.badness * (1 - traffic.badness)
    recent = min(traffic.runs_a_day * PERIOD_BEFORE_ONSET / DAY, traffic.earlier_runs)
    at_onset = recent + 1 / (1 / max(traffic.earlier_runs - recent, 1) + drift)
    return 1 / (1 / at_onset + drift * min(within / DRIFT_TIME, 1))
