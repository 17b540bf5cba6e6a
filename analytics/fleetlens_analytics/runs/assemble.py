"""Assembles a trace's steps into a run: its model calls, its tool calls and its summary."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from fleetlens_analytics.runs.agent_events import with_events_merged
from fleetlens_analytics.runs.calls import distinct_calls
from fleetlens_analytics.runs.environment_cost import add_environment_cost
from fleetlens_analytics.runs.gaps import add_span_gaps
from fleetlens_analytics.runs.identity import identify
from fleetlens_analytics.runs.merging import distinct_spans, failed
from fleetlens_analytics.runs.outcome import outcome, with_provider_error
from fleetlens_analytics.runs.prompts import add_prompt_variant
from fleetlens_analytics.runs.same_call import service
from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_analytics.runs.stops import add_stop_measures
from fleetlens_analytics.runs.tools import distinct_tools
from fleetlens_analytics.runs.totals import add_totals
from fleetlens_analytics.runs.tree import Ancestry, ancestries, build_tree, entry_points
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import COPY, WHOLE_TRACE, Note
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.model.stop import STOPPED
from fleetlens_core.settings import Settings

_MAX_NAMES = 200  # of tools, errors or services in one summary; real runs have a few dozen at most


def assemble(
    trace_id: str,
    steps: Sequence[Step],
    scores: Sequence[Score],
    notes: Sequence[Note],
    settings: Settings,
    learned: Learned,
) -> RunView:
    """Steps may repeat and may come in any order. This function does not change them."""
    spans = with_events_merged(distinct_spans(steps))
    tree = build_tree(spans, entry_points(settings, learned))
    run = Run(trace_id=trace_id, has_root=bool(tree.roots), spans=len(spans), orphans=len(tree.orphans))
    apply_scores(run, scores, settings)
    view = RunView(run=run, steps=spans, calls=[], tools=[], scopes={}, orphans=tree.orphans)
    view.notes, view.scores = list(notes), list(scores)
    if not spans:
        return view
    run.started_at = next(iter(spans.values())).started_at
    run.ended_at = max(step.ended_at for step in spans.values())
    run.services = _names(map(service, spans.values()))
    ancestry = ancestries(spans, tree)
    copies = {note.key for note in notes if note.kind == COPY}
    own = _without_copies(spans, copies, ancestry)
    run.is_run = any(step.kind is not StepKind.OTHER for step in own.values())
    if run.is_run:
        calls = distinct_calls(own, tree, ancestry)
        view.calls = _with_agents(with_provider_error(calls.calls, spans, tree), ancestry)
        view.tools = _with_agents(distinct_tools(own, view.calls, ancestry), ancestry)
        view.scopes = {
            step.span_id: ancestry[step.span_id].scope + step.thread for step in (*view.calls, *view.tools)
        }
        answered = [call for call in view.calls if not failed(call)]
        run.tool_calls = len(view.tools) if view.tools or _would_show_tools(view, answered) else None
        add_totals(view, calls, tree, ancestry, settings)
        _add_measures(view, answered)
        add_stop_measures(view)
        run.tools = _names(step.tool for step in view.tools)
        failures = [step for step in (*own.values(), *view.calls, *view.tools) if failed(step)]
        run.errors = _names(name for step in failures for name in (step.error.value, step.error_type))
        add_span_gaps(view)
        add_environment_cost(view, settings)
    identify(run, spans, ancestry, view.calls)
    add_prompt_variant(view, learned)
    if STOPPED not in run.measures:  # nobody knows how a stopped run would have ended
        run.outcome, failure = outcome(spans, tree, view.calls, view.tools)
        run.failure = failure.value
    return view


def _without_copies(
    spans: dict[str, Step], copies: set[str], ancestry: Mapping[str, Ancestry]
) -> dict[str, Step]:
    """Leave out the model calls that another trace counts, and the spans directly inside them."""
    if not copies:
        return spans
    if WHOLE_TRACE in copies:
        return {}
    return {
        span_id: step
        for span_id, step in spans.items()
        if span_id not in copies and ancestry[span_id].enclosing not in copies
    }


def _with_agents(steps: list[Step], ancestry: Mapping[str, Ancestry]) -> list[Step]:
    """Give each step that names no agent the agent of its ancestors."""
    return [
        replace(step, agent=agent) if not step.agent and (agent := ancestry[step.span_id].agent) else step
        for step in steps
    ]


def _names(names: Iterable[str]) -> list[str]:
    """Return the first `_MAX_NAMES` distinct names, sorted."""
    return sorted(list(dict.fromkeys(filter(None, names)))[:_MAX_NAMES])


def _add_measures(view: RunView, answered: Sequence[Step]) -> None:
    measures = view.run.measures
    if reasons := {call.finish_reason for call in answered if call.finish_reason}:
        measures["truncated"] = float("length" in reasons)
    if parsed := {step.malformed for step in view.steps.values() if step.malformed is not None}:
        measures["malformed"] = float(True in parsed)


def _would_show_tools(view: RunView, answered: Sequence[Step]) -> bool:
    """Return True if the spans would show a tool call, so that seeing none means that there was none."""
    if not answered:
        return False
    if all(call.content and (call.content.output or call.content.requests) for call in answered):
        return True
    traces_agents = any(step.kind is StepKind.AGENT for step in view.steps.values())
    return traces_agents and all(call.finish_reason != "tool_calls" for call in answered)
