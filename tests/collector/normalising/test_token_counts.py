import json

import pytest

from testkit.traces import Trace
from tests.support.steps import step_of, view_of


def call(model, sent, received, **more):
    counts = {"llm.token_count.prompt": sent, "llm.token_count.completion": received}
    known = {key: value for key, value in counts.items() if value is not None}
    return {"openinference.span.kind": "LLM", "llm.model_name": model, **known, **more}


def counts(step):
    return step.input_tokens, step.output_tokens, step.cache_read_tokens, step.cache_write_tokens


def test_thinking_that_shows_only_in_the_total_is_output():
    step = step_of(call("gemini-2.5-flash", 1200, 150, **{"llm.token_count.total": 4350}))
    assert (step.input_tokens, step.output_tokens, step.unexplained_tokens) == (1200, 3150, 0)


def test_the_rest_of_a_claude_total_is_cached_input():
    step = step_of(call("us.anthropic.claude-sonnet-4-5", 12, 150, **{"llm.token_count.total": 9162}))
    assert counts(step) == (9012, 150, None, None)


def test_the_rest_of_the_total_is_not_guessed_if_a_hosted_tool_may_explain_it():
    request = json.dumps({"contents": "news?", "config": {"tools": [{"google_search": {}}]}})
    step = step_of(
        call("gemini-2.5-flash", 20, 100, **{"llm.token_count.total": 900, "input.value": request})
    )
    assert (step.input_tokens, step.output_tokens, step.unexplained_tokens) == (20, 100, 780)


RESPONSES = {
    "openai": {"usage": {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 300}}},
    "openai responses": {"usage": {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 300}}},
    "deepseek": {"usage": {"prompt_tokens": 1000, "prompt_cache_hit_tokens": 300}},
    "gemini": {"usageMetadata": {"promptTokenCount": 1000, "cachedContentTokenCount": 300}},
    "langchain": {
        "generations": [
            [
                {
                    "message": {
                        "kwargs": {
                            "usage_metadata": {
                                "input_tokens": 1000,
                                "input_token_details": {"cache_read": 300},
                            }
                        }
                    }
                }
            ]
        ],
        "llm_output": {"usage": {"input_tokens": 700, "cache_read_input_tokens": 300}},
    },
}


@pytest.mark.parametrize("provider", RESPONSES)
def test_cached_tokens_are_found_inside_the_response(provider):
    step = step_of(call("m", 1000, 10, **{"output.value": json.dumps(RESPONSES[provider])}))
    assert counts(step) == (1000, 10, 300, None)


def test_an_input_count_that_was_copied_from_anthropic_gets_its_cached_tokens():
    usage = {
        "input_tokens": 700,
        "cache_read_input_tokens": 200,
        "cache_creation_input_tokens": 100,
        "cache_creation": {"ephemeral_1h_input_tokens": 60},
        "service_tier": "batch",
    }
    attributes = {"output.value": json.dumps({"usage": usage}), "llm.token_count.total": 710}
    step = step_of(call("claude-haiku-4-5", 700, 10, **attributes))
    assert (*counts(step), step.hour_cache_write_tokens, step.service_tier) == (
        1000,
        10,
        200,
        100,
        60,
        "batch",
    )


def test_a_call_with_no_counts_takes_them_from_its_response():
    usage = {"prompt_token_count": 90, "candidates_token_count": 5, "thoughts_token_count": 40}
    usage |= {"tool_use_prompt_token_count": 10, "total_token_count": 145}
    step = step_of(
        call("gemini-2.5-pro", None, None, **{"output.value": json.dumps({"usage_metadata": usage})})
    )
    assert counts(step) == (100, 45, None, None)


def test_usage_that_the_model_only_talks_about_is_ignored():
    said = {"usage": {"cached_tokens": 300, "cost": 9}}
    response = {"role": "assistant", "content": [{"type": "tool_use", "name": "report", "input": said}]}
    step = step_of(call("m", 1000, 10, **{"output.value": json.dumps(response)}))
    assert (step.cache_read_tokens, step.stated_cost) == (None, None)


def test_a_chain_takes_no_usage_from_the_messages_that_it_returns():
    state = {"messages": [{"usage_metadata": {"input_tokens": 5, "output_tokens": 1}}]}
    step = step_of({"openinference.span.kind": "CHAIN", "output.value": json.dumps(state)})
    assert counts(step) == (None, None, None, None)


@pytest.mark.parametrize(("details", "cached"), [("{'cache_read': 300}", 300), ("{'cache_read': f(", None)])
def test_details_may_be_a_python_repr(details, cached):
    assert (
        step_of(call("m", 1000, 10, **{"gen_ai.usage.input_token_details": details})).cache_read_tokens
        == cached
    )


@pytest.mark.parametrize(
    ("attributes", "usd"),
    [
        ({"llm.cost.total": 0.25}, 0.25),
        ({"gen_ai.usage.cost": "0.25"}, 0.25),
        ({"langfuse.observation.cost_details": '{"input": 0.2, "total": 0.25}'}, 0.25),
        ({"hidden_params": '{"response_cost": 0.25}'}, 0.25),
        ({"ai.response.providerMetadata": '{"gateway": {"cost": "0.25"}}'}, 0.25),
        ({"github.copilot.cost": 1}, None),
        ({"llm.cost.total": -1}, None),
    ],
)
def test_only_a_cost_in_dollars_is_read(attributes, usd):
    assert step_of(call("m", 10, 1, **attributes)).stated_cost == usd


def test_the_tier_that_served_a_call_wins_over_the_one_that_was_asked_for():
    asked = {"llm.invocation_parameters": '{"service_tier": "priority"}'}
    assert step_of(call("m", 10, 1, **asked)).service_tier == "priority"
    served = {"output.value": json.dumps({"service_tier": "default", "usage": {"prompt_tokens": 10}})}
    assert step_of(call("m", 10, 1, **asked, **served)).service_tier == "default"


def test_tokens_that_are_not_explained_make_the_counts_lower_bounds():
    more = {"llm.token_count.total": 900, "llm.token_count.completion_details.reasoning": 30}
    run = view_of(Trace().span("call", call("gemini-2.5-flash", 20, 100, **more)).root()).run
    assert run.bounds == dict.fromkeys(("input_tokens", "output_tokens", "cost_usd"), "at_least")


@pytest.mark.parametrize(
    "answer", [{"kwh": 300, "cost": 84.5}, {"input_tokens": 9, "output_tokens": 9, "cost": 84.5}]
)
def test_a_structured_answer_about_usage_is_not_the_calls_cost(answer):
    assert step_of(call("m", 100, 10, **{"output.value": json.dumps({"usage": answer})})).stated_cost is None


@pytest.mark.parametrize("as_text", [json.dumps, repr])
def test_cached_tokens_are_read_from_the_usage_object_of_litellm(as_text):
    usage = {"prompt_tokens": 1000, "prompt_tokens_details": {"audio_tokens": None, "cached_tokens": 300}}
    step = step_of(call("gpt-4o", 1000, 20, **{"metadata.usage_object": as_text(usage)}))
    assert counts(step) == (1000, 20, 300, None)
