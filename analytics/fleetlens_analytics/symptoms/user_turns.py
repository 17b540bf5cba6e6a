"""Finds the messages that a person sent during a run, and whether they repeat or correct themselves."""

from bisect import bisect_left

from fleetlens_analytics.runs.view import RunView
from fleetlens_analytics.symptoms.ending import is_reply
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import NO_CONTENT, StepKind
from fleetlens_core.model.symptom import Request

REPEATS_EARLIER_TRACE = "repeats_earlier_trace"
"""The kind of note that says that the run's request repeats the one before it in its session."""


def user_turns(view: RunView) -> list[Digest]:
    """Return the user messages that opened the run, or that directly answered the agent's reply.

    Frameworks also send user messages of their own. Those follow a tool call or another model's call.
    """
    turns = []
    tool_starts = [tool.started_at for tool in view.tools]
    for before, call in zip([None, *view.calls], view.calls, strict=False):
        content = call.content or NO_CONTENT
        if not (content.prompt and Mark.TYPED in content.prompt.marks):
            continue
        if before is not None:
            earlier = before.content or NO_CONTENT
            tool_ran = bisect_left(tool_starts, before.ended_at) < bisect_left(tool_starts, call.started_at)
            same_conversation = before.agent == call.agent and _fingerprint(earlier.task) == _fingerprint(
                content.task
            )
            if tool_ran or not (same_conversation and is_reply(before)):
                continue
        turns.append(content.prompt)
    return turns


def repeats_or_corrects(turns: list[Digest]) -> bool:
    return any(Mark.REPEATS in turn.marks or Mark.CORRECTS in turn.marks for turn in turns)


def has_no_user(run: Run) -> bool:
    """Return True for a test or a training episode that no later trace can continue."""
    return "task_id" in run.labels and not run.session_id


def first_request(view: RunView, *, answered: bool) -> Request | None:
    """Return the request to compare with the session's previous one, unless the collector could do that."""
    run = view.run
    # A run with a task id is a test or a training episode. Its task is sent many times on purpose.
    if not (run.session_id and view.calls) or "task_id" in run.labels:
        return None
    content = view.calls[0].content or NO_CONTENT
    prompt = content.prompt
    if not prompt or Mark.TYPED not in prompt.marks or "assistant" in content.filled:
        return None
    only_calls = all(step.kind is StepKind.LLM for step in view.steps.values())
    return Request(prompt, answered, content.system if only_calls else None)


def _fingerprint(digest: Digest | None) -> int | None:
    return digest.fingerprint if digest else None
