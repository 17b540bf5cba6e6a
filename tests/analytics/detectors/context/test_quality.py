import numpy as np
import pytest
from scipy.stats import binomtest

from fleetlens_analytics.detectors.context.quality import Band, falls_from, interval


@pytest.mark.parametrize(("passed", "runs"), [(0, 1), (7, 10), (200, 200), (333, 1000)])
def test_the_interval_is_wilsons(passed, runs):
    assert interval(passed, runs) == pytest.approx(binomtest(passed, runs).proportion_ci(method="wilson"))


@pytest.mark.parametrize("rate", [0.5, 0.8, 0.95])
def test_a_flat_curve_is_seldom_said_to_fall(rate):
    rng = np.random.default_rng(1)
    sizes = [400, 200, 100, 60, 40, 20, 10, 10, 5, 2]
    curves = [[Band(i, n, rng.binomial(n, rate)) for i, n in enumerate(sizes)] for _ in range(1000)]
    assert sum(falls_from(bands) is not None for bands in curves) <= 50


def test_a_fall_is_placed_where_it_begins_and_a_rise_is_none():
    assert falls_from([Band(i, 50, 45 if i < 6 else 25) for i in range(10)]) == 0.6
    assert falls_from([Band(i, 50, 25 if i < 6 else 45) for i in range(10)]) is None
    assert falls_from([Band(0, 50, 50), Band(1, 50, 50)]) is None
