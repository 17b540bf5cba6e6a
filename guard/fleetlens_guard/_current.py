"""Finds the span that the calling code runs in. It reads only context variables, so runs never mix."""

import sys

from opentelemetry import trace


def current_span() -> trace.Span | None:
    """If OpenTelemetry and LangChain each have a current span, return the inner one, which started later."""
    spans = [
        each for each in (trace.get_current_span(), _langchain_span()) if each.get_span_context().is_valid
    ]
    return max(spans, key=lambda span: getattr(span, "start_time", None) or 0, default=None)


def _langchain_span() -> trace.Span:
    """OpenInference never makes LangChain's spans current, but can look one up from LangChain's context."""
    module = sys.modules.get("openinference.instrumentation.langchain")
    find = getattr(module, "get_current_span", None)
    if module and find and module.LangChainInstrumentor().is_instrumented_by_opentelemetry:
        return find() or trace.INVALID_SPAN
    return trace.INVALID_SPAN
