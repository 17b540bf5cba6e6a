"""The span events and log events that carry messages, scores and exceptions."""

from typing import Any

from fleetlens_core.conventions.messages import WHOLE_MESSAGE, parse_json

EVENT_NAME = "event.name"
"""The attribute in which older senders name an event."""

MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
"""Events that each hold one input message, and the role of that message."""
CHOICE_EVENT = "gen_ai.choice"
"""Holds a model's reply."""
CHOICE_FINISH_REASON = "finish_reason"
DETAILS_EVENT = "gen_ai.client.inference.operation.details"
DETAIL_EVENTS = (DETAILS_EVENT, "gen_ai.content.prompt", "gen_ai.content.completion")
"""Events that hold content in the same attributes as a span does."""
CONTENT_EVENTS = frozenset((*MESSAGE_EVENTS, CHOICE_EVENT, *DETAIL_EVENTS))

INPUT_MESSAGES = "gen_ai.input.messages"
EVENT_CONTENT = "gen_ai.event.content"

MESSAGE_FIELDS = {"message": "content", EVENT_CONTENT: WHOLE_MESSAGE}
"""Attributes of message events and choice events that are renamed to give the fields of a message."""

# Every coding agent's events use these names.
EVENT_DURATION_MS = "duration_ms"
EVENT_SUCCESS = "success"
EVENT_ERRORS = ("error.message", "error")

EXCEPTION_EVENT = "exception"
EXCEPTION_TYPE = "exception.type"
EXCEPTION_MESSAGE = "exception.message"

EVALUATION_EVENT = "gen_ai.evaluation.result"
"""Holds one score, in the four attributes below."""
EVALUATION_NAME = "gen_ai.evaluation.name"
EVALUATION_VALUE = "gen_ai.evaluation.score.value"
EVALUATION_LABEL = "gen_ai.evaluation.score.label"
EVALUATION_RESPONSE_ID = "gen_ai.response.id"


def logged_message(event_name: str, body: str | None) -> dict[str, Any] | None:
    """Return the input message in the body of one of the `MESSAGE_EVENTS`, or None if it is empty."""
    fields = _body_fields(body)
    # Google's instrumentations put a whole message, including its role, under `content`.
    inner = fields.get("content")
    message = inner if isinstance(inner, dict) and "parts" in inner else fields
    if message.get("content") or message.get("parts") or message.get("tool_calls"):
        return {"role": MESSAGE_EVENTS[event_name], **message}
    return None


def logged_reply(body: str | None) -> Any:
    """Return the reply in the body of a `CHOICE_EVENT`, or None if it is not the model's first choice."""
    fields = _body_fields(body)
    return None if fields.get("index") else fields.get("content") or fields


def _body_fields(body: str | None) -> dict[str, Any]:
    value = parse_json(body) if body else None
    return value if isinstance(value, dict) else {"content": value}
