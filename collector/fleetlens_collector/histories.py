"""Recognises the part of a model call's input that an earlier call of the same run has sent.

Every call repeats the conversation so far, usually as a JSON list that grows at its end. Normalising,
redaction and search each keep here what they worked out from the last list, and then read only what was
added. A list is recognised by a hash of all its bytes, so nothing depends on the order of the spans, or on
which collector got the earlier ones.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

T = TypeVar("T")

MIN_HISTORY_BYTES = 256
"""A shorter list is not remembered. This much of its start tells a run's conversations apart."""
_ENTRY_BYTES = 300
_NEXT_MESSAGE = (b',{"', b', {"')


class _Entry(msgspec.Struct, Generic[T], gc=False):
    length: int
    """Of the list without its closing bracket."""
    hash: int
    state: T
    size: int


class Earlier(msgspec.Struct, Generic[T], gc=False):
    state: T
    length: int
    """The bytes that the two lists share. A comma follows, and then the new messages."""


class Histories(Generic[T]):
    """Holds one state for each recent conversation, in about `max_bytes` of memory, and none of its text.

    There are two generations. When the recent one is full, the older one is dropped.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._recent: dict[int, _Entry[T]] = {}
        self._older: dict[int, _Entry[T]] = {}
        self._recent_bytes = 0

    def take(self, run: Hashable, messages: memoryview) -> Earlier[T] | None:
        """Remove and return the state of the list that `messages` continues, if there is one."""
        key = _key(run, messages)
        if entry := self._recent.pop(key, None):
            self._recent_bytes -= entry.size
        elif not (entry := self._older.pop(key, None)):
            return None
        length = entry.length
        continues = bytes(messages[length : length + 4]).startswith(_NEXT_MESSAGE)
        if not continues or xxh3_64_intdigest(messages[:length]) != entry.hash:
            return None
        return Earlier(entry.state, length)

    def keep(self, run: Hashable, messages: memoryview, state: T, state_bytes: int = 0) -> None:
        """Remember the state, if `messages` looks like a list of objects. Call `take` first."""
        if len(messages) < MIN_HISTORY_BYTES or bytes(messages[:2]) + messages[-2:] != b"[{}]":
            return
        if self._recent_bytes > self._generation_bytes:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        size, opened = _ENTRY_BYTES + state_bytes, messages[:-1]
        self._recent[_key(run, messages)] = _Entry(len(opened), xxh3_64_intdigest(opened), state, size)
        self._recent_bytes += size


def _key(run: Hashable, messages: memoryview) -> int:
    return hash((run, xxh3_64_intdigest(messages[: MIN_HISTORY_BYTES - 1])))
