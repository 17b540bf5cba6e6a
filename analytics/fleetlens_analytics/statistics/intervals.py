"""95% intervals for a mean of runs that are dependent within sessions."""

import math
from dataclasses import dataclass

from scipy.special import stdtrit

Z95 = 1.96


@dataclass(frozen=True)
class SessionSums:
    """With n runs in a session and s the sum of their values, these are sums over the sessions."""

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
        """Of the mean, by the cluster-robust estimate."""
        squares = max(self.ss - 2 * self.mean * self.ns + self.mean**2 * self.nn, 0)
        return squares / self.n**2 * self.sessions / max(self.sessions - 1, 1)


def wilson(mean: float, size: float, z: float) -> tuple[float, float]:
    """Wilson's score interval for a mean from 0 to 1 of `size` independent values."""
    centre = (mean * size + z**2 / 2) / (size + z**2)
    reach = z * math.sqrt(mean * (1 - mean) * size + z**2 / 4) / (size + z**2)
    return max(min(centre - reach, mean), 0), min(max(centre + reach, mean), 1)


def share_interval(sums: SessionSums) -> tuple[float, float]:
    """Wilson's, on the effective number of runs. Sessions stand for runs where the spread says nothing."""
    mean = min(max(sums.mean, 0), 1)
    informative = sums.sessions > 1 and sums.variance > 1e-12
    size = min(mean * (1 - mean) / sums.variance, sums.n) if informative else sums.sessions
    return wilson(mean, max(size, 1), Z95)


def amount_interval(sums: SessionSums) -> tuple[float, float] | None:
    """Student's on the logarithm of the mean, which leans upwards as a heavy tail does."""
    if sums.sessions < 3 or sums.mean <= 0:
        return None
    factor = math.exp(float(stdtrit(sums.sessions - 1, 0.975)) * math.sqrt(sums.variance) / sums.mean)
    return sums.mean / factor, sums.mean * factor
