"""Estimates and tests the difference between two sides, within strata of similar rows.

Method: least squares with a separate level for each stratum. This weights the strata as the
Cochran-Mantel-Haenszel test does. The test is the cluster-robust score test, which for pairs of binary
outcomes is McNemar's test.

Assumptions: rows in the same cluster may be correlated, but clusters are independent. The p-values and
intervals use a normal approximation, so they hold their level when there are many clusters.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from fleetlens_analytics.statistics import Floats, Ints, Mask

# For values from 0 to 1, the variance is at least what this many failures would cause. So a few runs without
# any failure prove little: the bound is then close to the "rule of three" (3 / n).
_UNSEEN_EVENTS = 2.5


@dataclass(frozen=True)
class Difference:
    first: float
    second: float
    """`first` and `second` are the two sides' means over the same mix of strata."""
    rows: tuple[int, int]
    """The number of rows on each side, counting only strata that have both sides."""
    _weight: float
    _variance: float
    _concentration: float
    """The sum of the clusters' squared weights. It is large when a few clusters dominate the estimate."""

    @property
    def estimate(self) -> float:
        return self.second - self.first

    @property
    def error(self) -> float:
        return math.sqrt(self._variance) / self._weight

    def p_value_of_rise(self) -> float:
        """Return the one-sided p-value for the second side being higher than the first."""
        spread = math.sqrt(self._variance + self.estimate**2 * self._concentration)
        return float(scipy.special.ndtr(-self.estimate * self._weight / spread)) if spread else 0.5

    def half_width(self, level: float) -> float:
        """Return the distance from the estimate to its one-sided confidence bound at this significance level.

        The result is infinite if there are too few clusters for any bound.
        """
        z = float(scipy.special.ndtri(1 - level))
        denominator = self._weight**2 - z**2 * self._concentration
        return z * math.sqrt(self._variance / denominator) if denominator > 0 else math.inf


def difference(
    values: Floats, second: Mask, strata: Ints, clusters: Ints, bounded: bool, weights: Floats | None = None
) -> Difference | None:
    """Return the second side minus the first, or None if no stratum has rows of both sides.

    `second` marks the rows of the second side. `strata` and `clusters` may hold any labels. `weights` says
    how many rows each row stands for, if the rows are a sample that was drawn with unequal chances.
    """
    weights = np.ones(len(values)) if weights is None else weights
    strata = np.unique(strata, return_inverse=True)[1]
    sizes = np.bincount(strata)[strata]
    totals, on_second = np.bincount(strata, weights)[strata], np.bincount(strata, second)[strata]
    share = np.bincount(strata, weights * second)[strata] / totals
    centred = values - np.bincount(strata, weights * values)[strata] / totals
    matched = (on_second > 0) & (on_second < sizes)
    if not matched.any():
        return None
    values, second, centred = values[matched], second[matched], centred[matched]
    strata, sizes = strata[matched], sizes[matched]
    clusters, side = np.unique(clusters[matched], return_inverse=True)[1], second - share[matched]
    influence = weights[matched] * side
    weight = float(influence @ side)
    estimate = float(influence @ centred) / weight
    # Where a stratum has several clusters, subtracting its mean shrinks their residuals. Correct for that.
    example = np.zeros(strata.max() + 1, clusters.dtype)
    example[strata] = clusters
    has_several_clusters = np.bincount(strata, clusters != example[strata])[strata] > 0
    correction = np.where(has_several_clusters, sizes / (sizes - 1), 1)
    scores = np.bincount(clusters, influence * (centred - estimate * side) * np.sqrt(correction))
    # The variance of a small side is unreliable, so the pooled variance of both sides is the minimum.
    pooled = np.bincount(strata, centred**2)[strata] / (sizes - 1)
    unseen = _UNSEEN_EVENTS * (float(np.abs(influence) @ (influence * side)) / weight) ** 2 if bounded else 0
    variance = max(float(scores @ scores), float((influence**2 * pooled) @ has_several_clusters), unseen)
    first = float(-(influence * values) @ ~second) / weight
    leverage = np.bincount(clusters, influence * side)
    rows = int((~second).sum()), int(second.sum())
    return Difference(first, first + estimate, rows, weight, variance, float(leverage @ leverage))
