"""What Mastra's OpenTelemetry exporter writes besides the GenAI conventions."""

from fleetlens_core.conventions.convention import Convention, Fact, JsonField
from fleetlens_core.model.step import StepKind

_STEP_OUTPUT = "mastra.model_step.output"
_ANSWER = "mastra.agent_run.output"

CONVENTION = Convention(
    name="mastra",
    kinds={
        "mastra.span.type": {
            "agent_run": StepKind.AGENT,
            # A step is one call. Older versions give usage only as a sum, on the span around the steps.
            "model_step": StepKind.LLM,
            "tool_call": StepKind.TOOL,
            "mcp_tool_call": StepKind.TOOL,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.HOUR_CACHE_WRITE_TOKENS: ("gen_ai.usage.cache_creation.1h_input_tokens",),
        Fact.SUCCEEDED: ("gen_ai.tool.success",),
        Fact.INPUT: ("mastra.agent_run.input",),
        Fact.OUTPUT: (JsonField(_STEP_OUTPUT, "$.text"), JsonField(_ANSWER, "$.text"), _ANSWER),
        Fact.TOOL_REQUESTS: (JsonField(_STEP_OUTPUT, "$.toolCalls"),),
    },
    metadata=("mastra.metadata.",),
)
