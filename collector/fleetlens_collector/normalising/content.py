"""Parses a span's texts into messages, tool calls and results, and reduces them to digests."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from fleetlens_collector.digests import Digester, exact_hash
from fleetlens_collector.normalising.given_arguments import are_given
from fleetlens_collector.normalising.step_columns import MAX_NAME_CHARS
from fleetlens_collector.normalising.texts import Texts
from fleetlens_collector.normalising.tool_schemas import ToolSchemas
from fleetlens_core.conventions import envelopes
from fleetlens_core.conventions.messages import (
    Message,
    RequestedCall,
    ReturnedResult,
    as_text,
    is_blank,
    parse_json,
    read_message,
    read_requests,
    unflatten,
)
from fleetlens_core.conventions.vocabulary import ANSWER_TOOLS
from fleetlens_core.model.digest import Digest, Mark, repeats
from fleetlens_core.model.step import Content, StepKind, ToolRequest, ToolReturn
from fleetlens_core.settings import Settings

T = TypeVar("T")

_CACHE_ENTRIES = 30_000  # enough for the histories of a thousand active runs, in some tens of megabytes


class DigestedContent(NamedTuple):
    content: Content
    response_id: str = ""
    """The provider's id, if the output was a whole response that has one."""
    malformed: bool | None = None
    """Whether structured output failed to parse. None if the reply had no structured output."""
    system_message: Any = None
    """A model call's system message, not yet parsed. `parse_message` reads it."""


class _Outline(NamedTuple):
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


class Cache(Generic[T]):
    """A cache with two generations. When the recent one is full, the older one is dropped.

    The keys are hashes, so that the cache holds no content.
    """

    def __init__(self) -> None:
        self.recent: dict[Hashable, T] = {}
        self._older: dict[Hashable, T] = {}

    def get(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        value = self.recent.get(key)
        if value is None:
            if len(self.recent) >= _CACHE_ENTRIES:
                self._older, self.recent = self.recent, {}
            value = self.recent[key] = self._older.get(key) or compute(*arguments)
        return value


class ContentReader:
    """Builds the `Content` of a step from its span's texts.

    Every model call repeats the conversation so far. Caches ensure that each message is parsed only once.
    """

    def __init__(self, settings: Settings) -> None:
        self._digester = Digester(settings)
        self._patterns_id = settings.symptoms.patterns_id
        self._schemas = ToolSchemas()
        self._outlines: Cache[_Outline] = Cache()
        self._digests: Cache[Digest | None] = Cache()

    def read(self, texts: Texts) -> DigestedContent:
        if texts.kind == StepKind.TOOL:
            return DigestedContent(self._tool_content(texts))
        content = Content()
        items = _input_items(texts)
        output = parse_json(texts.output) if _is_recorded(texts.output) else None
        if texts.kind == StepKind.AGENT:
            asked = (item for item in items if self._outline(item).role == "user")
            content.task = self._digest_user(next(asked, None))
            content.output = self._digest_reply(_reply(texts, envelopes.final_reply(output)).text)
            self._stamp(content)
            return DigestedContent(content)
        reply = _reply(texts, output)
        system_message = None
        if items:
            if _is_recorded(texts.system) and self._outline(items[0]).role != "system":
                items = [("role", "system", "content", texts.system), *items]  # a FlatMessage
            self._add_input(content, items, texts, has_reply=bool(reply.text or reply.requests))
            system_message = items[0] if content.system is not None else None
        answers = [as_text(each.arguments) for each in reply.requests if each.tool in ANSWER_TOOLS]
        calls = [each for each in reply.requests if each.tool not in ANSWER_TOOLS]
        digest = self._digest_text if calls else self._digest_reply
        content.output = digest(answers[0] if answers else reply.text)
        content.requests = tuple(map(self._digest_request, calls))
        for request, call in zip(content.requests, calls, strict=True):
            request.invalid = self._schemas.rejects(call, texts)
        if content.returns and calls:  # only the later calls of a series are compared, one for each turn
            content.requests[0].given = are_given(calls[0].arguments, items)
        if not reply.requests and not reply.text.strip():
            content.blank = _is_blank_reply(texts, output) or None
        self._stamp(content)
        malformed = _malformed(reply, texts.output_type)
        return DigestedContent(content, envelopes.response_id(output), malformed, system_message)

    def _stamp(self, content: Content) -> None:
        if content.is_read_for_symptoms:
            content.symptom_patterns = self._patterns_id

    def _tool_content(self, texts: Texts) -> Content:
        arguments = texts.arguments or _event_content(texts.sent) or texts.input
        result = texts.result or _event_content(texts.received) or texts.output
        if arguments == result == envelopes.EMPTY_TOOL_CONTENT:
            return Content()
        return Content(
            arguments=self._digest_arguments(arguments, texts.tool or ""), result=self._digest_result(result)
        )

    def _add_input(self, content: Content, items: Sequence[Any], texts: Texts, *, has_reply: bool) -> None:
        """Fill in the fields of `content` that describe a model call's input messages."""
        cached = self._outlines.recent.get  # a shortcut, as this runs for every message of every call
        outlines = [cached(cache_key(item)) or self._outline(item) for item in items]
        roles = [outline.role for outline in outlines]
        content.filled = _chars_by_source(outlines, texts)
        # A limit on the attribute count drops flattened messages, which would look like an edited prompt.
        if not (texts.dropped_attributes and texts.sent):
            content.messages = tuple(each.hash for each in outlines if each.role != "tool_definitions")
        if roles[0] == "system" and (system := self._digest_message(items[0])):
            content.system = system.fingerprint
        if "user" in roles and (content.messages or roles[0] == "system"):
            content.task = self._digest_user(items[roles.index("user")])
        # The messages after the last assistant message are the ones that this call adds.
        first_new = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        latest = [at for at in range(first_new, len(roles)) if roles[at] != "tool_definitions"]
        if latest and roles[latest[-1]] == "user":
            content.prompt = self._digest_user(items[latest[-1]])
            answers_reply = (
                first_new and not outlines[first_new - 1].tools and "tool" not in roles[first_new:]
            )
            if content.prompt and answers_reply and "user" in roles[:first_new]:
                previous = first_new - 1 - roles[:first_new][::-1].index("user")
                if (earlier := self._digest_user(items[previous])) and repeats(earlier, content.prompt):
                    content.prompt = replace(content.prompt, marks=(*content.prompt.marks, Mark.REPEATS))
            if attachments := outlines[latest[-1]].attachments:
                content.prompt = _with_attachments(content.prompt, attachments)
        returns = [each for at in latest if outlines[at].results for each in parse_message(items[at]).returns]
        # If this span's reply was not recorded, the previous span's may be missing too. Then the history is
        # the only record of the tool calls that the previous reply requested.
        requests = {}
        if returns and first_new and not has_reply:
            requests = {each.call_id: each for each in parse_message(items[first_new - 1]).requests}
        content.returns = tuple(self._digest_return(each, requests.get(each.call_id)) for each in returns)

    def _digest_return(self, returned: ReturnedResult, request: RequestedCall | None) -> ToolReturn:
        digested = ToolReturn(
            call_id=returned.call_id[:MAX_NAME_CHARS], result=self._digest_result(returned.result)
        )
        if request is not None:
            asked = self._digest_request(request)
            digested.tool, digested.arguments = asked.tool, asked.arguments
        return digested

    def _outline(self, item: Any) -> _Outline:
        return self._outlines.get(cache_key(item), _outline_message, item)

    def _digest_request(self, request: RequestedCall) -> ToolRequest:
        call_id, tool = request.call_id[:MAX_NAME_CHARS], request.tool[:MAX_NAME_CHARS]
        return ToolRequest(
            call_id=call_id, tool=tool, arguments=self._digest_arguments(request.arguments, tool)
        )

    def _digest_message(self, item: Any) -> Digest | None:
        if not item:
            return None
        return self._digests.get(cache_key(item), lambda: self._digest_text(parse_message(item).text))

    def _digest_user(self, item: Any) -> Digest | None:
        def digest() -> Digest | None:
            text = parse_message(item).text
            return self._digester.user_message(text) if _is_recorded(text) else None

        return self._digests.get(cache_key(item), digest) if item else None

    def _digest_reply(self, text: str) -> Digest | None:
        return self._digester.reply(text) if _is_recorded(text) else None

    def _digest_text(self, text: str) -> Digest | None:
        return self._digester.text(text) if _is_recorded(text) else None

    def _digest_arguments(self, value: Any, tool: str) -> Digest | None:
        value = envelopes.unwrap_arguments(value)
        if envelopes.is_withheld(value):
            return None
        return self._digests.get(("arguments", tool, cache_key(value)), self._digester.arguments, value, tool)

    def _digest_result(self, value: Any) -> Digest | None:
        value = envelopes.unwrap_result(value)
        if envelopes.is_withheld(value):
            return None
        return self._digests.get(("result", cache_key(value)), self._digester.result, value)


def _with_attachments(prompt: Digest | None, attachments: int) -> Digest:
    """Only the exact fingerprint tells two images apart, as a screenshot may differ only in its clock."""
    text = prompt or Digest(fingerprint=1, chars=0)
    return replace(text, fingerprint=text.fingerprint ^ attachments, loose=text.loose or text.fingerprint)


def _is_recorded(text: str | None) -> TypeGuard[str]:
    return bool(text) and not envelopes.is_withheld(text)


def _input_items(texts: Texts) -> list[Any]:
    """Return the input messages, not yet parsed.

    Flattened messages are easier to read reliably than a whole request. But if the sender dropped attributes,
    some of them may be missing, so the whole request is used if it holds structured messages.
    """
    if texts.sent and not texts.dropped_attributes:
        return texts.sent
    whole = envelopes.input_items(texts.input) if _is_recorded(texts.input) else []
    return whole if not texts.sent or (whole and not isinstance(whole[0], str)) else texts.sent


def cache_key(item: Any) -> int:
    if isinstance(item, msgspec.Raw):
        return xxh3_64_intdigest(item)
    return hash(item) if isinstance(item, tuple | str) else xxh3_64_intdigest(msgspec.json.encode(item))


def parse_message(item: Any, default_role: str = "user") -> Message:
    """Parse a message that is given as raw JSON, as a `FlatMessage` or as decoded JSON."""
    if isinstance(item, msgspec.Raw):
        item = msgspec.json.decode(item)
    return read_message(unflatten(item) if isinstance(item, tuple) else item, default_role)


def _event_content(events: Sequence[Any]) -> Any:
    """Return the content of the first event. On a tool span, events carry the arguments and the result."""
    fields = unflatten(events[0]) if events else None
    return fields.get("content") if isinstance(fields, dict) else None


def _outline_message(item: Any) -> _Outline:
    message = parse_message(item)
    arguments = [as_text(request.arguments) for request in message.requests]
    results = [as_text(each.result) for each in message.returns]
    tools = tuple((each.call_id[:MAX_NAME_CHARS], each.tool[:MAX_NAME_CHARS]) for each in message.requests)
    hashed = [message.role, message.text, *(tool for _, tool in tools), *arguments, *results]
    return _Outline(
        role=message.role,
        hash=exact_hash("\0".join(hashed)),
        chars=len(message.text) + sum(map(len, arguments)),
        tools=tools,
        results=tuple(
            (each.call_id[:MAX_NAME_CHARS], each.tool[:MAX_NAME_CHARS], len(result))
            for each, result in zip(message.returns, results, strict=True)
        ),
        attachments=exact_hash(as_text(message.attachments)) if message.attachments else None,
    )


def _chars_by_source(outlines: Sequence[_Outline], texts: Texts) -> dict[str, int]:
    """Return the characters of input from each source, for `Content.filled`."""
    filled = {"tool_definitions": len(texts.tool_definitions)} if texts.tool_definitions else {}
    tools: dict[str, str] = {}
    for role, _, chars, requests, results, _ in outlines:
        if chars:
            filled[role] = filled.get(role, 0) + chars
        if requests:
            tools.update(requests)
        for call_id, tool, size in results:
            source = f"tool:{tool or tools.get(call_id) or 'unknown'}"
            filled[source] = filled.get(source, 0) + size
    return filled


def _reply(texts: Texts, output: Any) -> Message:
    """Merge the reply's messages into one, with the last text and all the tool calls."""
    items = texts.received or envelopes.reply_items(output)
    messages = [parse_message(item, "assistant") for item in items]
    reply = Message("assistant", next((each.text for each in reversed(messages) if each.text), ""))
    reply.requests = [request for each in messages for request in each.requests]
    if (requests := read_requests(texts.tool_requests)) is not None:
        reply.requests = requests
    return reply


def _is_blank_reply(texts: Texts, output: Any) -> bool:
    items = texts.received or envelopes.reply_items(output)
    return bool(items) and all(
        is_blank(unflatten(each) if isinstance(each, tuple) else each) for each in items
    )


def _malformed(reply: Message, output_type: str | None) -> bool | None:
    """Return True if tool arguments or a JSON reply are not valid JSON, and None if there are neither."""
    structured = [each.arguments for each in reply.requests if each.arguments]
    if output_type and output_type.startswith("json") and reply.text and not reply.requests:
        structured.append(reply.text)
    if not structured:
        return None
    return any(isinstance(each, str) and _is_recorded(each) and not _is_json(each) for each in structured)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
