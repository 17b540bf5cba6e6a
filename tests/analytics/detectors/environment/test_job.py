import random

import pytest

from fleetlens_core.clock import SECOND
from testkit.api import api_client
from testkit.traces import Trace


def play(fleet, rng, runs, fails):
    """Runs two seconds apart. `small` with prompt v2 is served by n0 and n1, `large` by n2 and n3."""
    traces = []
    for number in range(runs):
        node = rng.randrange(4)
        trace = Trace(
            "coder", at=fleet.clock.now() + 2 * number * SECOND, resource={"k8s.node.name": f"n{node}"}
        )
        model, prompt = ("small", "v2") if node < 2 else ("large", "v1")
        broken = rng.random() < fails(node)
        trace.llm(model=model, attributes={"gen_ai.provider.name": "vllm"})
        trace.tool("sandbox", error="TimeoutError" if broken else None)
        score = float(not broken and rng.random() < 0.85)
        traces.append(trace.root({"gen_ai.prompt.version": prompt}, scores={"reward": score}))
    fleet.clock.move_to(traces[-1].now)
    fleet.send(*traces)
    fleet.advance(60)
    return traces


@pytest.mark.system
def test_a_bad_node_is_one_incident_blames_no_model_and_survives_a_restart(fleet):
    rng, client = random.Random(1), api_client(fleet)
    play(fleet, rng, 500, lambda node: 0.03)
    assert fleet.findings() == []

    traces = play(fleet, rng, 400, lambda node: 0.9 if node == 0 else 0.03)
    [finding] = fleet.findings()
    assert (finding.kind, finding.cohort, finding.status) == ("environment_fault", {"node": "n0"}, "active")
    assert traces[0].started <= finding.detected_at < traces[100].now
    assert "timeout in sandbox" in finding.summary
    assert all(fleet.run(example).dimensions["node"] == "n0" for example in finding.examples)
    sides = {"baseline": "model=large", "candidate": "model=small"}
    compared = client.get("/api/v1/compare", params=sides).json()
    [reward] = [metric for metric in compared["metrics"] if metric["metric"] == "score:reward"]
    assert compared["verdict"] != "regression"
    assert reward["with_environment_failures"]["candidate"] < reward["overall"]["candidate"] - 0.1

    fleet.restart()
    play(fleet, rng, 200, lambda node: 0.9 if node == 0 else 0.03)
    [same] = fleet.findings()
    assert (same.id, same.status) == (finding.id, "active")
    assert same.evidence["failures"] > finding.evidence["failures"]
    [incident] = client.get("/api/v1/incidents").json()["items"]
    assert (incident["kind"], incident["agent"]) == ("environment_fault", "coder")
    assert (
        incident["title"] == f"coder: Node n0 failed {same.evidence['failures']} of {same.cohort_runs} runs"
    )
    assert (incident["summary"], incident["impact"]["effect"]) == (same.summary, same.effect)
    assert fleet.verdict(finding.examples[0]).kept

    play(fleet, rng, 300, lambda node: 0)
    assert [(f.id, f.evidence["resolution"]) for f in fleet.findings()] == [(finding.id, "recovered")]


@pytest.mark.jobs("tracker", "baselines", "environment_faults")
def test_zero_rewards_without_work_are_found_at_once_and_can_be_accepted_after_a_restart(fleet):
    traces = []
    for number in range(120):
        node = f"n{number % 4}"
        trace = Trace(at=fleet.clock.now() + number * SECOND, resource={"k8s.node.name": node})
        traces.append(trace.root(scores={"r": 0}) if node == "n1" else trace.llm().root(scores={"r": 1}))
    fleet.clock.move_to(traces[-1].now)
    fleet.send(*traces)
    fleet.advance(60)
    [finding] = fleet.findings()
    assert (finding.cohort, list(finding.evidence["errors"])) == ({"node": "n1"}, ["no_work"])
    fleet.restart()
    assert api_client(fleet).post(f"/api/v1/findings/{finding.id}/accept").status_code == 202
    fleet.advance(20)
    assert [(f.status, f.evidence["resolution"]) for f in fleet.findings()] == [("resolved", "accepted")]
