"""Finds a run's agent, model, session, user and other dimensions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fleetlens_analytics.runs.tree import Ancestry, span_agent
from fleetlens_core.conventions.registry import CODING_AGENTS
from fleetlens_core.conventions.vocabulary import UNNAMED_GRAPH
from fleetlens_core.model.dimensions import LABELS
from fleetlens_core.model.run import Run
from fleetlens_core.model.step import Step, StepKind


def identify(
    run: Run, steps: Mapping[str, Step], ancestry: Mapping[str, Ancestry], calls: Sequence[Step]
) -> None:
    """Fill in the run's identity from its spans.

    If values conflict, a span attribute wins over a resource attribute, a span wins over the spans below
    it, and then the span that started first wins.
    """
    ranked = sorted(steps.values(), key=lambda step: ancestry[step.span_id].depth)
    known: dict[str, str] = {}
    for step in reversed(ranked):
        known |= step.resource_labels
    # A coding agent often names only its sub-agents.
    naming = [s for s in ranked if s.dialect not in CODING_AGENTS or not s.parent_span_id]
    stated = {**_models(ranked, ancestry, calls), "agent": _first(step.agent for step in naming)}
    known.update((name, value) for name, value in stated.items() if value)
    for step in reversed(ranked):
        known |= step.labels
    if "agent" not in known and (agent := _from_span_names(naming) or known.get("service")):
        known["agent"] = agent
    run.dimensions = {name: value for name, value in sorted(known.items()) if name not in LABELS}
    run.labels = {name: value for name, value in sorted(known.items()) if name in LABELS}
    run.agent, run.service, run.model = (known.get(name, "") for name in ("agent", "service", "model"))
    run.name = ranked[0].name
    run.session_id = _first(step.session_id for step in ranked)
    run.user_id = _first(step.user_id for step in ranked)
    run.trace_state = ranked[0].trace_state if run.has_root else _first(step.trace_state for step in ranked)


def _first(values: Iterable[str]) -> str:
    return next(filter(None, values), "")


def _from_span_names(ranked: Sequence[Step]) -> str:
    """Return the name of the outermost agent span or named graph. A graph is the span above its nodes."""
    above_nodes = {step.parent_span_id for step in ranked if step.in_graph}
    for step in ranked:
        is_graph = step.kind is StepKind.CHAIN and step.span_id in above_nodes and not step.in_graph
        name = span_agent(step) if is_graph or step.kind is StepKind.AGENT else ""
        if name and not (is_graph and name == UNNAMED_GRAPH):
            return name
    return ""


def _models(
    ranked: Sequence[Step], ancestry: Mapping[str, Ancestry], calls: Sequence[Step]
) -> dict[str, str]:
    """Use the root's model, or else the model that most calls asked for. The earliest wins a tie."""
    top = ranked[0]
    model = top.model if ancestry[top.span_id].depth == 0 else ""
    if not model:
        asked = Counter(filter(None, (call.model or call.response_model for call in calls)))
        agents = (step.model for step in ranked if step.kind is StepKind.AGENT)
        model = max(asked, key=asked.__getitem__) if asked else _first(agents)
    # Frameworks name themselves as the provider on their own spans, so prefer the model calls' provider.
    served = [call for call in calls if (call.model or call.response_model) == model] or [*calls, top]
    return {
        "model": model,
        "response_model": _first(call.response_model for call in served),
        "provider": _first(call.provider for call in served),
    }
