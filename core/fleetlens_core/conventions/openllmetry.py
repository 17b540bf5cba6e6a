"""OpenLLMetry: what Traceloop's instrumentations write besides the GenAI conventions."""

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.step import StepKind

CONVENTION = Convention(
    name="openllmetry",
    kinds={
        "llm.request.type": {"chat": StepKind.LLM, "completion": StepKind.LLM, "*": StepKind.CHAIN},
        "traceloop.span.kind": {"tool": StepKind.TOOL, "agent": StepKind.AGENT, "*": StepKind.CHAIN},
    },
    facts={
        Fact.OPERATION: ("llm.request.type",),
        Fact.FINISH_REASON: (
            "llm.response.finish_reason",
            "llm.response.stop_reason",
            "gen_ai.completion.0.finish_reason",
        ),
        Fact.TOOL: ("traceloop.entity.name",),
        Fact.INPUT_TOKENS: ("llm.usage.prompt_tokens",),
        Fact.OUTPUT_TOKENS: ("llm.usage.completion_tokens",),
        Fact.REASONING_TOKENS: ("llm.usage.reasoning_tokens",),
        Fact.TOTAL_TOKENS: ("llm.usage.total_tokens",),
        Fact.INPUT: ("traceloop.entity.input",),
        Fact.OUTPUT: ("traceloop.entity.output",),
    },
    labels={"prompt_name": ("traceloop.prompt.key",), "prompt_version": ("traceloop.prompt.version",)},
    metadata=("traceloop.association.properties.",),
    input_prefix="gen_ai.prompt.",
    tools_prefix="llm.request.functions.",
    output_prefix="gen_ai.completion.",
    safe_attributes=("llm.usage.*", "traceloop.workflow.name"),
    has_custom_operations=True,
)
