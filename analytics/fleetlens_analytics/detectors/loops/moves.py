"""Reads a lane as *moves*. A move is one thing that the agent did, with its result.

It is a tool call, a reply that requests no tool, or a model call that failed. Each move also says what
happened just before it: whether the model was shown something new, and how long the run paused.
"""

import re
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

from fleetlens_analytics.detectors.loops.lanes import content
from fleetlens_analytics.runs.merging import NO_FAULT
from fleetlens_core.conventions.registry import CODING_AGENTS
from fleetlens_core.model.digest import Digest, Mark, new_words, quotes, words
from fleetlens_core.model.step import Content, ErrorClass, Step, StepKind

REPLY, MODEL_CALL = "reply", "model call"
"""The names of the moves that are not tool calls."""

_OUTAGES = (ErrorClass.RATE_LIMIT, ErrorClass.SERVER, ErrorClass.TIMEOUT)
FAILURES = frozenset((Mark.ERROR, Mark.FAILED, Mark.REJECTED))
_IDS_AND_TIMES = re.compile(r"\b(?=[a-z_-]{0,40}\d)[\w:.+-]{8,}", re.IGNORECASE)
# The arguments of these tools differ every time, and they change nothing.
_THINKING_TOOL = re.compile(
    r"(?:sequential_?)?think(?:ing|_tool)?|reflect|scratchpad|todo_?write|(?:write|update)_(?:todos|plan)",
    re.IGNORECASE,
)
_MIN_WRITTEN_WORDS = 4  # shorter arguments may only say "the next one"
_LIST_ITEMS = 4  # after this many, the tool is working through a list, whose items may share their words
_QUOTABLE_TEXTS = 6  # a prompt may quote the last few replies and results


class Shown(IntEnum):
    """What the model's prompts held that the run had not seen or written itself."""

    NOTHING_NEW = 0
    NEW_NUMBERS = 1
    """Or a new image. This may be a page that moves on, or only a step counter or a clock."""
    SOMETHING_NEW = 2


@dataclass(slots=True, kw_only=True)
class Move:
    step: Step
    name: str
    """The tool's name, `REPLY` or `MODEL_CALL`."""
    action: Hashable | None
    """A fingerprint of the arguments, or None if they were not recorded. For a reply, who gave it."""
    outcome: Hashable | None
    """A fingerprint of the result, the reply or the error, or None if it was not recorded."""
    arguments: Digest | None = None
    result: Digest | None = None
    marks: frozenset[str] = frozenset()
    turn: int = 0
    """Moves with the same turn were chosen together, before the model saw any of their results."""
    shown: Shown = Shown.NOTHING_NEW
    pause: int = 0
    """The longest time since the previous move in which no step was running, in nanoseconds."""
    next_item: bool = False
    """True if the arguments came from the model's input, and are not a mix of earlier calls' words."""
    thinks: bool = False
    """True for a tool that only records the model's thoughts or plan."""
    summarises: bool = False
    """True for a reply after which the conversation starts again with a shorter history."""

    @property
    def is_reply(self) -> bool:
        return self.step.kind is StepKind.LLM and self.name == REPLY

    @property
    def failed(self) -> bool:
        return not FAILURES.isdisjoint(self.marks)


def moves_in(lane: list[Step]) -> Iterator[Move]:
    prompts = _Prompts()
    shown, pause, turn = Shown.NOTHING_NEW, 0, 0
    busy_until = lane[0].started_at
    call: Step | None = None
    argued: set[int] = set()
    items: Counter[str] = Counter()
    for step, following in zip(lane, [*lane[1:], None], strict=True):
        pause = max(pause, step.started_at - busy_until)
        if step.kind is StepKind.TOOL:
            turn += call is None and step.started_at >= busy_until
            move = _tool_move(step, call, is_last=following is None)
        else:
            call, turn = step, turn + (step.started_at >= busy_until)
            shown = max(shown, prompts.read(step))
            move = _model_move(step, following)
        prompts.may_quote(step)
        if move and move.arguments:
            move.next_item &= items[move.name] >= _LIST_ITEMS or not words(move.arguments) <= argued
            items[move.name] += move.next_item
            argued |= words(move.arguments)
        busy_until = max(busy_until, step.ended_at)
        if move:
            move.turn, move.shown, move.pause = turn, shown, pause
            shown, pause = Shown.NOTHING_NEW, 0
            yield move


class _Prompts:
    """Decides whether each prompt is new. A user's message, a page or an item of a batch is.

    A prompt that only hands the model the run's own words is not: a tool's result, a review or a summary.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._latest: dict[Hashable, Digest] = {}
        self._quotable: deque[Digest] = deque(maxlen=_QUOTABLE_TEXTS)

    def read(self, call: Step) -> Shown:
        prompt = content(call).prompt or content(call).task
        if prompt is None or prompt.fingerprint in self._seen:
            return Shown.NOTHING_NEW
        role = call.agent, content(call).system
        earlier, self._latest[role] = self._latest.get(role), prompt
        only_numbers = prompt.loose in self._seen
        self._seen |= {prompt.fingerprint, prompt.loose or prompt.fingerprint}
        quoted = [text for text in self._quotable if quotes(prompt, text)]
        unexplained = (new_words(prompt, earlier) if earlier else words(prompt)).difference(
            *map(words, quoted)
        )
        if quoted and not unexplained:
            return Shown.NOTHING_NEW
        return Shown.NEW_NUMBERS if only_numbers else Shown.SOMETHING_NEW

    def may_quote(self, step: Step) -> None:
        if text := content(step).result or content(step).output:
            self._quotable.append(text)


def _model_move(call: Step, following: Step | None) -> Move | None:
    own = content(call)
    if call.error not in NO_FAULT:
        marks = frozenset(_error_marks(call))
        return Move(
            step=call, name=MODEL_CALL, action=own.messages[-1:] or None, outcome=_error(call), marks=marks
        )
    before_tool = following is not None and following.kind is StepKind.TOOL
    if own.requests or before_tool or not (own.output or own.blank):
        return None  # the text beside a tool call is the model's thinking
    return Move(
        step=call,
        name=REPLY,
        action=call.agent,
        outcome=own.output.fingerprint if own.output else "",
        result=own.output,
        summarises=following is not None and _starts_again(own, content(following)),
    )


def _starts_again(summary: Content, after: Content) -> bool:
    """Return True if the next call has a shorter history, or a new first message that quotes the reply."""
    if len(after.messages) < len(summary.messages):
        return True
    return bool(
        summary.output and after.task and after.task != summary.task and quotes(after.task, summary.output)
    )


@lru_cache(maxsize=4096)
def is_thinking_tool(name: str) -> bool:
    return bool(_THINKING_TOOL.fullmatch(name))


def _tool_move(step: Step, call: Step | None, *, is_last: bool) -> Move | None:
    name, arguments, result = step.tool or step.name, content(step).arguments, content(step).result
    awaits_result = is_last and result is None and call is not None and call.span_id == step.span_id
    if awaits_result:
        return None
    if is_thinking_tool(name):
        return Move(step=step, name=name, action="", outcome=None, thinks=True)
    marks = {*(arguments.marks if arguments else ()), *(result.marks if result else ()), *_error_marks(step)}
    outcome: Hashable | None = None
    if result:
        outcome = result.loose or result.fingerprint
    elif step.error not in NO_FAULT and not _is_vague(step):
        outcome = _error(step)
    if Mark.EDITS in marks and Mark.OK in marks and arguments and len(words(arguments)) >= _MIN_WRITTEN_WORDS:
        outcome = Mark.OK  # writing the same thing again is a repeat, even if each copy gets its own number
    requests = content(call).requests if call else ()
    given = any(each.given and each.tool == step.tool for each in requests)
    return Move(
        step=step,
        name=name,
        action=action_of(arguments, marks) if arguments else None,
        outcome=outcome,
        arguments=arguments,
        result=result,
        marks=frozenset(marks),
        next_item=given,
    )


def action_of(arguments: Digest, marks: Set[str]) -> int:
    """Ignore arguments such as `request_id` or `timestamp`, so that a retry equals the first try.

    But keep them if the call was acknowledged or approved, because only they may tell separate items apart.
    """
    if arguments.loose is None or Mark.OK in marks or Mark.APPROVED in marks:
        return arguments.fingerprint
    return arguments.loose


def _error_marks(step: Step) -> tuple[Mark, ...]:
    if step.error in NO_FAULT:
        return ()
    return (Mark.OUTAGE,) if step.error in _OUTAGES else (Mark.ERROR,)


def _is_vague(step: Step) -> bool:
    """Return True if a coding agent's error would be the same whatever went wrong."""
    agent = CODING_AGENTS.get(step.dialect)
    if agent is None:
        return False
    return not step.error_message or not {step.error_type, step.error_message}.isdisjoint(agent.vague_errors)


def _error(step: Step) -> Hashable:
    return step.error_type, _IDS_AND_TIMES.sub("", step.error_message[:500])
