"""The difference between two sides within strata, with clusters of dependent rows.

This is least squares with an effect for each stratum, which weights strata as Cochran, Mantel and
Haenszel do. The test is the cluster-robust score test: for pairs of binary outcomes, McNemar's.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from fleetlens_analytics.statistics import Floats, Ints, Mask

# Outcomes from 0 to 1 are given at least the variance of this many full swings, so that a few runs
# without a failure prove little. It makes the bound for no events about that of the rule of three.
_UNSEEN_EVENTS = 2.5


@dataclass(frozen=True)
class Difference:
    first: float
    second: float
    """Each side's mean, over the same mix of strata."""
    rows: tuple[int, int]
    """On each side, in strata that have both."""
    _weight: float
    _variance: float
    _concentration: float

    @property
    def estimate(self) -> float:
        return self.second - self.first

    @property
    def error(self) -> float:
        return math.sqrt(self._variance) / self._weight

    def chance_of_rise(self) -> float:
        """The one-sided p-value against the second side being higher."""
        spread = math.sqrt(self._variance + self.estimate**2 * self._concentration)
        return float(ndtr(-self.estimate * self._weight / spread)) if spread else 0.5

    def reach(self, level: float) -> float:
        """How far the truth may be above the estimate, or below, at this one-sided level."""
        z = float(ndtri(1 - level))
        room = self._weight**2 - z**2 * self._concentration
        return z * math.sqrt(self._variance / room) if room > 0 else math.inf


def difference(
    values: Floats, second: Mask, strata: Ints, clusters: Ints, bounded: bool
) -> Difference | None:
    """None if no stratum has both sides. `strata` and `clusters` are any labels."""
    strata = np.unique(strata, return_inverse=True)[1]
    sizes = np.bincount(strata)[strata]
    share = np.bincount(strata, second)[strata] / sizes
    centred = values - np.bincount(strata, values)[strata] / sizes
    shared = (share > 0) & (share < 1)
    if not shared.any():
        return None
    values, second, centred = values[shared], second[shared], centred[shared]
    strata, sizes = strata[shared], sizes[shared]
    clusters, side = np.unique(clusters[shared], return_inverse=True)[1], second - share[shared]
    weight = float(side @ side)
    estimate = float(side @ centred) / weight
    # A stratum that spans clusters has had its mean fitted to them, which shrinks their residuals.
    example = np.zeros(strata.max() + 1, clusters.dtype)
    example[strata] = clusters
    spans = np.bincount(strata, clusters != example[strata])[strata] > 0
    stretch = np.where(spans, sizes / (sizes - 1), 1)
    scores = np.bincount(clusters, side * (centred - estimate * side) * np.sqrt(stretch))
    # Where one side is small its own spread is a poor guide, so the pooled spread is a floor.
    pooled = np.bincount(strata, centred**2)[strata] / (sizes - 1)
    unseen = _UNSEEN_EVENTS * (float(np.abs(side) @ side**2) / weight) ** 2 if bounded else 0
    variance = max(float(scores @ scores), float((side**2 * pooled) @ spans), unseen)
    first = float(-(side * values) @ ~second) / weight
    leverage = np.bincount(clusters, side**2)
    rows = int((~second).sum()), int(second.sum())
    return Difference(first, first + estimate, rows, weight, variance, float(leverage @ leverage))
