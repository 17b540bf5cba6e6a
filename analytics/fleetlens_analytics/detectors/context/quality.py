"""How quality changes with the share of the window that runs used."""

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
    index: int
    """Its runs peaked between `index / BANDS` and `(index + 1) / BANDS` of the limit."""
    runs: int
    total: float
    """The sum of their quality, each from 0 to 1."""


def interval(total: float, runs: int) -> tuple[float, float]:
    """Wilson's interval for a mean of independent values from 0 to 1.

    Pass or fail has the most variance that such values can have, so it is conservative for graded scores.
    """
    return wilson(min(max(total / runs, 0.0), 1.0), runs, NormalDist().inv_cdf(1 - _ERROR_RATE / 2))


def falls_from(bands: Sequence[Band]) -> float | None:
    """The share that best divides better runs below from worse runs above, if any does.

    Each boundary gets a one-sided two-proportion z-test, Bonferroni-corrected, so about one in twenty
    curves that are really flat is given a share, or fewer. `bands` are in order, and none is empty.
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
        # Half of `scale` is the continuity correction, without which a few runs would seem to be enough.
        fall = total_below / runs_below - (total - total_below) / runs_above - scale / 2
        if (z := fall / sqrt(variance * scale)) > best:
            best, share = z, above.index / BANDS
    return share
