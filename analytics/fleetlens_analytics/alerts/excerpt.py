"""Builds an example step's excerpt and a prompt's diff, for destinations that have `include_content` set.

Both are read when the alert is sent, so that stored notifications never hold content.
"""

from collections.abc import Sequence

from fleetlens_core.conventions.messages import Message, as_text
from fleetlens_core.conventions.transcript import transcript
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.prompt import diff_lines
from fleetlens_core.queries import incident_findings
from fleetlens_core.queries.findings_listing import finding_by_id
from fleetlens_core.queries.spans import read_span
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_FINDINGS = 5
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


def prompt_diff(store: Store, incident: Incident) -> str:
    """Return the prompt's changed text from one of the incident's first findings, or "" if none has it."""
    if not incident.metric:
        return ""
    ids = incident_findings.acceptable_finding_ids(store, incident.id)[:_MAX_FINDINGS]
    findings = filter(None, (finding_by_id(store, each) for each in ids))
    return next(filter(None, (" ".join(diff_lines(each.evidence)) for each in findings)), "")


def _one_line(messages: Sequence[Message]) -> str:
    parts = []
    for message in messages:
        parts.append(message.text)
        parts += [f"{call.tool}({as_text(call.arguments or '')})" for call in message.requests]
        parts += [as_text(returned.result or "") for returned in message.returns]
    return " ".join(filter(None, parts))
