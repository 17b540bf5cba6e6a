import pytest

from testkit.api import api_client
from testkit.traces import Trace
from tests.support.rows import trace_id

pytestmark = pytest.mark.jobs("tracker", "links")

SCORES = "/api/v1/scores"
GOOD = {"trace_id": trace_id(1), "name": "quality", "value": 1}


def scores_of(api, trace):
    run = api.get(f"/api/v1/runs/{trace.id}").json()
    return {(score["name"], score["source"]): score["quality"] for score in run["scores"]}


def test_scores_count_before_or_after_the_trace_by_response_id_and_as_labels(open_fleet):
    fleet = open_fleet(scores={"stars": {"min": 1, "max": 5}})
    api, trace = api_client(fleet), Trace().llm(attributes={"gen_ai.response.id": "reply-1"}).root()
    api.post(SCORES, json={"trace_id": trace.id.upper(), "name": "stars", "value": 4})
    fleet.advance(5)
    fleet.send(trace)
    later = [
        {"trace_id": trace.id, "name": "quality", "value": 0.9},
        {"trace_id": trace.id, "name": "quality", "value": 0.1},
        {"response_id": "reply-1", "name": "safe", "label": "pass"},
    ]
    assert api.post(SCORES, json=later).json() == {"accepted": 3, "source": "grader"}
    fleet.advance(120, every=40)
    expected = {("stars", "grader"): 0.75, ("quality", "grader"): 0.1, ("safe", "grader"): 1}
    assert scores_of(api, trace) == expected


def test_an_ingest_token_can_neither_read_scores_nor_replace_a_graders(open_fleet, tokens):
    fleet = open_fleet(access=tokens)
    trace = Trace().llm().root()
    fleet.send(trace)
    agent, grader, reader = (api_client(fleet, token=name) for name in ("ingest", "score", "read"))
    score = {"trace_id": trace.id, "name": "quality"}
    grader.post(SCORES, json={**score, "value": 0.2})
    fleet.advance(5)
    assert agent.post(SCORES, json={**score, "value": 1}).json()["source"] == "agent"
    assert agent.post(SCORES, json={**score, "value": 1, "source": "grader"}).status_code == 422
    fleet.advance(5)
    assert scores_of(reader, trace) == {("quality", "grader"): 0.2, ("quality", "agent"): 1}
    assert fleet.run(trace).scores == {"quality": 0.2}
    assert agent.get(f"/api/v1/runs/{trace.id}").status_code == 403


def test_one_bad_score_is_named_and_none_is_stored(api):
    for change, named in [
        ({"value": 7}, "Score 2 of 2: 7 is outside the scale"),
        ({"value": "NaN"}, "finite"),
        ({"value": None}, "value or label"),
        ({"value": None, "label": "meh"}, "'meh' is good or bad"),
        ({"trace_id": None}, "trace_id or response_id"),
        ({"trace_id": "0" * 32}, "all-zero"),
        ({"trace_id": "xyz"}, "1.trace_id"),
        ({"scored_at": "1970-01-02T00:00:00Z"}, "scored_at"),
    ]:
        response = api.post(SCORES, json=[GOOD, {**GOOD, **change}])
        assert response.status_code == 422
        assert named in response.json()["error"]["message"]
    assert api.store.scalar("SELECT count() FROM scores") == 0


def test_a_posted_score_is_redacted_as_spans_are_and_so_finds_its_call(open_fleet):
    fleet = open_fleet(redaction={"emails": True})
    api, trace = api_client(fleet), Trace().llm(attributes={"gen_ai.response.id": "ann@example.com"}).root()
    fleet.send(trace)
    score = {"response_id": "ann@example.com", "name": "quality", "value": 1, "label": "by bob@example.com"}
    api.post(SCORES, json=score)
    assert api.post(SCORES, json=[]).json()["accepted"] == 0
    fleet.advance(120, every=40)
    assert scores_of(api, trace) == {("quality", "grader"): 1}
    assert "example.com" not in str(fleet.store.rows("SELECT * FROM scores"))
