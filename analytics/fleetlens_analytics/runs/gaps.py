"""Gaps: information that is missing from a run's spans."""

from enum import StrEnum, auto

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.certainty import Doubt
from fleetlens_core.model.step import NO_CONTENT, Step, StepKind

_TIER_DOUBTS = {Doubt.CHEAPER_TIER, Doubt.DEARER_TIER, Doubt.OTHER_TIER}
_TOTAL_DOUBTS = {Doubt.PROMPTS_NOT_SHOWN, Doubt.SOME_PROMPTS_NOT_SHOWN, Doubt.CALLS_NOT_SHOWN}


class Gap(StrEnum):
    """One kind of missing information. Assembly or a detector finds it. The coverage report explains it."""

    NO_MODEL_CALLS = auto()
    NO_TOKEN_COUNTS = auto()
    NO_OUTPUT_TOKENS = auto()
    NO_CACHE_COUNTS = auto()
    ONLY_TOTALS = auto()
    NO_TOOL_CONTENT = auto()
    NO_TOOL_ARGUMENTS = auto()
    NO_TOOL_RESULTS = auto()
    NO_REPLY_CONTENT = auto()
    UNKNOWN_WINDOW = auto()
    NO_ERROR_MESSAGE = auto()
    NO_RESPONSE_MODEL = auto()
    NO_PROMPT_PREFIX = auto()
    UNKNOWN_PRICE = auto()
    UNKNOWN_TIER_PRICE = auto()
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


def add_span_gaps(view: RunView) -> None:
    """Add the gaps that do not depend on any detector, with the instrumentation that left each.

    Gaps in scores are left out. Scores can change after the steps have expired, so the coverage report finds
    those gaps in the run's summary.
    """
    run, doubts = view.run, set(view.run.doubts)
    answered = [call for call in view.calls if not failed(call)]
    counted = [step for step in view.billed if step.input_tokens is not None]
    has_arguments = any((tool.content or NO_CONTENT).arguments for tool in view.tools)
    has_results = any((tool.content or NO_CONTENT).result for tool in view.tools)
    # A tool that failed has no result. Nor does a last request that only the messages show.
    returned = [tool for tool in view.tools if not tool.error and _has_run(tool, view)]
    no_tools = answered if run.tool_calls is None else []
    # Each gap has the steps that show it.
    shown_by = {
        Gap.NO_TOKEN_COUNTS: [step for step in view.billed if step.input_tokens is None],
        Gap.NO_OUTPUT_TOKENS: [step for step in counted if step.output_tokens is None],
        Gap.NO_CACHE_COUNTS: counted if Doubt.NO_CACHE_COUNTS in doubts else [],
        Gap.ONLY_TOTALS: view.billed if doubts & _TOTAL_DOUBTS and view.calls else [],
        Gap.NO_TOOL_CONTENT: [] if has_arguments or has_results else view.tools or no_tools,
        Gap.NO_TOOL_ARGUMENTS: view.tools if has_results and not has_arguments else [],
        Gap.NO_TOOL_RESULTS: returned if has_arguments and not has_results else [],
        Gap.NO_REPLY_CONTENT: [] if any(map(shows_reply, answered)) else answered,
        Gap.NO_MODEL_CALLS: _genai_steps(view) if run.has_root and not view.calls else [],
    }
    single_call = len(view.calls) == 1 and all(step.kind is StepKind.LLM for step in view.steps.values())
    present = {
        **shown_by,
        Gap.UNKNOWN_PRICE: Doubt.NO_PRICE in doubts,
        Gap.UNKNOWN_TIER_PRICE: doubts & _TIER_DOUBTS,
        Gap.DROPPED_ATTRIBUTES: any(step.dropped_attributes for step in view.steps.values()),
        Gap.ONE_TRACE_PER_CALL: single_call and run.has_root,
    }
    run.gaps = sorted(gap.value for gap, found in present.items() if found)
    sources = (
        (gap, view.steps[steps[0].span_id].instrumentation) for gap, steps in shown_by.items() if steps
    )
    run.gap_sources = {gap.value: source for gap, source in sources if source}


def _has_run(tool: Step, view: RunView) -> bool:
    """Return True if the tool has a span, or a later model call must have been sent its result."""
    return view.steps[tool.span_id].kind is StepKind.TOOL or tool.span_id != view.calls[-1].span_id


def _genai_steps(view: RunView) -> list[Step]:
    return [step for step in view.steps.values() if step.kind is not StepKind.OTHER]
