"""What frameworks wrap around messages, arguments and results, and how to take it off."""

from typing import Any

import msgspec

from fleetlens_core.conventions.messages import first, parsed, read_message, role_of, word

_DEEPEST = 6  # envelopes within envelopes; the deepest seen is three
_RAW_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])

# What instrumentations write in place of content that is switched off. Two of these are not "equal".
_PLACEHOLDERS = {"__redacted__", "[redacted]", "<redacted>", "redacted", "<elided>", "<not specified>"}
_LONGEST_PLACEHOLDER = 20


def is_withheld(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_PLACEHOLDER and value.lower() in _PLACEHOLDERS
    return value is None


def input_items(text: str) -> list[Any]:
    """The messages of a request. Those of a plain list stay unparsed, as most have been seen before."""
    if text.startswith("[") and not text.startswith("[["):
        try:
            return _RAW_ITEMS.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return []  # cut short by a limit on attribute length
    value = parsed(text)
    if isinstance(value, str):
        return [] if text.startswith(("{", "[[")) else [value]
    if isinstance(value, dict) and isinstance(value.get("inputs"), dict):
        value = value["inputs"]
    if not isinstance(value, dict) or role_of(value):
        return _listed(value)
    settings = value["config"] if isinstance(value.get("config"), dict) else value
    system = first(settings, "system", "instructions", "system_instruction")
    items = _listed(first(value, "messages", "contents", "input", "prompt", "task"))
    return [{"role": "system", "content": system}, *items] if system else items


def output_items(value: Any) -> list[Any] | None:
    """The messages of a response, or None if it is not in the shape of one."""
    if isinstance(value, dict) and not role_of(value):
        if alternatives := _listed(first(value, "choices", "generations", "candidates")):
            value = alternatives[0]
        if isinstance(value, dict):
            value = first(value, "message", "output", "content") or value
        if isinstance(value, dict) and isinstance(value.get("message"), dict):
            value = value["message"]
    items = _listed(value)
    return items if items and all(_is_reply(item) for item in items) else None


def final_reply(value: Any) -> Any:
    """An agent's answer: the last message of a graph's state, or else its whole output."""
    if isinstance(value, dict) and "outputs" in value:
        value = value["outputs"]
    if isinstance(value, dict) and isinstance(value.get("messages"), list):
        return value["messages"][-1:]
    return value


def response_id(value: Any) -> str:
    """The provider's id, from a whole response as its SDK or LangChain serialises it."""
    if not isinstance(value, dict):
        return ""
    if isinstance(value.get("llm_output"), dict):
        return word(value["llm_output"], "id")
    if "usage" in value or "usage_metadata" in value or "choices" in value:
        return word(value, "id", "response_id")
    return ""


def bare_arguments(value: Any) -> Any:
    if isinstance(value, str):
        value = parsed(value)
    if isinstance(value, list) and len(value) == 1 and role_of(value[0]) in ("tool", "assistant"):
        requests = read_message(value[0], "assistant").requests  # the message that asked for the call
        return bare_arguments(requests[0].arguments) if len(requests) == 1 else value
    if not isinstance(value, dict):
        return value
    if "input_str" in value and "kwargs" in value:  # a LangChain callback's parameters
        return first(value, "inputs", "input_str")
    if isinstance(value.get("args"), list) and isinstance(value.get("kwargs"), dict):  # a Python call
        return [*value["args"], value["kwargs"]] if value["args"] else value["kwargs"]
    if value.keys() == {"kwargs"} and isinstance(value["kwargs"], dict):
        return value["kwargs"]
    if value.get("type") == "tool_call" and "args" in value:
        return value["args"]
    return value


def bare_result(value: Any) -> Any:
    for _ in range(_DEEPEST):
        inner = parsed(value) if isinstance(value, str) else _opened(value)
        if inner is value:
            break
        value = inner
    return value


def _opened(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        inner = _opened(value[0])
        return value if inner is value[0] else inner
    if not isinstance(value, dict):
        return value
    keys = value.keys()
    if keys == {"output", "kwargs"}:  # a LangChain callback's parameters
        return value["output"]
    is_message = role_of(value) == "tool" and value.get("type") != "function"  # a common word in results
    if is_message or "tool_call_id" in keys or "toolUseId" in keys:
        inner = first(value, "kwargs", "data", "content", "parts", "response", "result", "output")
        return value if inner is None else inner
    if "content" in keys and keys & {"isError", "is_error"}:  # MCP, LlamaIndex
        return value["content"]
    if "response" in keys and keys >= {"id", "name"}:  # Gemini
        return value["response"]
    if keys <= {"type", "text", "value", "json", "annotations"} and value.get("type") in (
        None,
        "text",
        "json",
    ):
        inner = first(value, "text", "json", "value" if "type" in keys else "text")
        return value if inner is None else inner
    return value


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [] if value is None else [value]
    if len(value) == 1 and isinstance(value[0], list) and value[0] and isinstance(value[0][0], dict):
        return value[0]  # LangChain's batch of one
    return value


def _is_reply(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    hosted_tool = word(item, "type").endswith("_call")
    return role_of(item) == "assistant" or "parts" in item or "finish_reason" in item or hosted_tool
