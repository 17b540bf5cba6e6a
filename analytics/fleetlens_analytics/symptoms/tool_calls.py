"""The symptoms that show in a run's tool calls."""

import re
from functools import lru_cache

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView, is_whole
from fleetlens_analytics.symptoms.ending import Ending, is_reply
from fleetlens_core.conventions.vocabulary import INVALID_TOOL_CALL_PATTERN
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.step import NO_CONTENT, RETRIEVAL, ErrorClass, Step, StepKind

_MAX_ERROR_CHARS = 300  # a longer result that mentions an error may be a log or an article about one
_ERROR_MARKS = frozenset((Mark.ERROR, Mark.OUTAGE))
_INVALID_CALL = re.compile(INVALID_TOOL_CALL_PATTERN, re.IGNORECASE)
_TO_A_PERSON = re.compile(
    "(transfer|escalat|hand.?(off|over)|connect|route).*(human|live.?agent|to.?(person|operator)$)"
    "|human.?(hand.?(off|over)|transfer|escalation)",
    re.IGNORECASE,
)
# The verb may follow a server's name, as in `mail.get_message`. `get_or_create_user` is no look-up.
_LOOKS_UP = re.compile(
    r"(?:^|[./]|__)(?:get|read|list|search|find|fetch|look_?up|retrieve)(?!.*(?:_and_|_or_|And|Or[A-Z]|[./]|__))"
)
_MIN_REQUEST_CHARS = 20  # a shorter message is probably a greeting, which needs no tool


def tool_failed(tool: Step) -> bool:
    """Many tools report an error in their result, and leave their span's status unset.

    If such a result says "not found", it is the answer to a look-up and not a failure.
    """
    result = (tool.content or NO_CONTENT).result
    marks = result.marks if result and result.chars <= _MAX_ERROR_CHARS else ()
    return failed(tool) or (not _ERROR_MARKS.isdisjoint(marks) and Mark.NOT_FOUND not in marks)


@lru_cache(maxsize=1024)
def hands_over(tool: str) -> bool:
    """Return True if the tool's name says that it passes the conversation to a person."""
    return bool(_TO_A_PERSON.search(tool))


def last_tool_failed(view: RunView, end: Ending) -> bool:
    return bool(end.tool and tool_failed(end.tool)) or _never_ran(view, end)


def _never_ran(view: RunView, end: Ending) -> bool:
    """Return True if the run stops after asking for a tool that it has already used, without running it.

    A tool that has no span in the run may be one that the agent's client runs, or that waits for approval.
    """
    if not (end.call and end.tool) or end.tool.started_at >= end.call.started_at or view.orphans:
        return False
    requested = {request.tool for request in (end.call.content or NO_CONTENT).requests}
    if not requested or any(step.error is ErrorClass.CONTROL_FLOW for step in view.steps.values()):
        return False
    return any(step.kind is StepKind.TOOL and step.tool in requested for step in view.steps.values())


def has_invalid_call(view: RunView) -> bool:
    """Return True if a call was invalid, and its tool never worked.

    If it worked, then the agent corrected its call, or the tool takes plain text or is the provider's own.
    """
    suspects = {tool.tool for tool in view.tools if _was_rejected(tool)}
    requested: dict[str, str] = {}
    for call in view.calls:
        content = call.content or NO_CONTENT
        for each in content.returns:
            if each.result and Mark.INVALID_CALL in each.result.marks:
                suspects.add(each.tool or requested.get(each.call_id, ""))
        suspects.update(each.tool for each in content.requests if each.invalid or call.malformed)
        requested.update((each.call_id, each.tool) for each in content.requests)
    return bool(suspects and suspects - {tool.tool for tool in view.tools if _worked(view, tool)})


def _was_rejected(tool: Step) -> bool:
    result = (tool.content or NO_CONTENT).result
    if result and Mark.INVALID_CALL in result.marks:
        return True
    return failed(tool) and bool(_INVALID_CALL.search(f"{tool.error_type} {tool.error_message}"))


def _worked(view: RunView, tool: Step) -> bool:
    ran = view.steps[tool.span_id].kind is StepKind.TOOL or (tool.content or NO_CONTENT).result is not None
    return ran and not (tool_failed(tool) or _was_rejected(tool))


def only_looked(view: RunView) -> bool:
    """Return True if the run used tools, and their names say that none of them changes anything.

    An action may also be in a missing span, or in an earlier turn of the conversation.
    """
    if not (view.tools and view.calls and is_whole(view.run)) or is_later_turn(view):
        return False
    return all(_LOOKS_UP.search(tool.tool) for tool in view.tools)


def used_tools(view: RunView, end: Ending) -> bool | None:
    """Return whether the run used a tool or a retrieval.

    Return None if it had no need to: it answers a greeting, or only reads the results of an earlier trace.
    """
    if not (view.calls and end.call):
        return None
    first = view.calls[0].content or NO_CONTENT
    if first.returns or (first.prompt and first.prompt.chars < _MIN_REQUEST_CHARS):
        return None
    if view.tools or any(step.tool == RETRIEVAL for step in view.steps.values()):
        return True
    return False if is_reply(end.call) and view.run.has_root else None


def is_later_turn(view: RunView) -> bool:
    """Return True if the run continues a conversation, and so can draw on the earlier turns."""
    first = view.calls[0].content or NO_CONTENT
    asked_before = first.task and first.prompt and first.task.fingerprint != first.prompt.fingerprint
    has_results = any(source.startswith("tool:") for source in first.filled)
    return has_results or bool(asked_before and "assistant" in first.filled)
