import json

import pytest

from testkit.traces import Trace
from tests.support.steps import step_of, view_of

METADATA = {"prompt_version": "v7", "tenantId": "acme", "thread_id": "t-1", "plan": "gold", "model": "mine"}


def flattened(prefix):
    return {prefix + key: value for key, value in METADATA.items()}


PLACES = {
    "openinference": {"metadata": json.dumps(METADATA)},
    "langfuse, whole": {"langfuse.trace.metadata": json.dumps(METADATA)},
    "langfuse": flattened("langfuse.observation.metadata."),
    "langfuse, as JSON": {
        key: json.dumps(value) for key, value in flattened("langfuse.trace.metadata.").items()
    },
    "vercel 7": flattened("ai.settings.context."),
    "langsmith": flattened("langsmith.metadata."),
    "openllmetry": flattened("traceloop.association.properties."),
    "vercel": flattened("ai.telemetry.metadata."),
    "mastra": flattened("mastra.metadata."),
}


@pytest.mark.parametrize("convention", PLACES)
def test_metadata_gives_built_in_and_mapped_dimensions(convention):
    step = step_of(PLACES[convention], dimensions={"plan": "metadata.plan"})
    assert step.labels == {"prompt_version": "v7", "tenant": "acme", "plan": "gold"}
    assert (step.session_id, step.model) == ("t-1", "")


def test_an_attribute_wins_over_metadata():
    assert step_of({"tenant.id": "own", **PLACES["openinference"]}).labels["tenant"] == "own"


@pytest.mark.parametrize(
    ("mapping", "value"),
    [
        ("app.context.customer.plan", "gold"),
        ("app.context.build.number", "12"),
        ("app.context.flags.1", "b"),
        ("app.context.größe", "L"),
        ("app.context.x-team", "red"),
        ("app.context.absent", None),
        ("app.context.it's", None),
        ("app.context.a]['b", None),
        ("app.context..", None),
    ],
)
def test_a_mapping_is_a_path_into_json(mapping, value):
    context = {
        "customer": {"plan": "gold"},
        "build.number": 12,
        "flags": ["a", "b"],
        "größe": "L",
        "x-team": "red",
    }
    step = step_of({"app.context": json.dumps(context)}, dimensions={"own": mapping})
    assert step.labels.get("own") == value


def test_facts_can_be_mapped_by_a_path_too():
    attributes = {"call": json.dumps({"model": "m", "usage": {"in": 9}})}
    step = step_of(attributes, attributes={"model": "call.model", "input_tokens": "call.usage.in"})
    assert (step.kind, step.model, step.input_tokens) == ("llm", "m", 9)


@pytest.mark.parametrize(("graph", "agent"), [("copywriter", "copywriter"), ("LangGraph", "shop")])
def test_an_agent_is_named_for_its_graph(graph, agent):
    chain = {"openinference.span.kind": "CHAIN"}
    trace = Trace(resource={"service.name": "shop"})
    trace.span("writer", chain | {"metadata": '{"langgraph_node": "writer"}'}).span(graph, chain)
    node, top = trace.spans
    node.parent_span_id, top.parent_span_id = top.span_id, b""
    assert view_of(trace).run.agent == agent
