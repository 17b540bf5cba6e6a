"""A span's texts to digests."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from fleetlens_collector.digests import Digester, exact_hash
from fleetlens_collector.normalising.scalars import ANSWER_TOOLS, LONGEST_NAME
from fleetlens_collector.normalising.texts import Texts
from fleetlens_core.conventions import envelopes
from fleetlens_core.conventions.flattened import unflatten
from fleetlens_core.conventions.messages import (
    Message,
    Request,
    Return,
    as_text,
    parsed,
    read_message,
    read_request,
    role_of,
)
from fleetlens_core.model.digest import Digest
from fleetlens_core.model.step import Content, StepKind, ToolRequest, ToolReturn
from fleetlens_core.settings import Settings

T = TypeVar("T")

_REMEMBERED = 30_000  # the histories of a thousand runs under way, in some tens of megabytes


class Reading(NamedTuple):
    content: Content
    response_id: str = ""
    malformed: bool | None = None


class _Outline(NamedTuple):
    """All that is needed of a message that is only repeated history."""

    role: str
    hash: int
    chars: int
    tools: tuple[tuple[str, str], ...]
    """The id and the tool of each request."""
    results: tuple[tuple[str, str, int], ...]
    """The id, the tool if named, and the size of each result."""


class _Memo(Generic[T]):
    """Keyed by hashes, so that it holds no content. What has not been asked for lately is forgotten."""

    def __init__(self) -> None:
        self.recent: dict[Hashable, T] = {}
        self._older: dict[Hashable, T] = {}

    def get(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        value = self.recent.get(key)
        if value is None:
            if len(self.recent) >= _REMEMBERED:
                self._older, self.recent = self.recent, {}
            value = self.recent[key] = self._older.get(key) or compute(*arguments)
        return value


class ContentReader:
    """Every call repeats the conversation so far, so a message is parsed and digested only once."""

    def __init__(self, settings: Settings) -> None:
        self._digester = Digester(settings)
        self._outlines: _Memo[_Outline] = _Memo()
        self._digests: _Memo[Digest | None] = _Memo()

    def read(self, texts: Texts) -> Reading:
        if texts.kind == StepKind.TOOL:
            return Reading(self._tool(texts))
        content = Content()
        items = _input(texts)
        output = parsed(texts.output) if _shown(texts.output) else None
        if texts.kind == StepKind.AGENT:
            asked = (item for item in items if self._outline(item).role == "user")
            content.task = self._text_of(next(asked, None))
            content.output = self._text(_reply(texts, envelopes.final_reply(output)).text)
            return Reading(content)
        reply = _reply(texts, output)
        if items:
            self._add_input(content, items, texts, has_reply=bool(reply.text or reply.requests))
        answers = [as_text(each.arguments) for each in reply.requests if each.tool in ANSWER_TOOLS]
        content.output = self._text(answers[0] if answers else reply.text)
        content.requests = tuple(self._request(r) for r in reply.requests if r.tool not in ANSWER_TOOLS)
        return Reading(content, envelopes.response_id(output), _malformed(reply, texts.output_type))

    def _tool(self, texts: Texts) -> Content:
        arguments = texts.arguments or _body(texts.sent) or texts.input
        result = texts.result or _body(texts.received) or texts.output
        if arguments == result == "{}":  # Google's ADK, with content switched off
            return Content()
        return Content(arguments=self._arguments(arguments, texts.tool or ""), result=self._result(result))

    def _add_input(self, content: Content, items: Sequence[Any], texts: Texts, *, has_reply: bool) -> None:
        known = self._outlines.recent.get
        outlines = [known(_key(item)) or self._outline(item) for item in items]
        if _shown(texts.system) and outlines[0].role != "system":
            items = [("role", "system", "content", texts.system), *items]
            outlines.insert(0, self._outline(items[0]))
        roles = [outline.role for outline in outlines]
        content.filled = _filled(outlines, texts)
        # An attribute limit drops messages from one end or the other, which would look like an edit.
        if not (texts.dropped_attributes and texts.sent):
            content.messages = tuple(each.hash for each in outlines if each.role != "tool_definitions")
        if roles[0] == "system" and (system := self._text_of(items[0])):
            content.system = system.fingerprint
        if "user" in roles and (content.messages or roles[0] == "system"):
            content.task = self._text_of(items[roles.index("user")])
        new = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        latest = [at for at in range(new, len(roles)) if roles[at] != "tool_definitions"]
        if latest and roles[latest[-1]] == "user":
            content.prompt = self._text_of(items[latest[-1]])
        returns = [each for at in latest if outlines[at].results for each in _message(items[at]).returns]
        # If this span lost its reply, the one before may have too, and only the history shows its requests.
        asked = _message(items[new - 1]).requests if returns and new and not has_reply else []
        requests = {request.call_id: request for request in asked}
        content.returns = tuple(self._return(each, requests.get(each.call_id)) for each in returns)

    def _return(self, returned: Return, request: Request | None) -> ToolReturn:
        digested = ToolReturn(call_id=returned.call_id[:LONGEST_NAME], result=self._result(returned.result))
        if request is not None:
            asked = self._request(request)
            digested.tool, digested.arguments = asked.tool, asked.arguments
        return digested

    def _outline(self, item: Any) -> _Outline:
        return self._outlines.get(_key(item), _outline, item)

    def _request(self, request: Request) -> ToolRequest:
        call_id, tool = request.call_id[:LONGEST_NAME], request.tool[:LONGEST_NAME]
        return ToolRequest(call_id=call_id, tool=tool, arguments=self._arguments(request.arguments, tool))

    def _text_of(self, item: Any) -> Digest | None:
        return self._digests.get(_key(item), lambda: self._text(_message(item).text)) if item else None

    def _text(self, text: str) -> Digest | None:
        return self._digester.text(text) if _shown(text) else None

    def _arguments(self, value: Any, tool: str) -> Digest | None:
        value = envelopes.bare_arguments(value)
        if envelopes.is_withheld(value):
            return None
        return self._digests.get(("arguments", tool, _key(value)), self._digester.arguments, value, tool)

    def _result(self, value: Any) -> Digest | None:
        value = envelopes.bare_result(value)
        if envelopes.is_withheld(value):
            return None
        return self._digests.get(("result", _key(value)), self._digester.result, value)


def _shown(text: str | None) -> TypeGuard[str]:
    return bool(text) and not envelopes.is_withheld(text)


def _input(texts: Texts) -> list[Any]:
    """Flattened messages are the plainer form, but only the whole request survives an attribute limit."""
    if texts.sent and not texts.dropped_attributes:
        return texts.sent
    whole = envelopes.input_items(texts.input) if _shown(texts.input) else []
    return whole if not texts.sent or (whole and not isinstance(whole[0], str)) else texts.sent


def _key(item: Any) -> int:
    if isinstance(item, msgspec.Raw):
        return xxh3_64_intdigest(item)
    return hash(item) if isinstance(item, tuple | str) else xxh3_64_intdigest(msgspec.json.encode(item))


def _message(item: Any, usual_role: str = "user") -> Message:
    if isinstance(item, msgspec.Raw):
        item = msgspec.json.decode(item)
    return read_message(unflatten(item) if isinstance(item, tuple) else item, usual_role)


def _body(events: Sequence[Any]) -> Any:
    """On a tool's span, message events carry its arguments and its result."""
    fields = unflatten(events[0]) if events else None
    return fields.get("content") if isinstance(fields, dict) else None


def _outline(item: Any) -> _Outline:
    message = _message(item)
    arguments = [as_text(request.arguments) for request in message.requests]
    results = [as_text(each.result) for each in message.returns]
    tools = tuple((each.call_id[:LONGEST_NAME], each.tool[:LONGEST_NAME]) for each in message.requests)
    return _Outline(
        message.role,
        exact_hash(
            "\0".join([message.role, message.text, *(tool for _, tool in tools), *arguments, *results])
        ),
        len(message.text) + sum(map(len, arguments)),
        tools,
        tuple(
            (each.call_id[:LONGEST_NAME], each.tool[:LONGEST_NAME], len(result))
            for each, result in zip(message.returns, results, strict=True)
        ),
    )


def _filled(outlines: Sequence[_Outline], texts: Texts) -> dict[str, int]:
    filled = {"tool_definitions": len(texts.tool_definitions)} if texts.tool_definitions else {}
    tools: dict[str, str] = {}
    for role, _, chars, requests, results in outlines:
        if chars:
            filled[role] = filled.get(role, 0) + chars
        if requests:
            tools.update(requests)
        for call_id, tool, size in results:
            source = f"tool:{tool or tools.get(call_id) or 'unknown'}"
            filled[source] = filled.get(source, 0) + size
    return filled


def _reply(texts: Texts, output: Any) -> Message:
    items = texts.received or envelopes.output_items(output)
    if items is None:
        # JSON in no known shape is structured output, unless it echoes the request, as preparation does.
        echoes = isinstance(output, dict) and ("messages" in output or "tools" in output)
        foreign = isinstance(output, list) and any(map(role_of, output))
        items = [] if not output or echoes or foreign else [as_text(output)]
    messages = [_message(item, "assistant") for item in items]
    reply = Message("assistant", next((each.text for each in reversed(messages) if each.text), ""))
    reply.requests = [request for each in messages for request in each.requests]
    if texts.tool_requests and isinstance(calls := parsed(texts.tool_requests), list):
        reply.requests = [read_request(call) for call in calls if isinstance(call, dict)]
    return reply


def _malformed(reply: Message, output_type: str | None) -> bool | None:
    structured = [each.arguments for each in reply.requests if each.arguments]
    if output_type and output_type.startswith("json") and reply.text and not reply.requests:
        structured.append(reply.text)
    if not structured:
        return None
    return any(isinstance(each, str) and _shown(each) and not _is_json(each) for each in structured)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
