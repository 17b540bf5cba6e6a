"""The loop checks that compare no results: a reply that repeats itself, a repeated shape, and size."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.lanes import content, split_into_lanes, tokens_of
from fleetlens_analytics.detectors.loops.moves import REPLY, Move, moves_in
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.norm import Norm, Quantiles
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import ErrorClass, Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

# A run below these sizes is never a runaway, however small the agent's runs usually are.
_MIN_CALLS = 20
_MIN_TOKENS = 200_000
_MIN_USD = 1.0
_TOOL_GAPS = frozenset((Gap.NO_TOOL_CONTENT, Gap.NO_TOOL_ARGUMENTS, Gap.NO_TOOL_RESULTS))


def find_repeated_text(steps: list[Step]) -> Iterator[Loop]:
    """Find a reply that repeated one passage until the limit on its tokens stopped it."""
    for step in steps:
        reply = content(step).output
        if reply and Mark.REPEATS_ITSELF in reply.marks:
            at_limit = step.max_output_tokens and (step.output_tokens or 0) >= step.max_output_tokens
            if at_limit or step.finish_reason in ("length", "context_window"):
                yield Loop(
                    pattern=Pattern.REPEATED_TEXT,
                    subject="text",
                    sentence="A reply repeated one passage until it reached the token limit",
                    rounds=[[step]],
                    detected_by=step,
                    confirmed_by=step,
                    lane=steps,
                    ongoing=step is steps[-1],
                )


def find_repeated_shape(
    view: RunView, steps: list[Step], norm: Norm | None, settings: LoopSettings
) -> Iterator[Loop]:
    """Find the same tools or roles in the same order for too long, whatever their results.

    Reading page after page has that shape too. So a stretch counts only if it lasts until the run's step
    limit, or if it has no content to compare and is alone twice as long as the agent's 99th percentile.
    """
    if not may_show_shape(view, norm):
        return
    limit, usual = step_limit(view), long_run_tools(norm)
    for lane in split_into_lanes(view, steps):
        moves = _parts_of_shape(lane)
        for size, start, end in _periodic(moves, settings):
            has_content = any(
                move.action is not None and move.outcome is not None for move in moves[start:end]
            )
            if usual is not None and end - start > usual and not has_content:
                detected_by = moves[start + max(min_moves(size, settings) - 1, int(usual))].step
                why = "twice as long as this agent's long runs; there is no content to compare"
            elif limit and end == len(moves):
                detected_by, why = limit, "until the step limit"
            else:
                continue
            subject = " + ".join(sorted({move.name for move in moves[start : start + size]}))
            yield Loop(
                pattern=Pattern.STRUCTURE,
                subject=subject,
                sentence=f"{subject} ran for {{rounds}} rounds, {why}",
                rounds=[
                    [move.step for move in moves[at : at + size]] for at in range(start, end - size + 1, size)
                ],
                detected_by=detected_by,
                lane=lane,
                ongoing=end == len(moves),
            )
            break


def may_show_shape(view: RunView, norm: Norm | None) -> bool:
    usual = long_run_tools(norm)
    return (usual is not None and len(view.tools) > usual) or step_limit(view) is not None


def step_limit(view: RunView) -> Step | None:
    """Return the step that shows that the run failed at its step limit, if it did."""
    if view.run.failure != ErrorClass.STEP_LIMIT:
        return None
    return max(view.steps.values(), key=lambda step: (step.error is ErrorClass.STEP_LIMIT, step.ended_at))


def long_run_tools(norm: Norm | None) -> float | None:
    return 2 * norm.tool_calls.p99 if norm and norm.tool_calls else None


def _parts_of_shape(lane: list[Step]) -> list[Move]:
    """Return the tool calls, one for each tool and turn. In a lane without any, return the model calls."""
    tools = [move for move in moves_in(lane) if move.step.kind is StepKind.TOOL]
    if not tools:
        return [Move(step=call, name=REPLY, action=None, outcome=None) for call in lane if not call.error]
    return [next(same) for _, same in groupby(tools, key=lambda move: (move.turn, move.name))]


def min_moves(size: int, settings: LoopSettings) -> int:
    return max(2 * settings.repeats, (settings.repeats - 1) * size)


def _periodic(moves: list[Move], settings: LoopSettings) -> Iterator[tuple[int, int, int]]:
    """Yield (size, start, end) for long stretches in which each name is the one `size` places earlier."""
    for size in range(1, settings.longest_cycle + 1):
        start = 0
        for at in range(size, len(moves) + 1):
            if at == len(moves) or Mark.OUTAGE in moves[at].marks or moves[at].name != moves[at - size].name:
                if at - start >= min_moves(size, settings):
                    yield size, start, at
                start = at - size + 1


class RunawayLimits(NamedTuple):
    """A run that passes one of these is a runaway. A limit is infinite if the norm lacks that figure."""

    calls: float
    tokens: float
    usd: float


def runaway_limits(norm: Norm, settings: LoopSettings) -> RunawayLimits:
    def limit(usual: Quantiles | None, least: float) -> float:
        return max(least, settings.runaway_factor * usual.p99) if usual else math.inf

    return RunawayLimits(
        limit(norm.llm_calls, _MIN_CALLS), limit(norm.tokens, _MIN_TOKENS), limit(norm.cost_usd, _MIN_USD)
    )


def may_be_too_large(run: Run, norm: Norm, settings: LoopSettings) -> bool:
    """Return True if the run's size alone may make it a runaway, or show a shape that has no content."""
    sizes = run.llm_calls, (run.input_tokens or 0) + (run.output_tokens or 0), run.cost_usd or 0
    if any(size > limit for size, limit in zip(sizes, runaway_limits(norm, settings), strict=True)):
        return True
    lacks_content = not _TOOL_GAPS.isdisjoint(run.gaps)
    return lacks_content and (run.tool_calls or 0) > (long_run_tools(norm) or math.inf)


def find_runaway(view: RunView, steps: list[Step], norm: Norm, settings: LoopSettings) -> Loop | None:
    """Find the first call at which calls, tokens or cost passed a multiple of the 99th percentile."""
    run, limits = view.run, runaway_limits(norm, settings)
    tokens = (run.input_tokens or 0) + (run.output_tokens or 0)
    measures: list[tuple[str, float, Quantiles | None, float, Callable[[Step], float]]] = [
        ("model calls", run.llm_calls, norm.llm_calls, limits.calls, lambda call: 1),
        ("tokens", tokens, norm.tokens, limits.tokens, tokens_of),
        (
            "US dollars",
            sum(view.least_costs.values()) if run.cost_usd else 0,
            norm.cost_usd,
            limits.usd,
            lambda call: view.least_costs.get(call.span_id, 0),
        ),
    ]
    found: list[Loop] = []
    for unit, total, usual, limit, amount in measures:
        if usual is None or total <= limit:
            continue
        calls = _working_calls(steps, settings)
        used, ordinary = 0.0, 1
        for at, call in enumerate(calls):
            used += amount(call)
            ordinary = at + 1 if used <= usual.p99 else ordinary
            if used > limit:
                places = 2 if unit == "US dollars" else 0
                at_least = "at least " if places and total < (run.cost_usd or 0) else ""
                found.append(
                    Loop(
                        pattern=Pattern.RUNAWAY,
                        subject="runaway",
                        sentence=f"The run has used {at_least}{total:,.{places}f} {unit}; "
                        f"99% of this agent's runs use at most {usual.p99:,.{places}f}",
                        rounds=[calls[:ordinary], *([each] for each in calls[ordinary:])],
                        detected_by=call,
                        lane=steps,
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
