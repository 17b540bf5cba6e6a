"""Each method has its stated error rate on simulated data that meets its assumptions."""

import numpy as np
import pytest
from scipy.special import expit

from fleetlens_analytics.statistics.intervals import SessionSums, amount_interval, share_interval
from fleetlens_analytics.statistics.regression import Regression
from fleetlens_analytics.statistics.sequential import shift_evidence, within_correlation
from fleetlens_analytics.statistics.stratified import difference


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_evidence_that_is_checked_repeatedly_rarely_reaches_its_threshold(rng):
    def ever(chance):
        reference, means = (
            rng.binomial(300, 0.2) / 300,
            np.cumsum(rng.random(2000) < chance) / np.arange(1, 2001),
        )
        return any(shift_evidence(means[n - 1], n, reference, 300, True) > 3 for n in range(20, 2001, 40))

    assert np.mean([ever(0.2) for _ in range(300)]) <= np.exp(-3)
    assert np.mean([ever(0.35) for _ in range(30)]) > 0.9


def test_the_uncertainty_of_a_prediction_is_that_of_the_rows_behind_it():
    features, counts = np.array([[0, 1], [0, 2]], np.int32), np.array([100.0, 10_000.0])
    model = Regression(
        features, (counts, counts * [0.2, 0.6], counts * [0.2, 0.6]), np.full(3, 100.0), 2, True
    )
    means = expit(model.linear(features))
    assert means == pytest.approx([0.2, 0.6], abs=0.005)
    assert model.uncertainty(features[:1], means[:1]) == pytest.approx(0.2 * 0.8 / 100, rel=0.05)


def test_the_correlation_within_groups_is_recovered(rng):
    groups = np.repeat(np.arange(3000), 4)
    residuals = rng.normal(size=3000)[groups] + np.sqrt(3) * rng.normal(size=12_000)
    assert within_correlation(groups, residuals) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("share", [pytest.param(0.5, marks=pytest.mark.system), 0.1])
def test_the_interval_of_a_stratified_difference_covers_the_truth(rng, share):
    def covers():
        strata = rng.integers(5, size=400)
        second = rng.random(400) < share * (0.5 + strata / 4)
        values = (rng.random(400) < 0.2 + strata / 10 + 0.1 * second).astype(float)
        found = difference(values, second, strata, np.arange(400), True)
        return abs(found.estimate - 0.1) < found.half_width(0.025)

    assert 0.935 <= np.mean([covers() for _ in range(2000)]) < 0.975


@pytest.mark.parametrize("amounts", [False, True])
def test_intervals_cover_the_mean_when_sessions_are_alike(rng, amounts):
    def covers():
        n = rng.integers(1, 10, 150)
        s = n * (np.exp(rng.normal(-0.5, 1, 150)) if amounts else rng.random(150) < 0.8)
        sums = SessionSums(150, n.sum(), s.sum(), n @ n, n @ s, s @ s)
        low, high = (amount_interval if amounts else share_interval)(sums)
        return low < (1 if amounts else 0.8) < high

    assert 0.91 <= np.mean([covers() for _ in range(500)]) < 0.99
