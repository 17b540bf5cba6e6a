import numpy as np
import polars as pl
import pytest

from fleetlens_analytics.cohorts.compare.gate import Question, compare
from testkit.real_outcomes import compare_gpt4_versions, runs_by_arm
from tests.support import shared

SCORE = "score:success"
QUESTION = Question({"prompt_version": "v1"}, {"prompt_version": "v2"})


def side(candidate, runs, chance, *, category="all", seed=0, **columns):
    rng = np.random.default_rng([seed, candidate, runs])
    known = {
        "trace_id": [f"{candidate}{category}{n}" for n in range(runs)],
        "session_id": "",
        "candidate": candidate,
        "environment_failure": False,
        "dimension:task_category": category,
        SCORE: (rng.random(runs) < chance).astype(float),
    }
    return pl.DataFrame(known | columns)


def compared(*sides, question=QUESTION):
    return compare(pl.concat(sides, how="diagonal"), question)


def test_equal_sides_pass_and_a_worse_one_does_not():
    assert compared(side(False, 1000, 0.8), side(True, 1000, 0.8)).verdict == "pass"
    result = compared(side(False, 1000, 0.8), side(True, 1000, 0.7))
    assert result.verdict == "regression"
    assert result.metrics[0].overall.low < -0.1 < result.metrics[0].overall.high < 0


def test_a_candidate_that_takes_the_easy_work_is_judged_on_the_same_work():
    result = compared(
        side(False, 400, 0.95, category="easy"),
        side(False, 1600, 0.6, category="hard"),
        side(True, 1800, 0.87, category="easy"),
        side(True, 200, 0.5, category="hard"),
    )
    [metric] = result.metrics
    assert metric.raw_candidate > metric.raw_baseline
    assert (result.verdict, result.stratified_by) == ("regression", ["task_category"])


def test_a_loss_in_one_category_fails_the_gate_even_if_the_overall_score_rose():
    result = compared(
        *(side(c, 900, 0.8 if c else 0.6, category="big") for c in (False, True)),
        *(side(c, 100, 0.5 if c else 0.9, category="small") for c in (False, True)),
    )
    [metric] = result.metrics
    assert (result.verdict, metric.overall.direction) == ("regression", "better")
    assert [(each.category, each.direction) for each in metric.categories] == [
        ("big", "better"),
        ("small", "worse"),
    ]


def test_pairing_by_task_finds_what_the_unpaired_test_cannot():
    solved = np.arange(200) % 2.0
    sides = [side(c, 200, 0, **{SCORE: solved * (np.arange(200) >= 20 * c)}) for c in (False, True)]
    assert compared(*sides).verdict == "inconclusive"
    result = compared(
        *(s.with_columns(pl.int_range(200).cast(pl.String).alias("label:task_id")) for s in sides)
    )
    assert (result.verdict, result.paired_tasks) == ("regression", 200)
    assert result.metrics[0].overall.p_value == pytest.approx(0.00078, rel=0.01)  # McNemar's, for 10 to 0


@pytest.mark.parametrize("runs", [1, 3, 12])
def test_a_few_flawless_runs_are_inconclusive(runs):
    result = compared(side(False, runs, 1), side(True, runs, 1))
    assert result.verdict == "inconclusive"
    assert result.runs_needed > 100


def test_the_suggested_number_of_runs_usually_gives_a_verdict():
    needed = compared(*(side(c, 60, np.arange(60) < 42) for c in (False, True))).runs_needed
    verdicts = [compared(*(side(c, needed, 0.7, seed=n) for c in (False, True))).verdict for n in range(30)]
    assert 18 <= verdicts.count("pass") < 30


def test_sides_with_no_kind_of_work_in_common_are_inconclusive():
    result = compared(side(False, 500, 0.6, category="hard"), side(True, 500, 0.9, category="easy"))
    assert (result.verdict, result.metrics[0].overall) == ("inconclusive", None)


def test_a_candidate_that_has_not_been_scored_does_not_pass():
    result = compared(
        side(False, 500, 0.8, failure_rate=0.0), side(True, 500, 0, failure_rate=0.0).drop(SCORE)
    )
    assert result.verdict == "inconclusive"
    assert SCORE in result.summary


def test_sessions_whose_runs_fail_together_cause_no_extra_false_regressions():
    def sessions(candidate, seed):
        runs = side(candidate, 40, 0.7, seed=seed).with_columns(session_id="trace_id")
        return runs[np.repeat(np.arange(40), 20)]

    verdicts = [compared(sessions(False, seed), sessions(True, seed)).verdict for seed in range(30)]
    assert verdicts.count("regression") <= 3


def test_a_few_baseline_runs_on_the_new_commit_do_not_represent_the_whole_baseline():
    def sides(dimension):
        old, new = {dimension: ["old"] * 998 + ["new"] * 2}, {dimension: "new"}
        return side(False, 1000, 0.85, **old), side(True, 1000, 0.7, **new)

    result = compared(*sides("dimension:commit"))
    assert (result.verdict, [other.name for other in result.also_differs]) == ("regression", ["commit"])
    assert compared(*sides("dimension:tenant")).verdict == "inconclusive"


@pytest.mark.parametrize(
    "shared_ids",
    [{"label:task_id": "only"}, {"label:task_id": ["a", "b", "c"] * 200}, {"session_id": "nightly"}],
    ids=["one task", "three tasks", "one session id"],
)
@pytest.mark.parametrize(("chance", "verdict"), [(0.85, "pass"), (0.6, "regression")])
def test_many_runs_under_a_few_ids_are_enough_data(shared_ids, chance, verdict):
    sides = side(False, 600, 0.85, **shared_ids), side(True, 600, chance, **shared_ids)
    assert compared(*sides).verdict == verdict


def test_environment_failures_do_not_gate_but_are_shown():
    broken = side(True, 300, 0, category="all", environment_failure=True)
    result = compared(side(False, 1000, 0.8), side(True, 1000, 0.8), broken)
    assert (result.verdict, result.candidate.environment_failures) == ("pass", 300)
    assert result.metrics[0].with_environment_failures.direction == "worse"


def test_the_failures_of_a_node_that_only_one_side_used_are_shown():
    good = {"dimension:node": "good", "environment_failure_rate": 0.0}
    bad = {"dimension:node": "bad", "environment_failure_rate": 1.0, "environment_failure": True}
    result = compared(side(False, 1000, 0.8, **good), side(True, 700, 0.8, **good), side(True, 300, 0, **bad))
    score, rate = result.metrics
    assert (result.verdict, score.with_environment_failures.direction) == ("pass", "worse")
    assert rate.overall.candidate == pytest.approx(0.3)


def test_cost_gates_only_when_asked_to():
    spread = np.exp(np.random.default_rng(0).normal(size=1000))
    sides = side(False, 1000, 0.8, cost_usd=spread), side(True, 1000, 0.8, cost_usd=2 * spread)
    assert compared(*sides).verdict == "pass"
    result = compared(*sides, question=Question(QUESTION.baseline, QUESTION.candidate, ["cost_usd"]))
    assert (result.verdict, result.metrics[0].overall.difference) == ("regression", pytest.approx(1))


def test_other_differences_are_listed_and_a_different_grader_gives_a_warning():
    old = {"label:grader_version": "1", "dimension:commit": "aaa", "dimension:region": "eu"}
    new = {"label:grader_version": "2", "dimension:commit": "bbb", "dimension:region": "eu"}
    result = compared(side(False, 500, 0.8, **old), side(True, 500, 0.8, **new))
    assert {other.name: other.candidate for other in result.also_differs} == {
        "commit": {"bbb": 1},
        "grader_version": {"2": 1},
    }
    assert ["grader" in warning for warning in result.warnings] == [True]


@shared.needs_data
def test_the_drift_of_gpt_4_is_found_by_category():
    result = compare_gpt4_versions(runs_by_arm(shared.DATA))
    directions = {each.category: each.direction for each in result.metrics[0].categories}
    assert directions.items() >= {"prime": "worse", "happy_numbers": "worse", "composite": "better"}.items()
