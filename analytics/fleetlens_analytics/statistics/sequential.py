"""Evidence that a mean has shifted, in a form that stays valid when it is checked again and again.

Evidence is a log likelihood ratio, and its unit is the *nat*. Evidence of h nats means that the data is e^h
times more likely with a shift than without one: 3 nats is about 20 to 1, and 7 nats about 1,000 to 1.
"""

import math

import numpy as np
import scipy

from fleetlens_analytics.statistics import Floats, Ints

# The size of a shift is unknown, so the likelihood ratio is averaged over a normal prior on the size. This is
# the prior's variance, in units of one observation's variance. It favours shifts of up to about half a
# standard deviation.
_EFFECT_VARIANCE = 0.15


def bernoulli_divergence(observed: Floats | float, expected: Floats | float) -> Floats:
    """Return the Kullback-Leibler divergence of two rates: the evidence per sample that the rate differs."""
    rel_entr = scipy.special.rel_entr
    divergence: Floats = rel_entr(observed, expected) + rel_entr(1 - observed, 1 - expected)
    return divergence


def shift_evidence(observed: float, size: float, expected: float, reference: float, bounded: bool) -> float:
    """Return the evidence, in nats, that the means `observed` and `expected` differ.

    Method: a two-sample likelihood ratio, averaged over the size of the shift by Laplace's approximation.

    Assumptions: `size` and `reference` are the effective numbers of independent observations behind the two
    means. An observation with mean m has variance m(1 - m) if `bounded`, and otherwise 1.

    Guarantee: without a shift, the ratio is close to a nonnegative martingale. So by Ville's inequality, the
    probability that the evidence ever reaches h is at most about exp(-h), however often it is checked.
    """
    combined_size = size * reference / (size + reference)
    if bounded:
        pooled = (size * observed + reference * expected) / (size + reference)
        ratio = float(
            size * bernoulli_divergence(observed, pooled) + reference * bernoulli_divergence(expected, pooled)
        )
    else:
        ratio = combined_size * (observed - expected) ** 2 / 2
    return ratio - math.log1p(combined_size * _EFFECT_VARIANCE) / 2


def onset_profile(periods: Ints, excess: Floats, variance: Floats) -> tuple[Ints, Floats]:
    """Return the first row of each period, and the evidence that the mean rose from that row onwards.

    Rows must be sorted by `periods`. `excess` is each row's value minus its expected value. The method is a
    normal likelihood ratio with a variance that grows with the rise, as in Bernstein's inequality. Without
    that, a few rare events at the very end would outweigh everything else. The result only ranks possible
    onsets, and guarantees no error rate.
    """
    first = np.flatnonzero(np.diff(periods, prepend=periods[0] - 1))
    total = np.maximum(np.cumsum(excess[::-1])[::-1][first], 0)
    expected_variance = np.cumsum(variance[::-1])[::-1][first]
    observed_variance = np.cumsum(excess[::-1] ** 2)[::-1][first] - total**2 / (len(periods) - first)
    return first, total**2 / (
        2 * expected_variance
        + np.maximum(observed_variance - expected_variance, 0)
        + 2 * total * np.abs(excess).max() / 9
    )


def within_correlation(groups: Ints, residuals: Floats) -> float:
    """Estimate the correlation of two residuals in the same group (the intraclass correlation).

    This is a moment estimate, clipped to [0, 1]. It assumes that the residuals have mean 0. `groups` holds
    group numbers from 0.
    """
    sizes = np.bincount(groups)
    pairs, squares = float(sizes @ (sizes - 1)), float(residuals @ residuals)
    if not pairs or not squares:
        return 0.0
    sums = np.bincount(groups, residuals)
    return float(np.clip((sums @ sums - squares) / pairs / (squares / len(residuals)), 0, 1))
