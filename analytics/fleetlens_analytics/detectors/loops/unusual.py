"""The loop rules that need no content. They compare a run's structure and size with the agent's norm."""

from collections.abc import Callable, Iterator

from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.moves import Move, content, tokens_of
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.norm import Norm, Quantiles
from fleetlens_core.model.step import ErrorClass, Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

# A run below these sizes is never a runaway, however small the agent's runs usually are.
_MIN_CALLS = 20
_MIN_TOKENS = 200_000
_MIN_USD = 1.0


def find_repeated_structure(
    view: RunView, moves: list[Move], lane: list[Step], norm: Norm | None, settings: LoopSettings
) -> Iterator[Loop]:
    """Find the same tools called in the same order for too long, when their content was not recorded.

    Without content, reading page after page looks just like a loop. So a stretch counts only if the run has
    hit its step limit, or if the stretch alone is twice as long as the agent's 99th percentile.
    """
    tools = [move for move in moves if move.name]
    tools = [move for at, move in enumerate(tools) if not at or _differs(move, tools[at - 1])]
    no_content = [
        (move.action is None or move.outcome is None) and Mark.OUTAGE not in move.marks for move in tools
    ]
    if sum(no_content) < 2 * settings.repeats or not may_show_structure(view, norm):
        return
    limits, usual = _step_limits(view), _long_run_tools(norm)
    for size in range(1, settings.longest_cycle + 1):
        least = max(2 * settings.repeats, (settings.repeats - 1) * size)
        for start, end in _periodic(tools, no_content, size, least):
            if usual is not None and end - start > usual:
                detected_by = tools[start + max(least - 1, int(usual))].step
                why = "twice as long as this agent's long runs"
            elif limits and end == len(tools):
                detected_by = min(limits, key=lambda step: step.ended_at)
                why = "until the step limit"
            else:
                continue
            subject = " + ".join(sorted({move.name for move in tools[start : start + size]}))
            yield Loop(
                pattern=Pattern.STRUCTURE,
                subject=subject,
                sentence=f"{subject} ran for {{rounds}} rounds, {why}; there is no content to compare",
                rounds=[
                    [move.step for move in tools[at : at + size]] for at in range(start, end - size + 1, size)
                ],
                detected_by=detected_by,
                lane=lane,
                ongoing=end == len(tools),
                confidence=Confidence.LOW,
            )
            return


def may_show_structure(view: RunView, norm: Norm | None) -> bool:
    usual = _long_run_tools(norm)
    return (usual is not None and len(view.tools) > usual) or bool(_step_limits(view))


def _long_run_tools(norm: Norm | None) -> float | None:
    return 2 * norm.tool_calls.p99 if norm and norm.tool_calls else None


def _step_limits(view: RunView) -> list[Step]:
    return [step for step in view.steps.values() if step.error and step.error is ErrorClass.STEP_LIMIT]


def _differs(move: Move, before: Move) -> bool:
    return (move.turn, move.name) != (before.turn, before.name)


def _periodic(tools: list[Move], no_content: list[bool], size: int, least: int) -> Iterator[tuple[int, int]]:
    """Yield the stretches in which each tool call looks the same as the one `size` places earlier."""
    keys = [(move.name, move.action, move.outcome) for move in tools]
    start = 0
    for at in range(size, len(tools) + 1):
        if at == len(tools) or not no_content[at] or keys[at] != keys[at - size]:
            if at - start >= least:
                yield start, at
            start = at - size + 1


def find_runaway(view: RunView, steps: list[Step], norm: Norm, settings: LoopSettings) -> Loop | None:
    """Find the first call at which calls, tokens or cost passed a multiple of the 99th percentile."""
    run = view.run
    tokens = (run.input_tokens or 0) + (run.output_tokens or 0)
    measures: list[tuple[str, float, Quantiles | None, float, Callable[[Step], float]]] = [
        ("model calls", run.llm_calls, norm.llm_calls, _MIN_CALLS, lambda call: 1),
        ("tokens", tokens, norm.tokens, _MIN_TOKENS, tokens_of),
        (
            "US dollars",
            run.cost_usd or 0,
            norm.cost_usd,
            _MIN_USD,
            lambda call: view.costs.get(call.span_id, 0),
        ),
    ]
    found: list[Loop] = []
    for unit, total, usual, least, amount in measures:
        if usual is None or total <= (limit := max(least, settings.runaway_factor * usual.p99)):
            continue
        calls = _working_calls(steps, settings)
        used, ordinary = 0.0, 1
        for at, call in enumerate(calls):
            used += amount(call)
            ordinary = at + 1 if used <= usual.p99 else ordinary
            if used > limit:
                places = 2 if unit == "US dollars" else 0
                found.append(
                    Loop(
                        pattern=Pattern.RUNAWAY,
                        subject="runaway",
                        sentence=f"The run has used {total:,.{places}f} {unit}; "
                        f"99% of this agent's runs use at most {usual.p99:,.{places}f}",
                        rounds=[calls[:ordinary], *([each] for each in calls[ordinary:])],
                        detected_by=call,
                        lane=steps,
                        confidence=Confidence.LOW,
                        evidence={
                            "unit": unit,
                            "used": total,
                            "usual_p99": usual.p99,
                            "usual_of_runs": norm.runs,
                        },
                    )
                )
                break
    return min(found, key=lambda loop: loop.detected_by.ended_at, default=None)


def _working_calls(steps: list[Step], settings: LoopSettings) -> list[Step]:
    """Return the successful calls in order of end time, without those that wait for an outage or a job.

    Waiting for a job is excluded only up to the polling budget.
    """
    calls: list[Step] = []
    polls = 0
    is_waiting = False
    for step in steps:
        if step.kind is StepKind.TOOL:
            result = content(step).result
            marks = result.marks if result else ()
            polls += Mark.PENDING in marks
            outage = Mark.OUTAGE in marks or step.error in (ErrorClass.RATE_LIMIT, ErrorClass.SERVER)
            is_waiting = outage or (Mark.PENDING in marks and polls <= settings.poll_budget)
        elif step.error is ErrorClass.NONE:
            if not is_waiting:
                calls.append(step)
            is_waiting = False
    return sorted(calls, key=lambda call: call.ended_at)
