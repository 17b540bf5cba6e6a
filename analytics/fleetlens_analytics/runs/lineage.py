"""What each span has from the spans above it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fleetlens_analytics.runs.tree import Tree
from fleetlens_core.model.step import Step, StepKind

# What instrumentations add to an agent's name to make a span's.
_AROUND_THE_NAME = re.compile(
    r"^invoke_agent\b ?|\.(a?run|agent|workflow|kickoff|invoke)$"
    r"|(?s:\.\S.*)?\._execute_core$"  # CrewAI puts the task's name after the role
)


class Lineage(NamedTuple):
    depth: int
    """Spans under a missing parent are deeper than all spans under a root."""
    scope: str
    """The nearest agent span, else the nearest missing ancestor, else ""."""
    agent: str
    enclosing: str
    """The nearest span above that is a call, a tool or an agent, else ""."""


def span_agent(step: Step) -> str:
    """The agent that an agent span stands for, going by its name where no attribute says."""
    if step.agent or step.dialect == "vercel":  # Vercel's spans are named after the SDK's functions
        return step.agent
    return _AROUND_THE_NAME.sub("", step.name)


def lineages(steps: Mapping[str, Step], tree: Tree) -> dict[str, Lineage]:
    children: dict[str, list[str]] = {}
    for child, parent in tree.parents.items():
        children.setdefault(parent, []).append(child)
    found = dict.fromkeys(tree.roots, Lineage(0, "", "", ""))
    for orphan in tree.orphans:
        found[orphan] = Lineage(len(steps), steps[orphan].parent_span_id, "", "")
    waiting = [span_id for span_id in found if span_id in children]
    while waiting:
        span_id = waiting.pop()
        step, above = steps[span_id], found[span_id]
        if step.kind is StepKind.AGENT:
            below = Lineage(above.depth + 1, span_id, span_agent(step) or above.agent, span_id)
        else:
            enclosing = span_id if step.kind in (StepKind.LLM, StepKind.TOOL) else above.enclosing
            below = Lineage(above.depth + 1, above.scope, step.agent or above.agent, enclosing)
        found.update(dict.fromkeys(children[span_id], below))
        waiting += [child for child in children[span_id] if child in children]
    return found
