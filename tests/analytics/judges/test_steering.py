import numpy as np
import polars as pl
import pytest

from fleetlens_analytics.judges import steering as steering_module
from fleetlens_analytics.judges.pacing import ROUND, Pacer
from fleetlens_analytics.judges.steering import Steering, chances_for, systematic_sample
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.settings.analytics import CohortSettings
from testkit.traces import START


def runs(**counts):
    """Runs of one agent. Each trace id is the run's prompt version."""
    versions = [version for version, count in counts.items() for _ in range(count)]
    return pl.DataFrame({"trace_id": versions, "dimension:agent": "a", "dimension:prompt_version": versions})


def draws(steering, first_hour, hours, offered, suspects=()):
    rows = []
    for now in range(START + first_hour * HOUR, START + (first_hour + hours) * HOUR, ROUND):
        steering.offer(offered, now)
        rows += [(now, *choice) for choice in steering.draw(now, suspects)]
    return pl.DataFrame(rows, ["at", "version", "chance"], orient="row")


def share(chosen, version):
    return (chosen["version"] == version).mean()


@pytest.fixture
def steering():
    return Steering(Pacer(100, START), CohortSettings(), seed=1)


def test_a_release_gets_most_calls_until_enough_of_it_is_judged(steering):
    assert share(draws(steering, 0, 2, runs(v1=45, rare=5)), "rare") < 0.2
    assert 0.65 < share(draws(steering, 2, 3, runs(v1=45, v2=5)), "v2") < 0.85
    draws(steering, 5, 2, runs(v1=45, v2=5))
    assert share(draws(steering, 7, 2, runs(v1=45, v2=5)), "v2") < 0.2


def test_a_suspect_cohort_is_favoured_and_the_weights_undo_it(steering):
    chosen = draws(steering, 0, 6, runs(v1=45, rare=5), [{"prompt_version": "rare"}, {"tool": "search"}])
    weights = dict(chosen.group_by("version").agg((1 / pl.col("chance")).sum()).rows())
    assert share(chosen, "rare") > 0.22
    assert weights["rare"] / sum(weights.values()) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("cap", [1, 7, 100])
def test_a_busy_fleet_uses_most_of_its_budget_and_never_more(cap):
    times = draws(Steering(Pacer(cap, START), CohortSettings()), 0, 6, runs(v1=50))["at"].to_numpy()
    assert (np.searchsorted(times, times + HOUR, side="right") - np.searchsorted(times, times)).max() <= cap
    assert len(times) >= 0.8 * 6 * cap
    assert np.diff(times).max() <= max(9 * MINUTE, 2.5 * HOUR / cap)


def test_a_fleet_within_the_budget_has_every_run_judged(steering):
    assert draws(steering, 0, 3, runs(v1=4))["chance"].to_list() == [1] * 240


def test_the_chance_allows_for_runs_that_did_not_fit_in_memory(steering, monkeypatch):
    monkeypatch.setattr(steering_module, "_MAX_WAITING", 1000)
    steering.offer(runs(v1=10_000), START)
    assert sum(1 / choice.chance for choice in steering.draw(START)) == pytest.approx(10_000, rel=0.15)


def test_each_row_is_drawn_as_often_as_its_chance_says():
    rng, chances = np.random.default_rng(0), chances_for(np.array([50.0, 4, 2, 1, 1]), 2)
    drawn = np.concatenate([systematic_sample(chances, rng) for _ in range(3000)])
    assert chances.tolist() == [1, 0.5, 0.25, 0.125, 0.125]
    assert np.bincount(drawn) / 3000 == pytest.approx(chances, abs=0.03)
