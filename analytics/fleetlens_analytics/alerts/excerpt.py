"""Content for the destinations that ask for it. It is read at sending, so the outbox holds none."""

from fleetlens_core.model.incident import Incident
from fleetlens_core.queries.spans import select_spans
from fleetlens_core.store import Store

_ATTRIBUTES = {
    "Input": (
        "gen_ai.tool.call.arguments",
        "ai.toolCall.args",
        "traceloop.entity.input",
        "langfuse.observation.input",
        "input.value",
        "gen_ai.input.messages",
    ),
    "Output": (
        "gen_ai.tool.call.result",
        "ai.toolCall.result",
        "traceloop.entity.output",
        "langfuse.observation.output",
        "output.value",
        "gen_ai.output.messages",
        "ai.response.text",
    ),
}
_LONGEST = 400


def excerpt(store: Store, incident: Incident) -> str:
    """The start of the input and output of the step to read first, or nothing if it is not stored."""
    if not (incident.examples and incident.example_span_id):
        return ""
    spans = select_spans(
        store,
        "trace_id = {trace_id:String} AND span_id = {span_id:String}",
        {"trace_id": incident.examples[0], "span_id": incident.example_span_id},
    )
    attributes = spans[0].attributes if spans else {}
    found = {
        label: next((attributes[key] for key in keys if attributes.get(key)), None)
        for label, keys in _ATTRIBUTES.items()
    }
    return " ".join(f"{label}: {str(value)[:_LONGEST]}" for label, value in found.items() if value)
