import json

import pytest
from pydantic import ValidationError

from fleetlens_core.settings import Settings
from testkit.traces import Trace
from tests.support.steps import step_of, steps_of, view_of

CALLS = {
    "genai": {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.usage.input_tokens.cached": 60,
        "gen_ai.response.finish_reasons": ["max_tokens"],
    },
    "genai without an operation": {
        "gen_ai.request.model": "m",
        "gen_ai.usage.prompt_tokens": 100,
        "gen_ai.usage.completion_tokens": 7,
        "gen_ai.usage.cache_read_input_tokens": 60,
        "gen_ai.response.finish_reasons": "FinishReason.MAX_TOKENS",
        "gen_ai.tool.name": "search",
    },
    "genai with an operation of its own, and rare spellings": {
        "gen_ai.operation.name": "acompletion",
        "gen_ai.request.model": "m",
        "gen_ai.response.id": "r",
        "gen_ai.response.prompt_tokens": 100,
        "gen_ai.response.completion_tokens": 7,
        "gen_ai.usage.cached_input_tokens": 60,
        "gen_ai.response.finish_reason": "length",
    },
    "openinference": {
        "openinference.span.kind": "LLM",
        "llm.model_name": "m-2026",
        "llm.invocation_parameters": '{"model": "m"}',
        "llm.token_count.prompt": 100,
        "llm.token_count.completion": 7,
        "llm.token_count.prompt_details.cache_read": 60,
        "llm.finish_reason": "length",
    },
    "openllmetry": {
        "llm.request.type": "chat",
        "traceloop.span.kind": "task",
        "gen_ai.request.model": "m",
        "gen_ai.usage.prompt_tokens": 40,
        "gen_ai.usage.completion_tokens": 7,
        "gen_ai.usage.cache_read_input_tokens": 60,
        "llm.usage.total_tokens": 107,
        "gen_ai.completion.0.finish_reason": "length",
    },
    "vercel": {
        "ai.operationId": "ai.streamText.doStream",
        "ai.model.id": "m",
        "ai.usage.promptTokens": 100,
        "ai.usage.completionTokens": 7,
        "ai.usage.cachedInputTokens": 60,
        "ai.response.finishReason": "length",
    },
    "langfuse": {
        "langfuse.observation.type": "generation",
        "langfuse.observation.model.name": "m",
        "langfuse.observation.usage_details": json.dumps(
            {"input": 40, "input_cache_read": 60, "output": 2, "output_reasoning": 5, "total": 107}
        ),
        "gen_ai.response.finish_reasons": ["length"],
    },
}


@pytest.mark.parametrize("convention", CALLS)
def test_every_convention_gives_the_same_call(convention):
    step = step_of(CALLS[convention])
    assert (step.kind, step.model, step.finish_reason, step.tool) == ("llm", "m", "length", "")
    assert (step.input_tokens, step.cache_read_tokens, step.output_tokens) == (100, 60, 7)


def test_langfuse_input_leaves_the_cache_out_even_with_no_total():
    usage = '{"input": 900, "input_cache_read": 100, "output": 1}'
    step = step_of({"langfuse.observation.type": "generation", "langfuse.observation.usage_details": usage})
    assert step.input_tokens == 1000


def test_embeddings_and_set_up_are_not_calls():
    trace = Trace().span("e", {"gen_ai.operation.name": "embeddings", "gen_ai.usage.input_tokens": 9})
    trace.span("e", {"gen_ai.request.model": "text-embedding-3-small", "gen_ai.usage.input_tokens": 9})
    trace.span("create_agent a", {"gen_ai.operation.name": "create_agent", "gen_ai.request.model": "m"})
    trace.span("GET /", {"http.response.status_code": 200})
    assert [step.kind for step in steps_of(trace)] == ["chain", "chain", "other", "other"]


def test_a_users_own_attributes_are_read_and_win_over_the_conventions():
    attributes = {
        "kinds": {"acme.op": {"Ask": "llm", "act": "tool"}},
        "input_tokens": "acme.in",
        "agent": "acme.bot",
        "tool": "acme.tool",
        "arguments": "acme.args",
    }
    trace = Trace().span("x", {"acme.op": "ASK", "acme.in": 12, "gen_ai.usage.input_tokens": 99})
    trace.span(
        "y", {"acme.op": "act", "acme.tool": "grep", "acme.args": "{}", "acme.bot": "b", "tier": "pro"}
    )
    view = view_of(trace, attributes=attributes, dimensions={"plan": "tier"})
    assert (view.run.llm_calls, view.run.input_tokens, view.run.agent) == (1, 12, "b")
    assert (view.tools[0].tool, view.run.dimensions["plan"]) == ("grep", "pro")
    assert view.tools[0].content.arguments is not None


@pytest.mark.parametrize(
    ("scale", "says"), [({"min": 5, "max": 1}, "below max"), ({"threshold": 3}, "between")]
)
def test_an_impossible_scale_is_refused(scale, says):
    with pytest.raises(ValidationError, match=says):
        Settings.model_validate({"scores": {"stars": scale}})


def test_an_unlisted_operation_that_only_repeats_totals_is_not_a_model_call():
    totals = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 2}
    assert step_of({"gen_ai.operation.name": "invoke_workflow", **totals}).kind == "chain"


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("search.__call__", {"input.value": '{"kwargs": {"q": "tea"}}', "output.value": '"found"'}),
        ("search", {"gen_ai.tool.input": '{"q": "tea"}', "gen_ai.tool.output": "found"}),
        ("search", {"gen_ai.tool.args": '{"q": "tea"}', "gen_ai.tool.result": "found"}),
    ],
)
def test_other_spellings_of_a_tool_call_give_the_same_step(name, attributes):
    (usual,) = steps_of(Trace().tool("search", {"q": "tea"}, "found"))
    step = step_of({"openinference.span.kind": "TOOL", **attributes}, name)
    assert (step.tool, step.content) == ("search", usual.content)


USED = {"gen_ai.request.model": "m", "gen_ai.usage.input_tokens": 9}


@pytest.mark.parametrize(
    ("attributes", "kind"),
    [
        ({"gen_ai.operation.name": "ask_the_oracle", **USED}, "llm"),
        ({"gen_ai.operation.name": "ask_the_oracle", "gen_ai.request.model": "m"}, "chain"),
        ({"gen_ai.operation.name": "aembedding", **USED}, "chain"),
        ({"gen_ai.operation.name": "chain", "langsmith.span.kind": "chain", **USED}, "chain"),
        ({"gen_ai.operation.name": "chat", "langsmith.span.kind": "prompt"}, "chain"),
        ({"gen_ai.operation.name": "framework", "spring.ai.kind": "tool_call"}, "tool"),
        ({"gen_ai.operation.name": "framework", "spring.ai.kind": "advisor"}, "chain"),
        ({"gen_ai.operation.name": "model_step", "mastra.span.type": "model_step"}, "llm"),
        ({"mcp.method.name": "tools/call"}, "tool"),
        ({"mcp.method.name": "tools/list"}, "other"),
    ],
)
def test_a_span_is_known_by_its_most_exact_marks(attributes, kind):
    assert step_of(attributes).kind == kind


def test_an_mcp_span_names_its_tool():
    assert step_of({"mcp.method.name": "tools/call"}, name="tools/call get_doc").tool == "get_doc"
