"""Predicts a run's value from its dimensions and the hour of the day, and measures shifts from that."""

import math
from dataclasses import dataclass

import numpy as np

from fleetlens_analytics.cohorts.scan.cohort_index import (
    FLEET,
    TOO_SMALL,
    CohortIndex,
    distinct_rows,
    informative_columns,
)
from fleetlens_analytics.cohorts.scan.history import AGENT
from fleetlens_analytics.cohorts.scan.new_values import Release, with_previous_values
from fleetlens_analytics.cohorts.scan.snapshot import Snapshot
from fleetlens_analytics.statistics import Floats, Ints, Mask
from fleetlens_analytics.statistics.regression import Regression
from fleetlens_analytics.statistics.sequential import shift_evidence, within_correlation
from fleetlens_core.clock import HOUR, SECOND

MIN_TRAINING_RUNS = 100

# Prior variances of the coefficients, in log odds or logarithms. The values of a dimension may differ widely,
# but a pair of values usually behaves as its two values suggest.
_VALUE_PRIOR = 1.5**2
_PAIR_PRIOR = 0.25**2
# Even a healthy fleet drifts over a few hours: by about 1.5 percentage points, or by 10% of an amount.
DRIFT_PRIOR = 0.1**2
DRIFT_TIME = 4 * HOUR
PERIOD_BEFORE_ONSET = 2 * HOUR

_MIN_DISPERSION = 0.02
_NEGLIGIBLE_COHORTS_PER_RUN = 0.02  # with fewer cohorts than this, overfitting is ignored
_MIN_HISTORY_FOR_DAILY_CYCLE = 25 * HOUR
_MIN_RUNS_FOR_KNOWN_LEVEL = 30
_SURGE_FACTOR = 4  # times a cohort's earlier share of the traffic


class Predictor:
    """A ridge regression with a coefficient for every cohort, plus an offset for each hour of the day.

    It assumes that the effects add up, in log odds or logarithms, and that different sessions are
    independent. Because each run is compared with similar runs, a change in the mix of traffic causes no
    excess.
    """

    def __init__(
        self, snapshot: Snapshot, training: Mask, releases: list[Release], onset: int | None = None
    ) -> None:
        """Fit to the `training` runs, except abnormal runs and the runs of `releases`.

        With an `onset`, the whole fleet's level may change shortly before the onset, and again at the onset.
        """
        self.releases = releases
        self._period_starts = np.array(
            [] if onset is None else [onset - PERIOD_BEFORE_ONSET, onset], np.int64
        )
        codes, self.in_release = with_previous_values(snapshot.codes, snapshot.rows, releases)
        self.training = training = training & ~snapshot.abnormal & ~self.in_release
        # Runs with the same dimension values and period form a group. The regression is fitted to the groups.
        distinct, self._group = distinct_rows(np.column_stack([codes, self._period(snapshot.started)]))
        columns = informative_columns(distinct, snapshot.columns)
        self._index = CohortIndex(distinct, np.bincount(self._group), columns)
        self._features = self._features_of(distinct, distinct[:, -1])
        self._regression = self._fit(snapshot, onset)
        linear = self._regression.linear(self._features)[self._group]
        self._hourly = self._daily_cycle(
            snapshot.started[training], snapshot.values[training], self._regression.mean(linear[training])
        )
        self.expected = self._regression.mean(linear + self._hourly[snapshot.started // HOUR % 24])
        """The expected value of each run of the snapshot."""
        dispersion, correlation, inflation = self._estimate_noise(snapshot)
        self.dispersion = dispersion
        """The factor by which the real variance of one run exceeds `variance`."""
        self.correlation = correlation
        """The correlation between the prediction errors of two runs in the same session."""
        self.inflation = inflation
        """Like `dispersion`, but for a sum of many runs, so it also includes the correlation."""

    @staticmethod
    def can_fit(snapshot: Snapshot, training: Mask, releases: list[Release]) -> bool:
        training = training & ~snapshot.abnormal
        for release in releases:
            training &= ~release.members(snapshot.codes)
        return int(training.sum()) >= MIN_TRAINING_RUNS

    def predict(self, codes: Ints, history_rows: Ints, started: Ints) -> tuple[Floats, Mask]:
        """Return the expected values of any runs in the history, and which of them belong to a release."""
        codes, in_release = with_previous_values(codes, history_rows, self.releases)
        linear = self._regression.linear(self._features_of(codes, self._period(started)))
        return self._regression.mean(linear + self._hourly[started // HOUR % 24]), in_release

    def variance(self, expected: Floats) -> Floats:
        return self._regression.variance(expected)

    def uncertainty(self, rows: Mask) -> float:
        """Return the variance of the mean prediction for these runs, due to errors in the fit itself."""
        features = self._features[self._group[rows]]
        return self.inflation * self._regression.uncertainty(features, self.expected[rows])

    def predictable(self, rows: Mask) -> Mask:
        """Return `rows` without the cohorts that have surged from almost no runs, such as a new tenant."""
        before, since = self._runs_by_cohort(self.training), self._runs_by_cohort(rows)
        usual = before * since[FLEET] / before[FLEET]
        surged = since > _SURGE_FACTOR * usual + _MIN_RUNS_FOR_KNOWN_LEVEL / 3
        unknown = (before < _MIN_RUNS_FOR_KNOWN_LEVEL) & surged
        unknown[TOO_SMALL] = unknown[len(self._index) :] = False
        in_unknown_cohort: Mask = unknown[self._features].any(axis=1)[self._group]
        return rows & ~in_unknown_cohort

    def settling_times(self, snapshot: Snapshot) -> Floats:
        """Return, for each agent, how many seconds old its runs must be before they are a fair sample.

        If failures finish or are scored sooner than successes, the newest runs look worse than they really
        are. If the delay is unrelated to the value, the time is 0. The last entry is for unknown agents.
        """
        agents = snapshot.codes[:, AGENT]
        residuals, ages = snapshot.values - self.expected, (snapshot.now - snapshot.started) / SECOND
        seconds, tolerance = np.zeros(int(agents.max()) + 2), snapshot.min_effect / 2
        for agent in np.flatnonzero(np.bincount(agents[self.training]) >= MIN_TRAINING_RUNS // 2):
            rows = np.flatnonzero(self.training & (agents == agent))
            seconds[agent] = _settling_time(snapshot.delays[rows], ages[rows], residuals[rows], tolerance)
        return seconds

    def _fit(self, snapshot: Snapshot, onset: int | None) -> Regression:
        values, group = snapshot.values[self.training], self._group[self.training]
        counts, sums, squares = (
            np.bincount(group, values**power, len(self._features)).astype(np.float64) for power in range(3)
        )
        prior = np.where(self._index.definitions[:, 2] < 0, _VALUE_PRIOR, _PAIR_PRIOR)
        prior[TOO_SMALL], prior[FLEET] = 0, 4 * _VALUE_PRIOR
        if onset is not None:
            drift_since_onset = DRIFT_PRIOR * min((snapshot.now - onset) / DRIFT_TIME, 1)
            prior = np.append(prior, [DRIFT_PRIOR, drift_since_onset])
        used = counts > 0
        moments = counts[used], sums[used], squares[used]
        broad = self._index.broad_groupings + len(self._period_starts)
        return Regression(self._features[used], moments, prior, broad, snapshot.metric.bounded)

    def _estimate_noise(self, snapshot: Snapshot) -> tuple[float, float, float]:
        """Return the dispersion, the correlation and the inflation."""
        values, expected = snapshot.values[self.training], self.expected[self.training]
        residuals = values - expected
        # A fit to few runs absorbs part of their noise, above all the noise that a session's runs share. The
        # residuals then understate the noise, and `leverage` corrects for that.
        may_overfit = len(self._index) > _NEGLIGIBLE_COHORTS_PER_RUN * len(values)
        leverage = min(self._regression.effective_parameters() / len(values), 0.5) if may_overfit else 0
        binary = snapshot.metric.bounded and bool((values * (1 - values) == 0).all())
        measured = float(residuals @ residuals / self.variance(expected).sum()) / (1 - leverage)
        dispersion = 1.0 if binary else max(measured, _MIN_DISPERSION)
        sessions = snapshot.sessions[self.training]
        sizes = np.bincount(sessions)
        others_in_session = float(sizes @ (sizes - 1)) / len(values)
        observed = within_correlation(sessions, residuals)
        correlation = min(observed + leverage * (1 + observed * others_in_session), 1)
        return dispersion, correlation, dispersion * (1 + correlation * others_in_session)

    def _period(self, started: Ints) -> Ints:
        return np.searchsorted(self._period_starts, started, side="right").astype(np.int32)

    def _features_of(self, codes: Ints, period: Ints) -> Ints:
        """Return each row's feature numbers: broad cohorts, then periods that have begun, then pairs."""
        cohorts, broad = self._index.numbers_for(codes), self._index.broad_groupings
        if not len(self._period_starts):
            return cohorts
        periods = [
            np.where(period > n, len(self._index) + n, TOO_SMALL) for n in range(len(self._period_starts))
        ]
        return np.column_stack([cohorts[:, :broad], *periods, cohorts[:, broad:]]).astype(np.int32)

    def _runs_by_cohort(self, rows: Mask) -> Floats:
        runs = np.bincount(self._group[rows], minlength=len(self._features))
        used = np.flatnonzero(runs)
        weights = np.repeat(runs[used], self._features.shape[1])
        return np.bincount(self._features[used].ravel(), weights, len(self._index) + 2).astype(np.float64)

    def _daily_cycle(self, started: Ints, values: Floats, expected: Floats) -> Floats:
        """Return an offset for each hour of the day, by empirical Bayes shrinkage of the mean residuals.

        The offsets are zero unless the hours differ by more than chance.
        """
        # Skip the oldest 2% of runs, so that a few wrong timestamps do not look like a day of history.
        if started[-1] - started[len(started) // 50] < _MIN_HISTORY_FOR_DAILY_CYCLE:
            return np.zeros(24)
        hours, residuals, variance = started // HOUR % 24, values - expected, self.variance(expected)
        weight = np.bincount(hours, variance, 24) + 1
        offsets = np.bincount(hours, residuals, 24) / weight
        noise = 2 * (residuals @ residuals / variance.sum()) / weight  # doubled to allow for sessions
        signal = max(float(np.mean(offsets**2 - noise)), 0)
        shrunk: Floats = offsets * signal / (signal + noise + 1e-12)
        return shrunk


def _settling_time(delays: Floats, ages: Floats, residuals: Floats, tolerance: float) -> float:
    """Return the delay from which the runs known so far have about the same mean as all runs.

    The means may differ by `tolerance`, or by what chance explains. The result is at most the 99th percentile
    of the delays.
    """
    longest = float(np.quantile(delays, 0.99))
    settled = ages > longest
    if settled.sum() < MIN_TRAINING_RUNS:
        return longest
    order = np.argsort(delays[settled])
    delays, residuals = delays[settled][order], residuals[settled][order]
    counts = np.arange(1, len(delays) + 1)
    bias = np.abs(np.cumsum(residuals - residuals.mean())) / counts
    chance = 3.5 * residuals.std() * np.sqrt(1 / counts - 1 / len(delays))
    biased = np.flatnonzero((bias > np.maximum(tolerance, chance)) & (counts >= 10) & (counts < len(delays)))
    return min(float(delays[biased[-1] + 1]), longest) if len(biased) else 0.0


@dataclass(frozen=True)
class Shift:
    """How far the mean badness of some runs is from its expected value."""

    runs: int
    effective_sessions: float
    """The number of equally large sessions that would give as much information."""
    observed: float
    expected: float
    error: float
    """The standard error of `excess`."""
    uncertainty: float
    """The part of the variance of `excess` that comes from errors in the predictor's fit."""
    evidence: float
    """The evidence, in nats, that the true mean differs from the expected one in either direction."""

    @property
    def excess(self) -> float:
        return self.observed - self.expected


def measure_shift(
    snapshot: Snapshot, rows: Mask, expected: Floats, predictor: Predictor, uncertainty: float
) -> Shift:
    """Compare the mean of `rows` with its expected value.

    Sessions are assumed to be independent. To be safe, the variance is the larger of two estimates: the
    predictor's, and the cluster-robust estimate from these sessions. `shift_evidence` states the guarantee.
    """
    values, expected = snapshot.values[rows], expected[rows]
    runs, observed, level = len(values), float(values.mean()), float(expected.mean())
    sessions = np.unique(snapshot.sessions[rows], return_inverse=True)[1]
    sizes = np.bincount(sessions)
    predicted_variance = predictor.dispersion * (
        1 + predictor.correlation * float(sizes @ (sizes - 1)) / runs
    )
    predicted_variance *= float(predictor.variance(expected).mean())
    sums = np.bincount(sessions, values - expected - (observed - level))
    robust_variance = float(sums @ sums) / runs
    unit_expected, unit_observed = np.maximum(predictor.variance(np.array([level, observed])), 1e-6).tolist()
    # A value from 0 to 1 varies most when every session is all 0 or all 1.
    max_dispersion = float(sizes @ sizes / sizes.sum()) if snapshot.metric.bounded else math.inf
    dispersion = max(predicted_variance / unit_expected, min(robust_variance / unit_observed, max_dispersion))
    # The prediction counts as a second sample, of the size that would have the same uncertainty.
    reference_runs = unit_expected / max(uncertainty, 1e-12)
    return Shift(
        runs=runs,
        effective_sessions=runs**2 / float(sizes @ sizes),
        observed=observed,
        expected=level,
        error=math.sqrt(max(predicted_variance, robust_variance) / runs + uncertainty),
        uncertainty=uncertainty,
        evidence=shift_evidence(observed, runs / dispersion, level, reference_runs, snapshot.metric.bounded),
    )
