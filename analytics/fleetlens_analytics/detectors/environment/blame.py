"""Decides whether a failed run was failed by its model or by its environment. The rules are heuristics."""

import re
from collections.abc import Sequence

import msgspec

from fleetlens_analytics.baselines.visible_work import SHOWS_WORK, worked
from fleetlens_analytics.detectors.detector import Assessment
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.scores import deciding_scores
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.blame import DETAILS, Blame, BlockingError, Cause
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Outcome, Run, RunScore
from fleetlens_core.model.score import Source
from fleetlens_core.model.step import ErrorClass, Step, StepKind
from fleetlens_core.settings import Settings

ENVIRONMENT_FAILURE_RATE = "environment_failure_rate"

_OUTAGES = (ErrorClass.TIMEOUT, ErrorClass.RATE_LIMIT, ErrorClass.SERVER)
_INFRASTRUCTURE = re.compile(
    r"OOMKilled|\bevicted\b|preempted|ImagePull|ErrImage|no space left on device|docker daemon"
    r"|name resolution|ENOTFOUND|EAI_AGAIN|(network|host) is unreachable|no route to host|ConnectError"
    r"|CUDA error|NCCL|\bECC error"
    r"|(sandbox|container|\bpod\b).{0,40}(died|crash|killed|lost|unavailable|unreachable|not (running|ready)"
    r"|failed to (start|boot))|(failed|unable) to (start|create|provision).{0,20}(sandbox|container|pod\b)",
    re.IGNORECASE,
)
_HARNESS = re.compile(r"sandbox|container|provision|(?<![a-z])(env|environment|pod|setup)(?![a-z])", re.I)
_MAX_OUTAGE_CHARS = 300  # a longer result that mentions an outage is probably a log or source code
_MAX_NAMES = 20
_DESCRIPTIONS = {
    "timeout": "a timeout",
    "rate_limit": "a rate limit",
    "server": "a server or connection error",
    "infrastructure": "a fault of its sandbox, host or network",
    "outage": "a result that reports an outage",
}


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    # Only a steered sample has a judge's score, and the blame decides which runs the statistics leave out.
    scores = deciding_scores(each for each in run.score_details if each.source is not Source.JUDGE)
    has_failed = run.outcome is Outcome.FAILED or any(score.failing for score in scores)
    qualities = [score.quality for score in scores if score.quality is not None]
    step_errors = _environment_errors(view)
    blame = Blame(
        tools=sorted({tool.tool for tool in view.tools if tool.tool})[:_MAX_NAMES],
        providers=sorted({call.provider for call in view.calls if call.provider})[:_MAX_NAMES],
    )
    if has_failed or not qualities:
        blame.blocked_by = (
            _blocking_error(view, step_errors) if step_errors else None
        ) or _scored_zero_without_work(run, scores, learned)
    found = Assessment()
    if has_failed:
        blame.cause, blame.reason = _cause(view, blame.blocked_by, step_errors)
        found.measures["environment_failure"] = float(blame.cause is Cause.ENVIRONMENT)
        found.gaps = _gaps(view, blame.cause)
    found.details[DETAILS] = msgspec.to_builtins(blame)
    return found


def _environment_error(step: Step) -> str:
    if step.error in _OUTAGES:
        return step.error.value
    if step.error is ErrorClass.OTHER and _INFRASTRUCTURE.search(f"{step.error_type} {step.error_message}"):
        return "infrastructure"
    return ""


def _environment_errors(view: RunView) -> dict[tuple[StepKind, str], str]:
    """Return the type of each error that came from the environment, by the step's kind and span id.

    The kind is in the key because a tool call recovered from messages has the span id of a model call.
    """
    step_errors = {
        (step.kind, step.span_id): error
        for step in (*view.steps.values(), *view.calls, *view.tools)
        if step.error and (error := _environment_error(step))
    }
    # A tool often wraps its client's timeout in an error of its own.
    inner = {view.steps[span_id].parent_span_id: error for (_, span_id), error in step_errors.items()}
    for tool in view.tools:
        result = tool.content.result if tool.content else None
        if failed(tool) and tool.span_id in inner:
            step_errors.setdefault((tool.kind, tool.span_id), inner[tool.span_id])
        elif result and result.chars <= _MAX_OUTAGE_CHARS and Mark.OUTAGE in result.marks:
            step_errors.setdefault((tool.kind, tool.span_id), "outage")
    return step_errors


def _blocking_error(view: RunView, step_errors: dict[tuple[StepKind, str], str]) -> BlockingError | None:
    """Return the error from the environment that stopped the run, if there is one."""
    run = view.run
    if run.failure == ErrorClass.CONTEXT_LENGTH:
        return None
    last_call = max(view.calls, key=lambda call: (call.ended_at, not failed(call)), default=None)
    if last_call and (error := step_errors.get((last_call.kind, last_call.span_id))):
        return BlockingError(error=error, provider=last_call.provider)
    # One error before a step limit is bad luck. It counts only if the run spent its last steps on retries.
    tries = 2 if run.failure == ErrorClass.STEP_LIMIT else 1
    for steps in (view.tools, _harness_steps(view)):
        if step := _unrecovered_step(steps, step_errors, tries):
            return BlockingError(error=step_errors[step.kind, step.span_id], tool=step.tool)
    if run.outcome is not Outcome.FAILED or run.failure == ErrorClass.STEP_LIMIT:
        return None
    last_success = max((s.ended_at for s in (*view.calls, *view.tools) if not failed(s)), default=-1)
    for (kind, span_id), error in step_errors.items():
        # A run that was working when its own deadline passed may just be slow.
        deadline = error == ErrorClass.TIMEOUT and last_success >= 0
        encloses_calls = kind not in (StepKind.LLM, StepKind.TOOL)
        if encloses_calls and not deadline and view.steps[span_id].ended_at >= last_success:
            return BlockingError(error=error)
    return None


def _harness_steps(view: RunView) -> list[Step]:
    """Return spans such as `sandbox.start`. Other spans, such as cache reads, can fail harmlessly."""
    return [s for s in view.steps.values() if s.kind is StepKind.OTHER and _HARNESS.search(s.name)]


def _unrecovered_step(
    steps: Sequence[Step], step_errors: dict[tuple[StepKind, str], str], tries: int
) -> Step | None:
    """Return a step that failed `tries` times and never worked again.

    At most one other step may have worked after it, such as a final `submit` or a clean-up.
    """
    later: list[str] = []
    errors: list[Step] = []
    for step in reversed(steps):
        name = step.tool or step.name
        if (step.kind, step.span_id) not in step_errors:
            later.append(name)
        elif name not in later:
            errors.append(step)
        if len(later) > 1:
            break
    return errors[0] if len(errors) >= tries else None


def _scored_zero_without_work(run: Run, scores: list[RunScore], learned: Learned) -> BlockingError | None:
    """This counts only if the agent's other runs show their work. Some harnesses trace only the score."""
    zero = any(score.failing for score in scores) and any(score.quality == 0 for score in scores)
    if zero and run.has_root and not worked(run) and run.failure != ErrorClass.CONTEXT_LENGTH:
        return BlockingError(error="no_work") if learned.get(SHOWS_WORK, run.agent, bool) else None
    return None


def _cause(
    view: RunView, blocked_by: BlockingError | None, step_errors: dict[tuple[StepKind, str], str]
) -> tuple[Cause, str]:
    run = view.run
    if blocked_by and blocked_by.error == "no_work":
        return Cause.ENVIRONMENT, "The run scored zero without doing any work."
    if blocked_by:
        where = (
            f" in the tool {blocked_by.tool}"
            if blocked_by.tool
            else f" at {blocked_by.provider}"
            if blocked_by.provider
            else ""
        )
        return Cause.ENVIRONMENT, f"The run did not recover from {_DESCRIPTIONS[blocked_by.error]}{where}."
    if run.failure == ErrorClass.CONTEXT_LENGTH:
        return Cause.MODEL, "The run exhausted its context."
    if run.failure == ErrorClass.STEP_LIMIT:
        return Cause.MODEL, "The run reached its step limit."
    if run.outcome is Outcome.FAILED and run.measures.get("malformed"):
        return Cause.MODEL, "The model's output could not be parsed."
    last_uses = {tool.tool: tool for tool in view.tools}.values()
    broken = (tool for tool in last_uses if failed(tool) and (tool.kind, tool.span_id) not in step_errors)
    if tool := max(broken, key=lambda tool: tool.ended_at, default=None):
        error = f" with {tool.error_type}" if tool.error_type else ""
        return Cause.TOOL, f"The tool {tool.tool or tool.name} failed{error}, and did not work again."
    if run.outcome is Outcome.FAILED:
        return Cause.UNKNOWN, "The error does not show whether the model or the environment is at fault."
    if not worked(run):
        return Cause.UNKNOWN, "The run got a failing score, and its spans show no work."
    if any((tool.kind, tool.span_id) in step_errors for tool in last_uses):
        return Cause.UNKNOWN, "The run got a failing score after continuing without a tool that was down."
    return Cause.MODEL, "The run did the work but got a failing score."


def _gaps(view: RunView, cause: Cause) -> list[str]:
    if cause is Cause.ENVIRONMENT and "node" not in view.run.dimensions:
        return [Gap.NO_NODE.value]
    has_details = any(step.error_type or step.error_message for step in view.steps.values())
    unexplained = cause is Cause.UNKNOWN and view.run.outcome is Outcome.FAILED and not has_details
    return [Gap.UNEXPLAINED_FAILURE.value] if unexplained else []
