"""Turns a run's steps into what the loop rules read: lanes and moves.

A *lane* is a sequence of steps that happened one after another. Agents that work in parallel are in separate
lanes, and agents that take turns share a lane. A *move* is one thing that the agent chose to do (a tool call
or a reply), with its result.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from fleetlens_analytics.runs.merging import NO_FAULT
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.run import State
from fleetlens_core.model.step import NO_CONTENT, Content, ErrorClass, Step, StepKind

_OUTAGES = (ErrorClass.RATE_LIMIT, ErrorClass.SERVER, ErrorClass.TIMEOUT)
_IDS_AND_TIMES = re.compile(r"\b(?=[a-z_-]{0,40}\d)[\w:.+-]{8,}", re.IGNORECASE)
_MIN_REPLY_CHARS = 40  # a shorter reply may be a label, which many separate items can share


def split_into_lanes(view: RunView, steps: list[Step]) -> list[list[Step]]:
    """Each lane keeps the order of `steps`. The agent spans in one lane do not overlap in time."""
    with_model_calls = {view.scopes.get(call.span_id, "") for call in view.calls}
    scopes: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        scope = view.scopes.get(step.span_id, "")
        # A scope without a model call is not an agent. It is a graph node whose span has not arrived.
        scopes[scope if scope in with_model_calls else ""].append(step)
    found: list[list[Step]] = []
    busy: list[tuple[int, int]] = []  # a heap of (the time until which the lane is in use, its index)
    free: list[int] = []
    for scope, members in scopes.items():
        while busy and busy[0][0] <= members[0].started_at:
            free.append(heapq.heappop(busy)[1])
        if not free:
            free.append(len(found))
            found.append([])
        lane = free.pop()
        found[lane] += members
        # An agent whose span has not arrived may still be working, so its lane is not reused.
        if not scope or scope in view.steps or view.run.state is not State.OPEN:
            heapq.heappush(busy, (max(step.ended_at for step in members), lane))
    return found


def in_order(calls: list[Step], tools: list[Step]) -> list[Step]:
    """Sort by start time. A tool call recovered from messages comes after the call that requested it."""
    return sorted(
        calls + tools, key=lambda step: (step.started_at, step.ended_at, step.kind is StepKind.TOOL)
    )


@dataclass(slots=True, kw_only=True)
class Move:
    step: Step
    name: str
    """The tool's name, or "" for a reply."""
    action: Hashable | None
    """A fingerprint of the arguments, or None if they were not recorded."""
    outcome: Hashable | None
    """A fingerprint of the result or the error, or None if it was not recorded."""
    marks: tuple[str, ...] = ()
    turn: int
    """Moves with the same turn were chosen together, before the model saw any of their results."""
    task: int
    """A counter that increases whenever the agent is given a new task."""
    key: Hashable = field(init=False)
    """Two moves have equal keys if one repeats the other."""

    def __post_init__(self) -> None:
        if Mark.WAITS in self.marks and Mark.OK in self.marks:  # waits of any length are the same move
            self.key = (self.task, self.name)
        elif self.action is None or self.outcome is None:
            self.key = object()
        else:
            self.key = (self.task, self.name, self.action, self.outcome)


def content(step: Step) -> Content:
    return step.content or NO_CONTENT


def moves_in(view: RunView, lane: list[Step]) -> Iterator[Move]:
    """Yield a move for each tool call in the lane, and for each reply that continues a conversation."""
    seen_prompts: set[int] = set()
    task = turn = busy_until = 0
    call: Step | None = None
    for at, step in enumerate(lane):
        if step.kind is StepKind.TOOL:
            turn += call is None and step.started_at >= busy_until
            busy_until = max(busy_until, step.ended_at)
            yield _tool_move(step, turn, task)
            continue
        before = lane[at - 1]
        # Some agents pass a tool's result to the model as a user message. That is not a new task.
        relayed = before.kind is StepKind.TOOL and (
            call is None or view.scopes.get(call.span_id) == view.scopes.get(step.span_id)
        )
        if (given := content(step).prompt or content(step).task) and given.fingerprint not in seen_prompts:
            seen_prompts.add(given.fingerprint)
            task += not relayed
        turn += step.started_at >= busy_until
        if call is before and (reply := _continued_reply(step, before)):
            yield Move(step=step, name="", action="", outcome=reply.fingerprint, turn=turn, task=task)
        call = step


def _continued_reply(call: Step, previous: Step) -> Digest | None:
    """Return the call's reply if it continues a conversation, and is not another sample of one prompt."""
    reply = content(call).output
    if (
        reply is None
        or reply.chars < _MIN_REPLY_CHARS
        or content(call).requests
        or call.started_at < previous.ended_at
    ):
        return None
    if not content(call).prompt:  # the model may be answering something new each time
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
        outcome = (step.error_type, _IDS_AND_TIMES.sub("", step.error_message[:500]))
    action = arguments.fingerprint if arguments else None
    # Ignore arguments such as `request_id` or `timestamp`, so that a retry equals the first try. But keep
    # them if the call was acknowledged or approved, because only they may tell separate items apart.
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


def tokens_of(call: Step) -> int:
    return (call.input_tokens or 0) + (call.output_tokens or 0)
