"""What the scan is set beside. Each takes a fleet's runs in the order in which they ended."""

import itertools
import math

import numpy as np
import polars as pl

from benchmarks.cohorts.fleets import METRIC
from fleetlens_core.clock import HOUR, MINUTE

_ORACLE_THRESHOLD = math.log(30 * 86_400)
_LOOK_EVERY = 10 * MINUTE
_Z = 2.33  # one-sided, at 1%
_AGENT_DROP = 0.05
_FEWEST_RUNS = 30


def oracle(runs, cohort, loss):
    """When a CUSUM that is told the cohort, the effect and each run's healthy rate alarms, or None.

    It is not told the onset, so it runs through the healthy hours too.
    """
    hit = runs.filter(pl.col(f"dimension:{name}") == value for name, value in cohort.items())
    good, healthy = hit[METRIC].to_numpy(), hit["healthy"].to_numpy()
    chance = healthy - loss
    walk = np.cumsum(np.where(good > 0, np.log(chance / healthy), np.log((1 - chance) / (1 - healthy))))
    over = np.flatnonzero(walk - np.minimum(np.minimum.accumulate(walk), 0) >= _ORACLE_THRESHOLD)
    return hit["ended_at"][int(over[0])] if len(over) else None


def repeated_z_test(runs):
    """{cohort: first alarm}: every ten minutes, each cohort's last hour against all of its past."""
    names = [name for name in runs.columns if name.startswith("dimension:")]
    alarms = {}
    for term in [*itertools.combinations(names, 1), *itertools.combinations(names, 2)]:
        pooled = (pl.col("good") + pl.col("past_good")) / (pl.col("runs") + pl.col("past_runs"))
        error = (pooled * (1 - pooled) * (1 / pl.col("runs") + 1 / pl.col("past_runs"))).sqrt()
        alarms |= _alarms(runs, term, pl.col("drop") > _Z * error)
    return alarms


def agent_threshold(runs):
    """{cohort: first alarm}: an agent's last hour is five points under its past."""
    return _alarms(runs, ("dimension:agent",), pl.col("drop") > _AGENT_DROP)


def _alarms(runs, term, rule):
    looks = runs.group_by(*term, look=pl.col("ended_at") // _LOOK_EVERY + 1).agg(
        n=pl.len(), s=pl.col(METRIC).sum()
    )
    hour = f"{HOUR // _LOOK_EVERY}i"
    looks = looks.sort("look").with_columns(
        runs=pl.col("n").rolling_sum_by("look", hour).over(term),
        good=pl.col("s").rolling_sum_by("look", hour).over(term),
    )
    looks = looks.with_columns(
        past_runs=pl.col("n").cum_sum().over(term) - pl.col("runs"),
        past_good=pl.col("s").cum_sum().over(term) - pl.col("good"),
    ).with_columns(drop=pl.col("past_good") / pl.col("past_runs") - pl.col("good") / pl.col("runs"))
    first = looks.filter(pl.min_horizontal("runs", "past_runs") >= _FEWEST_RUNS, rule).group_by(term).first()
    names = [name.removeprefix("dimension:") for name in term]
    return {
        tuple(sorted(zip(names, row[:-1], strict=True))): row[-1] * _LOOK_EVERY
        for row in first.select(*term, "look").iter_rows()
    }
