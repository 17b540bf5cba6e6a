"""Ridge regression on indicator (0 or 1) features. It is logistic for values from 0 to 1, and otherwise
linear.

The ridge penalty is a normal prior on each coefficient. So a feature with few rows stays close to what the
broader features predict, and the posterior gives the uncertainty of any mean of predictions. The fit assumes
independent rows, and the solver stops early, so coefficients and uncertainties are approximate.

"Dispersion" is the factor by which the real variance of a value exceeds `Regression.variance`.
"""

import numpy as np
import scipy

from fleetlens_analytics.statistics import Floats, Ints

_COORDINATE_PASSES = 3
_NEWTON_STEPS = 4
_MAX_STEP = 2.0  # in log odds; a full Newton step overshoots where events are rare
_MAX_SOLVER_ITERATIONS = 40
_MIN_DISPERSION = 0.01
_HUGE_PENALTY = 1e9  # holds the coefficient at 0 for a feature whose prior variance is 0
_TOLERANCE = 0.02  # stop when the gradient is this small, relative to its noise


def _design_matrix(features: Ints, width: int) -> "scipy.sparse.csr_array":
    """Return a sparse matrix with a 1 in each column that the same row of `features` lists."""
    rows, per_row = features.shape
    starts = np.arange(0, rows * per_row + 1, per_row, dtype=np.int32)
    return scipy.sparse.csr_array((np.ones(features.size), features.ravel(), starts), shape=(rows, width))


class Regression:
    """A model that is fitted on construction, to groups of rows that have the same features.

    Each row of `features` lists the feature numbers of one group. `moments` holds each group's count, sum and
    sum of squares. `prior` is the prior variance of each feature's coefficient.

    The first `broad` columns of `features` are fitted before the rest. Because the solver stops early, an
    effect that many groups share then stays with the broad features, as the prior intends.
    """

    def __init__(
        self, features: Ints, moments: tuple[Floats, Floats, Floats], prior: Floats, broad: int, bounded: bool
    ) -> None:
        self._bounded = bounded
        self._counts, self._sums, squares = moments
        self._design = _design_matrix(features, len(prior))
        total = self._counts.sum()
        mean = (self._sums.sum() + 0.5) / (total + 1) if bounded else self._sums.sum() / total
        self._centre = float(scipy.special.logit(mean)) if bounded else float(mean)
        self._coefficients = np.zeros(len(prior))
        self._penalty = np.divide(1, prior, out=np.full(len(prior), _HUGE_PENALTY), where=prior > 0)
        self._dispersion = 1.0
        linear = self._fit_by_coordinates(features[:, :broad])
        fitted = self.mean(linear)
        misfit = (squares - 2 * fitted * self._sums + self._counts * fitted**2).sum()
        self._dispersion = max(misfit / (self._counts @ self.variance(fitted)), _MIN_DISPERSION)
        self._penalty *= self._dispersion
        self._fit_by_newton(linear)

    def linear(self, features: Ints) -> Floats:
        """Return predictions on the linear scale, which is log odds if the values are bounded."""
        predictions: Floats = self._centre + self._coefficients.take(features).sum(axis=1)
        return predictions

    def mean(self, linear: Floats) -> Floats:
        """Convert predictions from the linear scale to the scale of the values."""
        return np.clip(scipy.special.expit(linear), 1e-6, 1 - 1e-6) if self._bounded else linear

    def variance(self, mean: Floats) -> Floats:
        """Return the variance of one value with this mean, before multiplying by the dispersion."""
        return mean * (1 - mean) if self._bounded else np.ones_like(mean)

    def uncertainty(self, features: Ints, mean: Floats) -> float:
        """Return the posterior variance of these rows' mean prediction, before multiplying by the
        dispersion."""
        weights = np.repeat(self.variance(mean) / len(mean), features.shape[1])
        gradient = np.bincount(features.ravel(), weights, len(self._penalty)).astype(np.float64)
        return float(gradient @ self._solve(gradient, 1e-4 * gradient @ (gradient / self._diagonal)))

    def effective_parameters(self) -> float:
        """Return the effective number of parameters: Hutchinson's estimate of the trace of the hat matrix."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(self._weights))
        probe = self._design.T @ (signs * np.sqrt(self._weights))
        return float(probe @ self._solve(probe, 1e-2 * probe @ (probe / self._diagonal)))

    def _fit_by_coordinates(self, features: Ints) -> Floats:
        """Fit roughly, one column of `features` at a time. Return the predictions on the linear scale."""
        width = len(self._penalty)
        linear = np.full(len(features), self._centre)
        columns = np.ascontiguousarray(features.T, dtype=np.intp)
        for _ in range(_COORDINATE_PASSES):
            for column in columns:
                fitted = self.mean(linear)
                slope = np.bincount(column, self._sums - self._counts * fitted, width)
                curvature = np.bincount(column, self._counts * self.variance(fitted), width)
                step = (
                    (slope - self._penalty * self._coefficients)
                    / (curvature + self._penalty)
                    * (curvature > 0)
                )
                if self._bounded:
                    step = np.clip(step, -_MAX_STEP / 2, _MAX_STEP / 2)
                self._coefficients += step
                linear += step[column]
        return linear

    def _fit_by_newton(self, linear: Floats) -> None:
        """Improve all coefficients together with a few Newton steps, starting from these predictions."""
        for _ in range(_NEWTON_STEPS):
            fitted = self.mean(linear)
            self._weights = self._counts * self.variance(fitted)
            self._diagonal = self._design.T @ self._weights + self._penalty
            slope = self._design.T @ (self._sums - self._counts * fitted) - self._penalty * self._coefficients
            step = self._solve(slope, _TOLERANCE**2 * self._dispersion * len(slope))
            change = self._design @ step
            longest = float(np.abs(change).max())
            share = min(1, _MAX_STEP / longest) if self._bounded and longest else 1
            self._coefficients += share * step
            linear = linear + share * change
            if not self._bounded or np.average(change**2, weights=self._weights) < 0.15**2:
                return

    def _solve(self, target: Floats, tolerance: float) -> Floats:
        """Solve (posterior precision) x = `target` by conjugate gradients, preconditioned by the diagonal."""
        solution, residual = np.zeros(len(target)), target.copy()
        direction = residual / self._diagonal
        size = residual @ direction
        transposed = self._design.T
        for _ in range(_MAX_SOLVER_ITERATIONS):
            if size <= tolerance:
                break
            image = transposed @ (self._weights * (self._design @ direction)) + self._penalty * direction
            length = size / (direction @ image)
            solution += length * direction
            residual -= length * image
            scaled = residual / self._diagonal
            size, before = residual @ scaled, size
            direction = scaled + size / before * direction
        return solution
