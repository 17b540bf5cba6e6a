"""What LangSmith's OpenTelemetry export writes besides the GenAI conventions."""

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.step import StepKind

CONVENTION = Convention(
    name="langsmith",
    kinds={
        "langsmith.span.kind": {
            "llm": StepKind.LLM,
            "tool": StepKind.TOOL,
            "prompt": StepKind.CHAIN,  # it only fills in a template, but its operation is named `chat`
            "*": StepKind.CHAIN,
        }
    },
    # `langsmith.trace.session_id` is not a session. It names the LangSmith project.
    facts={Fact.PROVIDER: ("langsmith.metadata.ls_provider",)},
    metadata=("langsmith.metadata.",),
    usage_attributes=(
        "gen_ai.usage.input_token_details",
        "gen_ai.usage.output_token_details",
        "langsmith.metadata.usage_metadata",
        "langsmith.usage_metadata",
    ),
)
