"""A new convention is one new file and one line in the registry. This adds one to a copy of the source."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from fleetlens_core.clock import SECOND
from testkit.server import Server, eventually
from testkit.traces import Trace
from tests.support.receiver import Receiver

pytestmark = pytest.mark.system

PROJECT = Path(__file__).parents[2]
PACKAGES = ("core", "collector", "analytics", "api", "cli")

QUESTION, REPLY, QUERY, OUTCOME = "Can I return a kettle", "Let me search", "kettle returns", "nothing found"
MODEL_CALL = {
    "acme.span.type": "Model",
    "acme.model.requested": "gpt-4o",
    "acme.model.used": "gpt-4o-2024-08-06",
    "acme.tokens.in": 1000,
    "acme.tokens.out": 20,
    "acme.prompt_revision": "v7",
    "acme.cost.credits": 3,
}
MODEL_CONTENT = {"acme.prompt": json.dumps([{"role": "user", "content": QUESTION}]), "acme.reply": REPLY}
TOOL_CALL = {
    "acme.span.type": "action",
    "acme.action.name": "search",
    "acme.action.call": json.dumps({"parameters": {"q": QUERY}}),
    "acme.action.outcome": OUTCOME,
}
GAPS_THAT_THE_CONVENTION_FILLS = {
    "no_model_calls",
    "no_token_counts",
    "no_tool_content",
    "no_reply_content",
    "no_response_model",
    "no_prompt_prefix",
    "no_tool_spans",
}


@pytest.fixture(scope="module")
def with_sample_convention(tmp_path_factory):
    """The environment variables that make a server run the changed copy."""
    copy = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(PROJECT / package, copy / package)
    conventions = copy / "core/fleetlens_core/conventions"
    shutil.copy(PROJECT / "examples/sample_convention.py", conventions / "acme.py")
    registry = conventions / "registry.py"
    registry.write_text(registry.read_text().replace("_MODULES = (\n", '_MODULES = (\n    "acme",\n'))
    return {"PYTHONPATH": os.pathsep.join(str(copy / package) for package in PACKAGES)}


def send_looping_run(server):
    """Send a run that repeats one search twelve times, and check that it is counted and found to loop."""
    trace = Trace(at=time.time_ns() - 24 * SECOND)
    for _ in range(12):
        trace.span("think", MODEL_CALL | MODEL_CONTENT).span("act", TOOL_CALL)
    root = {"acme.span.type": "agent", "acme.agent": "returns"}
    trace.span("run", root, parent="", span_id=trace.root_id, start=trace.started, seconds=24)
    server.send(trace)

    run = server.run(trace, state="complete")
    assert (run["agent"], run["llm_calls"], run["tool_calls"]) == ("returns", 12, 12)
    assert (run["input_tokens"], run["output_tokens"]) == (12_000, 240)
    assert run["dimensions"]["prompt_version"] == "v7"
    incidents = eventually(lambda: server.api.get("/api/v1/incidents").json()["items"])
    assert [incident["kind"] for incident in incidents] == ["loop"]
    return trace


def span_panels(server, trace):
    """The run page's panels for the first model call and the first tool call."""
    paths = (f"/runs/{trace.id}/spans/{span.span_id.hex()}" for span in trace.spans[:2])
    return [server.api.get(path).raise_for_status().text for path in paths]


def test_its_spans_reach_runs_incidents_coverage_pages_and_alerts(tmp_path, with_sample_convention):
    with Receiver() as receiver:
        destination = {"type": "webhook", "url": receiver.url, "include_content": True}
        settings = {"sampling": {"settle": "1s"}, "alerts": {"destinations": [destination]}}
        with Server(tmp_path, settings, env=with_sample_convention) as server:
            trace = send_looping_run(server)
            (coverage,) = eventually(lambda: server.api.get("/api/v1/coverage").json()["items"])
            panels = span_panels(server, trace)
            alert = eventually(lambda: receiver.requests)[0].body.decode()

    assert GAPS_THAT_THE_CONVENTION_FILLS.isdisjoint(each["gap"] for each in coverage["blind_spots"])
    # A panel lists every attribute at its end. The content must also be shown before that list.
    model_call, tool_call = (panel.partition('class="attributes"')[0] for panel in panels)
    assert QUESTION in model_call
    assert REPLY in model_call
    assert QUERY in tool_call
    assert OUTCOME in tool_call
    assert QUERY in alert
    assert OUTCOME in alert


def test_with_content_storage_off_its_counts_stay_and_its_content_is_gone(tmp_path, with_sample_convention):
    settings = {"sampling": {"settle": "1s"}, "redaction": {"store_content": False}}
    with Server(tmp_path, settings, env=with_sample_convention) as server:
        trace = send_looping_run(server)
        spans = server.api.get(f"/api/v1/traces/{trace.id}").raise_for_status().json()["spans"]
        panels = span_panels(server, trace)

    assert [span["attributes"] for span in spans if span["name"] == "think"] == [MODEL_CALL] * 12
    shown = json.dumps(spans) + "".join(panels)
    assert [text for text in (QUESTION, REPLY, QUERY, OUTCOME) if text in shown] == []
