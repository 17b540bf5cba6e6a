"""Splits a run into *lanes*: sequences of steps that happened one after another.

Agents that work in parallel are in separate lanes. Agents that take turns share a lane, and so do an agent
and the agents that it calls and waits for.
"""

import heapq
from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise

from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.run import State
from fleetlens_core.model.step import NO_CONTENT, Content, Step, StepKind


def split_into_lanes(view: RunView, steps: list[Step]) -> list[list[Step]]:
    """Each lane keeps the order of `steps`."""
    with_model_calls = {view.scopes.get(call.span_id, "") for call in view.calls}
    scopes: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        scope = view.scopes.get(step.span_id, "")
        # A scope without a model call is not an agent. It is a graph node whose span has not arrived.
        scopes[scope if scope in with_model_calls else ""].append(step)
    found: list[list[Step]] = []
    busy: list[tuple[int, int]] = []  # a heap of (the time until which the lane is in use, its index)
    free: list[int] = []
    step_before = {id(later): id(earlier) for earlier, later in pairwise(steps)}
    lane_of: dict[int | None, int] = {}
    for scope, members in scopes.items():
        while busy and busy[0][0] <= members[0].started_at:
            free.append(heapq.heappop(busy)[1])
        lane = lane_of.get(step_before.get(id(members[0])))
        if lane is not None and lane not in free and scope in view.steps and _fill_gap(found[lane], members):
            lane_of |= dict.fromkeys(map(id, members), lane)
            continue
        if not free:
            free.append(len(found))
            found.append([])
        lane = free.pop()
        found[lane] += members
        lane_of |= dict.fromkeys(map(id, members), lane)
        # An agent whose span has not arrived may still be working, so its lane is not reused.
        if not scope or scope in view.steps or view.run.state is not State.OPEN:
            heapq.heappush(busy, (max(step.ended_at for step in members), lane))
    return found


def _fill_gap(lane: list[Step], members: list[Step]) -> bool:
    """Put one agent's steps into the lane, if the lane is idle from the first of them to the last."""
    start, end = members[0].started_at, max(step.ended_at for step in members)
    at = bisect_left(lane, start, key=lambda step: step.started_at)
    if at == 0 or lane[at - 1].ended_at > start or (at < len(lane) and lane[at].started_at < end):
        return False
    lane[at:at] = members
    return True


def in_order(calls: list[Step], tools: list[Step]) -> list[Step]:
    """Sort by start time. A tool call recovered from messages comes after the call that requested it."""
    return sorted(
        calls + tools, key=lambda step: (step.started_at, step.ended_at, step.kind is StepKind.TOOL)
    )


def content(step: Step) -> Content:
    return step.content or NO_CONTENT


def tokens_of(call: Step) -> int:
    return (call.input_tokens or 0) + (call.output_tokens or 0)
