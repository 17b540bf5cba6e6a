"""The switch that makes each instrumentation record something, for the coverage report's fixes.

Each was checked against the instrumentation's source, its documentation or a capture of what it sends.
"""

from enum import Enum, auto
from fnmatch import fnmatchcase


class Need(Enum):
    MESSAGES = auto()
    TOOL_CONTENT = auto()
    USAGE = auto()
    CALLS = auto()
    """A span with usage for each model call."""


def _content(switch: str) -> dict[Need, str]:
    return {Need.MESSAGES: switch, Need.TOOL_CONTENT: switch}


_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_OPT_IN = "OTEL_SEMCONV_STABILITY_OPT_IN"
_IN_SPANS = f"{_OPT_IN}=gen_ai_latest_experimental and {_CAPTURE}=SPAN_ONLY"
_KERNEL = "SEMANTICKERNEL_EXPERIMENTAL_GENAI_ENABLE_OTEL_DIAGNOSTICS"
_LANGCHAIN_USAGE = {Need.USAGE: "When LangChain streams from OpenAI, pass stream_usage=True to ChatOpenAI."}
_OPENINFERENCE = _content(
    "Unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS and the other OPENINFERENCE_HIDE_ variables,"
    " and remove the hide options from TraceConfig."
)
_OPENLLMETRY = _content("Set TRACELOOP_TRACE_CONTENT=true.")
# OpenLLMetry and OpenTelemetry each publish an instrumentation under some of these names.
_EITHER = _content(
    f"With OpenLLMetry, set TRACELOOP_TRACE_CONTENT=true. With OpenTelemetry's own, set {_IN_SPANS}."
)

# By patterns of the scope's name, in lower case. The first that matches is used.
_SWITCHES: dict[tuple[str, ...], dict[Need, str]] = {
    ("*openinference?instrumentation?langchain",): _OPENINFERENCE | _LANGCHAIN_USAGE,
    ("*openinference*",): _OPENINFERENCE,
    (
        "opentelemetry.instrumentation.*_v2*",
        "opentelemetry.instrumentation.google_genai*",
        "opentelemetry.instrumentation.genai*",
        "opentelemetry.util.genai*",
    ): _content(f"Set {_IN_SPANS}."),
    ("opentelemetry.instrumentation.openai", "opentelemetry.instrumentation.openai.*"): _OPENLLMETRY,
    ("traceloop*", "@traceloop/*"): _OPENLLMETRY,
    ("opentelemetry.instrumentation.langchain*",): _EITHER | _LANGCHAIN_USAGE,
    ("opentelemetry.instrumentation.*",): _EITHER,
    ("ai", "gen_ai"): {
        **_content(
            "Set recordInputs and recordOutputs to true in the call's telemetry option"
            " (experimental_telemetry before AI SDK 7)."
        ),
        Need.USAGE: "When streaming through createOpenAICompatible, pass includeUsage: true to it.",
    },
    ("pydantic-ai",): _content("Pass InstrumentationSettings(include_content=True) to Agent.instrument_all."),
    ("gcp.vertex.agent",): _content(f"Set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true, {_IN_SPANS}."),
    ("strands*",): _content(
        f"Remove gen_ai_unredacted_attributes from {_OPT_IN}, so that nothing is redacted."
    ),
    ("agent_framework*",): _content("Set ENABLE_SENSITIVE_DATA=true."),
    ("semantic_kernel*",): {**_content(f"Set {_KERNEL}_SENSITIVE=true."), Need.CALLS: f"Set {_KERNEL}=true."},
    ("com.anthropic.sdk.python",): _content("Set ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE=content."),
    ("langfuse*",): _content(
        "Set LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED=true, and remove capture_input=False and"
        " capture_output=False from @observe."
    ),
    ("langsmith*",): _content("Unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS.") | _LANGCHAIN_USAGE,
    ("org.springframework.*",): {
        Need.MESSAGES: "Spring AI's log-prompt and log-completion settings write only to the log. Add an"
        " ObservationFilter that sets gen_ai.input.messages and gen_ai.output.messages.",
        Need.TOOL_CONTENT: "Set spring.ai.tools.observations.include-content=true.",
        Need.USAGE: "When streaming from OpenAI, set spring.ai.openai.chat.options.stream-usage=true.",
    },
    ("@mastra/*",): _content("Remove hideInput and hideOutput from tracingOptions."),
    ("litellm*",): {
        **_content(f"Set turn_off_message_logging to false, and {_CAPTURE}=SPAN_ONLY."),
        Need.USAGE: "Set always_include_stream_usage: true under the proxy's general_settings.",
    },
    ("com.anthropic.claude_code*",): {
        Need.MESSAGES: "Set OTEL_LOGS_EXPORTER=otlp, OTEL_LOG_USER_PROMPTS=1 and"
        " OTEL_LOG_ASSISTANT_RESPONSES=1.",
        Need.TOOL_CONTENT: "Set OTEL_LOG_TOOL_DETAILS=1. Results are only in spans, so for those also set"
        " OTEL_LOG_TOOL_CONTENT=1, CLAUDE_CODE_ENHANCED_TELEMETRY_BETA=1 and OTEL_TRACES_EXPORTER=otlp.",
    },
    ("codex*",): {
        Need.MESSAGES: "Under [otel] in config.toml, set exporter, log_user_prompt = true and"
        " log_agent_responses = true.",
        Need.TOOL_CONTENT: "Under [otel] in config.toml, set exporter. Only log events have tools' content.",
    },
    ("gemini-cli",): {
        **_content("In settings.json, set telemetry.logPrompts and telemetry.traces to true."),
        Need.USAGE: "In settings.json, set telemetry.traces to true.",
    },
    ("github.copilot",): _content(f"Set {_CAPTURE}=true."),
    ("copilot-chat",): _content("In VS Code, set github.copilot.chat.otel.captureContent to true."),
}


def switch_for(scope: str, need: Need) -> str | None:
    """Return what to set in the instrumentation with this scope name, if that is known."""
    for patterns, switches in _SWITCHES.items():
        if any(fnmatchcase(scope.lower(), pattern) for pattern in patterns):
            return switches.get(need)
    return None
