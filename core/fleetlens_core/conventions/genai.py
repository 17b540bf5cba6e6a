"""OpenTelemetry's GenAI conventions, in current and older spellings, with additions by providers' SDKs."""

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.step import StepKind

OPERATION_NAME = "gen_ai.operation.name"
AGENT_NAME = "gen_ai.agent.name"
REQUEST_MODEL = "gen_ai.request.model"
TOOL_NAME = "gen_ai.tool.name"


def _usage(*names: str) -> tuple[str, ...]:
    return tuple(f"gen_ai.usage.{name}" for name in names)


CONVENTION = Convention(
    name="genai",
    kinds={
        OPERATION_NAME: {
            "chat": StepKind.LLM,
            "generate_content": StepKind.LLM,
            "text_completion": StepKind.LLM,
            "text_completions": StepKind.LLM,
            "completion": StepKind.LLM,
            "chat.completions": StepKind.LLM,
            "chat.streaming_completions": StepKind.LLM,
            "responses": StepKind.LLM,
            "execute_tool": StepKind.TOOL,
            "invoke_agent": StepKind.AGENT,
            "create_agent": StepKind.OTHER,  # only set-up, so it does not make a trace a run
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.AGENT: (AGENT_NAME,),
        Fact.SESSION_ID: ("session.id", "gen_ai.conversation.id", "gen_ai.thread.id"),
        Fact.USER_ID: ("user.id", "enduser.id", "enduser.pseudo.id"),
        Fact.OPERATION: (OPERATION_NAME,),
        Fact.MODEL: (REQUEST_MODEL,),
        Fact.RESPONSE_MODEL: ("gen_ai.response.model",),
        Fact.PROVIDER: ("gen_ai.provider.name", "gen_ai.system"),
        Fact.RESPONSE_ID: ("gen_ai.response.id",),
        Fact.FINISH_REASON: (
            "gen_ai.response.finish_reasons",
            "gen_ai.response.finish_reason",
            "anthropic.message.stop_reason",
        ),
        Fact.COMPACTED: ("gen_ai.conversation.compacted",),
        Fact.OUTPUT_TYPE: ("gen_ai.output.type", "gen_ai.openai.request.response_format"),
        Fact.TOOL: (TOOL_NAME,),
        Fact.TOOL_CALL_ID: ("gen_ai.tool.call.id", "gen_ai.tool.call_id"),
        Fact.INPUT_TOKENS: (*_usage("input_tokens", "prompt_tokens"), "gen_ai.response.prompt_tokens"),
        Fact.OUTPUT_TOKENS: (
            *_usage("output_tokens", "completion_tokens"),
            "gen_ai.response.completion_tokens",
        ),
        Fact.REASONING_TOKENS: _usage(
            "reasoning.output_tokens",
            "reasoning_tokens",
            "details.reasoning_tokens",
            "completion_tokens_details.reasoning_tokens",
        ),
        Fact.TOTAL_TOKENS: _usage("total_tokens"),
        Fact.CACHE_READ_TOKENS: _usage(
            "cache_read.input_tokens",
            "cache_read_input_tokens",
            "cache_read_tokens",
            "details.cache_read_tokens",
            "input_cached_tokens",
            "cached_input_tokens",
            "input_tokens.cached",
            "prompt_tokens_details.cached_tokens",
        ),
        Fact.CACHE_WRITE_TOKENS: _usage(
            "cache_write.input_tokens",
            "cache_creation.input_tokens",
            "cache_creation_input_tokens",
            "cache_write_input_tokens",
            "cache_write_tokens",
            "details.cache_write_tokens",
            "input_tokens.cache_write",
            "prompt_tokens_details.cache_creation_tokens",
        ),
        Fact.MAX_OUTPUT_TOKENS: ("gen_ai.request.max_tokens",),
        # The tier that served the call can differ from the one that was asked for.
        Fact.SERVICE_TIER: tuple(
            f"{vendor}.{side}.service_tier"
            for side in ("response", "request")
            for vendor in ("openai", "gen_ai.openai", "gen_ai")
        ),
        Fact.STATED_COST: (*_usage("cost", "total_cost"), "operation.cost"),
        Fact.STATUS: ("gen_ai.tool.status",),
        Fact.ERROR_TYPE: ("error.type",),
        Fact.ERROR_MESSAGE: ("error.message",),
        Fact.HTTP_STATUS: ("http.response.status_code", "http.status_code"),
        Fact.INPUT: ("gen_ai.input.messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request"),
        Fact.OUTPUT: (
            "gen_ai.output.messages",
            "gen_ai.completion",
            "gcp.vertex.agent.llm_response",
            "final_result",
        ),
        Fact.SYSTEM: ("gen_ai.system_instructions",),
        Fact.TOOL_DEFINITIONS: ("gen_ai.tool.definitions",),
        Fact.ARGUMENTS: (
            "gen_ai.tool.call.arguments",
            "gen_ai.tool.input",
            "gen_ai.tool.args",
            "tool_arguments",
            "gcp.vertex.agent.tool_call_args",
        ),
        Fact.RESULT: (
            "gen_ai.tool.call.result",
            "gen_ai.tool.output",
            "gen_ai.tool.result",
            "tool_response",
            "gcp.vertex.agent.tool_response",
        ),
    },
    labels={
        "agent_version": ("gen_ai.agent.version",),
        "prompt_name": ("gen_ai.prompt.name",),
        "prompt_version": ("gen_ai.prompt.version",),
    },
    safe_attributes=(
        "gen_ai.output.type",
        "gen_ai.agent.id",
        "gen_ai.workflow.name",
        "gen_ai.request.temperature",
        "gen_ai.request.top_p",
        "gen_ai.request.top_k",
        "gen_ai.request.seed",
        "gen_ai.usage.*",
        "gen_ai.aggregated_usage.*",
        "gen_ai.server.time_to_first_token",
        "gen_ai.tool.type",
        "gen_ai.evaluation.name",
        "gen_ai.evaluation.score.value",
        "gen_ai.evaluation.score.label",
    ),
    has_custom_operations=True,
)
