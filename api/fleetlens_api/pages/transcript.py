"""What was said in one span, whichever convention recorded it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fleetlens_core.conventions import envelopes
from fleetlens_core.conventions.flattened import CHOICE_EVENT, DETAIL_EVENTS, MESSAGE_EVENTS, WHOLE, unflatten
from fleetlens_core.conventions.messages import Message, as_text, parsed, read_message, read_request, role_of
from fleetlens_core.model.step import StepKind
from fleetlens_core.queries.spans import StoredSpan
from fleetlens_core.settings import Settings

# The attributes that hold content, best first. A test holds them equal to the collector's dialects.
KEYS = {
    "input": (
        "gen_ai.input.messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request", "input.value",
        "traceloop.entity.input", "ai.prompt.messages", "ai.prompt", "langfuse.observation.input",
    ),
    "output": (
        "gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response", "final_result",
        "output.value", "traceloop.entity.output", "ai.response.text", "ai.response.object",
        "ai.result.text", "langfuse.observation.output",
    ),
    "system": ("gen_ai.system_instructions",),
    "tool_requests": ("ai.response.toolCalls", "ai.result.toolCalls"),
    "arguments": (
        "gen_ai.tool.call.arguments", "tool_arguments", "gcp.vertex.agent.tool_call_args",
        "gen_ai.tool.input", "gen_ai.tool.args", "ai.toolCall.args", "ai.toolCall.input",
    ),
    "result": (
        "gen_ai.tool.call.result", "tool_response", "gcp.vertex.agent.tool_response", "gen_ai.tool.output",
        "gen_ai.tool.result", "ai.toolCall.result", "ai.toolCall.output",
    ),
}  # fmt: skip
INPUT_PREFIXES = ("llm.input_messages.", "gen_ai.prompt.")
OUTPUT_PREFIXES = ("llm.output_messages.", "gen_ai.completion.")

_MOST_EARLIER = 200
_MOST_NEW = 50
_EVENT_FIELDS = {"message": "content", "gen_ai.event.content": WHOLE}


@dataclass
class Transcript:
    earlier: list[Message] = field(default_factory=list)
    """The history that the call before this one had too."""
    left_out: int = 0
    """Messages before `earlier`."""
    new: list[Message] = field(default_factory=list)
    reply: list[Message] = field(default_factory=list)
    arguments: Any = None
    result: Any = None
    """A tool's, or the input and output of a span that holds no messages."""

    def __bool__(self) -> bool:
        return bool(self.new or self.reply) or self.arguments is not None or self.result is not None


def transcript(span: StoredSpan, kind: StepKind | None, settings: Settings) -> Transcript:
    """`kind` is None once the span's step has expired, and is then judged from the content."""
    attributes = span.attributes
    for event in span.events:
        if event.name in DETAIL_EVENTS:
            attributes = event.attributes | attributes
    texts = {fact: _text(attributes, fact, settings) for fact in KEYS}
    sent, received = _from_events(span)
    sent = _flattened(attributes, INPUT_PREFIXES) or sent
    received = _flattened(attributes, OUTPUT_PREFIXES) or received
    whole = _listed_input(texts["input"])
    if not sent or (span.span_dropped and any(map(role_of, whole))):
        sent = whole
    if kind is None:
        is_tool = texts["arguments"] or texts["result"] or not any(map(role_of, sent))
        kind = StepKind.TOOL if is_tool else StepKind.LLM
    if kind is StepKind.TOOL:
        return Transcript(
            arguments=envelopes.bare_arguments(texts["arguments"] or texts["input"] or _body(sent)),
            result=envelopes.bare_result(texts["result"] or _body(received) or texts["output"]),
        )
    if kind is not StepKind.LLM and not (kind is StepKind.AGENT and sent):
        return Transcript(arguments=texts["input"], result=texts["output"])
    return _conversation(sent, received, texts, kind)


def _conversation(
    sent: list[Any], received: list[Any], texts: Mapping[str, str | None], kind: StepKind
) -> Transcript:
    asked = _messages(sent, "user")
    if texts["system"] and not (asked and asked[0].role == "system"):
        asked.insert(0, read_message({"content": parsed(texts["system"])}, "system"))
    output = parsed(texts["output"]) if texts["output"] else None
    output = envelopes.final_reply(output) if kind is StepKind.AGENT else output
    items = received or envelopes.output_items(output) or ([as_text(output)] if output else [])
    reply = _messages(items, "assistant")
    if texts["tool_requests"] and isinstance(calls := parsed(texts["tool_requests"]), list):
        reply = reply or [Message("assistant")]
        reply[-1].requests = [read_request(call) for call in calls if isinstance(call, dict)]
    last_turn = max((at for at, each in enumerate(asked[:-1]) if each.role == "assistant"), default=0)
    cut = max(last_turn, len(asked) - _MOST_NEW)
    left_out = max(0, cut - _MOST_EARLIER)
    # Input that was cut short by a limit is no longer JSON, but can still be read.
    unread = None if sent else texts["input"]
    return Transcript(asked[left_out:cut], left_out, asked[cut:], reply[-_MOST_NEW:], arguments=unread)


def _text(attributes: Mapping[str, Any], fact: str, settings: Settings) -> str | None:
    keys = (getattr(settings.attributes, fact, None), *KEYS[fact])
    return next(
        (as_text(attributes[key]) for key in keys if key and attributes.get(key) not in (None, "")), None
    )


def _listed_input(text: str | None) -> list[Any]:
    items = envelopes.input_items(text) if text else []
    return [parsed(bytes(item).decode()) if isinstance(item, msgspec.Raw) else item for item in items]


def _flattened(attributes: Mapping[str, Any], prefixes: Sequence[str]) -> list[Any]:
    """Messages given field by field, as `PREFIX.INDEX.PATH`."""
    for prefix in prefixes:
        fields: dict[str, list[str]] = {}
        for key, value in attributes.items():
            index, _, path = key.removeprefix(prefix).partition(".")
            if key.startswith(prefix) and index.isdigit() and path:
                fields.setdefault(index, []).extend((path, as_text(value)))
        if fields:
            return [unflatten(tuple(fields[index])) for index in sorted(fields, key=lambda i: (len(i), i))]
    return []


def _from_events(span: StoredSpan) -> tuple[list[Any], list[Any]]:
    sent: list[Any] = []
    received: list[Any] = []
    for event in span.events:
        if event.name in MESSAGE_EVENTS or event.name == CHOICE_EVENT:
            fields = ["role", MESSAGE_EVENTS.get(event.name, "assistant")]
            for key, value in event.attributes.items():
                fields += (_EVENT_FIELDS.get(key, key), as_text(value))
            (received if event.name == CHOICE_EVENT else sent).append(unflatten(tuple(fields)))
    return sent, received


def _body(messages: Sequence[Any]) -> Any:
    return messages[0].get("content") if messages and isinstance(messages[0], dict) else None


def _messages(items: Sequence[Any], usual_role: str) -> list[Message]:
    messages = [read_message(item, usual_role) for item in items]
    tools = {request.call_id: request.tool for each in messages for request in each.requests}
    for message in messages:
        message.returns = [
            each._replace(
                tool=each.tool or tools.get(each.call_id, ""), result=envelopes.bare_result(each.result)
            )
            for each in message.returns
        ]
    return [each for each in messages if each.role != "tool_definitions"]
