"""Parses a span's texts into messages, tool calls and results, and reduces them to digests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from fleetlens_collector.digests import Digester
from fleetlens_collector.normalising.given_arguments import are_given
from fleetlens_collector.normalising.inputs import (
    Cache,
    Input,
    InputReader,
    Tally,
    cache_key,
    is_recorded,
    parse_message,
)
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
    read_requests,
    unflatten,
)
from fleetlens_core.conventions.vocabulary import ANSWER_TOOLS
from fleetlens_core.model.digest import Digest, Mark, repeats
from fleetlens_core.model.step import Content, StepKind, ToolRequest, ToolReturn
from fleetlens_core.settings import Settings


class DigestedContent(NamedTuple):
    content: Content
    response_id: str = ""
    """The provider's id, if the output was a whole response that has one."""
    malformed: bool | None = None
    """Whether structured output failed to parse. None if the reply had no structured output."""
    system_message: Any = None
    """A model call's system message, not yet parsed. `parse_message` reads it."""


class ContentReader:
    """Builds the `Content` of a step from its span's texts.

    Every model call repeats the conversation so far. Caches ensure that each text is digested only once.
    """

    def __init__(self, settings: Settings) -> None:
        self._digester = Digester(settings)
        self._patterns_id = settings.symptoms.patterns_id
        self._schemas = ToolSchemas()
        self._inputs = InputReader()
        self._digests: Cache[Digest | None] = Cache()

    def read(self, texts: Texts, trace_id: str) -> DigestedContent:
        if texts.kind == StepKind.TOOL:
            return DigestedContent(self._tool_content(texts))
        output = parse_json(texts.output) if is_recorded(texts.output) else None
        if texts.kind == StepKind.AGENT:
            return DigestedContent(self._agent_content(texts, output))
        content, reply = Content(), _reply(texts, output)
        items: list[Any] = []
        if recorded := self._inputs.of_call(texts, trace_id):
            given, tally = recorded
            self._add_input(content, given, tally, texts)
            self._add_latest(content, given, tally, has_reply=bool(reply.text or reply.requests))
            items = given.items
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

    def _agent_content(self, texts: Texts, output: Any) -> Content:
        content, given = Content(), self._inputs.of_agent(texts)
        asked = (at for at in range(len(given.items)) if given.outline(at).role == "user")
        content.task = next((self._digest_user(given, at) for at in asked), None)
        content.output = self._digest_reply(_reply(texts, envelopes.final_reply(output)).text)
        self._stamp(content)
        return content

    def _tool_content(self, texts: Texts) -> Content:
        arguments = texts.arguments or _event_content(texts.sent) or texts.input
        result = texts.result or _event_content(texts.received) or texts.output
        if arguments == result == envelopes.EMPTY_TOOL_CONTENT:
            return Content()
        return Content(
            arguments=self._digest_arguments(arguments, texts.tool or ""), result=self._digest_result(result)
        )

    def _add_input(self, content: Content, given: Input, tally: Tally, texts: Texts) -> None:
        """Fill in the fields of `content` that describe a model call's whole input."""
        content.filled = _chars_by_source(tally, texts)
        # A limit on the attribute count drops flattened messages, which would look like an edited prompt.
        if not (texts.dropped_attributes and texts.sent):
            content.messages = tuple(tally.hashes)
        if tally.starts_with_system and (system := self._digest_system(given)):
            content.system = system.fingerprint
        if tally.first_user is not None and (content.messages or tally.starts_with_system):
            content.task = self._digest_user(given, tally.first_user)

    def _add_latest(self, content: Content, given: Input, tally: Tally, *, has_reply: bool) -> None:
        """Fill in the fields that describe the messages after the last assistant message."""
        first_new = tally.first_new
        outlines = {at: given.outline(at) for at in range(first_new, tally.count)}
        latest = [at for at, outline in outlines.items() if outline.role != "tool_definitions"]
        if latest and outlines[latest[-1]].role == "user":
            content.prompt = prompt = self._digest_user(given, latest[-1])
            if (
                prompt
                and tally.answered_user is not None
                and not given.outline(first_new - 1).tools
                and all(outline.role != "tool" for outline in outlines.values())
                and (earlier := self._digest_user(given, tally.answered_user))
                and repeats(earlier, prompt)
            ):
                content.prompt = replace(prompt, marks=(*prompt.marks, Mark.REPEATS))
            if attachments := outlines[latest[-1]].attachments:
                content.prompt = _with_attachments(content.prompt, attachments)
        if not (
            returns := [each for at in latest if outlines[at].results for each in given.message(at).returns]
        ):
            return
        # If this span's reply was not recorded, the previous span's may be missing too. Then the history is
        # the only record of the tool calls that the previous reply requested.
        requests = {}
        if first_new and not has_reply:
            requests = {each.call_id: each for each in given.message(first_new - 1).requests}
        content.returns = tuple([self._digest_return(each, requests.get(each.call_id)) for each in returns])

    def _digest_return(self, returned: ReturnedResult, request: RequestedCall | None) -> ToolReturn:
        digested = ToolReturn(
            call_id=returned.call_id[:MAX_NAME_CHARS], result=self._digest_result(returned.result)
        )
        if request is not None:
            asked = self._digest_request(request)
            digested.tool, digested.arguments = asked.tool, asked.arguments
        return digested

    def _digest_request(self, request: RequestedCall) -> ToolRequest:
        call_id, tool = request.call_id[:MAX_NAME_CHARS], request.tool[:MAX_NAME_CHARS]
        return ToolRequest(
            call_id=call_id, tool=tool, arguments=self._digest_arguments(request.arguments, tool)
        )

    def _digest_system(self, given: Input) -> Digest | None:
        return self._digests.get(cache_key(given.items[0]), lambda: self._digest_text(given.message(0).text))

    def _digest_user(self, given: Input, at: int) -> Digest | None:
        def digest() -> Digest | None:
            text = given.message(at).text
            return self._digester.user_message(text) if is_recorded(text) else None

        return self._digests.get(cache_key(given.items[at]), digest) if given.items[at] else None

    def _digest_reply(self, text: str) -> Digest | None:
        return self._digester.reply(text) if is_recorded(text) else None

    def _digest_text(self, text: str) -> Digest | None:
        return self._digester.text(text) if is_recorded(text) else None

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


def _event_content(events: Sequence[Any]) -> Any:
    """Return the content of the first event. On a tool span, events carry the arguments and the result."""
    fields = unflatten(events[0]) if events else None
    return fields.get("content") if isinstance(fields, dict) else None


def _chars_by_source(tally: Tally, texts: Texts) -> dict[str, int]:
    """Return the characters of input from each source, for `Content.filled`."""
    if not texts.tool_definitions:
        return tally.chars_by_source.copy()
    filled = {"tool_definitions": 0, **tally.chars_by_source}
    filled["tool_definitions"] += len(texts.tool_definitions)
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
    return any(isinstance(each, str) and is_recorded(each) and not _is_json(each) for each in structured)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
