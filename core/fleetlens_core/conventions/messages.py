"""Parses one chat message. The format is recognised from the JSON's structure, not from the convention.

The supported formats are GenAI parts, OpenAI chat completions and Responses items, Anthropic and Bedrock
blocks, Gemini parts, Vercel parts, and LangChain's serialised messages.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

_ROLES = {
    "system": ("system", "developer", "systemmessage"),
    "user": ("user", "human", "humanmessage"),
    "assistant": ("assistant", "ai", "model", "aimessage", "aimessagechunk", "chatbot", "tool-call"),
    "tool": ("tool", "function", "toolmessage", "tool-response"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}

_REQUEST_TYPES = {"tool_call", "tool-call", "tool_use", "function_call", "custom_tool_call"}
_RETURN_TYPES = {
    "tool_call_response",
    "tool-result",
    "tool_result",
    "function_call_output",
    "custom_tool_call_output",
}
_REQUEST_WRAPPERS = ("toolUse", "functionCall", "function_call")
_RETURN_WRAPPERS = ("toolResult", "functionResponse", "function_response")
_THOUGHT_TYPES = {"reasoning", "thinking", "redacted_thinking"}
# Where a part has an image or another file, or its address.
_ATTACHMENT_KEYS = (
    *("uri", "url", "image_url", "image", "source", "file", "file_id", "file_data", "data", "document"),
    *("input_audio", "inline_data", "inlineData", "fileData"),
)
_GENAI_KEYS = frozenset(("role", "parts", "finish_reason"))  # a message in the GenAI conventions
_ID_KEYS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")

FlatMessage = tuple[str, ...]
"""A message that was sent as one attribute for each field: (path, value, path, value, ...)."""
WHOLE_MESSAGE = "whole"
"""The path of a field that holds the entire message as JSON. Azure's SDKs send events in this form."""
_REDUNDANT_PATH_PARTS = re.compile(r"\b(message|message_content|tool_call)\.")
_MAX_PATH_DEPTH = 8


class RequestedCall(NamedTuple):
    """A tool call that a model asked for."""

    call_id: str
    tool: str
    arguments: Any


class ReturnedResult(NamedTuple):
    """A tool's result, as it was passed back to the model."""

    call_id: str
    tool: str
    result: Any


@dataclass(slots=True)
class Message:
    role: str
    """`system`, `user`, `assistant`, `tool`, or `tool_definitions` for a tool's schema in a message."""
    text: str = ""
    requests: list[RequestedCall] = field(default_factory=list)
    returns: list[ReturnedResult] = field(default_factory=list)
    attachments: list[Any] = field(default_factory=list)


def parse_json(text: str) -> Any:
    """Return the JSON object, array or string in `text`. If there is none, return `text` unchanged."""
    if text[:1] not in '{["':
        return text
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def first_value(holder: dict[str, Any], *keys: str) -> Any:
    """Return the value of the first key that is present and not null."""
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value
    return None


def first_text(holder: dict[str, Any], *keys: str) -> str:
    """Like `first_value`, but return "" if that value is missing or is not a string."""
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value if isinstance(value, str) else ""
    return ""


def role_of(item: Any) -> str | None:
    """Return the message's role in its standard spelling, or None if `item` is not a message."""
    if not isinstance(item, dict):
        return None
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        item = item["kwargs"]
    kind = first_text(item, "type")
    if kind in _REQUEST_TYPES or kind in _THOUGHT_TYPES:
        return "assistant"
    if kind in _RETURN_TYPES:
        return "tool"
    return _ROLE_OF.get((first_text(item, "role") or kind).lower().removeprefix("messagerole."))


def read_message(item: Any, default_role: str) -> Message:
    """Parse a message in any supported format. `default_role` is used if the message names no role."""
    if type(item) is dict and item.keys() <= _GENAI_KEYS and type(parts := item.get("parts")) is list:
        message = Message(_ROLE_OF.get(first_text(item, "role")) or role_of(item) or default_role)
        for part in parts:
            _add_part(message, part)
        return _normalise_tool_results(message, item, parts)
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and item[0] in _ROLE_OF:
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        item = {"content": item}
    if isinstance(item.get("message"), dict):  # an OpenAI choice or a LangChain generation
        item = item["message"]
    message = Message(role_of(item) or default_role)
    if isinstance(inner := first_value(item, "kwargs", "data"), dict):
        item = inner
    body = first_value(item, "parts", "contents", "content", "blocks", "text", "refusal")
    kind = first_text(item, "type")
    if kind in _REQUEST_TYPES or kind in _RETURN_TYPES or kind in _THOUGHT_TYPES:
        _add_part(message, item)
    elif message.role == "tool" and _is_tool_definition(body):
        return Message("tool_definitions", as_text(body))
    else:
        _add_body(message, body)
        _add_requests(message, item)
    return _normalise_tool_results(message, item, body)


def is_blank(item: Any) -> bool:
    """Return True if a message states that it is empty, apart from any reasoning.

    A message without a content field is not blank, because its content may have been withheld. Nor is a
    message with an image or with audio.
    """
    if isinstance(item, dict) and isinstance(inner := first_value(item, "message", "kwargs"), dict):
        item = inner
    if not isinstance(item, dict):
        return isinstance(item, str) and not item.strip()
    if first_text(item, "type") in _THOUGHT_TYPES:
        return True
    bodies = [item[key] for key in ("parts", "contents", "content", "text") if key in item]
    parts = [part for body in bodies for part in (body if isinstance(body, list) else [body or ""])]
    return bool(bodies) and not item.get("audio") and all(map(is_blank, parts))


def _normalise_tool_results(message: Message, item: dict[str, Any], body: Any) -> Message:
    """Give every message that carries tool results the role `tool`, with the results in `returns`."""
    if message.role == "tool" and not message.returns and body is not None:
        result = message.text or body
        message.returns.append(ReturnedResult(first_text(item, *_ID_KEYS), first_text(item, "name"), result))
        message.text = ""
    if message.returns and not message.text and not message.requests:
        message.role = "tool"  # several APIs send tool results in a user message
    return message


def read_request(call: dict[str, Any]) -> RequestedCall:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = first_value(function, "arguments", "args", "input")
    return RequestedCall(first_text(call, *_ID_KEYS), first_text(function, "name", "toolName"), arguments)


def read_requests(text: str | None) -> list[RequestedCall] | None:
    """Parse an attribute that holds a JSON list of tool calls. Return None if it holds no list."""
    calls = parse_json(text) if text else None
    if not isinstance(calls, list):
        return None
    return [read_request(call) for call in calls if isinstance(call, dict)]


def unflatten(flat: FlatMessage) -> Any:
    """Rebuild the nested JSON of a flattened message."""
    message: dict[str, Any] = {}
    for path, value in zip(flat[::2], flat[1::2], strict=True):
        *parents, leaf = _split_path(path)
        holder = message
        for parent in parents:
            if not isinstance(holder.get(parent), dict):
                holder[parent] = {}
            holder = holder[parent]
        holder[leaf] = value
    if isinstance(whole := message.get(WHOLE_MESSAGE), str) and isinstance(fields := parse_json(whole), dict):
        return {**message, **fields}
    return _restore_lists(message)


@lru_cache(maxsize=1024)
def _split_path(path: str) -> list[str]:
    return _REDUNDANT_PATH_PARTS.sub("", path).split(".", _MAX_PATH_DEPTH)


def _restore_lists(value: Any) -> Any:
    """Turn each dict whose keys are all numbers into a list."""
    if not isinstance(value, dict):
        return value
    if value and all(key.isdigit() for key in value):
        return [_restore_lists(value[key]) for key in sorted(value, key=lambda key: (len(key), key))]
    return {key: _restore_lists(inner) for key, inner in value.items()}


def _is_tool_definition(body: Any) -> bool:
    return isinstance(body, dict) and (body.get("type") == "function" or "input_schema" in body)


def _add_body(message: Message, body: Any) -> None:
    if isinstance(body, str) and body.startswith("[{"):  # a list of parts that was serialised twice
        parts = parse_json(body)
        if isinstance(parts, list) and all(_is_part(part) for part in parts):
            body = parts
    for part in body if isinstance(body, list) else [body]:
        _add_part(message, part)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = first_text(part, "type")
    if kind in _REQUEST_TYPES or kind in _RETURN_TYPES or kind in _THOUGHT_TYPES or kind == "text":
        return True
    return len(part) == 1 and next(iter(part)) in ("text", "reasoningContent", "toolUse", "toolResult")


def _add_requests(message: Message, item: dict[str, Any]) -> None:
    calls = first_value(item, "tool_calls", "toolCalls", "function_call")
    if calls and not message.requests:  # some frameworks list each call both here and in the parts
        calls = parse_json(calls) if isinstance(calls, str) else calls
        listed = calls if isinstance(calls, list) else [calls]
        message.requests = [read_request(call) for call in listed if isinstance(call, dict)]


def _add_part(message: Message, part: Any) -> None:
    if not isinstance(part, dict):
        if part is not None:
            _add_text(message, as_text(part))
        return
    kind = first_text(part, "type")
    if kind in _THOUGHT_TYPES or part.get("thought") is True:
        return
    if kind in _REQUEST_TYPES:
        message.requests.append(read_request(part))
    elif kind in _RETURN_TYPES:
        message.returns.append(_read_return(part))
    elif isinstance(text := first_value(part, "text", "content", "refusal"), str):
        _add_text(message, text)
    elif isinstance(request := first_value(part, *_REQUEST_WRAPPERS), dict):
        message.requests.append(read_request(request))
    elif isinstance(returned := first_value(part, *_RETURN_WRAPPERS), dict):
        message.returns.append(_read_return(returned))
    elif (attachment := first_value(part, *_ATTACHMENT_KEYS)) is not None:
        message.attachments.append(attachment)


def _read_return(part: dict[str, Any]) -> ReturnedResult:
    result = first_value(part, "response", "result", "output", "content")
    return ReturnedResult(first_text(part, *_ID_KEYS), first_text(part, "name", "toolName"), result)


def _add_text(message: Message, text: str) -> None:
    if text:
        message.text = f"{message.text}\n{text}" if message.text else text
