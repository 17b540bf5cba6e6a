"""The `ceiling_passed` detector, for runs that use more than the setting `ceilings` allows their agent.

The root span names a run's agent, and arrives last. Until then the run may belong to several agents, so it
is held to the highest of their ceilings. `possible_agents` keeps that set as small as it safely can.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from enum import StrEnum, auto
from operator import attrgetter

from fleetlens_analytics.baselines.service_agents import UNKNOWN_AGENT, agents_of_service, has_run
from fleetlens_analytics.detectors.detector import Assessment, Detector
from fleetlens_analytics.detectors.screens import LLM_STEP, TOOL_STEP, Screen, ScreenContext, ToolUse
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.prices import price
from fleetlens_analytics.runs.tail import Extension
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import END_OF_TIME, SECOND
from fleetlens_core.model.certainty import EFFECTS, Bound, Doubt, reasons
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings
from fleetlens_core.settings.ceilings import OTHER_AGENTS, CeilingSettings
from fleetlens_core.text import plural

CEILINGS_PASSED = "ceilings_passed"
"""The key in `Run.details` of the ceilings that the run has passed, earliest first."""

_by_end = attrgetter("ended_at", "span_id")


class Figure(StrEnum):
    """What a ceiling limits. Each is a field of `CeilingSettings`."""

    COST_USD = auto()
    TOKENS = auto()
    LLM_CALLS = auto()
    TOOL_CALLS = auto()
    DURATION = auto()


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    """Return one finding for each ceiling that the run has passed."""
    if not settings.ceilings:
        return Assessment()
    agents = possible_agents(view, settings.ceilings, learned)
    entries = [settings.ceilings.get(agent) or settings.ceilings.get(OTHER_AGENTS) for agent in agents]
    result = Assessment()
    for figure in Figure:
        ceiling = max(_ceiling(entry, figure) for entry in entries)
        if ceiling == math.inf:
            continue
        total, partial = _total(view, figure), _is_partial(view, figure)
        most = _dollars(sum(view.costs.values())) if figure is Figure.COST_USD else total
        if total > ceiling:
            result.findings.append(_finding(view, figure, total, ceiling, at_least=partial or most > total))
        elif most > ceiling:
            result.findings.append(_possible_finding(view, total, most, ceiling))
        if total <= ceiling and (partial or most > ceiling):
            result.gaps = [Gap.UNCHECKED_CEILING.value]
    if passed := [finding for finding in result.findings if not finding.informational]:
        result.details[CEILINGS_PASSED] = [
            {"name": each.subject, **each.evidence, "span_id": each.span_id, "finding_id": each.id}
            for each in sorted(passed, key=attrgetter("detected_at"))
        ]
    return result


def extend(extension: Extension, settings: Settings, learned: Learned) -> bool:
    """A tail does not show a ceiling being passed. So ask for the whole run when it crosses any agent's."""
    return not any(
        _summed(extension.previous, figure) <= _ceiling(entry, figure) < _summed(extension.run, figure)
        for entry in settings.ceilings.values()
        for figure in Figure
    )


def possible_agents(view: RunView, configured: Collection[str], learned: Learned) -> set[str]:
    """Return the agents that the run may turn out to belong to. `UNKNOWN_AGENT` is any not `configured`."""
    run = view.run
    if run.has_root or (run.state is not State.OPEN and run.agent != run.service):
        return {run.agent}
    listed = set(configured) - {OTHER_AGENTS}
    usual = agents_of_service(learned, run.service) - {UNKNOWN_AGENT}

    def named_by(call: Step) -> str:
        """A name may be a sub-agent's. Trust it if it starts this service's runs. With no such history,
        trust a listed name, and one that the call's own span gives."""
        name = call.agent or call.resource_labels.get("agent", "")
        is_own = not call.agent or view.steps[call.span_id].agent
        return name if name in (usual or listed) or (is_own and not usual) else UNKNOWN_AGENT

    agents = {named_by(call) for call in view.calls or view.tools} or {UNKNOWN_AGENT}
    if UNKNOWN_AGENT not in agents:
        return agents | {run.agent}
    if run.agent != run.service:
        agents.add(run.agent)
    if usual:
        # A listed agent that has never finished a run may be starting its first in this service.
        return agents - {UNKNOWN_AGENT} | usual | {each for each in listed if not has_run(learned, each)}
    if run.service in listed:
        return agents - {UNKNOWN_AGENT} | {run.service}
    return agents | listed


def _ceiling(entry: CeilingSettings | None, figure: Figure) -> float:
    """Return the ceiling as a number, or infinity if there is none. A duration is in seconds."""
    value: float | timedelta | None = getattr(entry, figure, None)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return math.inf if value is None else value


def _dollars(amount: float) -> float:
    """Round off the error of a floating-point sum, which could pass a ceiling that it only reaches."""
    return round(amount, 9)


def _tokens(step: Step) -> int:
    return (step.input_tokens or 0) + (step.output_tokens or 0)


def _total(view: RunView, figure: Figure) -> float:
    """Return the least that the figure can be."""
    return (
        _dollars(sum(view.least_costs.values())) if figure is Figure.COST_USD else _summed(view.run, figure)
    )


def _summed(run: Run, figure: Figure) -> float:
    """Return the figure as the summary has it."""
    match figure:
        case Figure.COST_USD:
            return _dollars(run.cost_usd or 0)
        case Figure.TOKENS:
            return (run.input_tokens or 0) + (run.output_tokens or 0)
        case Figure.LLM_CALLS:
            return run.llm_calls
        case Figure.TOOL_CALLS:
            return run.tool_calls or 0
        case Figure.DURATION:
            return (run.ended_at - run.started_at) / SECOND


def _is_partial(view: RunView, figure: Figure) -> bool:
    """Return True if the spans that have arrived do not show all of the figure."""
    run = view.run
    if figure is Figure.TOOL_CALLS:
        return run.tool_calls is None and run.llm_calls > 0
    # Spans that are still to come are not a gap in the instrumentation.
    effects = (EFFECTS[Doubt(doubt)] for doubt in run.doubts if doubt != Doubt.MISSING_SPANS)
    fields = {"input_tokens", "output_tokens"} if figure is Figure.TOKENS else {figure.value}
    return any(each.bound is not Bound.AT_MOST and fields.intersection(each.figures) for each in effects)


def _running_totals(view: RunView, figure: Figure) -> Iterator[tuple[Step, float]]:
    """Yield each step that adds to the figure, in order of end, with the figure up to that step."""
    if figure is Figure.DURATION:
        steps = sorted(view.steps.values(), key=_by_end)
        yield from ((step, (step.ended_at - view.run.started_at) / SECOND) for step in steps)
        return
    if figure is Figure.COST_USD:
        yield from _running_costs(view, view.least_costs)
        return
    answered = [call for call in view.calls if not failed(call)]
    steps = {Figure.TOOL_CALLS: view.tools, Figure.TOKENS: view.billed}.get(figure, answered)
    total = 0
    for step in sorted(steps, key=_by_end):
        total += _tokens(step) if figure is Figure.TOKENS else 1
        yield step, total


def _running_costs(view: RunView, costs: Mapping[str, float]) -> Iterator[tuple[Step, float]]:
    total = 0.0
    for step in sorted((view.steps[span_id] for span_id in costs), key=_by_end):
        total += costs[step.span_id]
        yield step, _dollars(total)


def _finding(view: RunView, figure: Figure, total: float, ceiling: float, *, at_least: bool) -> Finding:
    step = next(step for step, so_far in _running_totals(view, figure) if so_far > ceiling)
    amount = f"{'at least ' if at_least else ''}{_text(figure, total)}"
    verb = {Figure.COST_USD: "cost", Figure.TOKENS: "used", Figure.DURATION: "lasted"}.get(figure, "made")
    where = f" at {step.tool or step.name}" if step.tool or step.name else ""
    return Finding(
        id=finding_id(Kind.CEILING_PASSED, view.run.trace_id, figure),
        kind=Kind.CEILING_PASSED,
        summary=f"The run {verb} {amount}. It passed its ceiling of {_text(figure, ceiling)}{where}.",
        detected_at=step.ended_at,
        subject=figure.value,
        span_id=step.span_id,
        evidence={"value": total, "ceiling": ceiling, "at_least": at_least},
    )


def _possible_finding(view: RunView, least: float, most: float, ceiling: float) -> Finding:
    """Report a cost whose upper bound passed the ceiling. It neither stops the run nor alerts anyone."""
    figure = Figure.COST_USD
    step = next(step for step, so_far in _running_costs(view, view.costs) if so_far > ceiling)
    return Finding(
        id=finding_id(Kind.CEILING_PASSED, view.run.trace_id, figure),
        kind=Kind.CEILING_PASSED,
        summary=f"The run may have passed its ceiling of {_text(figure, ceiling)}. Its calls cost between"
        f" {_text(figure, least)} and {_text(figure, most)}. {reasons(view.run.doubts, figure)}",
        detected_at=step.ended_at,
        confidence=Confidence.LOW,
        informational=True,
        subject=figure.value,
        span_id=step.span_id,
        evidence={"value": least, "ceiling": ceiling, "at_least": True, "at_most": most},
    )


def _text(figure: Figure, amount: float) -> str:
    if figure is Figure.COST_USD:
        return f"${amount:,.2f}" if amount == round(amount, 2) else f"${amount:,.6f}".rstrip("0")
    if figure is Figure.DURATION:
        minutes, seconds = divmod(round(amount, 3), 60)
        parts = ((minutes // 60, "h"), (minutes % 60, "min"), (seconds, "s"))
        return " ".join(f"{number:g} {unit}" for number, unit in parts if number)
    noun = {Figure.TOKENS: "token", Figure.LLM_CALLS: "model call", Figure.TOOL_CALLS: "tool call"}[figure]
    return plural(int(amount), noun)


class CeilingScreen(Screen):
    """Fires once at each ceiling that a figure crosses. The agent may not be known, so any agent's counts."""

    usd: float = 0
    least_usd: float = 0
    tokens: int = 0
    calls: int = 0
    tool_spans: int = 0
    tool_requests: int = 0
    started_at: int = END_OF_TIME
    ended_at: int = 0
    crossed: int = 0

    def check(self, step: Step, tool_uses: Sequence[ToolUse], context: ScreenContext) -> bool:
        if not context.settings.ceilings:
            return False
        levels = context.cache.get("ceilings") or _levels(context)
        if step.kind is TOOL_STEP:
            self.tool_spans += 1
        elif step.kind is LLM_STEP and not failed(step):
            self.calls += 1
            self.tokens += _tokens(step)
            self.tool_requests += len(step.content.requests) if step.content else 0
            if levels[Figure.COST_USD]:
                found = price(step, context.settings)
                self.usd += found.usd if found else 0
                self.least_usd += found.least_usd if found else 0
        self.started_at = min(self.started_at, step.started_at)
        self.ended_at = max(self.ended_at, step.ended_at)
        # A tool call may be requested before its span arrives, or may have no span, so both counts fire.
        totals = (
            (Figure.COST_USD, _dollars(self.usd)),
            (Figure.COST_USD, _dollars(self.least_usd)),
            (Figure.TOKENS, self.tokens),
            (Figure.LLM_CALLS, self.calls),
            (Figure.TOOL_CALLS, self.tool_spans),
            (Figure.TOOL_CALLS, self.tool_requests),
            (Figure.DURATION, (self.ended_at - self.started_at) / SECOND),
        )
        before, self.crossed = self.crossed, sum(bisect_left(levels[each], total) for each, total in totals)
        return self.crossed > before


def _levels(context: ScreenContext) -> dict[Figure, list[float]]:
    """Compute and cache every agent's ceilings for each figure, lowest first."""
    entries = context.settings.ceilings.values()
    levels = context.cache["ceilings"] = {
        figure: sorted({_ceiling(entry, figure) for entry in entries} - {math.inf}) for figure in Figure
    }
    return levels


DETECTOR = Detector(
    kind=Kind.CEILING_PASSED,
    title="Runs are passing a ceiling",
    titles_by_subject={
        Figure.COST_USD: "Runs are passing their cost ceiling",
        Figure.TOKENS: "Runs are passing their token ceiling",
        Figure.LLM_CALLS: "Runs are passing their ceiling of model calls",
        Figure.TOOL_CALLS: "Runs are passing their ceiling of tool calls",
        Figure.DURATION: "Runs are passing their time ceiling",
    },
    blinded_by=(Gap.UNCHECKED_CEILING,),
    screen=CeilingScreen,
    assess=assess,
    extend=extend,
)
