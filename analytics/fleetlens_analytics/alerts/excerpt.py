"""Builds the excerpt of an example step, for destinations that have `include_content` set.

The excerpt is read when the alert is sent, so that stored notifications never hold content.
"""

from collections.abc import Sequence

from fleetlens_core.conventions.messages import Message, as_text
from fleetlens_core.conventions.transcript import transcript
from fleetlens_core.model.incident import Incident
from fleetlens_core.queries.spans import read_span
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_CHARS = 400  # for the input, and again for the output


def excerpt(store: Store, incident: Incident, settings: Settings) -> str:
    """Return the start of the example span's input and output, or "" if the span is not stored.

    For a model call, the input is its last message. The earlier messages are the same in many calls.
    """
    if not (incident.examples and incident.example_span_id):
        return ""
    span = read_span(store, incident.examples[0], incident.example_span_id)
    if span is None:
        return ""
    content = transcript(span, None, settings)
    texts = {
        "Input": _one_line(content.new[-1:]) if content.arguments is None else as_text(content.arguments),
        "Output": _one_line(content.reply) if content.result is None else as_text(content.result),
    }
    return " ".join(f"{label}: {text[:_MAX_CHARS]}" for label, text in texts.items() if text)


def _one_line(messages: Sequence[Message]) -> str:
    parts = []
    for message in messages:
        parts.append(message.text)
        parts += [f"{call.tool}({as_text(call.arguments or '')})" for call in message.requests]
        parts += [as_text(returned.result or "") for returned in message.returns]
    return " ".join(filter(None, parts))
