"""Removes the JSON envelopes that frameworks put around messages, tool arguments and tool results."""

from typing import Any

import msgspec

from fleetlens_core.conventions.messages import (
    as_text,
    first_text,
    first_value,
    parse_json,
    read_message,
    role_of,
)

_MAX_NESTING = 6  # envelopes can be nested; the deepest nesting seen in real spans is three
_CONTENT_BLOCK_KEYS = frozenset(("type", "text", "value", "json", "annotations"))
_RAW_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])

# Instrumentations write these when content recording is off. Two placeholders must not count as equal texts.
_PLACEHOLDERS = {"__redacted__", "[redacted]", "<redacted>", "redacted", "<elided>", "<not specified>"}
_LONGEST_PLACEHOLDER = 20
EMPTY_TOOL_CONTENT = "{}"
"""With content recording off, Google ADK writes this as both the arguments and the result of a tool."""


def is_withheld(value: Any) -> bool:
    """Return True if the value is missing, or is a placeholder for content that was not recorded."""
    if isinstance(value, str):
        return len(value) <= _LONGEST_PLACEHOLDER and value.lower() in _PLACEHOLDERS
    return value is None


def input_items(text: str) -> list[Any]:
    """Return the messages in a request to a model.

    The items of a plain JSON list are returned as `msgspec.Raw`. Most of them are history that the caller
    has seen in earlier requests and need not parse again.
    """
    if text.startswith("[") and not text.startswith("[["):
        try:
            return _RAW_ITEMS.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return []  # the sender's limit on attribute length has truncated the JSON
    value = parse_json(text)
    if isinstance(value, str):
        return [] if text.startswith(("{", "[[")) else [value]
    if isinstance(value, dict) and isinstance(value.get("inputs"), dict):
        value = value["inputs"]
    if not isinstance(value, dict) or role_of(value):
        return _as_list(value)
    settings = value["config"] if isinstance(value.get("config"), dict) else value
    system = first_value(settings, "system", "instructions", "system_instruction")
    items = _as_list(first_value(value, "messages", "contents", "input", "prompt", "task"))
    return [{"role": "system", "content": system}, *items] if system else items


def output_items(value: Any) -> list[Any] | None:
    """Return the messages in a model's response, or None if `value` is in no known response format."""
    if isinstance(value, list) and any(isinstance(each, dict) and "candidates" in each for each in value):
        return [_joined_chunks(value)]
    if isinstance(value, dict) and not role_of(value):
        if alternatives := _as_list(first_value(value, "choices", "generations", "candidates")):
            value = alternatives[0]
        if isinstance(value, dict):
            value = first_value(value, "message", "output", "content") or value
        if isinstance(value, dict) and isinstance(value.get("message"), dict):
            value = value["message"]
    items = _as_list(value)
    return items if items and all(_is_reply(item) for item in items) else None


def _joined_chunks(chunks: list[Any]) -> dict[str, Any]:
    """Return the one message in the chunks of Gemini's streamed response."""
    messages = [item for chunk in chunks if isinstance(chunk, dict) for item in output_items(chunk) or ()]
    parts = [part for each in messages for part in _as_list(each.get("parts")) if isinstance(part, dict)]
    text = "".join(first_text(part, "text") for part in parts if not part.get("thought"))
    return {"role": "assistant", "parts": [{"text": text}, *(part for part in parts if "text" not in part)]}


def reply_items(value: Any) -> list[Any]:
    """Return the messages that a model produced. JSON in no known format counts as structured output."""
    items = output_items(value)
    if items is not None:
        return items
    # Spans that only prepare a call give the request as their output.
    repeats_request = isinstance(value, dict) and ("messages" in value or "tools" in value)
    lists_other_messages = isinstance(value, list) and any(map(role_of, value))
    return [] if not value or repeats_request or lists_other_messages else [as_text(value)]


def final_reply(value: Any) -> Any:
    """Return an agent's answer: the last message if the output is a graph's state, else the whole output."""
    if isinstance(value, dict) and "outputs" in value:
        value = value["outputs"]
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        return value["messages"][-1:]
    return value


def response_id(value: Any) -> str:
    """Return the provider's id from a whole response, as serialised by the provider's SDK or by LangChain."""
    if not isinstance(value, dict):
        return ""
    if isinstance(value.get("llm_output"), dict):
        return first_text(value["llm_output"], "id")
    if "usage" in value or "usage_metadata" in value or "choices" in value:
        return first_text(value, "id", "response_id")
    return ""


def unwrap_arguments(value: Any) -> Any:
    """Return a tool's arguments without their envelope."""
    if isinstance(value, str):
        value = parse_json(value)
    if isinstance(value, list) and len(value) == 1 and role_of(value[0]) in ("tool", "assistant"):
        requests = read_message(value[0], "assistant").requests  # the message that asked for the call
        return unwrap_arguments(requests[0].arguments) if len(requests) == 1 else value
    if not isinstance(value, dict):
        return value
    if "input_str" in value and "kwargs" in value:  # a LangChain callback's parameters
        return first_value(value, "inputs", "input_str")
    if isinstance(value.get("args"), list) and isinstance(value.get("kwargs"), dict):  # a Python call
        return [*value["args"], value["kwargs"]] if value["args"] else value["kwargs"]
    if value.keys() == {"kwargs"} and isinstance(value["kwargs"], dict):
        return value["kwargs"]
    if value.get("type") == "tool_call" and "args" in value:
        return value["args"]
    return value


def unwrap_result(value: Any) -> Any:
    """Return a tool's result without its envelopes."""
    for _ in range(_MAX_NESTING):
        inner = parse_json(value) if isinstance(value, str) else _unwrap_once(value)
        if inner is value:
            break
        value = inner
    return value


def _unwrap_once(value: Any) -> Any:
    """Remove one envelope from a result. Return the same object if it has none."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        inner = _unwrap_once(value[0])
        return value if inner is value[0] else inner
    if not isinstance(value, dict):
        return value
    keys = value.keys()
    if keys == {"output", "kwargs"}:  # a LangChain callback's parameters
        return value["output"]
    # `"type": "function"` is a spelling of the tool role, but it is also common in ordinary results.
    is_message = role_of(value) == "tool" and value.get("type") != "function"
    if is_message or "tool_call_id" in keys or "toolUseId" in keys:
        inner = first_value(value, "kwargs", "data", "content", "parts", "response", "result", "output")
        return value if inner is None else inner
    if "content" in keys and keys & {"isError", "is_error"}:  # MCP, LlamaIndex
        return value["content"]
    if "response" in keys and keys >= {"id", "name"}:  # Gemini
        return value["response"]
    if keys <= _CONTENT_BLOCK_KEYS and value.get("type") in (None, "text", "json"):
        inner = first_value(value, "text", "json", "value" if "type" in keys else "text")
        return value if inner is None else inner
    return value


def _as_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [] if value is None else [value]
    if len(value) == 1 and isinstance(value[0], list) and value[0] and isinstance(value[0][0], dict):
        return value[0]  # LangChain wraps the messages in a batch that has one entry
    return value


def _is_reply(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    hosted_tool = first_text(item, "type").endswith("_call")
    return role_of(item) == "assistant" or "parts" in item or "finish_reason" in item or hosted_tool
