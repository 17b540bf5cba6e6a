"""Reads a lane as a series of moves: what the agent chose to do, and what came of it."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from fleetlens_analytics.runs.merging import NO_FAULT
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.step import Content, ErrorClass, Step, StepKind

_NO_CONTENT = Content()
_OUTAGES = (ErrorClass.RATE_LIMIT, ErrorClass.SERVER, ErrorClass.TIMEOUT)
_VOLATILE = re.compile(r"\b(?=[a-z_-]{0,40}\d)[\w:.+-]{8,}", re.IGNORECASE)
_SENTENCE = 40  # characters; a shorter reply may be a label, which a batch of items can rightly share


@dataclass(slots=True, kw_only=True)
class Move:
    step: Step
    name: str
    """The tool, or "" for a reply."""
    action: Hashable | None
    outcome: Hashable | None
    """Both are None where the content is absent."""
    marks: tuple[str, ...] = ()
    turn: int
    """Moves with the same turn were chosen together, before the model saw any of their results."""
    task: int
    """Grows whenever the agent is given something new to do."""
    key: Hashable = field(init=False)
    """Equal for moves that repeat each other."""

    def __post_init__(self) -> None:
        if Mark.WAITS in self.marks and Mark.OK in self.marks:  # for however long
            self.key = (self.task, self.name)
        elif self.action is None or self.outcome is None:
            self.key = object()
        else:
            self.key = (self.task, self.name, self.action, self.outcome)


def content(step: Step) -> Content:
    return step.content or _NO_CONTENT


def moves(view: RunView, lane: list[Step]) -> Iterator[Move]:
    asked: set[int] = set()
    task = turn = busy_until = 0
    call: Step | None = None
    for at, step in enumerate(lane):
        if step.kind is StepKind.TOOL:
            turn += call is None and step.started_at >= busy_until
            busy_until = max(busy_until, step.ended_at)
            yield _tool_move(step, turn, task)
            continue
        before = lane[at - 1]
        # Some agents relay a tool's result as the user's message: that is no new task.
        relayed = before.kind is StepKind.TOOL and (
            call is None or view.scopes.get(call.span_id) == view.scopes.get(step.span_id)
        )
        if (given := content(step).prompt or content(step).task) and given.fingerprint not in asked:
            asked.add(given.fingerprint)
            task += not relayed
        turn += step.started_at >= busy_until
        if call is before and (reply := _continued_reply(step, before)):
            yield Move(step=step, name="", action="", outcome=reply.fingerprint, turn=turn, task=task)
        call = step


def _continued_reply(call: Step, previous: Step) -> Digest | None:
    """A reply that carries a conversation on, unlike another sample from one prompt."""
    reply = content(call).output
    if (
        reply is None
        or reply.chars < _SENTENCE
        or content(call).requests
        or call.started_at < previous.ended_at
    ):
        return None
    if not content(call).prompt:  # it may be answering something new each time
        return reply if call.agent != previous.agent else None
    grew = len(content(call).messages) > len(content(previous).messages)
    return reply if grew or call.agent != previous.agent else None


def _tool_move(step: Step, turn: int, task: int) -> Move:
    arguments, result = content(step).arguments, content(step).result
    marks = (arguments.marks if arguments else ()) + (result.marks if result else ())
    outcome: Hashable | None = result.fingerprint if result else None
    if step.error in _OUTAGES:
        marks += (Mark.OUTAGE,)
    elif step.error not in NO_FAULT:
        marks += (Mark.ERROR,)
    if result is None and step.error not in NO_FAULT:
        outcome = (step.error_type, _VOLATILE.sub("", step.error_message[:500]))
    action = arguments.fingerprint if arguments else None
    # Where each call is acknowledged, its `request_id` or `timestamp` may be the item of a batch.
    if arguments and arguments.loose is not None and Mark.OK not in marks and Mark.APPROVED not in marks:
        action = arguments.loose
    return Move(
        step=step,
        name=step.tool or step.name,
        action=action,
        outcome=outcome,
        marks=marks,
        turn=turn,
        task=task,
    )
