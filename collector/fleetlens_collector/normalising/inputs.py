"""Splits a model call's input into messages, and works out the facts that depend on all of them."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeGuard, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from fleetlens_collector.digests import exact_hash
from fleetlens_collector.histories import Histories
from fleetlens_collector.normalising.step_columns import MAX_NAME_CHARS
from fleetlens_collector.normalising.texts import Texts
from fleetlens_core.conventions import envelopes
from fleetlens_core.conventions.messages import Message, as_text, read_message, unflatten

T = TypeVar("T")

_CACHE_ENTRIES = 30_000  # enough for the histories of a thousand active runs, in some tens of megabytes
_TALLIES_BYTES = 32 * 2**20  # enough for 6,000 active runs of 20 messages
_TALLY_BYTES, _BYTES_PER_MESSAGE = 900, 90


class Cache(Generic[T]):
    """A cache with two generations. When the recent one is full, the older one is dropped.

    The keys are hashes, so that the cache holds no content.
    """

    def __init__(self) -> None:
        self._recent: dict[Hashable, T] = {}
        self._older: dict[Hashable, T] = {}

    def get(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        value = self._recent.get(key)
        if value is None:
            if len(self._recent) >= _CACHE_ENTRIES:
                self._older, self._recent = self._recent, {}
            value = self._recent[key] = self._older.get(key) or compute(*arguments)
        return value


class Outline(msgspec.Struct, gc=False):
    """The few facts that are needed about a message when later calls repeat it as history."""

    role: str
    hash: int
    chars: int
    tools: tuple[tuple[str, str], ...]
    """(call id, tool) for each tool call that the message requests."""
    results: tuple[tuple[str, str, int], ...]
    """(call id, tool or "", characters) for each tool result that the message holds."""
    attachments: int | None
    """A hash of its images and other files, which `hash` leaves out."""


class Tally(msgspec.Struct, gc=False):
    """What the first `count` messages of an input add up to. The other numbers are positions of messages."""

    count: int = 0
    starts_with_system: bool = False
    first_user: int | None = None
    last_user: int | None = None
    answered_user: int | None = None
    """The last user message before the last assistant message."""
    first_new: int = 0
    """The message after the last assistant message. It and those after it are what the call adds."""
    hashes: list[int] = []
    chars_by_source: dict[str, int] = {}
    tools_by_call: dict[str, str] = {}

    def add(self, outline: Outline) -> None:
        role = outline.role
        if role == "user":
            self.last_user = self.count
            if self.first_user is None:
                self.first_user = self.count
        elif role == "assistant":
            self.first_new, self.answered_user = self.count + 1, self.last_user
        elif role == "system" and not self.count:
            self.starts_with_system = True
        self.count += 1
        if role != "tool_definitions":
            self.hashes.append(outline.hash)
        filled = self.chars_by_source
        if outline.chars:
            filled[role] = filled.get(role, 0) + outline.chars
        if outline.tools:
            self.tools_by_call.update(outline.tools)
        for call_id, tool, size in outline.results:
            source = f"tool:{tool or self.tools_by_call.get(call_id) or 'unknown'}"
            filled[source] = filled.get(source, 0) + size


class Input:
    """One span's input messages. Each is parsed when it is first needed, and only once."""

    __slots__ = ("_messages", "_outlines", "items")

    def __init__(self, items: list[Any], outlines: Cache[Outline]) -> None:
        self.items = items
        """The messages, not yet parsed."""
        self._outlines = outlines
        self._messages: dict[int, Message] = {}

    def message(self, at: int) -> Message:
        if (message := self._messages.get(at)) is None:
            message = self._messages[at] = parse_message(self.items[at])
        return message

    def outline(self, at: int) -> Outline:
        return self._outlines.get(cache_key(self.items[at]), self._new_outline, at)

    def _new_outline(self, at: int) -> Outline:
        return _outline(self.message(at))


class InputReader:
    """Every model call repeats the conversation so far, so this reads only the messages that are new.

    If the input continues a known JSON list, its tally goes on from there. Any other form of input costs one
    look-up for each repeated message.
    """

    def __init__(self) -> None:
        self._outlines: Cache[Outline] = Cache()
        self._tallies: Histories[Tally] = Histories(_TALLIES_BYTES)

    def of_agent(self, texts: Texts) -> Input:
        return Input(_input_items(texts), self._outlines)

    def of_call(self, texts: Texts, trace_id: str) -> tuple[Input, Tally] | None:
        """Return None if the input was not recorded. The tally is valid only until the next call."""
        if not (items := _input_items(texts)):
            return None
        is_json_list = isinstance(items[0], msgspec.Raw)
        given = Input(items, self._outlines)
        if is_recorded(texts.system) and given.outline(0).role != "system":
            system = ("role", "system", "content", texts.system)  # a FlatMessage
            given = Input([system, *items], self._outlines)
        if not (is_json_list and texts.input):
            return given, _completed(Tally(), given)
        run, sent = (trace_id, texts.system), memoryview(texts.input.encode())
        earlier = self._tallies.take(run, sent)
        tally = _completed(earlier.state if earlier else Tally(), given)
        self._tallies.keep(run, sent, tally, _TALLY_BYTES + _BYTES_PER_MESSAGE * tally.count)
        return given, tally


def is_recorded(text: str | None) -> TypeGuard[str]:
    return bool(text) and not envelopes.is_withheld(text)


def cache_key(item: Any) -> int:
    if isinstance(item, msgspec.Raw):
        return xxh3_64_intdigest(item)
    return hash(item) if isinstance(item, (tuple, str)) else xxh3_64_intdigest(msgspec.json.encode(item))


def parse_message(item: Any, default_role: str = "user") -> Message:
    """Parse a message that is given as raw JSON, as a `FlatMessage` or as decoded JSON."""
    if isinstance(item, msgspec.Raw):
        item = msgspec.json.decode(item)
    return read_message(unflatten(item) if isinstance(item, tuple) else item, default_role)


def _completed(tally: Tally, given: Input) -> Tally:
    for at in range(tally.count, len(given.items)):
        tally.add(given.outline(at))
    return tally


def _input_items(texts: Texts) -> list[Any]:
    """Return the input messages, not yet parsed.

    Flattened messages are easier to read reliably than a whole request. But if the sender dropped attributes,
    some of them may be missing, so the whole request is used if it holds structured messages.
    """
    if texts.sent and not texts.dropped_attributes:
        return texts.sent
    whole = envelopes.input_items(texts.input) if is_recorded(texts.input) else []
    return whole if not texts.sent or (whole and not isinstance(whole[0], str)) else texts.sent


def _outline(message: Message) -> Outline:
    hashed, chars = [message.role, message.text], len(message.text)
    tools, results = [], []
    for call_id, tool, _ in message.requests:
        tools.append((call_id[:MAX_NAME_CHARS], tool[:MAX_NAME_CHARS]))
        hashed.append(tool[:MAX_NAME_CHARS])
    for request in message.requests:
        hashed.append(arguments := as_text(request.arguments))
        chars += len(arguments)
    for call_id, tool, result in message.returns:
        hashed.append(text := as_text(result))
        results.append((call_id[:MAX_NAME_CHARS], tool[:MAX_NAME_CHARS], len(text)))
    attachments = exact_hash(as_text(message.attachments)) if message.attachments else None
    return Outline(
        message.role, exact_hash("\0".join(hashed)), chars, tuple(tools), tuple(results), attachments
    )
