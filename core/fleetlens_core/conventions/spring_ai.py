"""What Spring AI's observations write besides the GenAI conventions."""

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.step import StepKind

CONVENTION = Convention(
    name="spring_ai",
    kinds={
        "spring.ai.kind": {
            "chat_client": StepKind.AGENT,
            "tool_call": StepKind.TOOL,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.SESSION_ID: ("spring.ai.chat.client.conversation.id",),
        Fact.TOOL: ("spring.ai.tool.definition.name",),
        Fact.TOOL_CALL_ID: ("spring.ai.tool.call.id",),
        Fact.ARGUMENTS: ("spring.ai.tool.call.arguments",),
        Fact.RESULT: ("spring.ai.tool.call.result",),
    },
    has_generic_span_names=True,
)
