"""95% confidence intervals for a mean of runs.

Sessions are assumed to be independent of each other, but runs of the same session may be correlated. Coverage
is approximate, and improves with the number of sessions.
"""

import math
from dataclasses import dataclass

import scipy

Z95 = 1.96


@dataclass(frozen=True)
class SessionSums:
    """Sums over sessions, where `n` is the number of runs in a session and `s` is the sum of their values.

    `nn`, `ns` and `ss` are the sums of n * n, n * s and s * s.
    """

    sessions: int
    n: float
    s: float
    nn: float
    ns: float
    ss: float

    @property
    def mean(self) -> float:
        return self.s / self.n

    @property
    def variance(self) -> float:
        """The cluster-robust estimate of the variance of the mean, with sessions as the clusters."""
        squares = max(self.ss - 2 * self.mean * self.ns + self.mean**2 * self.nn, 0)
        return squares / self.n**2 * self.sessions / max(self.sessions - 1, 1)


def wilson(mean: float, size: float, z: float) -> tuple[float, float]:
    """Return Wilson's score interval for the mean of `size` independent values from 0 to 1."""
    centre = (mean * size + z**2 / 2) / (size + z**2)
    half_width = z * math.sqrt(mean * (1 - mean) * size + z**2 / 4) / (size + z**2)
    return max(min(centre - half_width, mean), 0), min(max(centre + half_width, mean), 1)


def share_interval(sums: SessionSums) -> tuple[float, float]:
    """Return Wilson's interval for a score or a rate, using the effective number of independent runs.

    If the variance cannot be estimated, each session counts as one run.
    """
    mean = min(max(sums.mean, 0), 1)
    variance_is_usable = sums.sessions > 1 and sums.variance > 1e-12
    size = min(mean * (1 - mean) / sums.variance, sums.n) if variance_is_usable else sums.sessions
    return wilson(mean, max(size, 1), Z95)


def amount_interval(sums: SessionSums) -> tuple[float, float] | None:
    """Return Student's t interval for the mean of positive values, or None if there is too little data.

    The interval is computed for the logarithm of the mean, so it extends further up than down. That suits
    heavy-tailed amounts such as cost.
    """
    if sums.sessions < 3 or sums.mean <= 0:
        return None
    t = float(scipy.special.stdtrit(sums.sessions - 1, 0.975))
    factor = math.exp(t * math.sqrt(sums.variance) / sums.mean)
    return sums.mean / factor, sums.mean * factor
