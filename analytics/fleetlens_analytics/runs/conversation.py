"""Rebuilds a run's whole conversation from its stored spans: each turn once, in order.

Spans repeat each other. Every model call has the history so far, a tool call is both in a message and in a
span, and two instrumentations may record the same call. `conventions/transcript.py` reads each span, and this
module joins them. The spans were redacted before they were stored.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from fleetlens_analytics.runs.agent_events import merges_into
from fleetlens_core.conventions import envelopes
from fleetlens_core.conventions.logged import with_logged_content
from fleetlens_core.conventions.messages import Message, as_text, parse_json, read_message
from fleetlens_core.conventions.transcript import Transcript, transcript
from fleetlens_core.model.run import Run
from fleetlens_core.model.span import STATUS_ERROR, StoredSpan
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.queries.spans import ListedSpan, list_spans, read_listed_spans
from fleetlens_core.queries.steps import steps_of_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

# Of a larger run, only the first and the last spans are read. The start gets a quarter of each limit.
_MAX_SPANS = 2_000
_MAX_BYTES = 16 * 2**20


class Role(StrEnum):
    SYSTEM = auto()
    USER = auto()
    ASSISTANT = auto()
    TOOL_CALL = auto()
    TOOL_RESULT = auto()
    ERROR = auto()


class Turn(NamedTuple):
    role: Role
    text: str
    """For a tool call, its arguments."""
    tool: str = ""
    span_id: str = ""
    """The first span that shows the turn."""
    is_history: bool = False
    """True if a model was given the turn as part of the past, so an earlier run may have shown it."""


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    spans_left_out: int = 0
    """How many spans in the middle of a very large run were not read."""

    @property
    def has_content(self) -> bool:
        """False if the spans show at most the system prompt, the names of tools, and errors."""
        return any(turn.text and turn.role not in (Role.SYSTEM, Role.ERROR) for turn in self.turns)


def read_conversation(store: Store, run: Run, settings: Settings) -> Conversation:
    """Return the run's conversation. It has no turns if the spans are no longer stored."""
    steps = {step.span_id: step for step in steps_of_runs(store, [run]) if step.kind is not StepKind.LOG}
    listed = [
        span
        for span in sorted(list_spans(store, [run]), key=lambda span: span.end_time)
        if span.span_id not in steps
        or steps[span.span_id].kind is not StepKind.OTHER
        or not span.parent_span_id
    ]
    first = _that_fit(listed, _MAX_SPANS // 4, _MAX_BYTES // 4)
    last = _that_fit(listed[len(first) :][::-1], _MAX_SPANS * 3 // 4, _MAX_BYTES * 3 // 4)
    spans = read_listed_spans(store, [run], first + last) if listed else []
    return Conversation(turns_of(spans, steps, settings), len(listed) - len(first) - len(last))


def _that_fit(spans: Sequence[ListedSpan], max_spans: int, max_bytes: int) -> list[ListedSpan]:
    """Return the first spans that are within the limits. The first one always is."""
    for count, span in enumerate(spans[:max_spans]):
        max_bytes -= span.content_bytes
        if count and max_bytes < 0:
            return list(spans[:count])
    return list(spans[:max_spans])


def turns_of(spans: Sequence[StoredSpan], steps: Mapping[str, Step], settings: Settings) -> list[Turn]:
    """Join the spans of one run. `steps` is by span id. The kind of a span that has no step is inferred."""
    calls: dict[str, _Span] = {}
    wrappers: list[_Span] = []
    for span in sorted(
        with_logged_content(spans, merges_into(steps)), key=lambda span: (span.start_time, -span.end_time)
    ):
        step = steps.get(span.span_id)
        content = transcript(span, step.kind if step else None, settings)
        has_messages = bool(content.new or content.reply)
        inferred = StepKind.LLM if has_messages else StepKind.TOOL if span.parent_span_id else StepKind.AGENT
        each = _Span(span, step.kind if step else inferred, (step and step.tool) or span.name, content)
        if each.kind in (StepKind.LLM, StepKind.TOOL) and (step or content):
            calls[span.span_id] = each
        else:
            wrappers.append(each)
    # A span's input belongs at its start, and its output at its end. A tool may run a whole agent in between.
    events = [
        (max(each.span.end_time, each.span.start_time) if is_end else each.span.start_time, number, is_end)
        for number, each in enumerate(calls.values())
        for is_end in (False, True)
    ]
    joiner, in_order = _Joiner(), list(calls.values())
    for _, number, is_end in sorted(events):
        (joiner.end if is_end else joiner.start)(in_order[number])
    return _with_request_and_answer(joiner.turns, wrappers)


class _Span(NamedTuple):
    span: StoredSpan
    kind: StepKind
    tool: str
    content: Transcript


class _Joiner:
    """Collects the turns of model calls and tool calls, and skips those that it already has."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._said: Counter[Turn] = Counter()
        """How often each turn of a message has been seen in one conversation."""
        self._last_output: dict[Turn, StoredSpan] = {}
        # Tool spans and messages often write the same value differently, so they are paired by tool name.
        self._requested: Counter[str] = Counter()  # asked for in a message, and not yet run
        self._unrequested: Counter[str] = Counter()  # run, and not yet asked for in a message
        self._unreturned: Counter[str] = Counter()  # run, and the result not yet seen in a message

    def start(self, each: _Span) -> None:
        content = each.content
        if each.kind is StepKind.TOOL:
            call = Turn(Role.TOOL_CALL, _text(content.arguments), each.tool)
            if not self._is_copy(call, each.span) and not _use_one(self._requested, each.tool):
                self._unrequested[each.tool] += 1
                self._add(call, each.span)
            return
        # A turn is new if this history has it more often than it was seen before. So a real repeat is kept.
        in_history: Counter[Turn] = Counter()
        messages = [*content.earlier, *content.new] or _as_messages(content.arguments, "user")
        for turn, is_history in _input_turns(messages):
            in_history[turn] += 1
            if in_history[turn] > self._said[turn]:
                self._said[turn] += 1
                self._add_from_history(turn._replace(is_history=is_history), each.span)

    def end(self, each: _Span) -> None:
        span, result = each.span, each.content.result
        if each.kind is StepKind.TOOL:
            turn = Turn(Role.TOOL_RESULT, _text(result), each.tool)
            if result is not None and not self._is_copy(turn, span):
                self._unreturned[each.tool] += 1
                self._add(turn, span)
        else:
            for turn in [turn for turn in _turns(each.content.reply) if not self._is_copy(turn, span)]:
                self._said[turn] += 1
                if turn.role is Role.TOOL_CALL:
                    if _use_one(self._unrequested, turn.tool):
                        continue  # the tool began while the reply was still streaming
                    self._requested[turn.tool] += 1
                self._add(turn, span)
        if span.status_code == STATUS_ERROR:
            error = Turn(Role.ERROR, span.status_message, each.tool if each.kind is StepKind.TOOL else "")
            if not self._is_copy(error, span):
                self._add(error, span)

    def _add_from_history(self, turn: Turn, span: StoredSpan) -> None:
        if turn.role is Role.TOOL_CALL and _use_one(self._unrequested, turn.tool):
            return
        if turn.role is Role.TOOL_RESULT:
            tool = turn.tool or next(iter(+self._unreturned), "")
            if _use_one(self._unreturned, tool):
                return
            _use_one(self._requested, turn.tool)  # the call was made, though no span shows it
        self._add(turn, span)

    def _is_copy(self, turn: Turn, span: StoredSpan) -> bool:
        """Return True if a span around or inside this one gave the same turn. They record the same call."""
        other = self._last_output.get(turn)
        self._last_output[turn] = span
        if other is None or other is span:
            return False
        if span.parent_span_id == other.span_id or other.parent_span_id == span.span_id:
            return True
        overlap = min(span.end_time, other.end_time) - max(span.start_time, other.start_time)
        return overlap > 0 and overlap == min(span.duration, other.duration) and not _are_twins(span, other)

    def _add(self, turn: Turn, span: StoredSpan) -> None:
        self.turns.append(turn._replace(span_id=span.span_id))


def _are_twins(span: StoredSpan, other: StoredSpan) -> bool:
    """Return True if one instrumentation made both spans side by side. They are then parallel calls."""
    return span.parent_span_id == other.parent_span_id and span.scope == other.scope


def _use_one(counts: Counter[str], tool: str) -> bool:
    if counts[tool] <= 0:
        return False
    counts[tool] -= 1
    return True


def _with_request_and_answer(turns: list[Turn], wrappers: Sequence[_Span]) -> list[Turn]:
    """Add what only the outermost span with content shows: the user's request, the answer and an error."""
    if outer := next((each for each in wrappers if each.content), None):
        content, span_id = outer.content, outer.span.span_id
        roles = {turn.role for turn in turns}
        if Role.USER not in roles:
            sent = [*content.earlier, *content.new] or _as_messages(content.arguments, "user")
            request = [
                turn._replace(span_id=span_id, is_history=is_history)
                for turn, is_history in _input_turns(sent)
                if turn.role not in roles
            ]
            at = next((at for at, turn in enumerate(turns) if turn.role is not Role.SYSTEM), len(turns))
            turns = [*turns[:at], *request, *turns[at:]]
        output = envelopes.final_reply(parse_json(_text(content.result)))
        said = {turn.text for turn in turns}
        answers = [turn for turn in _turns(content.reply or _as_messages(output, "assistant")) if turn.text]
        for turn in answers[-1:]:
            # A workflow's output is often its whole state, which only repeats the conversation.
            is_state = Role.ASSISTANT in roles and not isinstance(parse_json(turn.text), str)
            if turn.role is Role.ASSISTANT and turn.text not in said and not is_state:
                turns.append(turn._replace(span_id=span_id))
    for span, *_ in wrappers[:1]:
        if span.status_code == STATUS_ERROR and not (turns and turns[-1].role is Role.ERROR):
            turns.append(Turn(Role.ERROR, span.status_message, span_id=span.span_id))
    return turns


def _as_messages(value: Any, role: str) -> list[Message]:
    """Read an input or output that is not known to be messages."""
    parsed = parse_json(value) if isinstance(value, str) else value
    if not parsed:
        return []
    messages = [read_message(item, role) for item in envelopes.output_items(parsed) or ()]
    return messages if any(each.text for each in messages) else [Message(role, _text(parsed))]


def _input_turns(messages: Sequence[Message]) -> list[tuple[Turn, bool]]:
    """Return a model's input. All is history but the user's last message or the results after a reply."""
    turns = list(_turns(messages))
    starts = (
        at if turn.role is Role.USER else at + 1
        for at, turn in enumerate(turns)
        if turn.role in (Role.USER, Role.ASSISTANT, Role.TOOL_CALL)
    )
    first_new = max(starts, default=0)
    return [(turn, at < first_new or turn.role is Role.SYSTEM) for at, turn in enumerate(turns)]


def _turns(messages: Sequence[Message]) -> Iterator[Turn]:
    for message in messages:
        for returned in message.returns:
            yield Turn(Role.TOOL_RESULT, _text(returned.result), returned.tool)
        if text := message.text.strip():
            known = message.role in (Role.SYSTEM, Role.USER, Role.ASSISTANT)
            yield Turn(Role(message.role) if known else Role.TOOL_RESULT, text)
        for request in message.requests:
            yield Turn(Role.TOOL_CALL, canonical_arguments(request.arguments), request.tool)


def _text(value: Any) -> str:
    return "" if value is None else as_text(value).strip()


def canonical_arguments(arguments: Any) -> str:
    """Return the same text for the same arguments, whether they were sent as JSON text or as an object."""
    parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    is_object = isinstance(parsed, dict)
    return json.dumps(parsed, sort_keys=True, ensure_ascii=False) if is_object else _text(parsed)
