"""Separates agents that work side by side, and joins those that take turns."""

import heapq
from collections import defaultdict

from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.run import State
from fleetlens_core.model.step import Step, StepKind


def lanes(view: RunView, steps: list[Step]) -> list[list[Step]]:
    """Each lane is a sequence of scopes that do not overlap in time. It keeps the order of `steps`."""
    deciding = {view.scopes.get(call.span_id, "") for call in view.calls}
    scopes: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        scope = view.scopes.get(step.span_id, "")
        # A scope without a model call is a graph node whose span has not arrived, not an agent.
        scopes[scope if scope in deciding else ""].append(step)
    found: list[list[Step]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for scope, members in scopes.items():
        while busy and busy[0][0] <= members[0].started_at:
            free.append(heapq.heappop(busy)[1])
        if not free:
            free.append(len(found))
            found.append([])
        lane = free.pop()
        found[lane] += members
        # An agent whose span has not arrived may still be at work.
        if not scope or scope in view.steps or view.run.state is not State.OPEN:
            heapq.heappush(busy, (max(step.ended_at for step in members), lane))
    return found


def in_order(calls: list[Step], tools: list[Step]) -> list[Step]:
    """By start. A tool recovered from messages follows the call whose id it has."""
    return sorted(
        calls + tools, key=lambda step: (step.started_at, step.ended_at, step.kind is StepKind.TOOL)
    )
