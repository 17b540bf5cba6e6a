"""OpenInference, the conventions of Arize's instrumentations."""

from fleetlens_core.conventions.convention import Convention, Fact, JsonField
from fleetlens_core.model.step import StepKind

_PARAMETERS = "llm.invocation_parameters"

CONVENTION = Convention(
    name="openinference",
    kinds={
        "openinference.span.kind": {
            "llm": StepKind.LLM,
            "tool": StepKind.TOOL,
            "agent": StepKind.AGENT,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.AGENT: ("agent.name",),
        Fact.MODEL: ("llm.request.model_name", JsonField(_PARAMETERS, "$.model"), "llm.model_name"),
        Fact.RESPONSE_MODEL: ("llm.response.model_name", "llm.model_name"),
        Fact.PROVIDER: ("llm.provider", "llm.system"),
        Fact.FINISH_REASON: ("llm.finish_reason",),
        Fact.MAX_STEPS: ("smolagents.max_steps",),
        Fact.OUTPUT_TYPE: (JsonField(_PARAMETERS, "$.response_format.type"),),
        Fact.TOOL: ("tool.name",),
        Fact.TOOL_CALL_ID: ("tool.id", "tool_call.id", JsonField("metadata", "$.lc_tool_call_id")),
        Fact.INPUT_TOKENS: ("llm.token_count.prompt",),
        Fact.OUTPUT_TOKENS: ("llm.token_count.completion",),
        Fact.REASONING_TOKENS: ("llm.token_count.completion_details.reasoning",),
        Fact.TOTAL_TOKENS: ("llm.token_count.total",),
        Fact.CACHE_READ_TOKENS: ("llm.token_count.prompt_details.cache_read",),
        Fact.CACHE_WRITE_TOKENS: ("llm.token_count.prompt_details.cache_write",),
        Fact.MAX_OUTPUT_TOKENS: (
            JsonField(_PARAMETERS, "$.max_tokens"),
            JsonField(_PARAMETERS, "$.max_completion_tokens"),
            JsonField(_PARAMETERS, "$.max_output_tokens"),
        ),
        Fact.SERVICE_TIER: (JsonField(_PARAMETERS, "$.service_tier"),),
        Fact.STATED_COST: ("llm.cost.total",),
        Fact.INPUT: ("input.value",),
        Fact.OUTPUT: ("output.value",),
    },
    labels={"prompt_version": ("llm.prompt_template.version",)},
    metadata=("metadata",),
    input_prefix="llm.input_messages.",
    tools_prefix="llm.tools.",
    output_prefix="llm.output_messages.",
    safe_attributes=("graph.node.id", "llm.token_count.*", "llm.cost.*"),
)
