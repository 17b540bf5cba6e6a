"""Which texts of a span a search reads: messages, arguments, results and errors, without their framing."""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import msgspec

from fleetlens_core.conventions import events
from fleetlens_core.conventions.convention import CONTENT_FACTS, Fact
from fleetlens_core.conventions.envelopes import is_withheld
from fleetlens_core.conventions.messages import as_text, role_of
from fleetlens_core.conventions.registry import active_conventions, fact_attributes, input_keys
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.phrases import unescape
from fleetlens_core.settings import Settings

IsNew = Callable[[bytes | memoryview | msgspec.Raw], bool]
"""Returns False for a text that the caller already has. Such a text is not parsed."""

_FRAMING = frozenset(
    (
        *("role", "type", "finish_reason", "index", "signature", "mime_type", "lc", "cache_control"),
        *("id", "call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId"),
    )
)
# These keys hold the user's own data, in which every key and value counts.
_PAYLOADS = frozenset(("arguments", "args", "input", "response", "result", "output", "value", "json"))
_BODIES = frozenset(("content", "parts", "text", "tool_calls", "kwargs", "data"))
_HAS_MESSAGES = re.compile(rb'"(?:role"|type":\s*"(?:text|human|ai|constructor)")')
_BASE64 = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/]{1000}[A-Za-z0-9+/=]*")
_MAX_DEPTH = 6  # of the envelopes around a list of messages
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw] | dict[str, msgspec.Raw])


class Holds(IntEnum):
    """What an attribute holds."""

    NOTHING = 0
    CONTENT = 1
    ERROR = 2
    INPUT = 3
    """Content that may repeat the conversation so far."""


class SearchedAttributes:
    """Tells which attributes are searched. Tool definitions are not: they are the same in every run."""

    def __init__(self, settings: Settings) -> None:
        conventions = active_conventions(settings)
        facts = {fact: Holds.CONTENT for fact in CONTENT_FACTS if fact is not Fact.TOOL_DEFINITIONS}
        facts |= dict.fromkeys((Fact.ERROR_TYPE, Fact.ERROR_MESSAGE), Holds.ERROR)
        self._keys = dict.fromkeys((events.EXCEPTION_TYPE, events.EXCEPTION_MESSAGE), Holds.ERROR) | {
            key if isinstance(key, str) else key.key: holds
            for fact, holds in facts.items()
            for key in fact_attributes(conventions, fact)
        }
        self._keys |= dict.fromkeys(input_keys(settings), Holds.INPUT)
        prefixes = ((each.input_prefix, each.output_prefix) for each in conventions)
        self._prefixes = tuple(prefix for own in prefixes for prefix in own if prefix)

    def of_span(self, key: str) -> Holds:
        if key.startswith(self._prefixes) and key.rpartition(".")[2] not in _FRAMING:
            return Holds.CONTENT
        return self._keys.get(key, Holds.NOTHING)

    def of_event(self, name: str, key: str) -> Holds:
        if name in events.MESSAGE_EVENTS or name == events.CHOICE_EVENT:
            is_body = key in events.MESSAGE_FIELDS or key.partition(".")[0] in (*_BODIES, "message")
            return Holds.CONTENT if is_body and key.rpartition(".")[2] not in _FRAMING else Holds.NOTHING
        return self.of_span(key)

    def values_of(self, span: StoredSpan) -> Iterator[str]:
        yield span.status_message
        yield from (
            value for key, value in zip(span.span_keys, span.span_values, strict=True) if self.of_span(key)
        )
        for name, keys, values in zip(span.event_names, span.event_keys, span.event_values, strict=True):
            yield from (value for key, value in zip(keys, values, strict=True) if self.of_event(name, key))


def texts_in(value: bytes | memoryview | msgspec.Raw, is_new: IsNew, depth: int = 0) -> list[str]:
    """Return the new texts in an attribute's value, unescaped. Anything but a message is one whole text."""
    if not is_new(value):
        return []
    value = bytes(value)
    if value.startswith((b"[", b"{")) and depth < _MAX_DEPTH and _HAS_MESSAGES.search(value):
        try:
            if (texts := _texts_in_messages(value, is_new, depth)) is not None:
                return texts
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass  # a length limit has cut it, or it is not JSON
    text = value.decode(errors="replace")
    return [unescape(text)] if _is_words(text) else []


def texts_in_history(messages: memoryview, known: int, is_new: IsNew) -> list[str] | None:
    """Like `texts_in` for a JSON list, without the messages before the comma at `known`, if that is not 0.

    Return None if it is not a list of messages.
    """
    rest = b"[" + messages[known + 1 :]
    try:
        return _texts_in_messages(rest, is_new, 0) if known or _HAS_MESSAGES.search(rest) else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _texts_in_messages(value: bytes, is_new: IsNew, depth: int) -> list[str] | None:
    """Return None if the value only looks like messages, as a list of people and their roles does."""
    # A message is decoded at once. Anything else may be a long history, and is first only split.
    message = msgspec.json.decode(value) if value.startswith(b'{"role"') else None
    if message and (texts := _texts_in_message(message, is_new)) is not None:
        return texts
    items = _ITEMS.decode(value)
    if isinstance(items, list):
        return [text for item in items for text in texts_in(item, is_new, depth + 1)]
    may_be_message = not message and ("role" in items or "type" in items) and not _BODIES.isdisjoint(items)
    if may_be_message and (texts := _texts_in_message(msgspec.json.decode(value), is_new)) is not None:
        return texts
    if not any(_HAS_MESSAGES.search(item) for item in items.values()):
        return None
    items.pop("tools", None)  # their definitions
    return [text for item in items.values() for text in texts_in(item, is_new, depth + 1)]


def _texts_in_message(message: dict[str, Any], is_new: IsNew) -> list[str] | None:
    if _BODIES.isdisjoint(message) or not (role_of(message) or message.get("type") == "text"):
        return None
    texts: list[str] = []
    _add_strings(message, texts)
    return [unescape(text) for text in texts if _is_words(text) and is_new(text.encode())]


def _add_strings(part: Any, texts: list[str]) -> None:
    if isinstance(part, str):
        texts.append(part)
    elif isinstance(part, list):
        for item in part:
            _add_strings(item, texts)
    elif isinstance(part, dict):
        for key, item in part.items():
            if key in _FRAMING or item is None:
                continue
            if key in _PAYLOADS or (key == "content" and isinstance(item, dict) and "type" not in item):
                texts.append(as_text(item))
            else:
                _add_strings(item, texts)


def _is_words(text: str) -> bool:
    """Return False for a placeholder, and for an image or other file."""
    return bool(text) and not is_withheld(text) and not (len(text) > 1000 and _BASE64.fullmatch(text))
