"""What to expect of a run, given its dimensions and the hour of the day."""

import numpy as np

from fleetlens_analytics.cohorts.history import AGENT
from fleetlens_analytics.cohorts.layout import FLEET, NONE, Layout, cells, informative
from fleetlens_analytics.cohorts.releases import Release, as_incumbents
from fleetlens_analytics.cohorts.sample import Sample
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_analytics.statistics.regression import Regression
from fleetlens_analytics.statistics.sequential import within_correlation
from fleetlens_core.clock import HOUR, SECOND

FEWEST_RUNS = 100

# Prior variances, in log odds or logarithms: values of a dimension may differ widely, while a pair
# usually does about what its two values suggest.
_VALUE_PRIOR = 1.5**2
_PAIR_PRIOR = 0.25**2
# A healthy fleet wanders: about a point and a half, or a tenth of an amount, over some hours.
_DRIFT_PRIOR = 0.1**2
_DRIFT_TAKES = 4 * HOUR
_RECENT = 2 * HOUR
_LEAST_DISPERSION = 0.02
_NEGLIGIBLE_LEVERAGE = 0.02  # cohorts for each run
_CYCLE_NEEDS = 25 * HOUR
_KNOWN_RUNS = 30  # with fewer, a cohort's own level is not known
_SURGE = 4


class Baseline:
    """Fitted to the `taught` runs of a sample, without those of `releases` or of any episode.

    With an `onset`, the whole fleet's level may differ shortly before it and again after it.
    """

    def __init__(
        self, sample: Sample, taught: Mask, releases: list[Release], onset: int | None = None
    ) -> None:
        self.releases = releases
        self._periods = np.array([] if onset is None else [onset - _RECENT, onset], np.int64)
        codes, self.substituted = as_incumbents(sample.codes, sample.rows, releases)
        self.taught = taught = taught & ~sample.suspect & ~self.substituted
        distinct, self._cell = cells(np.column_stack([codes, self._period(sample.started)]))
        self._layout = layout = Layout(
            distinct, np.bincount(self._cell), informative(distinct, sample.columns)
        )
        self._features = self._features_of(distinct, distinct[:, -1])
        values, cell = sample.values[taught], self._cell[taught]
        counts, sums, squares = (
            np.bincount(cell, values**power, len(distinct)).astype(np.float64) for power in range(3)
        )
        prior = np.where(layout.parts[:, 2] < 0, _VALUE_PRIOR, _PAIR_PRIOR)
        prior[NONE], prior[FLEET] = 0, 4 * _VALUE_PRIOR
        if onset is not None:
            prior = np.append(
                prior, [_DRIFT_PRIOR, _DRIFT_PRIOR * min((sample.now - onset) / _DRIFT_TAKES, 1)]
            )
        used = counts > 0
        moments, broad = (counts[used], sums[used], squares[used]), layout.broad + len(self._periods)
        self._model = Regression(self._features[used], moments, prior, broad, sample.metric.bounded)
        linear = self._model.linear(self._features)[self._cell]
        self._hourly = self._daily_cycle(sample.started[taught], values, self._model.mean(linear[taught]))
        self.expected = self._model.mean(linear + self._hourly[sample.started // HOUR % 24])
        """For each run of the sample."""
        residuals = values - self.expected[taught]
        # A fit to few runs follows their noise, above all the noise that a session's runs share.
        young = len(layout) > _NEGLIGIBLE_LEVERAGE * len(values)
        leverage = min(self._model.parameters() / len(values), 0.5) if young else 0
        binary = sample.metric.bounded and bool((values * (1 - values) == 0).all())
        measured = float(residuals @ residuals / self.variance(self.expected[taught]).sum()) / (1 - leverage)
        self.dispersion = 1.0 if binary else max(measured, _LEAST_DISPERSION)
        sessions = sample.sessions[taught]
        sizes = np.bincount(sessions)
        mates = float(sizes @ (sizes - 1)) / len(values)
        seen = within_correlation(sessions, residuals)
        self.correlation = min(seen + leverage * (1 + seen * mates), 1)
        """Between two runs of one session."""
        self.inflation = self.dispersion * (1 + self.correlation * mates)
        """What the variance of a sum over many runs is multiplied by."""

    @staticmethod
    def can_fit(sample: Sample, taught: Mask, releases: list[Release]) -> bool:
        taught = taught & ~sample.suspect
        for release in releases:
            taught &= ~release.members(sample.codes)
        return int(taught.sum()) >= FEWEST_RUNS

    def predict(self, codes: Ints, rows: Ints, started: Ints) -> tuple[Floats, Mask]:
        """For any rows of the history: the expected values, and which rows are of a release."""
        codes, substituted = as_incumbents(codes, rows, self.releases)
        linear = self._model.linear(self._features_of(codes, self._period(started)))
        return self._model.mean(linear + self._hourly[started // HOUR % 24]), substituted

    def variance(self, expected: Floats) -> Floats:
        return self._model.variance(expected)

    def uncertainty(self, rows: Mask) -> float:
        """The variance of the mean of `expected` over these runs, from the baseline's own error."""
        return self.inflation * self._model.uncertainty(self._features[self._cell[rows]], self.expected[rows])

    def comparable(self, rows: Mask) -> Mask:
        """`rows`, without those of a kind that has surged from almost nothing, such as a new tenant's."""
        before, since = self._runs_by_cohort(self.taught), self._runs_by_cohort(rows)
        usual = before * since[FLEET] / before[FLEET]
        unknown = (before < _KNOWN_RUNS) & (since > _SURGE * usual + _KNOWN_RUNS / 3)
        unknown[NONE] = unknown[len(self._layout) :] = False
        strange: Mask = unknown[self._features].any(axis=1)[self._cell]
        return rows & ~strange

    def waits(self, sample: Sample) -> Floats:
        """For each agent, the seconds after which the runs that are in look like all of its runs.

        Where failures finish or are scored sooner, the newest runs look worse than they will. Where
        the time taken says nothing about the value, there is no need to wait. The last entry is for
        agents not yet seen.
        """
        agents = sample.codes[:, AGENT]
        residuals, ages = sample.values - self.expected, (sample.now - sample.started) / SECOND
        waits = np.zeros(int(agents.max()) + 2)
        for agent in np.flatnonzero(np.bincount(agents[self.taught]) >= FEWEST_RUNS // 2):
            rows = np.flatnonzero(self.taught & (agents == agent))
            waits[agent] = _wait(sample.lags[rows], ages[rows], residuals[rows], sample.least_effect / 2)
        return waits

    def _period(self, started: Ints) -> Ints:
        return np.searchsorted(self._periods, started, side="right").astype(np.int32)

    def _features_of(self, codes: Ints, period: Ints) -> Ints:
        cohorts, broad = self._layout.cohorts(codes), self._layout.broad
        since = [np.where(period > n, len(self._layout) + n, NONE) for n in range(len(self._periods))]
        return (
            np.column_stack([cohorts[:, :broad], *since, cohorts[:, broad:]]).astype(np.int32)
            if since
            else cohorts
        )

    def _runs_by_cohort(self, rows: Mask) -> Floats:
        runs = np.bincount(self._cell[rows], minlength=len(self._features))
        used = np.flatnonzero(runs)
        weights = np.repeat(runs[used], self._features.shape[1])
        return np.bincount(self._features[used].ravel(), weights, len(self._layout) + 2).astype(np.float64)

    def _daily_cycle(self, started: Ints, values: Floats, expected: Floats) -> Floats:
        """An offset for each hour, shrunk to nothing unless the hours differ by more than chance."""
        if (
            started[-1] - started[len(started) // 50] < _CYCLE_NEEDS
        ):  # a stray timestamp is not a day of history
            return np.zeros(24)
        hours, residuals, variance = started // HOUR % 24, values - expected, self.variance(expected)
        weight = np.bincount(hours, variance, 24) + 1
        offsets = np.bincount(hours, residuals, 24) / weight
        noise = 2 * (residuals @ residuals / variance.sum()) / weight  # doubled, for sessions
        signal = max(float(np.mean(offsets**2 - noise)), 0)
        shrunk: Floats = offsets * signal / (signal + noise + 1e-12)
        return shrunk


def _wait(lags: Floats, ages: Floats, residuals: Floats, tolerance: float) -> float:
    longest = float(np.quantile(lags, 0.99))
    settled = ages > longest
    if settled.sum() < FEWEST_RUNS:
        return longest
    order = np.argsort(lags[settled])
    lags, residuals = lags[settled][order], residuals[settled][order]
    counts = np.arange(1, len(lags) + 1)
    bias = np.abs(np.cumsum(residuals - residuals.mean())) / counts
    chance = 3.5 * residuals.std() * np.sqrt(1 / counts - 1 / len(lags))
    biased = np.flatnonzero((bias > np.maximum(tolerance, chance)) & (counts >= 10) & (counts < len(lags)))
    return min(float(lags[biased[-1] + 1]), longest) if len(biased) else 0.0
