import pytest

from fleetlens_core.conventions.switches import Need, switch_for


@pytest.mark.parametrize(
    ("scope", "switch"),
    [
        ("openinference.instrumentation.openai", "OPENINFERENCE_HIDE_INPUTS"),
        ("@arizeai/openinference-instrumentation-langchain", "OPENINFERENCE_HIDE_INPUTS"),
        ("opentelemetry.instrumentation.openai.v1", "Set TRACELOOP_TRACE_CONTENT"),
        ("opentelemetry.instrumentation.openai_v2", "Set OTEL_SEMCONV_STABILITY_OPT_IN"),
        ("opentelemetry.instrumentation.anthropic", "With OpenLLMetry"),
        ("ai", "recordOutputs"),
        ("semantic_kernel.utils.telemetry.model_diagnostics.decorators", "DIAGNOSTICS_SENSITIVE"),
        ("com.anthropic.sdk.python", "CONTENT_MODE"),
        ("com.anthropic.claude_code.events", "OTEL_LOG_TOOL_DETAILS"),
        ("codex_otel.log_only", "[otel]"),
    ],
)
def test_an_instrumentation_is_told_from_those_with_similar_names(scope, switch):
    assert switch in switch_for(scope, Need.TOOL_CONTENT)


def test_an_unknown_instrumentation_or_need_has_no_switch():
    assert switch_for("airline.agent", Need.MESSAGES) is switch_for("pydantic-ai", Need.CALLS) is None
