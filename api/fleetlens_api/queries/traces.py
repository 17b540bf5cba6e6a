"""A trace's spans, and pinning it."""

import msgspec

from fleetlens_analytics.runs.tree import Tree, build_tree, entry_points
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Model
from fleetlens_api.models.span import MissingParent, TracePage, span_model
from fleetlens_api.paging import decode_cursor, encode_cursor
from fleetlens_api.queries.standing import Standing, standing
from fleetlens_core.feed import Stream, write_batch
from fleetlens_core.learned import Learned
from fleetlens_core.rows.run import State
from fleetlens_core.rows.step import Step
from fleetlens_core.rows.verdict import Pin
from fleetlens_core.settings import Settings
from fleetlens_core.spans import both_tables, read_spans
from fleetlens_core.spans.stored import Origin
from fleetlens_core.store import Store

MOST_SPANS = 5000
"""Nearly every run fits in one page, and a page of spans with content is about 35 MB."""

_PARENT_IS_REMOTE = 0x200  # in an OTLP span's flags
_DROPPED = "was dropped by sampling, and its spans have left the hot window (sampling.hot_window)"


class Pinned(Model):
    trace_id: str
    received: bool
    """Whether Fleetlens has examined any of its spans yet. A pin also holds for a trace that comes later."""


def get_trace(
    store: Store, settings: Settings, trace_id: str, *, cursor: str | None = None, limit: int = MOST_SPANS
) -> TracePage:
    after = decode_cursor(cursor, str) if cursor else ""
    trace = readable(store, settings, trace_id)
    spans = read_spans(store, trace_id, after=after, limit=limit + 1, limits=settings.queries.limits())
    # Read after the spans, so that it covers every one of them.
    total, tree = trace_tree(store, settings, trace_id)
    page = spans[:limit]
    missing: dict[str, list[str]] = {}
    for span in page:
        if span.span_id in tree.orphans:
            missing.setdefault(span.parent_span_id, []).append(span.span_id)
    parentless = None if trace.summary is None or trace.summary.state is State.OPEN else True
    return TracePage(
        trace_id=trace_id,
        total_spans=total,
        spans=[span_model(s, orphan=parentless if s.span_id in tree.orphans else False) for s in page],
        missing_parents=[MissingParent(span_id=each, children=missing[each]) for each in sorted(missing)],
        next=encode_cursor(page[-1].span_id) if len(spans) > limit else None,
    )


def readable(store: Store, settings: Settings, trace_id: str) -> Standing:
    """Refuses, with the reason, a trace whose spans cannot be read."""
    trace = standing(store, settings, trace_id)
    limits = settings.queries.limits()
    # Part of a trace that is dropped for good may still be hot. It would look whole, so it is not served.
    if trace.dropped_for_good:
        why = _DROPPED
    elif store.rows(
        f"SELECT 1 FROM {both_tables('span_id', 'trace_id = {id:String}')} LIMIT 1", {"id": trace_id}, limits
    ):
        return trace
    elif trace.verdict is None:
        why = "has not arrived, or it has expired"
    else:
        why = "was kept, but its spans have expired (retention.spans)" if trace.verdict.kept else _DROPPED
    remains = f" Its summary is at /api/v1/runs/{trace_id}." if trace.summary and trace.summary.is_run else ""
    raise ApiError(Code.NOT_FOUND, f"Trace {trace_id} {why}.{remains}")


def trace_tree(store: Store, settings: Settings, trace_id: str) -> tuple[int, Tree]:
    """The number of spans and where each hangs. Made from the spans, which outlast their steps."""
    columns = "span_id, parent_span_id, flags, start_time, end_time, resource"
    rows = store.rows(
        "SELECT span_id, parent_span_id, start_time,"
        f" if(bitAnd(flags, {_PARENT_IS_REMOTE}) != 0, toString(resource), NULL)"
        f" FROM {both_tables(columns, 'trace_id = {id:String}')} ORDER BY end_time",
        {"id": trace_id},
        settings.queries.limits(),
    )
    labels = {resource: _service(resource) for resource in {row[3] for row in rows}}
    steps = {
        span_id: Step(
            trace_id=trace_id,
            span_id=span_id,
            parent_span_id=parent,
            started_at=started_at,
            parent_remote=resource is not None,
            resource_labels=labels[resource],
        )
        for span_id, parent, started_at, resource in rows
    }
    learned = Learned()
    if any(step.parent_remote and step.parent_span_id not in steps for step in steps.values()):
        learned.refresh(store)
    return len(steps), build_tree(steps, entry_points(settings, learned))


def _service(resource: str | None) -> dict[str, str]:
    attributes = msgspec.json.decode(resource or "{}", type=Origin).attributes
    return {"service": str(attributes.get("service.name", ""))}


def pin_trace(store: Store, settings: Settings, trace_id: str) -> Pinned:
    trace = standing(store, settings, trace_id)
    if trace.dropped_for_good:
        raise ApiError(Code.CONFLICT, f"It is too late to pin: trace {trace_id} {_DROPPED}.")
    write_batch(store, Stream.FINDINGS, "pins", [Pin(trace_id=trace_id)])
    return Pinned(trace_id=trace_id, received=trace.summary is not None)
