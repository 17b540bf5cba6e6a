"""Evidence that a mean has shifted, in nats, in forms that may be looked at again and again."""

import math

import numpy as np
from scipy.special import rel_entr

from fleetlens_analytics.statistics import Floats, Ints

# The mixture over effects is a normal with this variance, in units of one observation's variance:
# it puts its weight on shifts of up to about half a standard deviation.
_EFFECT_VARIANCE = 0.15


def bernoulli_divergence(observed: Floats | float, expected: Floats | float) -> Floats:
    divergence: Floats = rel_entr(observed, expected) + rel_entr(1 - observed, 1 - expected)
    return divergence


def shift_evidence(observed: float, size: float, expected: float, reference: float, bounded: bool) -> float:
    """The log of a likelihood ratio, mixed over effects, for two means being different.

    `size` and `reference` are the effective numbers of independent observations behind the means,
    each of variance m(1 - m) if `bounded`, else 1. The mixture is by Laplace's approximation. The
    ratio is then close to a nonnegative martingale, so by Ville's inequality it ever reaches h with
    a chance of about exp(-h) at most.
    """
    together = size * reference / (size + reference)
    if bounded:
        pooled = (size * observed + reference * expected) / (size + reference)
        ratio = float(
            size * bernoulli_divergence(observed, pooled) + reference * bernoulli_divergence(expected, pooled)
        )
    else:
        ratio = together * (observed - expected) ** 2 / 2
    return ratio - math.log1p(together * _EFFECT_VARIANCE) / 2


def onset_profile(steps: Ints, excess: Floats, variance: Floats) -> tuple[Ints, Floats]:
    """For each distinct step, the first row in it and the log likelihood ratio of a rise from there on.

    Rows are in order of `steps`. The variance is that under the rise where that is greater, as in
    Bernstein's bound, or a few rare events at the very end would outweigh everything.
    """
    first = np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
    total = np.maximum(np.cumsum(excess[::-1])[::-1][first], 0)
    spread = np.cumsum(variance[::-1])[::-1][first]
    seen = np.cumsum(excess[::-1] ** 2)[::-1][first] - total**2 / (len(steps) - first)
    return first, total**2 / (
        2 * spread + np.maximum(seen - spread, 0) + 2 * total * np.abs(excess).max() / 9
    )


def within_correlation(groups: Ints, residuals: Floats) -> float:
    """The correlation of two residuals in one group. `groups` counts from 0."""
    sizes = np.bincount(groups)
    pairs, squares = float(sizes @ (sizes - 1)), float(residuals @ residuals)
    if not pairs or not squares:
        return 0.0
    sums = np.bincount(groups, residuals)
    return float(np.clip((sums @ sums - squares) / pairs / (squares / len(residuals)), 0, 1))
