"""Tests that involve several detectors, or a detector and the API."""

import json
import random

import pytest

from fleetlens_core.clock import SECOND
from testkit.api import api_client
from testkit.traces import Trace


@pytest.mark.parametrize(("later", "expected"), [("v1", [("suspicious_improvement", True)]), ("v2", [])])
@pytest.mark.jobs("tracker", "cohorts")
def test_a_jump_in_a_score_is_suspicious_unless_a_release_explains_it(fleet, later, expected):
    rng = random.Random(1)
    traces = [
        Trace(at=fleet.clock.now() + 10 * number * SECOND).root(
            {"gen_ai.prompt.version": "v1" if number < 400 else later},
            scores={"q": float(rng.random() < (0.5 if number < 400 else 0.95))},
        )
        for number in range(800)
    ]
    fleet.clock.move_to(traces[-1].now)
    fleet.send(*traces)
    fleet.advance(60)
    assert [(finding.kind, finding.informational) for finding in fleet.findings()] == expected


@pytest.mark.jobs("tracker", "repeated_work", "incidents")
def test_each_detector_opens_an_incident_and_says_if_it_is_a_heuristic(fleet):
    cached = Trace()
    for size, read in ((5000, 0), (6000, 5000), (7000, 0), (8000, 0)):
        cached.llm(size, attributes={"gen_ai.usage.cache_read.input_tokens": read})
    twice = [{"task.id": "t", "messaging.message.id": "m", "dataset.split": s} for s in ("train", "test")]
    fleet.send(
        cached.root(),
        Trace().llm(attributes={"checkpoint": "1"}).llm(1200, attributes={"checkpoint": "2"}).root(),
        Trace().llm(text="I have refunded your order.").root(),
        Trace().llm().tool("bash", {"command": "pytest || true"}, "").root(),
        *(Trace().llm().tool("send_email", {"to": "a"}, "sent").root(labels) for labels in twice),
    )
    fleet.advance(240, every=60)
    heuristic = dict.fromkeys(
        ("prefix_break", "false_completion", "reward_hacking", "replay_divergence"), True
    )
    heuristic |= {"model_changed": False, "split_leak": False}
    assert {finding.kind: "heuristic" in finding.summary for finding in fleet.findings()} == heuristic
    incidents = api_client(fleet).get("/api/v1/incidents").json()["items"]
    assert sorted(incident["kind"] for incident in incidents) == sorted(heuristic)


@pytest.mark.jobs("tracker")
def test_lineage_is_shown_on_each_run_and_compare_warns_only_when_the_grader_differs(fleet):
    lineage = {"vcs.ref.head.revision": "9f2c", "vcs.dirty": True, "dataset.hash": "d1"}
    traces = [
        Trace(resource={**lineage, "environment.version": "e3", "grader.version": grader})
        .llm(model=model)
        .root(scores={"q": 1})
        for model, grader in [("a", "g1"), ("b", "g1"), ("c", "g2")] * 30
    ]
    fleet.send(*traces)
    fleet.advance(60)
    client = api_client(fleet)
    run = client.get(f"/api/v1/runs/{traces[0].id}").json()
    assert run["dimensions"]["commit"] == "9f2c"
    labels = {"dirty": "true", "dataset_hash": "d1", "environment_version": "e3", "grader_version": "g1"}
    assert run["labels"] == labels
    for candidate, differs in (("model=b", False), ("model=c", True)):
        compared = client.get(
            "/api/v1/compare", params={"baseline": "model=a", "candidate": candidate}
        ).json()
        assert any("grader" in warning for warning in compared["warnings"]) == differs


@pytest.mark.jobs("tracker")
def test_tool_time_is_priced_separately_per_run_and_per_cohort(open_fleet):
    fleet = open_fleet(checks={"tool_rates": {"sandbox": 3.6, "think": 0, "*": 0.36}})
    timed = Trace().llm().tool("sandbox", seconds=20).tool("search", seconds=10).tool("think").root()
    asked = [{"role": "assistant", "parts": [{"type": "tool_call", "id": "1", "name": "sandbox"}]}]
    untimed = Trace("untimed").llm(attributes={"gen_ai.output.messages": json.dumps(asked)}).root()
    fleet.send(timed, untimed)
    fleet.advance(60)
    client = api_client(fleet)
    run = client.get(f"/api/v1/runs/{timed.id}").json()
    assert (run["environment_cost_usd"], run["cost_usd"]) == pytest.approx((0.021, 0.0027))
    assert client.get(f"/api/v1/runs/{untimed.id}").json()["environment_cost_usd"] is None
    assert "no_tool_spans" in fleet.run(untimed).gaps
    cohorts = client.get("/api/v1/cohorts", params={"metric": "environment_cost_usd", "by": "agent"}).json()
    assert [each["value"] for each in cohorts["items"] if each["runs"]] == pytest.approx([0.021])


@pytest.mark.jobs("tracker")
def test_a_detectors_gap_is_reported_only_for_agents_that_use_the_detector(fleet):
    mute = Trace("mute").llm().root(error="x")
    mute.spans[-1].status.message = ""
    fleet.send(
        Trace("plain").llm().tool("search").root(),
        mute,
        Trace("nowhere").llm(error="HTTP 503").root(),
        Trace("unsplit").llm().root({"dataset.hash": "d1"}),
        Trace("nameless").llm().root({"dataset.split": "test"}),
        Trace("consumer")
        .llm(attributes={"gen_ai.response.finish_reasons": ["stop"]})
        .span("process", {"messaging.message.id": "m", "gen_ai.agent.name": "consumer"}, parent=""),
    )
    kinds = {"environment_fault", "split_leak", "replay_divergence"}
    assert {
        spot["gap"]: item["agent"]
        for item in api_client(fleet).get("/api/v1/coverage").json()["items"]
        for spot in item["blind_spots"]
        if kinds & set(spot["blinds"])
    } == {
        "unexplained_failure": "mute",
        "no_node": "nowhere",
        "no_split": "unsplit",
        "no_task_identity": "nameless",
        "no_actions": "consumer",
    }
    assert not any("environment_cost_usd" in run.measures for run in fleet.runs())
