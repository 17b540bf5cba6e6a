"""What a run's spans did not show."""

from enum import StrEnum, auto

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.step import StepKind


class Gap(StrEnum):
    """Detectors report some of these. The coverage report explains each."""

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


def span_gaps(view: RunView) -> list[str]:
    """Scores can change after the steps are gone, so their gaps are read from the summary instead."""
    answered = [call for call in view.calls if not failed(call)]
    counted = [call for call in answered if call.input_tokens is not None and call.output_tokens is not None]
    tools_shown = any(tool.content and (tool.content.arguments or tool.content.result) for tool in view.tools)
    replies_shown = any(call.content and (call.content.output or call.content.requests) for call in answered)
    lone = len(view.calls) == 1 and all(step.kind is StepKind.LLM for step in view.steps.values())
    holds = {
        Gap.NO_MODEL_CALLS: not view.calls and view.run.has_root,
        Gap.NO_TOKEN_COUNTS: any(call.input_tokens is None for call in answered),
        Gap.NO_TOOL_CONTENT: not tools_shown
        if view.tools
        else bool(answered) and view.run.tool_calls is None,
        Gap.NO_REPLY_CONTENT: bool(answered) and not replies_shown,
        Gap.UNKNOWN_PRICE: any(call.span_id not in view.costs for call in counted),
        Gap.DROPPED_ATTRIBUTES: any(step.dropped_attributes for step in view.steps.values()),
        Gap.ONE_TRACE_PER_CALL: lone and view.run.has_root,
    }
    return sorted(gap.value for gap, found in holds.items() if found)
