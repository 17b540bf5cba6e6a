"""Ridge regression on indicator features: logistic for values from 0 to 1, else linear.

The ridge is a normal prior on each coefficient, so a feature with few rows stays near what the
broader features predict, and the posterior says how uncertain any mean of predictions is.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from fleetlens_analytics.statistics import Floats, Ints

_SWEEPS = 3
_NEWTON_STEPS = 4
_LONGEST_STEP = 2.0  # in log odds; a full Newton step overshoots where events are rare
_MOST_ITERATIONS = 40
_LEAST_DISPERSION = 0.01
_UNFITTED = 1e9  # the ridge of a feature whose prior variance is 0
_CLOSE_ENOUGH = 0.02  # the gradient's mean square, in units of its variance under noise


def indicators(features: Ints, width: int) -> sparse.csr_array:
    """A row for each row of `features`, with a 1 in each column that it lists."""
    rows, each = features.shape
    starts = np.arange(0, rows * each + 1, each, dtype=np.int32)
    return sparse.csr_array((np.ones(features.size), features.ravel(), starts), shape=(rows, width))


class Regression:
    """Fitted to groups of rows with the same features, given as counts, sums and sums of squares.

    The first `broad` columns of `features` are fitted before the rest, which makes the solver's
    early stop leave shared effects with the broad features, where the prior wants them.
    """

    def __init__(
        self, features: Ints, moments: tuple[Floats, Floats, Floats], prior: Floats, broad: int, bounded: bool
    ) -> None:
        self._bounded = bounded
        self._counts, self._sums, squares = moments
        self._design = indicators(features, len(prior))
        total = self._counts.sum()
        mean = (self._sums.sum() + 0.5) / (total + 1) if bounded else self._sums.sum() / total
        self._centre = float(logit(mean)) if bounded else float(mean)
        self._coefficients = np.zeros(len(prior))
        self._ridge = np.divide(1, prior, out=np.full(len(prior), _UNFITTED), where=prior > 0)
        self._scale = 1.0
        linear = self._sweep(features[:, :broad])
        fitted = self.mean(linear)
        misfit = (squares - 2 * fitted * self._sums + self._counts * fitted**2).sum()
        self._scale = max(misfit / (self._counts @ self.variance(fitted)), _LEAST_DISPERSION)
        self._ridge *= self._scale
        self._refine(linear)

    def linear(self, features: Ints) -> Floats:
        """Predictions before the link."""
        predictions: Floats = self._centre + self._coefficients[features].sum(axis=1)
        return predictions

    def mean(self, linear: Floats) -> Floats:
        return np.clip(expit(linear), 1e-6, 1 - 1e-6) if self._bounded else linear

    def variance(self, mean: Floats) -> Floats:
        """Of one row, up to the dispersion."""
        return mean * (1 - mean) if self._bounded else np.ones_like(mean)

    def uncertainty(self, features: Ints, mean: Floats) -> float:
        """The posterior variance of the average prediction for these rows, up to the dispersion."""
        weights = np.repeat(self.variance(mean) / len(mean), features.shape[1])
        gradient = np.bincount(features.ravel(), weights, len(self._ridge)).astype(np.float64)
        return float(gradient @ self._solve(gradient, 1e-4 * gradient @ (gradient / self._diagonal)))

    def parameters(self) -> float:
        """The effective number, by Hutchinson's estimate of the trace of the hat matrix."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(self._weights))
        probe = self._design.T @ (signs * np.sqrt(self._weights))
        return float(probe @ self._solve(probe, 1e-2 * probe @ (probe / self._diagonal)))

    def _sweep(self, features: Ints) -> Floats:
        width = len(self._ridge)
        linear = np.full(len(features), self._centre)
        columns = np.ascontiguousarray(features.T, dtype=np.intp)
        for _ in range(_SWEEPS):
            for column in columns:
                fitted = self.mean(linear)
                slope = np.bincount(column, self._sums - self._counts * fitted, width)
                curve = np.bincount(column, self._counts * self.variance(fitted), width)
                step = (slope - self._ridge * self._coefficients) / (curve + self._ridge) * (curve > 0)
                if self._bounded:
                    step = np.clip(step, -_LONGEST_STEP / 2, _LONGEST_STEP / 2)
                self._coefficients += step
                linear += step[column]
        return linear

    def _refine(self, linear: Floats) -> None:
        for _ in range(_NEWTON_STEPS):
            fitted = self.mean(linear)
            self._weights = self._counts * self.variance(fitted)
            self._diagonal = self._design.T @ self._weights + self._ridge
            slope = self._design.T @ (self._sums - self._counts * fitted) - self._ridge * self._coefficients
            step = self._solve(slope, _CLOSE_ENOUGH**2 * self._scale * len(slope))
            change = self._design @ step
            longest = float(np.abs(change).max())
            share = min(1, _LONGEST_STEP / longest) if self._bounded and longest else 1
            self._coefficients += share * step
            linear = linear + share * change
            if not self._bounded or np.average(change**2, weights=self._weights) < 0.15**2:
                return

    def _solve(self, target: Floats, tolerance: float) -> Floats:
        """Conjugate gradients on the posterior precision, preconditioned by its diagonal."""
        solution, residual = np.zeros(len(target)), target.copy()
        direction = residual / self._diagonal
        size = residual @ direction
        transposed = self._design.T
        for _ in range(_MOST_ITERATIONS):
            if size <= tolerance:
                break
            image = transposed @ (self._weights * (self._design @ direction)) + self._ridge * direction
            length = size / (direction @ image)
            solution += length * direction
            residual -= length * image
            scaled = residual / self._diagonal
            size, before = residual @ scaled, size
            direction = scaled + size / before * direction
        return solution
