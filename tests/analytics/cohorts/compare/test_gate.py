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


def unscored(candidate, symptom_rate, *, tokens=1000):
    runs = side(candidate, 300, symptom_rate, failure_rate=0.0, tokens=np.linspace(0.5, 1.5, 300) * tokens)
    return runs.rename({SCORE: "symptom_rate"}).with_columns(pl.col("symptom_rate").alias("symptom:refusal"))


def gating(metric):
    return Question(QUESTION.baseline, QUESTION.candidate, [metric])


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


def test_small_categories_leave_the_level_to_the_overall_test():
    def verdict(worse, better):
        """Compare 24 paired tasks in three categories. The given tasks are the only ones that differ."""
        tasks = np.arange(24)
        columns = {"label:task_id": tasks.astype(str), "dimension:task_category": (tasks % 3).astype(str)}
        old, new = ({SCORE: 1.0 - np.isin(tasks, failing)} for failing in (better, worse))
        return compared(side(False, 24, 1, **columns, **old), side(True, 24, 1, **columns, **new)).verdict

    assert verdict(range(6), [6]) == "regression"  # p is 0.029, which half of the level would miss
    assert verdict(range(5), [6]) == "inconclusive"  # p is 0.051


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


@pytest.mark.parametrize(
    "failure",
    [{"environment_failure": True, "failure_rate": 1.0}, {"incomplete_rate": 1.0}],
    ids=["time-outs", "no root span"],
)
def test_failures_that_the_metrics_leave_out_prevent_a_pass_if_only_the_candidate_has_them(failure):
    healthy = [side(c, 460, 0.8, failure_rate=0.0) for c in (False, True)]
    baseline, candidate = (side(c, 40, 0, **failure).drop(SCORE) for c in (False, True))
    result = compared(*healthy, candidate)
    assert (result.verdict, result.runs_needed) == ("inconclusive", None)
    assert result.candidate_failures.candidate == pytest.approx(0.08)
    assert result.summary.startswith("8.0% of the candidate's runs failed or never finished")
    assert compared(*healthy, baseline, candidate).verdict == compared(*healthy, baseline).verdict == "pass"


@pytest.mark.parametrize("dimension", ["dimension:model", "dimension:task_category"])
@pytest.mark.parametrize(("chance", "verdict"), [(0.1, "inconclusive"), (0.8, "pass")])
def test_runs_that_only_the_candidate_has_are_counted_and_prevent_a_pass_if_bad(dimension, chance, verdict):
    shared_work = (side(c, 600, 0.8, **{dimension: "usual"}) for c in (False, True))
    result = compared(
        *shared_work,
        side(True, 400, chance, **{dimension: "other"}, trace_id=[f"own{n}" for n in range(400)]),
    )
    assert (result.verdict, result.runs_needed) == (verdict, None)
    assert "leaves out 400 of the candidate's 1,000 runs" in result.summary
    assert ("is still possible" in result.summary) == (verdict == "pass")


def test_a_few_bad_runs_that_only_the_candidate_has_do_not_prevent_a_pass():
    result = compared(side(False, 1000, 0.8), side(True, 1000, 0.8), side(True, 10, 0, category="own"))
    assert (result.verdict, result.not_measured) == ("pass", [])
    assert result.metrics[0].unmatched.candidate_runs == 10


def test_environment_failures_are_a_regression_only_if_they_are_asked_to_gate():
    healthy = (side(c, 1000, 0.8, environment_failure_rate=0.0) for c in (False, True))
    sides = *healthy, side(True, 300, 0, environment_failure=True, environment_failure_rate=1.0)
    result = compared(*sides)
    assert (result.verdict, result.candidate.environment_failures) == ("inconclusive", 300)
    assert result.metrics[0].with_environment_failures.direction == "worse"
    assert compared(*sides, question=gating("environment_failure_rate")).verdict == "regression"


def test_symptoms_gate_without_scores_and_a_cheap_refusal_is_not_better():
    result = compared(unscored(False, 0.05, tokens=2000), unscored(True, 0.9, tokens=500))
    by_name = {each.metric: each for each in result.metrics}
    assert (result.verdict, by_name["symptom_rate"].gates) == ("regression", True)
    assert (by_name["symptom:refusal"].gates, by_name["symptom:refusal"].overall.direction) == (
        False,
        "worse",
    )
    assert by_name["tokens"].overall.direction == "unclear"
    assert "not called better" in result.warnings[0]


def test_a_pass_on_symptoms_says_what_it_could_not_see_and_what_loss_remains_possible():
    result = compared(unscored(False, 0.05, tokens=2000), unscored(True, 0.05, tokens=500))
    symptoms, tokens = result.metrics[0], result.metrics[-1]
    assert (result.verdict, tokens.overall.direction) == ("pass", "better")
    assert symptoms.overall.difference < symptoms.possible_loss < symptoms.overall.high
    assert f"up to {symptoms.possible_loss * 100:.1f} points in symptom_rate" in result.summary
    assert result.quality_measured
    [unseen] = result.not_measured
    assert unseen.startswith("No run has a score")
    assert unseen in result.summary


@pytest.mark.parametrize(("symptom_rate", "verdict"), [(0.05, "inconclusive"), (0.5, "regression")])
def test_with_scores_on_one_side_symptoms_can_fail_a_candidate_but_not_pass_it(symptom_rate, verdict):
    result = compared(
        unscored(False, 0.05).with_columns(pl.lit(1.0).alias(SCORE)), unscored(True, symptom_rate)
    )
    assert (result.verdict, "The candidate has no scores" in result.summary) == (verdict, True)


def test_scores_on_both_sides_decide_but_a_rise_in_symptoms_is_mentioned():
    sides = unscored(False, 0.05), unscored(True, 0.5)
    result = compared(*(each.with_columns(pl.lit(1.0).alias(SCORE)) for each in sides))
    assert (result.verdict, result.not_measured) == ("pass", [])
    assert "worse in symptom_rate, which does not decide" in result.summary


def without_symptoms(candidate, **options):
    return unscored(candidate, 0, **options).drop("symptom_rate", "symptom:refusal")


@pytest.mark.parametrize("baseline", [without_symptoms(False), unscored(False, 0.05)])
def test_without_scores_or_symptoms_failures_decide_and_the_verdict_says_so(baseline):
    result = compared(baseline, without_symptoms(True, tokens=500))
    assert (result.verdict, result.quality_measured, len(result.not_measured)) == ("pass", False, 2)
    assert result.summary.startswith("Quality was not measured. No regression found")
    assert [each.metric for each in result.metrics if each.gates] == ["failure_rate"]
    assert result.metrics[-1].overall.direction == "unclear"
    failing = without_symptoms(True).with_columns(failure_rate=(pl.int_range(300) < 60).cast(float))
    assert compared(baseline, failing).verdict == "regression"


def test_nothing_passes_without_a_value_for_its_gates():
    sides = without_symptoms(False), without_symptoms(True)
    assert compared(*sides, question=gating("symptom_rate")).verdict == "inconclusive"
    assert compared(*(each.drop("failure_rate") for each in sides)).verdict == "inconclusive"


def test_runs_needed_counts_scored_runs():
    scored = [side(c, 40, 0.7, failure_rate=0.0) for c in (False, True)]
    result = compared(*scored, *(side(c, 1960, 0, failure_rate=0.0).drop(SCORE) for c in (False, True)))
    assert (result.runs_needed, result.candidate.scored_runs) == (compared(*scored).runs_needed, 40)
    assert f"about {result.runs_needed} scored runs; the baseline has 40" in result.summary
    assert f"about {50 * result.runs_needed:,} runs a side" in result.summary


def test_a_new_prompt_variant_on_part_of_the_candidate_is_not_matched_away():
    old, new = {"dimension:prompt_variant": "a"}, {"dimension:prompt_variant": "b"}
    result = compared(side(False, 1000, 0.8, **old), side(True, 400, 0.8, **old), side(True, 600, 0.5, **new))
    assert (result.verdict, result.stratified_by, result.also_differs) == ("regression", [], [])


def test_variants_are_compared_across_the_tag_that_changed_with_them():
    old, new = {"dimension:prompt_version": "v1"}, {"dimension:prompt_version": "v2"}
    sides = side(False, 800, 0.9, **old), side(False, 200, 0.6, **new), side(True, 1000, 0.6, **new)
    result = compared(*sides, question=Question({"prompt_variant": "a"}, {"prompt_variant": "b"}))
    assert (result.verdict, [other.name for other in result.also_differs]) == (
        "regression",
        ["prompt_version"],
    )


def test_a_judges_scores_are_weighted_by_the_chance_of_being_judged():
    def judged(candidate, runs, chance, weight):
        return side(candidate, runs, chance, **{f"weight:{SCORE}": float(weight)})

    # Both sides have 1,000 good and 1,000 bad runs, but the candidate's bad ones were judged more often.
    baseline = judged(False, 500, 1, 2), judged(False, 500, 0, 2)
    [metric] = compared(*baseline, judged(True, 250, 1, 4), judged(True, 1000, 0, 1)).metrics
    assert (metric.raw_candidate, metric.overall.difference) == pytest.approx((0.5, 0))


def test_the_failures_of_a_node_that_only_one_side_used_are_shown():
    good = {"dimension:node": "good", "environment_failure_rate": 0.0}
    bad = {"dimension:node": "bad", "environment_failure_rate": 1.0, "environment_failure": True}
    result = compared(side(False, 1000, 0.8, **good), side(True, 700, 0.8, **good), side(True, 300, 0, **bad))
    score, rate = result.metrics
    assert (result.verdict, score.with_environment_failures.direction) == ("inconclusive", "worse")
    assert rate.overall.candidate == pytest.approx(0.3)


def test_cost_gates_only_when_asked_to():
    spread = np.exp(np.random.default_rng(0).normal(size=1000))
    sides = side(False, 1000, 0.8, cost_usd=spread), side(True, 1000, 0.8, cost_usd=2 * spread)
    assert compared(*sides).verdict == "pass"
    result = compared(*sides, question=gating("cost_usd"))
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
