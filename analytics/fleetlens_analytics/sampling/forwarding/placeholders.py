"""Marked stand-ins for parents that never arrived. They are forwarded and never stored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fleetlens_core.model.attribute_values import ValueType
from fleetlens_core.model.span import Origin, StoredSpan

_SCOPE = Origin(name="fleetlens")
_INTERNAL = 1


@dataclass(frozen=True, kw_only=True)
class Placeholder:
    span_id: str
    parent_span_id: str
    child_id: str
    """The orphan whose resource it borrows, so that it shows under the same service."""
    start_time: int
    end_time: int

    def above(self, child: StoredSpan) -> StoredSpan:
        return StoredSpan(
            trace_id=child.trace_id,
            span_id=self.span_id,
            parent_span_id=self.parent_span_id,
            trace_state=child.trace_state,
            name="(missing span)",
            kind=_INTERNAL,
            start_time=self.start_time,
            end_time=self.end_time,
            span_keys=("fleetlens.placeholder",),
            span_types=(ValueType.BOOL,),
            span_values=("true",),
            resource=child.resource,
            resource_schema_url=child.resource_schema_url,
            scope=_SCOPE,
        )


def is_placeholder(span: StoredSpan) -> bool:
    return span.scope is _SCOPE


def missing_parents(spans: Sequence[tuple[str, str, int, int]]) -> list[Placeholder]:
    """From the id, parent id, start and end of each span in a trace.

    A placeholder spans its orphans. Its own parent is unknown, so it goes under the root if there is one.
    """
    present = {span_id for span_id, *_ in spans}
    root_id = next((span_id for span_id, parent_id, *_ in spans if not parent_id), "")
    orphans: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for span_id, parent_id, start, end in spans:
        if parent_id and parent_id not in present:
            orphans[parent_id].append((start or end, max(start, end), span_id))
    return [
        Placeholder(
            span_id=parent_id,
            parent_span_id=root_id,
            child_id=min(children)[2],
            start_time=min(children)[0],
            end_time=max(end for _, end, _ in children),
        )
        for parent_id, children in orphans.items()
    ]
