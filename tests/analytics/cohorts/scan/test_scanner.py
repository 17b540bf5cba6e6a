"""The scanner on simulated fleets. benchmarks/cohorts measures the same things over many seeds."""

import json
import re

import msgspec
import numpy as np
import polars as pl
import pytest

from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.settings.analytics import CohortSettings
from testkit.traces import START

SCORE = "score:success"
CHANGE_HOUR = 2
AFTER = pl.col("hour") >= CHANGE_HOUR
V2 = {"prompt_version": "v2"}
SLOW = pytest.mark.system


def dimension(name):
    return pl.col(f"dimension:{name}")


def fleet(hours=2.5, runs_per_hour=2000, session_runs=1, seed=0):
    """Return healthy runs for a test to modify. `draw` is a random number that a session's runs share.

    A run succeeds if its random `luck` is below its `chance`.
    """
    rng = np.random.default_rng(seed)
    sessions = int(hours * runs_per_hour / session_runs)
    choices = {
        "agent": ["support", "coder", "search"],
        "model": ["small", "large", "huge"],
        "region": ["eu", "us", "ap"],
        "task_category": ["easy", "hard"],
        "prompt_version": ["v1"],
    }
    frame = pl.DataFrame(
        {f"dimension:{name}": rng.choice(values, sessions) for name, values in choices.items()}
        | {"hour": np.sort(rng.random(sessions) * hours), "draw": rng.random(sessions)}
        | {"session_id": np.arange(sessions).astype(str)}
    )[np.repeat(np.arange(sessions), session_runs)]
    return frame.with_columns(
        trace_id=pl.int_range(pl.len()).cast(pl.String),
        luck=rng.random(len(frame)),
        noise=rng.standard_t(3, len(frame)),
        chance=pl.when(dimension("task_category") == "easy").then(0.93).otherwise(0.7),
        seconds=10.0,
    )


def given(runs, condition, **changes):
    """Set columns or dimensions in the runs that meet `condition`."""
    named = {name if name in runs else f"dimension:{name}": value for name, value in changes.items()}
    runs = runs.with_columns(pl.lit(None, pl.String).alias(name) for name in named if name not in runs)
    return runs.with_columns(
        pl.when(condition)
        .then(value if isinstance(value, pl.Expr) else pl.lit(value))
        .otherwise(name)
        .alias(name)
        for name, value in named.items()
    )


def losing(points):
    return pl.col("chance") - points / 100


def timed(runs):
    started = START + (pl.col("hour") * HOUR).cast(pl.Int64)
    runs = runs if SCORE in runs else runs.with_columns((pl.col("luck") < pl.col("chance")).alias(SCORE))
    return runs.with_columns(
        started_at=started, ended_at=started + (pl.col("seconds") * SECOND).cast(pl.Int64)
    ).sort("ended_at")


def findings(runs, chunk=2000, **settings):
    scan, found = Scanner(CohortSettings(**settings)), {}
    for part in timed(runs).iter_slices(chunk):
        found |= {finding.id: finding for finding in scan.observe(part, part["ended_at"][-1] + MINUTE)}
    return list(found.values())


def cohorts(runs, **settings):
    return [finding.cohort for finding in findings(runs, **settings)]


def test_a_bad_rollout_is_named_with_its_size_its_onset_and_examples():
    runs = given(fleet(3.5), AFTER & (pl.col("draw") < 0.4), prompt_version="v2", chance=losing(11))
    [finding] = findings(runs)
    low, high = finding.evidence["effect_interval"]
    assert (finding.cohort, finding.metric) == (V2, SCORE)
    assert low < 0.11 < high < low + 0.06
    assert finding.evidence["compared_with"] == {"prompt_version": ["v1"]}
    assert finding.session_share == pytest.approx(0.4, abs=0.03)
    assert abs(finding.onset - START - CHANGE_HOUR * HOUR) < MINUTE
    assert finding.detected_at - finding.onset < HOUR
    assert re.fullmatch(
        r"The success score fell to \d\d\.\d% for prompt v2\."
        r" That is \d+\.\d points below the 8\d\.\d% expected from runs with prompt v1\."
        r" The change began at 2026-01-01 02:00 UTC and affects \d\d% of sessions\.",
        finding.summary,
    )
    by_id = {run["trace_id"]: run for run in timed(runs).iter_rows(named=True)}
    for trace_ids, facts in (finding.examples, ("v2", False)), (finding.controls, ("v1", True)):
        assert [(by_id[t]["dimension:prompt_version"], by_id[t][SCORE]) for t in trace_ids] == [facts] * 5


def test_the_series_leaves_its_band_at_the_onset():
    runs = given(fleet(), AFTER & (dimension("region") == "eu"), chance=losing(30))
    series = findings(runs)[0].evidence["series"]
    before, after = ([p for p in series if (p["at"] >= "2026-01-01T02:00") == late] for late in (False, True))
    assert np.mean([p["low"] <= p["observed"] <= p["high"] for p in before]) > 0.8
    assert np.mean([p["observed"] < min(p["low"], p["fleet"]) for p in after]) > 0.8


def test_findings_do_not_depend_on_how_runs_are_delivered():
    runs = given(fleet(), AFTER & (dimension("region") == "eu"), chance=losing(20))
    [[at_once], [in_parts]] = findings(runs, chunk=len(runs)), findings(runs, chunk=300)
    assert at_once.cohort == in_parts.cohort
    assert abs(at_once.detected_at - in_parts.detected_at) <= 3 * MINUTE


def test_a_version_that_takes_the_easy_work_cannot_hide():
    taken = pl.col("draw") < pl.when(dimension("task_category") == "easy").then(0.8).otherwise(0.05)
    runs = given(fleet(3), AFTER & taken, prompt_version="v2", chance=losing(8))
    means = dict(timed(runs).group_by(dimension("prompt_version")).agg(pl.mean(SCORE)).iter_rows())
    assert means["v2"] > means["v1"]
    assert cohorts(runs) == [V2]


def test_a_version_that_takes_all_the_traffic_is_named_and_not_the_fleet():
    assert cohorts(given(fleet(), AFTER, prompt_version="v2", chance=losing(12))) == [V2]


def test_a_version_name_that_another_agent_already_uses_is_new_to_this_one():
    runs = given(fleet(4, runs_per_hour=3000), dimension("agent") == "coder", prompt_version="v2")
    rolled = AFTER & (dimension("agent") == "support") & (pl.col("draw") < 0.6)
    assert cohorts(given(runs, rolled, prompt_version="v2", chance=losing(15))) == [
        {"agent": "support", **V2}
    ]


def test_other_cohorts_with_the_same_runs_are_listed():
    runs = given(fleet(), pl.lit(True), commit="aaa")
    runs = given(runs, AFTER & (pl.col("draw") < 0.4), prompt_version="v2", commit="bbb", chance=losing(15))
    [finding] = findings(runs)
    assert (finding.cohort, finding.evidence["cannot_tell_from"][0]) == (V2, {"commit": "bbb"})


def test_two_causes_give_two_findings():
    corner = (dimension("model") == "small") & (dimension("region") == "eu")
    runs = given(fleet(5), AFTER & (pl.col("draw") < 0.4), prompt_version="v2", chance=losing(12))
    found = cohorts(given(runs, AFTER & corner, chance=losing(25)))
    assert sorted(found, key=len) == [V2, {"model": "small", "region": "eu"}]


def test_two_agents_that_fall_together_are_not_reported_as_the_whole_fleet():
    found = cohorts(given(fleet(4), AFTER & (dimension("agent") != "search"), chance=losing(20)))
    assert sorted(cohort["agent"] for cohort in found) == ["coder", "support"]


def test_a_fall_everywhere_is_one_finding():
    assert cohorts(given(fleet(), AFTER, chance=losing(15))) == [{}]


@pytest.mark.parametrize(
    ("hours", "runs_per_hour", "history_runs"), [(6, 1100, 5000), pytest.param(30, 800, 8000, marks=SLOW)]
)
def test_a_regression_that_lasts_does_not_become_the_expected_level(hours, runs_per_hour, history_runs):
    runs = given(fleet(hours, runs_per_hour), AFTER & (dimension("region") == "eu"), chance=losing(25))
    [finding] = findings(runs, history_runs=history_runs)
    assert finding.status == "active"
    assert finding.effect == pytest.approx(0.25, abs=0.04)


def test_a_rollback_ends_the_finding_and_a_second_try_opens_another():
    tried = pl.col("hour").is_between(2, 3) | (pl.col("hour") > 4.5)
    first, second = findings(
        given(fleet(5.5), tried & (pl.col("draw") < 0.4), prompt_version="v2", chance=losing(20))
    )
    assert (first.cohort, first.evidence["resolution"]) == (V2, "rolled_back")
    assert (second.cohort, second.status) == (V2, "active")


def test_an_improvement_is_suspicious_only_where_no_release_explains_it():
    jump = AFTER & (dimension("agent") == "coder")
    [finding] = findings(given(fleet(3), jump, chance=0.99))
    assert (finding.kind, finding.informational) == ("suspicious_improvement", True)
    assert finding.cohort["agent"] == "coder"
    assert findings(given(fleet(8), jump, chance=0.99, checkpoint="step-900")) == []


def test_heavy_tailed_amounts_and_rare_events_are_scanned_and_list_other_changed_metrics():
    hit = AFTER & (dimension("model") == "small")
    runs = fleet(4).with_columns(
        tokens=(7 + pl.col("noise") / 2 + 0.6 * hit).exp(), loop_rate=pl.col("draw") < 0.002 + 0.08 * hit
    )
    found = {finding.metric: finding for finding in findings(runs)}
    assert found.keys() == {"tokens", "loop_rate"}
    assert found["tokens"].cohort == found["loop_rate"].cohort == {"model": "small"}
    assert found["tokens"].summary.startswith("Token use per run rose to ")
    assert found["loop_rate"].summary.startswith("The share of runs that loop rose to ")
    assert found["tokens"].effect == pytest.approx(np.expm1(0.6), abs=0.1)
    assert [moved["metric"] for moved in found["loop_rate"].evidence["also_moved"]] == ["tokens"]


def test_a_rollout_in_a_fleet_that_never_failed_is_named_once_and_soon():
    runs = given(fleet(), pl.lit(True), chance=1.0)
    [finding] = findings(given(runs, AFTER & (pl.col("draw") < 0.4), prompt_version="v2", chance=losing(15)))
    assert finding.cohort == V2
    assert finding.detected_at - finding.onset < 15 * MINUTE


def test_a_graded_score_is_scanned():
    graded = (pl.col("chance") - 0.1 + pl.col("noise") / 12).clip(0, 1).alias(SCORE)
    runs = given(fleet(3), AFTER & (dimension("region") == "eu"), chance=losing(6)).with_columns(graded)
    assert cohorts(runs) == [{"region": "eu"}]


def test_a_dimension_with_a_value_for_each_run_hides_nothing():
    runs = given(fleet(3), pl.lit(True), tenant=pl.col("trace_id"))
    runs = given(runs, AFTER & (dimension("region") == "eu"), chance=losing(25))
    assert cohorts(runs, history_runs=5000) == [{"region": "eu"}]


def failing_fast(runs):
    return runs.with_columns(seconds=pl.when(pl.col("luck") < pl.col("chance")).then(1200).otherwise(20))


HEALTHY = {
    "a shift to hard work": lambda: fleet(4).filter(~AFTER | (dimension("task_category") == "hard")),
    "a new tenant with hard work": lambda: given(
        given(fleet(4), pl.lit(True), tenant="old"), AFTER & (pl.col("draw") < 0.4), tenant="new", chance=0.4
    ),
    "a harmless version that takes the hard work": lambda: given(
        fleet(4), AFTER & (dimension("task_category") == "hard"), prompt_version="v2"
    ),
    "a new model as good as the weak one that it replaces": lambda: given(
        given(fleet(4), dimension("model") == "small", chance=losing(20)),
        AFTER & (dimension("model") == "small"),
        model="small-2",
    ),
    "a rollout in which failures finish first": lambda: failing_fast(
        given(fleet(4), AFTER & (pl.col("draw") < 0.5), prompt_version="v2")
    ),
    "a surge in which failures finish first": lambda: failing_fast(
        fleet(4, runs_per_hour=5000).filter(AFTER | (pl.col("draw") < 0.15))
    ),
    "sessions that succeed or fail together": lambda: fleet(8, session_runs=15).with_columns(luck="draw"),
    "a daily swing of three points either way": lambda: fleet(18, runs_per_hour=1500).with_columns(
        chance=pl.col("chance") + 0.03 * (pl.col("hour") * np.pi / 12).sin()
    ),
    "a loss too small to matter": lambda: given(fleet(6, runs_per_hour=6000), AFTER, chance=losing(2)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_fleet_has_no_findings(name):
    assert [finding.summary for finding in findings(HEALTHY[name]())] == []


def odd_fleet(seed):
    """Return runs with constant, missing and unique values, few distinct times, and changes of any size."""
    rng = np.random.default_rng(seed)
    count = int(rng.choice([150, 700, 3000]))
    late = np.arange(count) > rng.random() * count

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def texts():
        many = rng.integers(pick(1, 2, 5, 10**6), size=count)
        codes = pick(many, many + 9 * late, 9 * late, np.arange(count) // pick(20, 300))
        return pl.Series(codes.astype(str)).set(pl.Series(rng.random(count) < pick(0, 0, 0.5, 1)), None)

    def values(change):
        part = late & (columns["dimension:model"].is_in(["1", "9"]).fill_null(True).to_numpy())
        level = pick(np.zeros(count), rng.random(count) < pick(0.01, 0.5), rng.random(count)) + change * pick(
            late, part
        )
        return pl.Series(level, dtype=pl.Float64).set(pl.Series(rng.random(count) < pick(0, 0, 0.9)), None)

    columns = {f"dimension:{name}": texts() for name in ("agent", "model", "prompt_version", "tenant")}
    hours = np.sort(rng.random(count)) * pick(0, 0.01, 5, 5, 20_000)
    return pl.DataFrame(columns).with_columns(
        values(pick(-1, -0.3, 0.3, 1)).alias(SCORE),
        loop_rate=values(pick(0, 1)).round(),
        cost_usd=values(pick(0, 3, 1e12)),
        trace_id=pl.int_range(count).cast(pl.String),
        session_id=texts(),
        hour=hours,
        seconds=rng.exponential(pick(0, 10, 5000), count),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=SLOW) for seed in range(4, 12))])
def test_odd_fleets_give_only_findings_that_can_be_stored_and_restored(seed):
    runs = timed(odd_fleet(seed))
    found = findings(runs, chunk=400)
    for finding in found:
        json.dumps(msgspec.to_builtins(finding), allow_nan=False)
        assert finding.onset <= finding.detected_at
    again = Scanner(CohortSettings(), found)
    again.restore(runs, runs["ended_at"][-1])
    assert all(again.accept(finding.id, START) for finding in found)
