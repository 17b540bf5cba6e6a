"""Gaps: information that is missing from a run's spans."""

from enum import StrEnum, auto

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.step import Step, StepKind


class Gap(StrEnum):
    """One kind of missing information. Assembly or a detector finds it. The coverage report explains it."""

    NO_MODEL_CALLS = auto()
    NO_TOKEN_COUNTS = auto()
    NO_TOOL_CONTENT = auto()
    NO_REPLY_CONTENT = auto()
    UNKNOWN_WINDOW = auto()
    NO_ERROR_MESSAGE = auto()
    NO_RESPONSE_MODEL = auto()
    NO_PROMPT_PREFIX = auto()
    UNKNOWN_PRICE = auto()
    NO_SCORES = auto()
    UNKNOWN_SCORE_SCALE = auto()
    DROPPED_ATTRIBUTES = auto()
    ONE_TRACE_PER_CALL = auto()
    ORPHANS = auto()
    UNEXPLAINED_FAILURE = auto()
    NO_NODE = auto()
    NO_SPLIT = auto()
    NO_TASK_IDENTITY = auto()
    NO_ACTIONS = auto()
    NO_TOOL_SPANS = auto()
    UNCHECKED_CEILING = auto()


def shows_reply(call: Step) -> bool:
    """Return True if a model's reply was recorded, even if it is empty."""
    content = call.content
    return bool(content and (content.output or content.requests or content.blank))


def span_gaps(view: RunView) -> list[str]:
    """Return the gaps that do not depend on any detector.

    Gaps in scores are left out. Scores can change after the steps have expired, so the coverage report finds
    those gaps in the run's summary.
    """
    answered = [call for call in view.calls if not failed(call)]
    counted = [call for call in answered if call.input_tokens is not None and call.output_tokens is not None]
    tools_shown = any(tool.content and (tool.content.arguments or tool.content.result) for tool in view.tools)
    replies_shown = any(map(shows_reply, answered))
    single_call = len(view.calls) == 1 and all(step.kind is StepKind.LLM for step in view.steps.values())
    present = {
        Gap.NO_MODEL_CALLS: not view.calls and view.run.has_root,
        Gap.NO_TOKEN_COUNTS: any(call.input_tokens is None for call in answered),
        Gap.NO_TOOL_CONTENT: not tools_shown
        if view.tools
        else bool(answered) and view.run.tool_calls is None,
        Gap.NO_REPLY_CONTENT: bool(answered) and not replies_shown,
        Gap.UNKNOWN_PRICE: any(call.span_id not in view.costs for call in counted),
        Gap.DROPPED_ATTRIBUTES: any(step.dropped_attributes for step in view.steps.values()),
        Gap.ONE_TRACE_PER_CALL: single_call and view.run.has_root,
    }
    return sorted(gap.value for gap, found in present.items() if found)
