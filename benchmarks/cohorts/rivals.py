"""Simpler detectors that the scan is compared with. Each takes a fleet's runs, sorted by end time."""

import itertools
import math

import numpy as np
import polars as pl

from benchmarks.cohorts.fleets import METRIC
from fleetlens_core.clock import HOUR, MINUTE

_ORACLE_THRESHOLD = math.log(30 * 86_400)
_CHECK_INTERVAL = 10 * MINUTE
_Z = 2.33  # one-sided, at 1%
_AGENT_DROP = 0.05
_MIN_RUNS = 30


def oracle(runs, cohort, loss):
    """Return the alarm time, if any, of a CUSUM that knows the cohort, the effect and each run's healthy
    rate.

    It does not know the onset, so it also runs during the healthy hours.
    """
    hit = runs.filter(pl.col(f"dimension:{name}") == value for name, value in cohort.items())
    good, healthy = hit[METRIC].to_numpy(), hit["healthy"].to_numpy()
    chance = healthy - loss
    walk = np.cumsum(np.where(good > 0, np.log(chance / healthy), np.log((1 - chance) / (1 - healthy))))
    over = np.flatnonzero(walk - np.minimum(np.minimum.accumulate(walk), 0) >= _ORACLE_THRESHOLD)
    return hit["ended_at"][int(over[0])] if len(over) else None


def repeated_z_test(runs):
    """Return each cohort's first alarm. Every ten minutes, a z-test compares its last hour with its past."""
    names = [name for name in runs.columns if name.startswith("dimension:")]
    alarms = {}
    for term in [*itertools.combinations(names, 1), *itertools.combinations(names, 2)]:
        pooled = (pl.col("good") + pl.col("past_good")) / (pl.col("runs") + pl.col("past_runs"))
        error = (pooled * (1 - pooled) * (1 / pl.col("runs") + 1 / pl.col("past_runs"))).sqrt()
        alarms |= _alarms(runs, term, pl.col("drop") > _Z * error)
    return alarms


def agent_threshold(runs):
    """Return each agent's first alarm, which is when its last hour is five points worse than its past."""
    return _alarms(runs, ("dimension:agent",), pl.col("drop") > _AGENT_DROP)


def _alarms(runs, term, rule):
    looks = runs.group_by(*term, look=pl.col("ended_at") // _CHECK_INTERVAL + 1).agg(
        n=pl.len(), s=pl.col(METRIC).sum()
    )
    hour = f"{HOUR // _CHECK_INTERVAL}i"
    looks = looks.sort("look").with_columns(
        runs=pl.col("n").rolling_sum_by("look", hour).over(term),
        good=pl.col("s").rolling_sum_by("look", hour).over(term),
    )
    looks = looks.with_columns(
        past_runs=pl.col("n").cum_sum().over(term) - pl.col("runs"),
        past_good=pl.col("s").cum_sum().over(term) - pl.col("good"),
    ).with_columns(drop=pl.col("past_good") / pl.col("past_runs") - pl.col("good") / pl.col("runs"))
    first = looks.filter(pl.min_horizontal("runs", "past_runs") >= _MIN_RUNS, rule).group_by(term).first()
    names = [name.removeprefix("dimension:") for name in term]
    return {
        tuple(sorted(zip(names, row[:-1], strict=True))): row[-1] * _CHECK_INTERVAL
        for row in first.select(*term, "look").iter_rows()
    }
