"""The span tree of a trace: its roots, its orphans, and what each span inherits from its ancestors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fleetlens_core.conventions.registry import WITH_GENERIC_SPAN_NAMES
from fleetlens_core.conventions.vocabulary import AGENT_SPAN_DECORATION
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings

ENTRY_POINTS = "entry_points"
"""The learned topic that says, by service, whether the service's callers never export their spans."""

_AROUND_THE_NAME = re.compile(AGENT_SPAN_DECORATION)


@dataclass(frozen=True)
class Tree:
    parents: dict[str, str]
    """The parent of each span whose parent has arrived. Cycles are cut, so every walk up the tree ends."""
    roots: list[str]
    """Top-level spans, earliest first."""
    orphans: set[str]
    """Spans whose parent is expected but has not arrived."""

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """The children of each span that has any."""
        children: dict[str, list[str]] = {}
        for child, parent in self.parents.items():
            children.setdefault(parent, []).append(child)
        return children


class Ancestry(NamedTuple):
    """What a span inherits from the spans above it."""

    depth: int
    """Spans under a missing parent count as deeper than all spans under a root."""
    scope: str
    """The id of the nearest agent span, or else of the missing ancestor. Empty if there is neither."""
    agent: str
    enclosing: str
    """The id of the nearest ancestor that is a model call, a tool call or an agent. Empty if none is."""


def entry_points(settings: Settings, learned: Learned) -> Callable[[str], bool]:
    """Return a function that is True for a service whose remote parent spans are not expected to arrive."""
    configured = settings.sampling.entry_points
    return lambda service: service in configured or bool(learned.get(ENTRY_POINTS, service, bool))


def build_tree(steps: Mapping[str, Step], is_entry_point: Callable[[str], bool]) -> Tree:
    parents: dict[str, str] = {}
    roots: list[str] = []
    orphans: set[str] = set()
    for span_id, step in steps.items():
        parent = step.parent_span_id
        if parent in steps:
            parents[span_id] = parent
        elif not parent or (step.parent_remote and is_entry_point(step.resource_labels.get("service", ""))):
            roots.append(span_id)
        else:
            orphans.add(span_id)
    orphans.update(cut_cycles(parents))
    roots.sort(key=lambda span_id: (steps[span_id].started_at, span_id))
    return Tree(parents, roots, orphans)


def cut_cycles(parents: dict[str, str]) -> list[str]:
    """Cut each cycle above its lowest span id, and return those ids. A span can be its own parent."""
    walk_of: dict[str, str] = {}
    cut: list[str] = []
    for start in parents.keys() & parents.values():  # a leaf is in no cycle
        at = start
        while at in parents and at not in walk_of:
            walk_of[at] = start
            at = parents[at]
        if at in parents and walk_of[at] == start:
            cycle = [at]
            while parents[cycle[-1]] != at:
                cycle.append(parents[cycle[-1]])
            cut.append(min(cycle))
    for span_id in cut:
        del parents[span_id]
    return cut


def remote_parents(steps: Mapping[str, Step]) -> dict[str, bool]:
    """For each service that was called remotely, return whether a caller's span has arrived."""
    arrived: dict[str, bool] = {}
    for step in steps.values():
        if step.parent_remote and step.parent_span_id:
            service = step.resource_labels.get("service", "")
            arrived[service] = arrived.get(service, False) or step.parent_span_id in steps
    return arrived


def span_agent(step: Step) -> str:
    """Return the agent's name for an agent span: from an attribute, or else from the span's name."""
    if step.agent or step.dialect in WITH_GENERIC_SPAN_NAMES:
        return step.agent
    return _AROUND_THE_NAME.sub("", step.name)


def ancestries(steps: Mapping[str, Step], tree: Tree) -> dict[str, Ancestry]:
    """Return the ancestry of every span. The walk is not recursive, because a trace can be very deep."""
    children = tree.children
    found = dict.fromkeys(tree.roots, Ancestry(0, "", "", ""))
    for orphan in tree.orphans:
        found[orphan] = Ancestry(len(steps), steps[orphan].parent_span_id, "", "")
    waiting = [span_id for span_id in found if span_id in children]
    while waiting:
        span_id = waiting.pop()
        step, above = steps[span_id], found[span_id]
        if step.kind is StepKind.AGENT:
            below = Ancestry(above.depth + 1, span_id, span_agent(step) or above.agent, span_id)
        else:
            enclosing = span_id if step.kind in (StepKind.LLM, StepKind.TOOL) else above.enclosing
            below = Ancestry(above.depth + 1, above.scope, step.agent or above.agent, enclosing)
        found.update(dict.fromkeys(children[span_id], below))
        waiting += [child for child in children[span_id] if child in children]
    return found
