"""The Vercel AI SDK's telemetry."""

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.step import StepKind

CONVENTION = Convention(
    name="vercel",
    kinds={
        "ai.operationId": {
            "ai.generatetext": StepKind.AGENT,
            "ai.streamtext": StepKind.AGENT,
            "ai.generateobject": StepKind.AGENT,
            "ai.streamobject": StepKind.AGENT,
            "ai.generatetext.dogenerate": StepKind.LLM,
            "ai.streamtext.dostream": StepKind.LLM,
            "ai.generateobject.dogenerate": StepKind.LLM,
            "ai.streamobject.dostream": StepKind.LLM,
            "ai.toolcall": StepKind.TOOL,
            "*": StepKind.CHAIN,
        }
    },
    facts={
        Fact.AGENT: ("ai.telemetry.functionId",),
        Fact.MODEL: ("ai.model.id",),
        Fact.RESPONSE_MODEL: ("ai.response.model",),
        Fact.PROVIDER: ("ai.model.provider",),
        Fact.RESPONSE_ID: ("ai.response.id",),
        Fact.FINISH_REASON: ("ai.response.finishReason", "ai.finishReason"),
        Fact.TOOL: ("ai.toolCall.name",),
        Fact.TOOL_CALL_ID: ("ai.toolCall.id",),
        Fact.INPUT_TOKENS: ("ai.usage.inputTokens", "ai.usage.promptTokens"),
        Fact.OUTPUT_TOKENS: ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        Fact.REASONING_TOKENS: ("ai.usage.reasoningTokens",),
        Fact.TOTAL_TOKENS: ("ai.usage.totalTokens",),
        Fact.CACHE_READ_TOKENS: ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        Fact.CACHE_WRITE_TOKENS: ("ai.usage.inputTokenDetails.cacheWriteTokens",),
        Fact.MAX_OUTPUT_TOKENS: ("ai.settings.maxOutputTokens", "ai.settings.maxTokens"),
        Fact.INPUT: ("ai.prompt.messages", "ai.prompt"),
        Fact.OUTPUT: ("ai.response.text", "ai.response.object", "ai.result.text"),
        Fact.TOOL_DEFINITIONS: ("ai.prompt.tools",),
        Fact.TOOL_REQUESTS: ("ai.response.toolCalls", "ai.result.toolCalls"),
        Fact.ARGUMENTS: ("ai.toolCall.args", "ai.toolCall.input"),
        Fact.RESULT: ("ai.toolCall.result", "ai.toolCall.output"),
    },
    metadata=("ai.telemetry.metadata.", "ai.settings.context."),
    usage_attributes=("ai.response.providerMetadata",),
    safe_attributes=("ai.usage.*",),
    has_generic_span_names=True,
)
