"""The excerpt of an example step that an alert may include."""

from pathlib import Path

import pytest

from fleetlens_analytics.alerts.excerpt import excerpt
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.step import Step
from testkit.traces import Trace
from tests.support import shared
from tests.support.truth import requests

pytestmark = pytest.mark.jobs()

STRANDS = Path(__file__).parents[2] / "samples/frameworks/strands/healthy"


def excerpt_of(fleet, trace_id, span_id):
    incident = Incident(
        id="", kind=Kind.LOOP, cause="", sequence=0, examples=[trace_id], example_span_id=span_id
    )
    return excerpt(fleet.store, incident, fleet.settings)


@pytest.mark.parametrize(
    "scenarios",
    [
        pytest.param([STRANDS], id="strands"),
        pytest.param(
            [each for each in shared.scenarios() if each.name == "healthy"],
            marks=[shared.needs_data, pytest.mark.system],
            id="all",
        ),
    ],
)
def test_every_recorded_call_with_content_has_an_excerpt(fleet, scenarios):
    fleet.send(*(path.read_bytes() for scenario in scenarios for path in requests(scenario)))
    steps = fleet.store.select(Step, "FROM steps WHERE kind IN ('llm', 'tool') AND content != ''")
    assert len(steps) >= 5
    for step in steps:
        text, content = excerpt_of(fleet, step.trace_id, step.span_id), step.content
        if content.arguments or content.messages:
            assert text.startswith("Input: "), (step.instrumentation, step.name)
        if content.result or content.output or content.requests:
            assert "Output: " in text, (step.instrumentation, step.name)


def test_google_adk_calls_have_an_excerpt(fleet):
    """The recorded ADK runs have content switched off, so these spans are written here."""
    model_call = {
        "gcp.vertex.agent.llm_request": '{"contents": [{"role": "user", "parts": [{"text": "Find A-1."}]}]}',
        "gcp.vertex.agent.llm_response": '{"content": {"role": "model", "parts": [{"text": "Found."}]}}',
    }
    tool_call = {
        "gcp.vertex.agent.llm_request": "{}",
        "gcp.vertex.agent.tool_call_args": '{"order": "A-1"}',
        "gcp.vertex.agent.tool_response": '{"status": "sent"}',
    }
    trace = Trace().llm(attributes=model_call).tool("find", attributes=tool_call)
    fleet.send(trace)
    assert [excerpt_of(fleet, trace.id, span.span_id.hex()) for span in trace.spans] == [
        "Input: Find A-1. Output: Found.",
        'Input: {"order":"A-1"} Output: {"status":"sent"}',
    ]


def test_an_excerpt_shows_the_start_of_the_last_input_and_the_output(open_fleet):
    fleet = open_fleet(attributes={"input": "my.prompt"})
    history = '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is it?"}]'
    trace = Trace().llm(text="In Leeds.", attributes={"my.prompt": history})
    fleet.send(trace.tool("find", {"order": 1}, "x" * 1000).tool("unrecorded"))
    assert [excerpt_of(fleet, trace.id, span.span_id.hex()) for span in trace.spans] == [
        "Input: Where is it? Output: In Leeds.",
        f'Input: {{"order":1}} Output: {"x" * 400}',
        "",
    ]
    assert excerpt_of(fleet, trace.id, "0" * 16) == ""
