"""Measures how the quality of runs changes with the share of the context window that they used."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import NormalDist

from fleetlens_analytics.statistics.intervals import wilson

BANDS = 10
_ERROR_RATE = 0.05


@dataclass(frozen=True)
class Band:
    """The runs that used a similar share of the window."""

    index: int
    """The largest prompt of each run was between `index / BANDS` and `(index + 1) / BANDS` of the limit."""
    runs: int
    total: float
    """The sum of the runs' quality scores, each from 0 to 1."""


def interval(total: float, runs: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for the mean of independent values from 0 to 1.

    Pass-or-fail values have the largest possible variance, so the interval is conservative for graded scores.
    """
    return wilson(min(max(total / runs, 0.0), 1.0), runs, NormalDist().inv_cdf(1 - _ERROR_RATE / 2))


def falls_from(bands: Sequence[Band]) -> float | None:
    """Return the share of the window above which quality is lower, or None if quality does not fall.

    Each boundary between bands gets a one-sided two-proportion z-test with a Bonferroni correction, and the
    most significant boundary is returned. If quality is really flat, the chance of returning a share is about
    5% or less. `bands` must be in order, and none may be empty.
    """
    if len(bands) < 2:
        return None
    runs, total = sum(band.runs for band in bands), sum(band.total for band in bands)
    variance = total / runs * (1 - total / runs)
    best, share = NormalDist().inv_cdf(1 - _ERROR_RATE / (len(bands) - 1)), None
    runs_below, total_below = 0, 0.0
    for below, above in pairwise(bands) if variance > 0 else ():
        runs_below, total_below = runs_below + below.runs, total_below + below.total
        runs_above = runs - runs_below
        scale = 1 / runs_below + 1 / runs_above
        # `scale / 2` is the continuity correction. Without it, a few runs would look like enough evidence.
        fall = total_below / runs_below - (total - total_below) / runs_above - scale / 2
        if (z := fall / sqrt(variance * scale)) > best:
            best, share = z, above.index / BANDS
    return share
