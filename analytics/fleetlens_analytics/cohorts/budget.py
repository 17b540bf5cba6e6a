"""How the allowance of false alarms is shared out, as thresholds in nats.

A test that starts at each minute and may err with a chance of w / (minutes in the interval) errs w
times an interval at most. The shares w, over all metrics and cohorts, add up to 1 (Bonferroni).
"""

import math
from collections.abc import Iterable

from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, SCORE
from fleetlens_core.clock import DAY, MINUTE, nanoseconds
from fleetlens_core.settings.cohorts import CohortSettings

_RELEASES_SHARE = 0.2
_FEWEST_RELEASES_A_DAY = 10
# Against 1 for any other metric: these are what people most want to hear of early.
_SCORE_WEIGHT = 12
_FAILURE_WEIGHT = 4


def signs(metric: str) -> tuple[int, ...]:
    """The directions that are watched: 1 for the worse, and for scores -1 for the better."""
    return (1, -1) if metric.startswith(SCORE) else (1,)


def _weight(metric: str, sign: int) -> int:
    if metric.startswith(SCORE):
        return _SCORE_WEIGHT if sign > 0 else 1
    return _FAILURE_WEIGHT if metric == FAILURE_RATE else 1


class Budget:
    """One metric's share, in one direction."""

    def __init__(self, settings: CohortSettings, metrics: Iterable[str], metric: str, sign: int) -> None:
        self._interval = nanoseconds(settings.false_alarm_interval)
        total = sum(_weight(each, way) for each in {*metrics, metric} for way in signs(each))
        self._cost = math.log(total / _weight(metric, sign))
        self.any_onset = math.log(self._interval / MINUTE / (1 - _RELEASES_SHARE)) + self._cost
        """For a change that may begin at any minute, before the cohort's own cost is added."""

    def from_birth(self, values: int, span: int) -> float:
        """For a release, whose onset is known, where `values` of release dimensions were seen in `span`."""
        a_day = max(_FEWEST_RELEASES_A_DAY, values * DAY / max(span, DAY))
        return math.log(max(a_day * self._interval / DAY, 1) / _RELEASES_SHARE) + self._cost
