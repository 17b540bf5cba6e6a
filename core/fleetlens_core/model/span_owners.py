"""The rule that says whose a span is, and so whose a run is. It applies to each dimension separately.

1. A span has the values that it or its resource names. A shared service's name does not count.
2. If it names none, it has its parent's.
3. A root that names none has every value that the trace names.
4. So has a span whose parent is missing, but only if its own service names a value, or if it is an entry to
   the trace and a span below it names one. Otherwise the missing parent may be another team's, so the span
   has no owner.

A run has every value that its spans have. If one span has no owner, the run's is not known.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from fleetlens_core.model.dimensions import SENDER_AGENT
from fleetlens_core.model.owners import OWNER_DIMENSIONS, Owners, owners_from

OWNER_LABELS = {**{name: name for name in OWNER_DIMENSIONS}, SENDER_AGENT: "agent"}
"""The labels that name an owner, each with its dimension. `Step.agent` names an agent too."""


class Claimant(Protocol):
    """The part of a step that says whose it is."""

    span_id: str
    parent_span_id: str
    parent_remote: bool
    agent: str
    labels: dict[str, str]
    resource_labels: dict[str, str]


def owners_of_spans(steps: Collection[Claimant], shared_services: Collection[str]) -> dict[str, Owners]:
    """Return each span's owners, by its id. A span in a cycle of parents is left out."""
    tree = _Tree(steps, shared_services)
    found: dict[str, Owners] = {}
    for top in tree.tops:
        for step in tree.down_from(top):
            inherited = tree.inherited_by(top) if step is top else found[step.parent_span_id]
            found[step.span_id] = inherited | _named_by(tree.copies[step.span_id], shared_services)
    return found


def owners_of_run(steps: Collection[Claimant], agent: str, shared_services: Collection[str]) -> Owners:
    """`agent` is the run's name for its agent, which may come from the name of a span or a service."""
    owners = _named_by(steps, shared_services)
    own = list(_own(steps, shared_services))
    if agent and not (own and all(SENDER_AGENT in step.resource_labels for step in own)):
        owners["agent"] = sorted({agent, *owners.get("agent", ())})
    if len({_service(step) for step in steps}) > 1:  # otherwise every span has an owner if any has
        tree = _Tree(steps, shared_services)
        for name in {name for top in tree.tops for name in tree.named.keys() - tree.inherited_by(top).keys()}:
            del owners[name]
    return owners_from(owners)


class _Tree:
    def __init__(self, steps: Collection[Claimant], shared_services: Collection[str]) -> None:
        self._shared = shared_services
        self.named = _named_by(steps, shared_services)
        self.copies = _grouped((step.span_id, step) for step in steps)
        # The step of a log event has its span's id, but no parent.
        spans = [max(copies, key=lambda each: each.parent_span_id) for copies in self.copies.values()]
        self.tops = [span for span in spans if span.parent_span_id not in self.copies]
        self._children = _grouped((span.parent_span_id, span) for span in spans)
        by_service = _grouped((_service(step), step) for step in _own(steps, shared_services))
        self._named_in = {service: _named_by(own, ()) for service, own in by_service.items()}

    def down_from(self, top: Claimant) -> Iterator[Claimant]:
        """Yield the span and all below it, each after its parent."""
        waiting = [top]
        while waiting:
            yield (span := waiting.pop())
            waiting += self._children.get(span.span_id, ())

    def inherited_by(self, top: Claimant) -> Owners:
        """Apply rules 3 and 4."""
        if not top.parent_span_id:
            return self.named
        is_entry = top.parent_remote or _service(top) in self._shared
        below = _named_by(self.down_from(top), self._shared) if is_entry else {}
        in_service = self._named_in.get(_service(top), {})
        return {name: values for name, values in self.named.items() if name in in_service or name in below}


def _named_by(steps: Iterable[Claimant], shared_services: Collection[str]) -> Owners:
    pairs: set[tuple[str, str]] = set()
    for step in steps:
        pairs.update(step.labels.items(), step.resource_labels.items(), (("agent", step.agent),))
    pairs.difference_update(("service", each) for each in shared_services)
    values: dict[str, set[str]] = defaultdict(set)
    for label, value in pairs:
        if value and label in OWNER_LABELS:
            values[OWNER_LABELS[label]].add(value)
    return {name: sorted(each) for name, each in sorted(values.items())}


def _own(steps: Iterable[Claimant], shared_services: Collection[str]) -> Iterator[Claimant]:
    return (step for step in steps if _service(step) not in shared_services)


def _service(step: Claimant) -> str:
    return step.resource_labels.get("service", "")


def _grouped(pairs: Iterable[tuple[str, Claimant]]) -> Mapping[str, list[Claimant]]:
    groups: dict[str, list[Claimant]] = {}
    for key, step in pairs:
        groups.setdefault(key, []).append(step)
    return groups
