"""A trace's spans, and pinning it."""

from typing import NamedTuple

from fleetlens_analytics.runs.tree import Tree, build_tree, entry_points
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models import Model
from fleetlens_api.models.span import MissingParent, TracePage, span_model
from fleetlens_api.paging import decode_cursor, encode_cursor
from fleetlens_api.services.standing import Standing, standing
from fleetlens_core.model.run import State
from fleetlens_core.model.span import Origin
from fleetlens_core.model.step import Step
from fleetlens_core.model.verdict import Pin
from fleetlens_core.queries.learned import Learned
from fleetlens_core.queries.spans import (
    SPAN_BYTES,
    StoredSpan,
    both_tables,
    ids_that_fit,
    origin_key,
    read_origins,
    select_spans,
)
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Stream, write_batch

MOST_SPANS = 5000
"""Nearly every run fits in one page, and a page of spans with content is about 35 MB."""

_MOST_BYTES = 40 * 2**20  # a page ends sooner if its spans, or the resource that each repeats, are large
_PARENT_IS_REMOTE = 0x200  # in an OTLP span's flags
_OF_TRACE = "trace_id = {id:String}"
_DROPPED = "was dropped by sampling, and its spans have left the hot window (sampling.hot_window)"


class Pinned(Model):
    trace_id: str
    received: bool
    """Whether Fleetlens has examined any of its spans yet. A pin also holds for a trace that comes later."""


class _Outlined(NamedTuple):
    span_id: str
    parent_span_id: str
    started_at: int
    resource: str | None
    """Its `origin_key`, only where the parent is remote."""
    inserted_at: int
    size: int


def get_trace(
    store: Store, settings: Settings, trace_id: str, *, cursor: str | None = None, limit: int = MOST_SPANS
) -> TracePage:
    after = decode_cursor(cursor, str) if cursor else ""
    trace = standing(store, settings, trace_id)
    outline = [] if trace.dropped_for_good else _outline(store, settings, trace_id)
    if not outline:
        raise _refusal(trace, trace_id)
    total, tree = _tree(store, settings, trace_id, outline)
    rest = sorted({each.span_id: each.size for each in outline if each.span_id > after}.items())
    ids = ids_that_fit(rest[:limit], _MOST_BYTES)
    page = _whole_spans(store, settings, trace_id, outline, ids) if ids else []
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
        next=encode_cursor(ids[-1]) if len(rest) > len(ids) else None,
    )


def readable(store: Store, settings: Settings, trace_id: str) -> Standing:
    """Refuses, with the reason, a trace whose spans cannot be read."""
    trace = standing(store, settings, trace_id)
    stored = f"SELECT 1 FROM {both_tables('span_id', _OF_TRACE)} LIMIT 1"
    if trace.dropped_for_good or not store.rows(stored, {"id": trace_id}, settings.queries.limits()):
        raise _refusal(trace, trace_id)
    return trace


def _refusal(trace: Standing, trace_id: str) -> ApiError:
    """Part of a trace that is dropped for good may still be hot. It would look whole, so it is not served."""
    if trace.verdict is None:
        why = "has not arrived, or it has expired"
    else:
        why = "was kept, but its spans have expired (retention.spans)" if trace.verdict.kept else _DROPPED
    remains = f" Its summary is at /api/v1/runs/{trace_id}." if trace.summary and trace.summary.is_run else ""
    return ApiError(Code.NOT_FOUND, f"Trace {trace_id} {why}.{remains}")


def trace_tree(store: Store, settings: Settings, trace_id: str) -> tuple[int, Tree]:
    """The number of spans and where each hangs. Made from the spans, which outlast their steps."""
    return _tree(store, settings, trace_id, _outline(store, settings, trace_id))


def _outline(store: Store, settings: Settings, trace_id: str) -> list[_Outlined]:
    """Every stored row of the trace, repeats included, without its content."""
    columns = "span_id, parent_span_id, flags, start_time, end_time, inserted_at"
    columns += f", {origin_key('resource')} AS resource_key, {SPAN_BYTES} AS size"
    rows = store.rows(
        "SELECT span_id, parent_span_id, start_time,"
        f" if(bitAnd(flags, {_PARENT_IS_REMOTE}) != 0, toString(resource_key), NULL), inserted_at, size"
        f" FROM {both_tables(columns, _OF_TRACE)} ORDER BY end_time",
        {"id": trace_id},
        settings.queries.limits(),
    )
    return [_Outlined(*row) for row in rows]


def _whole_spans(
    store: Store, settings: Settings, trace_id: str, outline: list[_Outlined], ids: list[str]
) -> list[StoredSpan]:
    """Looks first only in the partitions that the outline came from. The sweep may have moved them since."""
    times, wanted = [each.inserted_at for each in outline], set(ids)
    values = {"id": trace_id, "first": ids[0], "last": ids[-1], "from": min(times), "to": max(times)}
    page = f"{_OF_TRACE} AND span_id BETWEEN {{first:String}} AND {{last:String}}"
    for condition in (f"{page} AND inserted_at BETWEEN {{from:Int64}} AND {{to:Int64}}", page):
        found = select_spans(store, condition, values, settings.queries.limits())
        spans = [span for span in found if span.span_id in wanted]
        if len(spans) == len(wanted):
            break
    return spans


def _tree(store: Store, settings: Settings, trace_id: str, outline: list[_Outlined]) -> tuple[int, Tree]:
    labels: dict[str | None, dict[str, str]] = {}
    if any(each.resource for each in outline):
        remote = f"{_OF_TRACE} AND bitAnd(flags, {_PARENT_IS_REMOTE}) != 0"
        origins = read_origins(store, remote, {"id": trace_id}, settings.queries.limits())
        labels = {key: _service(origin) for key, origin in origins.items()}
    steps = {
        span_id: Step(
            trace_id=trace_id,
            span_id=span_id,
            parent_span_id=parent,
            started_at=started_at,
            parent_remote=resource is not None,
            resource_labels=labels.get(resource, {"service": ""}),
        )
        for span_id, parent, started_at, resource, *_ in outline
    }
    learned = Learned()
    if any(step.parent_remote and step.parent_span_id not in steps for step in steps.values()):
        learned.refresh(store)
    return len(steps), build_tree(steps, entry_points(settings, learned))


def _service(resource: Origin) -> dict[str, str]:
    return {"service": str(resource.attributes.get("service.name", ""))}


def pin_trace(store: Store, settings: Settings, trace_id: str) -> Pinned:
    trace = standing(store, settings, trace_id)
    if trace.dropped_for_good:
        raise ApiError(Code.CONFLICT, f"It is too late to pin: trace {trace_id} {_DROPPED}.")
    write_batch(store, Stream.FINDINGS, "pins", [Pin(trace_id=trace_id)])
    return Pinned(trace_id=trace_id, received=trace.summary is not None)
