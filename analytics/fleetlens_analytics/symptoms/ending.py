"""Finds how a run ended for its user: its final reply and its last tool call."""

import re
from dataclasses import dataclass

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.step import NO_CONTENT, Step, StepKind

_MAX_DEPTH = 100  # also ends a walk round a cycle of parents
_JUDGEMENTS = frozenset((Mark.APPROVED, Mark.REJECTED, Mark.CRITIQUE))
_REVIEWER_NAME = re.compile("critic|review|judge|grader|evaluator|guardrail|moderat", re.IGNORECASE)


@dataclass(frozen=True)
class Ending:
    call: Step | None
    """The last model call that spoke for the agent. It may have failed, or have requested a tool."""
    reply: Digest | None
    """The text of the final reply. None if the run has no reply, or it was not recorded."""
    tool: Step | None
    """The last tool call, apart from those inside another tool."""


def ending(view: RunView) -> Ending:
    agent_reply = _agent_reply(view)
    call = _last_own_call(view, agent_reply)
    reply = (call.content or NO_CONTENT).output if call and is_reply(call) else None
    # The application may have changed the model's reply, or have written one itself.
    if agent_reply and not (call and requests_tool(call)):
        reply = agent_reply
    tool = next((each for each in reversed(view.tools) if _agents_above(view, each) is not None), None)
    return Ending(call, reply, tool)


def requests_tool(call: Step) -> bool:
    content = call.content or NO_CONTENT
    # A call to a tool such as `final_answer` has this finish reason too, but is stored as a reply.
    return bool(content.requests) or (call.finish_reason == "tool_calls" and not content.output)


def is_reply(call: Step) -> bool:
    return not failed(call) and not requests_tool(call)


def _agent_reply(view: RunView) -> Digest | None:
    """Return the output of the agent span that ends the run, unless that is a reviewer's verdict."""
    agents = (step for step in view.steps.values() if step.kind is StepKind.AGENT)
    last = max((each for each in agents if _agents_above(view, each) == 0), key=_end, default=None)
    if last is None or (view.calls and view.calls[-1].started_at > last.ended_at):
        return None
    output = (last.content or NO_CONTENT).output
    follows_other_agent = bool(view.calls) and view.calls[0].started_at < last.started_at
    if output is None or (follows_other_agent and _REVIEWER_NAME.search(last.agent or last.name)):
        return None
    return output if _JUDGEMENTS.isdisjoint(output.marks) else None


def _last_own_call(view: RunView, agent_reply: Digest | None) -> Step | None:
    """Return the last call, passing over sub-agents and reviewers that ran after the reply was written."""
    last: Step | None = None
    last_depth = 0
    for call in reversed(view.calls):
        if (depth := _agents_above(view, call)) is None:
            continue
        output = (call.content or NO_CONTENT).output
        if agent_reply and output and output.fingerprint == agent_reply.fingerprint:
            return call
        if last is None:
            last, last_depth = call, depth
        elif _role(call) != _role(last):
            if not (is_reply(call) and (0 < depth < last_depth or _is_review(last))):
                break
            last, last_depth = call, depth
        elif last_depth <= 1 and not _is_review(last):
            break
    return last


def _role(call: Step) -> tuple[str, int | None]:
    return call.agent, (call.content or NO_CONTENT).system


def _is_review(call: Step) -> bool:
    output = (call.content or NO_CONTENT).output
    return bool(_REVIEWER_NAME.search(call.agent) or (output and not _JUDGEMENTS.isdisjoint(output.marks)))


def _agents_above(view: RunView, step: Step) -> int | None:
    """Return the number of agent spans above a step, or None if it ran inside a tool."""
    agents = 0
    for _ in range(_MAX_DEPTH):
        if (parent := view.steps.get(step.parent_span_id)) is None:
            break
        if parent.kind is StepKind.TOOL:
            return None
        agents += parent.kind is StepKind.AGENT
        step = parent
    return agents


def _end(step: Step) -> tuple[int, str]:
    return step.ended_at, step.span_id
