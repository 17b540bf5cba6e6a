"""Gemini CLI's log events and spans."""

from fleetlens_core.conventions.convention import AgentEvent, CodingAgent, Convention, Fact, JsonField
from fleetlens_core.model.step import LoggedAs, StepKind


def coding_agent(*, events: str, scope: str) -> CodingAgent:
    """Describe Gemini CLI or a fork of it. `events` starts the names of its events."""
    return CodingAgent(
        scopes=(scope,),
        events={
            f"{events}user_prompt": AgentEvent(LoggedAs.PROMPT),
            f"{events}api_response": AgentEvent(LoggedAs.CALL),
            f"{events}api_error": AgentEvent(LoggedAs.CALL),
            f"{events}tool_call": AgentEvent(LoggedAs.TOOL),
        },
        session_id="session.id",
        prompt_id="prompt_id",  # a sub-agent has its own, and a resumed headless session uses one again
        request_events={f"{events}api_request": "request_text"},
        # The spans lack thinking and cached tokens. When it runs headless, each is also a trace of its own.
        events_know_more=True,
        main_threads=("main",),
        ignored_attributes=("gen_ai.prompt.name",),  # it holds the prompt's id
    )


CONVENTION = Convention(
    name="gemini_cli",
    coding_agent=coding_agent(events="gemini_cli.", scope="gemini-cli"),
    kinds={
        "gen_ai.operation.name": {
            "user_prompt": StepKind.AGENT,
            "agent_call": StepKind.AGENT,
            "llm_call": StepKind.LLM,
            "tool_call": StepKind.TOOL,
        }
    },
    facts={
        Fact.THREAD: ("role",),
        Fact.MODEL: ("model",),
        Fact.TOOL: ("function_name",),
        Fact.FINISH_REASON: ("finish_reasons",),
        Fact.INPUT_TOKENS: ("input_token_count",),
        Fact.OUTPUT_TOKENS: ("output_token_count",),
        Fact.UNCOUNTED_REASONING_TOKENS: ("thoughts_token_count",),
        Fact.HOSTED_TOOL_TOKENS: ("tool_token_count",),
        Fact.CACHE_READ_TOKENS: ("cached_content_token_count",),
        Fact.SUCCEEDED: ("success",),
        Fact.ERROR_TYPE: ("error_type",),
        Fact.ERROR_MESSAGE: ("error",),
        Fact.HTTP_STATUS: ("status_code",),
        Fact.INPUT: ("prompt",),
        Fact.OUTPUT: ("response_text",),
        Fact.ARGUMENTS: ("function_args", JsonField("gen_ai.input.messages", "$.args")),
        Fact.RESULT: (
            JsonField("gen_ai.output.messages", "$.response.responseParts[0].functionResponse.response"),
        ),
    },
    has_generic_span_names=True,
)
