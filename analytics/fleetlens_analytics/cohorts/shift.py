"""How far a set of runs is from what was expected of it, and how sure that is."""

import math
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.cohorts.baseline import Baseline
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_analytics.statistics.sequential import shift_evidence


@dataclass(frozen=True)
class Shift:
    """On the scale of the tests, where higher is worse."""

    runs: int
    sessions: float
    """How many sessions of equal size would be as informative."""
    observed: float
    expected: float
    error: float
    """The standard error of the difference."""
    uncertainty: float
    """The part of its variance that is the baseline's."""
    evidence: float

    @property
    def excess(self) -> float:
        return self.observed - self.expected


def measure(sample: Sample, rows: Mask, expected: Floats, baseline: Baseline, uncertainty: float) -> Shift:
    """The variance is the greater of what the baseline implies and what these sessions show."""
    values, expected = sample.values[rows], expected[rows]
    runs, observed, level = len(values), float(values.mean()), float(expected.mean())
    sessions = np.unique(sample.sessions[rows], return_inverse=True)[1]
    sizes = np.bincount(sessions)
    implied = baseline.dispersion * (1 + baseline.correlation * float(sizes @ (sizes - 1)) / runs)
    implied *= float(baseline.variance(expected).mean())
    sums = np.bincount(sessions, values - expected - (observed - level))
    shown = float(sums @ sums) / runs
    unit_expected, unit_observed = np.maximum(baseline.variance(np.array([level, observed])), 1e-6).tolist()
    dispersion = max(implied / unit_expected, min(shown / unit_observed, _cap(sample, sizes)))
    reference = unit_expected / max(uncertainty, 1e-12)
    return Shift(
        runs=runs,
        sessions=runs**2 / float(sizes @ sizes),
        observed=observed,
        expected=level,
        error=math.sqrt(max(implied, shown) / runs + uncertainty),
        uncertainty=uncertainty,
        evidence=shift_evidence(observed, runs / dispersion, level, reference, sample.metric.bounded),
    )


def _cap(sample: Sample, sizes: Ints) -> float:
    """A bounded value varies most when each session is all 0 or all 1."""
    return float(sizes @ sizes / sizes.sum()) if sample.metric.bounded else math.inf
