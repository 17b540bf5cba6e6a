"""Reads the content of a stored span, in any convention. The run page and alert excerpts both use this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import polars as pl

from fleetlens_core.conventions import envelopes
from fleetlens_core.conventions.convention import CONTENT_FACTS, Convention, Fact, JsonField
from fleetlens_core.conventions.events import CHOICE_EVENT, DETAIL_EVENTS, MESSAGE_EVENTS, MESSAGE_FIELDS
from fleetlens_core.conventions.messages import (
    Message,
    as_text,
    parse_json,
    read_message,
    read_requests,
    role_of,
    unflatten,
)
from fleetlens_core.conventions.registry import active_conventions, fact_attributes
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.model.step import StepKind
from fleetlens_core.settings import Settings

_MAX_EARLIER_MESSAGES = 200
_MAX_NEW_MESSAGES = 50


@dataclass
class Transcript:
    """What was said in one span. It is false if the span holds no content."""

    earlier: list[Message] = field(default_factory=list)
    """The input messages that the previous model call also had."""
    left_out: int = 0
    """The number of messages before `earlier` that were dropped to limit the size."""
    new: list[Message] = field(default_factory=list)
    """The remaining input messages."""
    reply: list[Message] = field(default_factory=list)
    arguments: Any = None
    """A tool's arguments, or any input that could not be read as messages."""
    result: Any = None
    """A tool's result, or the output of a span that holds no messages."""

    def __bool__(self) -> bool:
        return bool(self.new or self.reply) or self.arguments is not None or self.result is not None


def transcript(span: StoredSpan, kind: StepKind | None, settings: Settings) -> Transcript:
    """Read a span's input and output. If `kind` is None, the kind is inferred from the span.

    The kind comes from the span's step, which may expire before the span does.
    """
    conventions = [
        each
        for each in active_conventions(settings)
        if not each.coding_agent or each.coding_agent.sent(span.name, span.scope.name)
    ]
    own_events = [name for each in conventions if each.coding_agent for name in each.coding_agent.span_events]
    attributes = span.attributes
    for event in span.events:
        if event.name in (*DETAIL_EVENTS, *own_events):
            attributes = event.attributes | attributes
    texts = {fact: _first_text(attributes, fact_attributes(conventions, fact)) for fact in CONTENT_FACTS}
    sent, received = _event_messages(span)
    sent = _flattened_messages(attributes, (each.input_prefix for each in conventions)) or sent
    received = _flattened_messages(attributes, (each.output_prefix for each in conventions)) or received
    # If the sender dropped attributes, some flattened messages may be missing. The whole request has all.
    whole_request = _input_messages(texts[Fact.INPUT])
    if not sent or (span.span_dropped and any(map(role_of, whole_request))):
        sent = whole_request
    if kind is None:
        has_tool_content = texts[Fact.ARGUMENTS] or texts[Fact.RESULT] or not any(map(role_of, sent))
        kind = StepKind.TOOL if has_tool_content or _declares_tool(attributes, conventions) else StepKind.LLM
    if kind is StepKind.TOOL:
        return Transcript(
            arguments=envelopes.unwrap_arguments(texts[Fact.ARGUMENTS] or texts[Fact.INPUT] or _body(sent)),
            result=envelopes.unwrap_result(texts[Fact.RESULT] or _body(received) or texts[Fact.OUTPUT]),
        )
    if kind is not StepKind.LLM and not (kind is StepKind.AGENT and sent):
        return Transcript(arguments=texts[Fact.INPUT], result=texts[Fact.OUTPUT])
    return _conversation(sent, received, texts, kind)


def _conversation(
    sent: list[Any], received: list[Any], texts: Mapping[Fact, str | None], kind: StepKind
) -> Transcript:
    prompt = _parse_messages(sent, "user")
    if (system := texts[Fact.SYSTEM]) and not (prompt and prompt[0].role == "system"):
        prompt.insert(0, read_message({"content": parse_json(system)}, "system"))
    output = parse_json(text) if (text := texts[Fact.OUTPUT]) else None
    output = envelopes.final_reply(output) if kind is StepKind.AGENT else output
    items = received or envelopes.output_items(output) or ([as_text(output)] if output else [])
    reply = _parse_messages(items, "assistant")
    if (requests := read_requests(texts[Fact.TOOL_REQUESTS])) is not None:
        reply = reply or [Message("assistant")]
        reply[-1].requests = requests
    last_turn = max((at for at, each in enumerate(prompt[:-1]) if each.role == "assistant"), default=0)
    first_new = max(last_turn, len(prompt) - _MAX_NEW_MESSAGES)
    left_out = max(0, first_new - _MAX_EARLIER_MESSAGES)
    return Transcript(
        earlier=prompt[left_out:first_new],
        left_out=left_out,
        new=prompt[first_new:],
        reply=reply[-_MAX_NEW_MESSAGES:],
        # Input that a length limit has truncated is no longer valid JSON, but a person can still read it.
        arguments=None if sent else texts[Fact.INPUT],
    )


def _declares_tool(attributes: Mapping[str, Any], conventions: Sequence[Convention]) -> bool:
    return any(
        kinds.get(str(attributes.get(key)).lower()) is StepKind.TOOL
        for convention in conventions
        for key, kinds in convention.kinds.items()
    )


def _first_text(attributes: Mapping[str, Any], candidates: Sequence[str | JsonField]) -> str | None:
    for candidate in candidates:
        value = attributes.get(candidate if isinstance(candidate, str) else candidate.key)
        if isinstance(candidate, JsonField) and value is not None:
            value = pl.Series([as_text(value)]).str.json_path_match(candidate.path).item()
        if value not in (None, ""):
            return as_text(value)
    return None


def _input_messages(text: str | None) -> list[Any]:
    items = envelopes.input_items(text) if text else []
    return [parse_json(bytes(item).decode()) if isinstance(item, msgspec.Raw) else item for item in items]


def _flattened_messages(attributes: Mapping[str, Any], prefixes: Iterable[str | None]) -> list[Any]:
    """Return the messages in attributes named `<prefix><index>.<path>`, for the first prefix in use."""
    for prefix in filter(None, prefixes):
        fields: dict[str, list[str]] = {}
        for key, value in attributes.items():
            index, _, path = key.removeprefix(prefix).partition(".")
            if key.startswith(prefix) and index.isdigit() and path:
                fields.setdefault(index, []).extend((path, as_text(value)))
        if fields:
            return [unflatten(tuple(fields[index])) for index in sorted(fields, key=lambda i: (len(i), i))]
    return []


def _event_messages(span: StoredSpan) -> tuple[list[Any], list[Any]]:
    """Return the input messages and the replies that the span's events hold."""
    sent: list[Any] = []
    received: list[Any] = []
    for event in span.events:
        if event.name in MESSAGE_EVENTS or event.name == CHOICE_EVENT:
            fields = ["role", MESSAGE_EVENTS.get(event.name, "assistant")]
            for key, value in event.attributes.items():
                fields += (MESSAGE_FIELDS.get(key, key), as_text(value))
            (received if event.name == CHOICE_EVENT else sent).append(unflatten(tuple(fields)))
    return sent, received


def _body(messages: Sequence[Any]) -> Any:
    return messages[0].get("content") if messages and isinstance(messages[0], dict) else None


def _parse_messages(items: Sequence[Any], default_role: str) -> list[Message]:
    """Parse the messages. A result that names no tool gets the name from the call with the same id."""
    messages = [read_message(item, default_role) for item in items]
    tools = {request.call_id: request.tool for each in messages for request in each.requests}
    for message in messages:
        message.returns = [
            each._replace(
                tool=each.tool or tools.get(each.call_id, ""), result=envelopes.unwrap_result(each.result)
            )
            for each in message.returns
        ]
    return [each for each in messages if each.role != "tool_definitions"]
