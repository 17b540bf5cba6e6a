"""Where each span hangs: under a parent, at the top, or under a parent that is missing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fleetlens_core.model.step import Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

ENTRY_POINTS = "entry_points"
"""The topic under which it is learned, by service, that its callers export no spans."""


@dataclass(frozen=True)
class Tree:
    parents: dict[str, str]
    """Each span's parent, where that has arrived. Cycles are cut, so every walk up ends."""
    roots: list[str]
    """Top-level spans, earliest first."""
    orphans: set[str]


def entry_points(settings: Settings, learned: Learned) -> Callable[[str], bool]:
    """A test of whether a service's remote parents are not expected to arrive."""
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
    """Remove the parent of each cycle's lowest id, and return those ids. A self-parent is a cycle."""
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
