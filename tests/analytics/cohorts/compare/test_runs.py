from fleetlens_analytics.cohorts.compare.gate import Question
from fleetlens_analytics.cohorts.compare.runs import compare_stored
from fleetlens_core.clock import SECOND
from testkit.traces import START
from tests.support.summaries import summary, write

QUESTION = Question({"prompt_version": "v1"}, {"prompt_version": "v2"})


def test_large_sides_are_sampled_by_task_and_runs_that_changed_model_are_left_out(open_store):
    settings, store = open_store()
    runs = [
        summary(START + task * SECOND, {"prompt_version": version}, score=1, labels={"task_id": str(task)})
        for version in ("v1", "v2")
        for task in range(400)
    ]
    changed_model = [
        summary(START, QUESTION.candidate, score=0, measures={"model_changed": 1}) for _ in range(3)
    ]
    write(store, runs + changed_model)
    result = compare_stored(store, settings, QUESTION, where={}, max_runs=100)
    assert 70 < result.baseline.runs == result.candidate.runs == result.paired_tasks < 130
    assert result.warnings == [
        "3 runs changed model part way through and are left out.",
        "A side has more than 100 runs, so about that many were drawn at random.",
    ]
