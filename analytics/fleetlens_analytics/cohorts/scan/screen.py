"""The evidence that a finding needs, and the cheap screen that decides when to run the full test."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.cohorts.metrics import FAILURE_RATE, SCORE, SYMPTOM_RATE
from fleetlens_analytics.cohorts.scan.cohort_index import TOO_SMALL, CohortIndex
from fleetlens_analytics.cohorts.scan.history import ABSENT, History
from fleetlens_analytics.cohorts.scan.snapshot import BETTER, WORSE
from fleetlens_analytics.statistics import Floats, Ints
from fleetlens_core.clock import DAY, MINUTE, nanoseconds
from fleetlens_core.settings.analytics import CohortSettings

# How the allowed false alarms are divided. Other metrics have a weight of 1. Scores and the failure rate get
# more, which lowers their thresholds, because people most want to hear about them early. The symptom rate
# weighs as much as a score, because it stands in for one.
_SCORE_WEIGHT = 12
_FAILURE_WEIGHT = 4
_RELEASES_SHARE = 0.2
_MIN_RELEASES_PER_DAY = 10

# The sizes of shift that the CUSUMs are tuned to, in log odds or logarithms. Three are enough, because a
# CUSUM is almost as fast for a shift of half or twice its size.
_SHIFTS = np.array([0.27, 0.7, 1.8], np.float32)[:, None]
_MIN_CARRIED_SUM = 1.5  # smaller sums restart from zero after a refit
_MAX_CARRIED_COHORTS = 2_000
_UNREACHABLE = 1e30

_CohortName = tuple[tuple[int, str], ...]


def directions(metric: str) -> tuple[int, ...]:
    """Return the directions in which a metric is scanned. Only scores are also scanned for improvements."""
    return (WORSE, BETTER) if metric.startswith(SCORE) else (WORSE,)


def _weight(metric: str, direction: int) -> int:
    if metric.startswith(SCORE):
        return _SCORE_WEIGHT if direction == WORSE else 1
    if metric == SYMPTOM_RATE:
        return _SCORE_WEIGHT
    return _FAILURE_WEIGHT if metric == FAILURE_RATE else 1


class Thresholds:
    """The evidence, in nats, that the full test needs for one metric in one direction.

    Method: a Bonferroni correction. A test with threshold h gives a false alarm with a probability of at most
    about exp(-h). The thresholds make these probabilities add up to 1 over all metrics, cohorts and possible
    onsets in `false_alarm_interval`. So on average there is at most one false alarm in that interval.
    """

    def __init__(self, settings: CohortSettings, metrics: Iterable[str], metric: str, direction: int) -> None:
        self._interval = nanoseconds(settings.false_alarm_interval)
        total = sum(_weight(name, each) for name in {*metrics, metric} for each in directions(name))
        self._metric_penalty = math.log(total / _weight(metric, direction))
        self.for_any_onset = math.log(self._interval / MINUTE / (1 - _RELEASES_SHARE)) + self._metric_penalty
        """The threshold for a change that may begin at any minute. The cohort's own penalty must be added."""

    def for_release(self, values: int, duration: int) -> float:
        """Return the threshold for a release. It is lower, because the onset is known to be the first run.

        The rate of releases is estimated from the `values` of release dimensions seen in `duration`.
        """
        per_day = max(_MIN_RELEASES_PER_DAY, values * DAY / max(duration, DAY))
        return math.log(max(per_day * self._interval / DAY, 1) / _RELEASES_SHARE) + self._metric_penalty


@dataclass(frozen=True)
class Residuals:
    """The screen's input. Each array has a row for each run, sorted by `check`."""

    check: Ints
    """The number of the check, counted from 0, that first includes the run. There is a check each minute."""
    cohorts: Ints
    """The numbers of all the cohorts that the run is in."""
    excess: Floats
    variance: Floats
    """`excess` and `variance` are already divided by the predictor's `inflation`."""


class Screen:
    """Keeps three CUSUMs for every cohort, for one metric and direction.

    A CUSUM (cumulative sum) adds up each run's evidence for a shift of a given size, and never drops below
    zero. It stays near zero while the runs are as expected, and climbs steadily after a change.

    The screen assumes that the predictions are exact and that the newest runs are a fair sample, so it raises
    too many alarms to be trusted alone. But an alarm only starts the full test. The screen can therefore
    delay a finding, but it cannot add a false one.
    """

    def __init__(self, history: History, index: CohortIndex, thresholds: Floats, bounded: bool) -> None:
        self._index = index
        self._value_by_code = list(history.value_by_code)
        unnamed = (index.definitions[:, 1] == ABSENT) | (index.definitions[:, 3] == ABSENT)
        unnamed[TOO_SMALL] = True
        self._base_thresholds = np.where(unnamed, _UNREACHABLE, thresholds).astype(np.float32)
        self._thresholds = self._base_thresholds.copy()
        self._sums = np.zeros((len(_SHIFTS), len(index)), np.float32)
        # A run's evidence for a shift is: shift * excess - variance_factor * variance.
        self._variance_factor = np.expm1(_SHIFTS) - _SHIFTS if bounded else _SHIFTS**2 / 2
        self._sums_by_check = self._sums[None]

    def continue_from(self, earlier: "Screen") -> None:
        """Copy the large sums and their raised thresholds from the screen that this one replaces."""
        highest = earlier._sums.max(axis=0)
        carried = np.flatnonzero(highest > _MIN_CARRIED_SUM)
        carried = carried[np.argsort(-highest[carried])[:_MAX_CARRIED_COHORTS]]
        old_numbers = dict(zip(earlier._names(carried.tolist()), carried.tolist(), strict=True))
        for number, name in enumerate(self._names(range(len(self._index))) if old_numbers else ()):
            if (old := old_numbers.get(name)) is not None:
                self._sums[:, number] = earlier._sums[:, old]
                self._thresholds[number] += earlier._thresholds[old] - earlier._base_thresholds[old]

    def find_alarm(self, residuals: Residuals, earliest_check: int) -> tuple[int, int] | None:
        """Return the check and the cohort number of the first alarm, from `earliest_check` on.

        This computes the sums at every check. Call `advance_to` next to make one of them the current state.
        """
        checks, width = int(residuals.check[-1]) + 1, len(self._index)
        positions = (residuals.cohorts + (residuals.check * width)[:, None]).ravel()
        excess, variance = (
            np.bincount(positions, np.repeat(per_run, residuals.cohorts.shape[1]), checks * width)
            .astype(np.float32)
            .reshape(checks, 1, width)
            for per_run in (residuals.excess, residuals.variance)
        )
        # Each row starts as the evidence of one check, and becomes the sums after that check.
        self._sums_by_check = _SHIFTS * excess - self._variance_factor * variance
        previous = self._sums
        for sums in self._sums_by_check:
            sums += previous
            previous = np.maximum(sums, 0, out=sums)
        margins = self._sums_by_check.max(axis=1) - self._thresholds
        passed = earliest_check + np.flatnonzero(margins[earliest_check:].max(axis=1) > 0)
        return (int(passed[0]), int(margins[passed[0]].argmax())) if len(passed) else None

    def advance_to(self, check: int) -> None:
        """Keep the sums that `find_alarm` computed for this check. Raised thresholds fall with the sums."""
        self._sums = self._sums_by_check[check].copy()
        self._sums_by_check = self._sums[None]
        highest = self._sums.max(axis=0)
        self._thresholds = np.maximum(self._base_thresholds, np.minimum(self._thresholds, 2 * highest))

    @property
    def all_sums_zero(self) -> bool:
        return not self._sums.any()

    def raise_thresholds(self, nats: float) -> None:
        """Require at least this much more evidence from any cohort before its next alarm."""
        self._thresholds = np.maximum(self._thresholds, self._sums.max(axis=0) + np.float32(nats))

    def _names(self, numbers: Sequence[int]) -> list[_CohortName]:
        """Return the cohorts as columns and values, which stay the same when codes and numbers change."""
        values = self._value_by_code
        return [
            tuple((column, values[column][code]) for column, code in ((a, first), (b, second)) if column >= 0)
            for a, first, b, second in self._index.definitions[list(numbers)].tolist()
        ]
