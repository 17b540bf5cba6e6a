"""The attributes of Langfuse's SDKs."""

from fleetlens_core.conventions.convention import Convention, Fact, JsonField
from fleetlens_core.model.step import StepKind

_PARAMETERS = "langfuse.observation.model.parameters"
_COST = "langfuse.observation.cost_details"
_USAGE = "langfuse.observation.usage_details"


def _usage(*names: str) -> tuple[JsonField, ...]:
    return tuple(JsonField(_USAGE, f"$.{name}") for name in names)


def _metadata(name: str) -> str:
    return f"langfuse.observation.metadata.{name}"


CONVENTION = Convention(
    name="langfuse",
    kinds={
        "langfuse.observation.type": {
            "generation": StepKind.LLM,
            "tool": StepKind.TOOL,
            "agent": StepKind.AGENT,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.SESSION_ID: ("langfuse.session.id",),
        Fact.USER_ID: ("langfuse.user.id", _metadata("langfuse_user_id")),
        Fact.MODEL: (_metadata("ls_model_name"), "langfuse.observation.model.name"),
        Fact.RESPONSE_MODEL: ("langfuse.observation.model.name",),
        Fact.PROVIDER: (_metadata("ls_provider"),),
        Fact.TOOL_CALL_ID: (_metadata("tool_call_id"),),
        # Langfuse's own `input` count leaves out cached tokens. Counts that Langfuse passes through from a
        # provider keep the provider's meaning.
        Fact.UNCACHED_TOKENS: _usage("input"),
        Fact.INPUT_TOKENS: _usage("prompt_tokens", "input_tokens"),
        Fact.OUTPUT_TOKENS: _usage("output", "completion_tokens", "output_tokens"),
        Fact.REASONING_TOKENS: _usage("output_reasoning", "output_reasoning_tokens"),
        Fact.TOTAL_TOKENS: _usage("total", "total_tokens"),
        Fact.CACHE_READ_TOKENS: _usage(
            "input_cache_read",
            "input_cached_tokens",
            "cache_read_input_tokens",
            "prompt_tokens_details.cached_tokens",
            "input_tokens_details.cached_tokens",
        ),
        Fact.CACHE_WRITE_TOKENS: _usage("input_cache_creation", "cache_creation_input_tokens"),
        Fact.MAX_OUTPUT_TOKENS: (
            JsonField(_PARAMETERS, "$.max_tokens"),
            JsonField(_PARAMETERS, "$.max_completion_tokens"),
        ),
        Fact.SERVICE_TIER: (JsonField(_PARAMETERS, "$.service_tier"),),
        Fact.STATED_COST: (JsonField(_COST, "$.total"), JsonField(_COST, "$.total_cost")),
        Fact.STATUS: ("langfuse.observation.level",),
        Fact.ERROR_MESSAGE: ("langfuse.observation.status_message",),
        Fact.INPUT: ("langfuse.observation.input",),
        Fact.OUTPUT: ("langfuse.observation.output",),
    },
    labels={
        "environment": ("langfuse.environment",),
        "service_version": ("langfuse.release",),
        "agent_version": ("langfuse.version",),
        "prompt_name": ("langfuse.observation.prompt.name",),
        "prompt_version": ("langfuse.observation.prompt.version",),
    },
    metadata=(
        "langfuse.observation.metadata.",
        "langfuse.observation.metadata",
        "langfuse.trace.metadata.",
        "langfuse.trace.metadata",
    ),
    usage_attributes=(_USAGE,),
    safe_attributes=(_USAGE, _COST),
)
