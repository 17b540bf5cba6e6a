"""One chat message in any provider's or framework's shape, read by its structure.

Covered: GenAI parts, OpenAI chat completions and Responses items, Anthropic and Bedrock blocks, Gemini
parts, Vercel parts, and LangChain's serialised messages.
"""

from dataclasses import dataclass, field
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
_PLAIN_KEYS = frozenset(("role", "parts", "finish_reason"))  # the GenAI conventions' own shape
_ID_KEYS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")


class Request(NamedTuple):
    call_id: str
    tool: str
    arguments: Any


class Return(NamedTuple):
    call_id: str
    tool: str
    result: Any


@dataclass(slots=True)
class Message:
    role: str
    """`system`, `user`, `assistant`, `tool`, or `tool_definitions` for a schema listed as a message."""
    text: str = ""
    requests: list[Request] = field(default_factory=list)
    returns: list[Return] = field(default_factory=list)


def parsed(text: str) -> Any:
    """The JSON object, array or string that a text holds, or else the text."""
    if text[:1] not in '{["':
        return text
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def first(holder: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value
    return None


def word(holder: dict[str, Any], *keys: str) -> str:
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value if isinstance(value, str) else ""
    return ""


def role_of(item: Any) -> str | None:
    """None if it is not a message."""
    if not isinstance(item, dict):
        return None
    if "lc" in item and isinstance(item.get("kwargs"), dict):
        item = item["kwargs"]
    kind = word(item, "type")
    if kind in _REQUEST_TYPES or kind in _THOUGHT_TYPES:
        return "assistant"
    if kind in _RETURN_TYPES:
        return "tool"
    return _ROLE_OF.get((word(item, "role") or kind).lower().removeprefix("messagerole."))


def read_message(item: Any, usual_role: str) -> Message:
    if type(item) is dict and item.keys() <= _PLAIN_KEYS and type(parts := item.get("parts")) is list:
        message = Message(_ROLE_OF.get(word(item, "role")) or role_of(item) or usual_role)
        for part in parts:
            _add_part(message, part)
        return _with_returns(message, item, parts)
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and item[0] in _ROLE_OF:
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        item = {"content": item}
    if isinstance(item.get("message"), dict):  # a choice, or a LangChain generation
        item = item["message"]
    message = Message(role_of(item) or usual_role)
    if isinstance(inner := first(item, "kwargs", "data"), dict):
        item = inner
    body = first(item, "parts", "contents", "content", "blocks", "text")
    kind = word(item, "type")
    if kind in _REQUEST_TYPES or kind in _RETURN_TYPES or kind in _THOUGHT_TYPES:
        _add_part(message, item)
    elif message.role == "tool" and _is_definition(body):
        return Message("tool_definitions", as_text(body))
    else:
        _add_body(message, body)
        _add_requests(message, item)
    return _with_returns(message, item, body)


def _with_returns(message: Message, item: dict[str, Any], body: Any) -> Message:
    if message.role == "tool" and not message.returns and body is not None:
        result = message.text or body
        message.returns.append(Return(word(item, *_ID_KEYS), word(item, "name"), result))
        message.text = ""
    if message.returns and not message.text and not message.requests:
        message.role = "tool"  # several APIs send results in a user's message
    return message


def read_request(call: dict[str, Any]) -> Request:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = first(function, "arguments", "args", "input")
    return Request(word(call, *_ID_KEYS), word(function, "name", "toolName"), arguments)


def _is_definition(body: Any) -> bool:
    return isinstance(body, dict) and (body.get("type") == "function" or "input_schema" in body)


def _add_body(message: Message, body: Any) -> None:
    if isinstance(body, str) and body.startswith("[{"):  # parts, serialised once more
        parts = parsed(body)
        if isinstance(parts, list) and all(_is_part(part) for part in parts):
            body = parts
    for part in body if isinstance(body, list) else [body]:
        _add_part(message, part)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind = word(part, "type")
    if kind in _REQUEST_TYPES or kind in _RETURN_TYPES or kind in _THOUGHT_TYPES or kind == "text":
        return True
    return len(part) == 1 and next(iter(part)) in ("text", "reasoningContent", "toolUse", "toolResult")


def _add_requests(message: Message, item: dict[str, Any]) -> None:
    calls = first(item, "tool_calls", "toolCalls", "function_call")
    if calls and not message.requests:  # some list each call both here and among the parts
        calls = parsed(calls) if isinstance(calls, str) else calls
        listed = calls if isinstance(calls, list) else [calls]
        message.requests = [read_request(call) for call in listed if isinstance(call, dict)]


def _add_part(message: Message, part: Any) -> None:
    if not isinstance(part, dict):
        if part is not None:
            _add_text(message, as_text(part))
        return
    kind = word(part, "type")
    if kind in _THOUGHT_TYPES or part.get("thought") is True:
        return
    if kind in _REQUEST_TYPES:
        message.requests.append(read_request(part))
    elif kind in _RETURN_TYPES:
        message.returns.append(_read_return(part))
    elif isinstance(text := first(part, "text", "content"), str):
        _add_text(message, text)
    elif isinstance(request := first(part, *_REQUEST_WRAPPERS), dict):
        message.requests.append(read_request(request))
    elif isinstance(returned := first(part, *_RETURN_WRAPPERS), dict):
        message.returns.append(_read_return(returned))


def _read_return(part: dict[str, Any]) -> Return:
    result = first(part, "response", "result", "output", "content")
    return Return(word(part, *_ID_KEYS), word(part, "name", "toolName"), result)


def _add_text(message: Message, text: str) -> None:
    if text:
        message.text = f"{message.text}\n{text}" if message.text else text
