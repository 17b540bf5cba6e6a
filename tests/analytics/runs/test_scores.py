import pytest

from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score, Source
from fleetlens_core.settings import Settings
from testkit.traces import Trace
from tests.support.steps import view_of


def scored(*scores, **scale):
    """Return the quality and whether it fails, after checking that order and repeats do not matter."""
    results = []
    for order in (scores, scores[::-1] * 2):
        run = Run(trace_id="t")
        rows = [Score(trace_id="t", name="q", **score) for score in order]
        apply_scores(run, rows, Settings.model_validate({"scores": {"q": scale}}))
        results.append((run.scores.get("q"), run.failing_score))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("score", "scale", "expected"),
    [
        ({"value": 0.5}, {}, (0.5, False)),
        ({"value": 0.25}, {}, (0.25, True)),
        ({"value": 4}, {}, (None, False)),
        ({"value": 4, "label": "fail"}, {}, (0, True)),
        ({"value": 4}, {"min": 1, "max": 5}, (0.75, False)),
        ({"value": 4}, {"min": 1, "max": 5, "threshold": 4.5}, (0.75, True)),
        ({"value": 0.75}, {"higher_is_better": False}, (0.25, True)),
        ({"label": "PASS"}, {"higher_is_better": False}, (1, False)),
        ({"label": "yes"}, {"higher_is_better": False}, (0, True)),
        ({"label": "meh"}, {}, (None, False)),
        ({"label": "meh"}, {"labels": {"Meh": 0.4}}, (0.4, True)),
    ],
)
def test_a_score_is_rated_on_its_own_scale(score, scale, expected):
    assert scored(score, **scale) == expected


def test_a_correction_replaces_whether_it_names_the_span_the_response_or_the_run():
    first = {"value": 0, "span_id": "a", "response_id": "r", "scored_at": 1}
    for subject in ({"span_id": "a"}, {"response_id": "r", "span_id": "b"}, {}):
        assert scored(first, {"value": 1, "scored_at": 2, **subject}) == (1, False)


def test_scores_of_different_calls_are_averaged_and_any_can_fail_the_run():
    assert scored({"value": 0.25, "span_id": "a"}, {"value": 1, "span_id": "b"}) == (0.625, True)


def test_an_agent_cannot_replace_a_graders_score():
    from_grader = {"value": 0, "source": Source.GRADER, "scored_at": 1}
    assert scored(from_grader, {"value": 1, "scored_at": 2}) == (0, True)


def test_scores_are_read_from_events_and_from_configured_attributes():
    trace = Trace().llm().root({"app.stars": 2, "app.ok": True}, scores={"q": 0.9, "broken": float("nan")})
    scales = {"stars": {"attribute": "app.stars", "min": 1, "max": 5}, "ok": {"attribute": "app.ok"}}
    assert view_of(trace, scores=scales).run.scores == {"q": 0.9, "stars": 0.25, "ok": 1}
