"""Tells arguments that the model was given, such as the next item of a list, from those that it made up."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from fleetlens_collector.digests.phrases import split_words
from fleetlens_core.conventions.messages import as_text, parse_json

_MAX_ARGUMENT_CHARS = 1000
_MIN_WORD_BYTES = 3  # a page number occurs in any long input by chance


def are_given(arguments: Any, messages: Sequence[Any]) -> bool:
    """Return True if every word of a tool call's arguments occurs in the model's input.

    The messages are searched as they were sent, because parsing a whole history at each call is too slow.
    """
    if len(text := as_text(arguments)) > _MAX_ARGUMENT_CHARS:
        return False
    parsed = parse_json(text)
    values = parsed.values() if isinstance(parsed, dict) else [parsed]
    words = set(split_words(" ".join(map(as_text, values))))
    if all(len(word) < _MIN_WORD_BYTES for word in words):
        return False
    sent = msgspec.json.encode(messages).lower()
    return all(any(each in sent for each in _spellings(word)) for word in words)


def _spellings(word: bytes) -> Iterator[bytes]:
    """Yield the word, then as it is escaped in JSON, then as in JSON that is inside a JSON string."""
    yield word
    if not word.isascii():
        escaped = json.dumps(word.decode())[1:-1].encode()
        yield escaped
        yield escaped.replace(b"\\", b"\\\\")
