"""Finds the spans that drive a loop, so that stopping it spares the trace's other work."""

from collections import defaultdict

from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.runs.view import RunView

_MIN_CHILDREN = 3  # a loop in one agent may spill into the next, which does not make their parent loop
_MAX_SPANS = 50


def looping_spans(view: RunView, loops: list[Loop]) -> dict[str, bool]:
    """Return the spans of the confirmed loops, each with whether it still loops. "" is the whole trace."""
    found: dict[str, bool] = {}
    for loop in sorted(loops, key=lambda each: (each.ongoing, each.rounds[-1][-1].ended_at), reverse=True):
        if loop.confirmed_by:
            for span_id in _drivers(view, loop):
                found.setdefault(span_id, loop.ongoing)
    return dict(list(found.items())[:_MAX_SPANS])


def _drivers(view: RunView, loop: Loop) -> list[str]:
    """A span drives a loop if several of its children are rounds, or contain rounds.

    That is an agent above its calls, or a graph above its nodes. It has usually not arrived, but its children
    name it. What is above a missing span is not known, so it counts as a child of the whole trace.
    """
    children: dict[str, set[str]] = defaultdict(set)
    for steps in loop.rounds:
        at = steps[-1].span_id
        while at:
            parent = view.steps[at].parent_span_id if at in view.steps else ""
            if at in children[parent]:
                break
            children[parent].add(at)
            at = parent
    last = loop.rounds[-1][-1]
    agent = view.scopes.get(last.span_id, "").removesuffix(last.thread)
    return [span_id for span_id, own in children.items() if len(own) >= _MIN_CHILDREN] or [agent]
