"""Reads a trace's spans, explains why they are gone if they are, and pins and unpins traces."""

from dataclasses import dataclass

from fleetlens_analytics.runs.tree import Tree, build_tree, entry_points
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.traces import MissingParent, Pinned, Span, TracePage, span_model
from fleetlens_api.services.parameters import decode_cursor, encode_cursor
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.registry import active_conventions, fact_attributes
from fleetlens_core.conventions.transcript import Transcript, transcript
from fleetlens_core.conventions.vocabulary import ANSWER_TOOLS
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.model.verdict import Pin, Reason, Verdict
from fleetlens_core.queries import spans
from fleetlens_core.queries.learned import read_learned
from fleetlens_core.queries.notes import is_erased
from fleetlens_core.queries.pins import pins_of_traces, publish_pins
from fleetlens_core.queries.spans import SpanOutline
from fleetlens_core.queries.spans import SpanTiming as SpanTiming  # for callers of get_timeline
from fleetlens_core.queries.steps import step_of_span
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.queries.verdicts import read_verdicts
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

MAX_SPANS_PER_PAGE = 5000
"""Nearly every run fits in one page. A full page of spans with content is about 35 MB."""

_MAX_PAGE_BYTES = 40 * 2**20  # a page ends early if its spans, or the resource repeated in each, are large
_MAX_NAME_LENGTH = 200
_DROPPED = "was dropped by sampling, and its spans have left the hot window (sampling.hot_window)"


@dataclass(frozen=True)
class TraceStatus:
    """What Fleetlens knows about a trace, apart from its spans."""

    trace_id: str
    summary: Run | None
    verdict: Verdict | None

    @property
    def is_final(self) -> bool:
        """True if the trace has left the hot window, so that a pin no longer decides whether it is kept."""
        return self.verdict is not None and self.verdict.final

    @property
    def permanently_dropped(self) -> bool:
        """If True, remaining spans are not served, because a partial trace would look complete."""
        return self.verdict is not None and self.verdict.final and not self.verdict.kept

    @property
    def why_no_spans(self) -> str:
        """The explanation to give if the trace has no spans to read."""
        if self.verdict is None:
            reason = "has not arrived, or it has expired"
        elif self.verdict.kept:
            reason = "was kept, but its spans have expired (retention.spans)"
        else:
            reason = _DROPPED
        return f"Trace {self.trace_id} {reason}."


@dataclass(frozen=True)
class SpanDetail:
    span: Span
    step: Step | None
    """None if the step has expired, or the trace has not been analysed yet."""
    transcript: Transcript
    tool: str
    """The name of the tool that the span ran, or ""."""
    dropped_attributes: int
    """How many attributes the sender left out."""


def trace_status(store: Store, settings: Settings, trace_id: str) -> TraceStatus:
    """Refuse an erased trace here, so that late spans are never shown before they too are deleted."""
    limits = settings.queries.limits()
    if is_erased(store, trace_id, limits):
        raise ApiError(Code.NOT_FOUND, f"Trace {trace_id} was erased.")
    first_seen = first_seen_times(store, [trace_id], limits)
    summary = read_summaries(store, first_seen, limits).get(trace_id)
    return TraceStatus(trace_id, summary, read_verdicts(store, first_seen, limits).get(trace_id))


def require_inside(store: Store, trace: TraceStatus) -> None:
    """A limited caller cannot act on a trace before it arrives, because it may turn out to be another's."""
    if store.within and trace.summary is None:
        raise ApiError(Code.NOT_FOUND, trace.why_no_spans)


def has_readable_spans(store: Store, settings: Settings, trace: TraceStatus) -> bool:
    return not trace.permanently_dropped and spans.has_spans(store, trace.trace_id, settings.queries.limits())


def require_spans(store: Store, settings: Settings, trace_id: str) -> TraceStatus:
    """Return the trace's status, or raise an error that says why its spans cannot be read."""
    trace = trace_status(store, settings, trace_id)
    if not has_readable_spans(store, settings, trace):
        raise _no_spans_error(trace)
    return trace


def _no_spans_error(trace: TraceStatus) -> ApiError:
    message = trace.why_no_spans
    if trace.summary and trace.summary.is_run:
        message += f" Its summary is at /api/v1/runs/{trace.trace_id}."
    return ApiError(Code.NOT_FOUND, message)


def get_trace(
    store: Store,
    settings: Settings,
    trace_id: str,
    *,
    cursor: str | None = None,
    limit: int = MAX_SPANS_PER_PAGE,
) -> TracePage:
    after = decode_cursor(cursor, str) if cursor else ""
    trace = trace_status(store, settings, trace_id)
    outlines = (
        [] if trace.permanently_dropped else spans.span_outlines(store, trace_id, settings.queries.limits())
    )
    if not outlines:
        raise _no_spans_error(trace)
    tree = _span_tree(store, settings, trace_id, outlines)
    sizes = {outline.span_id: outline.size for outline in outlines}
    remaining = sorted((span_id, size) for span_id, size in sizes.items() if span_id > after)
    ids = spans.ids_that_fit(remaining[:limit], _MAX_PAGE_BYTES)
    page = _read_spans(store, settings, trace_id, outlines, ids) if ids else []
    missing: dict[str, list[str]] = {}
    for span in page:
        if span.span_id in tree.orphans:
            missing.setdefault(span.parent_span_id, []).append(span.span_id)
    # While the trace is open a missing parent may still arrive, so `orphan` is not known yet.
    orphan = None if trace.summary is None or trace.summary.state is State.OPEN else True
    return TracePage(
        trace_id=trace_id,
        total_spans=len(sizes),
        shared=bool(store.within) and trace.summary is None,
        spans=[span_model(span, orphan=orphan if span.span_id in tree.orphans else False) for span in page],
        missing_parents=[MissingParent(span_id=each, children=missing[each]) for each in sorted(missing)],
        next=encode_cursor(ids[-1]) if len(remaining) > len(ids) else None,
    )


def _read_spans(
    store: Store, settings: Settings, trace_id: str, outlines: list[SpanOutline], ids: list[str]
) -> list[StoredSpan]:
    """Search the partitions that the outlines came from. If the sweep has since moved spans, search all."""
    times, wanted = [outline.inserted_at for outline in outlines], set(ids)
    limits = settings.queries.limits()
    for inserted in ((min(times), max(times)), None):
        found = spans.spans_between(store, trace_id, ids[0], ids[-1], inserted=inserted, limits=limits)
        page = [span for span in found if span.span_id in wanted]
        if len(page) == len(wanted):
            break
    return page


def get_timeline(
    store: Store, settings: Settings, trace_id: str, *, with_tools: bool = False
) -> tuple[list[SpanTiming], Tree]:
    """Return the name and times of each span, without its content, and the tree that the spans form.

    The tree is read second, so it may include spans that arrived after the timings were read.
    `with_tools` also reads tool names from the attributes. That is slower, and only needed without steps.
    """
    limits = settings.queries.limits()
    tool_keys = _tool_name_keys(settings) if with_tools else []
    timings = spans.span_timings(store, trace_id, _MAX_NAME_LENGTH, tool_keys, limits)
    latest = {timing.span_id: timing for timing in timings}
    outlines = spans.span_outlines(store, trace_id, limits)
    return list(latest.values()), _span_tree(store, settings, trace_id, outlines)


def _tool_name_keys(settings: Settings) -> list[str]:
    return [key for key in fact_attributes(active_conventions(settings), Fact.TOOL) if isinstance(key, str)]


def _span_tree(store: Store, settings: Settings, trace_id: str, outlines: list[SpanOutline]) -> Tree:
    """Build the tree from spans rather than from stored steps, because spans are stored for longer."""
    services: dict[str | None, str] = {}
    if any(outline.resource for outline in outlines):
        resources = spans.resources_with_remote_parent(store, trace_id, settings.queries.limits())
        services = {key: str(each.attributes.get("service.name", "")) for key, each in resources.items()}
    steps = {
        outline.span_id: Step(
            trace_id=trace_id,
            span_id=outline.span_id,
            parent_span_id=outline.parent_span_id,
            started_at=outline.started_at,
            parent_remote=outline.resource is not None,
            resource_labels={"service": services.get(outline.resource, "")},
        )
        for outline in outlines
    }
    # The learned entry points matter only for a span whose remote parent is missing.
    needs_learned = any(step.parent_remote and step.parent_span_id not in steps for step in steps.values())
    learned = read_learned(store.unlimited) if needs_learned else Learned()
    return build_tree(steps, entry_points(settings, learned))


def find_span(store: Store, settings: Settings, trace: TraceStatus, span_id: str) -> SpanDetail | None:
    limits = settings.queries.limits()
    span = spans.read_span(store, trace.trace_id, span_id, limits)
    if span is None:
        return None
    step = step_of_span(store, trace.summary, span_id, limits) if trace.summary else None
    model = span_model(span, orphan=None)
    names = (model.attributes.get(key) for key in _tool_name_keys(settings))
    tool = tool_of(step) if step else str(next(filter(None, names), ""))[:_MAX_NAME_LENGTH]
    said = transcript(span, step.kind if step else None, settings)
    return SpanDetail(model, step, said, tool, span.span_dropped)


def tool_of(step: Step) -> str:
    """Return the tool that the step ran, or "". A model call may name a tool without running it."""
    ran_tool = step.kind is StepKind.TOOL or (step.kind is StepKind.CHAIN and step.tool in ANSWER_TOOLS)
    return step.tool if ran_tool else ""


def pin_trace(store: Store, settings: Settings, trace_id: str) -> Pinned:
    trace = trace_status(store, settings, trace_id)
    if trace.permanently_dropped:
        raise ApiError(Code.CONFLICT, f"It is too late to pin: trace {trace_id} {_DROPPED}.")
    return _set_pin(store, settings, trace, pinned=True)


def unpin_trace(store: Store, settings: Settings, trace_id: str) -> Pinned:
    return _set_pin(store, settings, trace_status(store, settings, trace_id), pinned=False)


def is_pinned(store: Store, settings: Settings, trace_id: str) -> bool:
    pin = _current_pin(store, settings, trace_id)
    return pin is not None and not pin.withdrawn


def _current_pin(store: Store, settings: Settings, trace_id: str) -> Pin | None:
    pins = pins_of_traces(store, [trace_id], settings.queries.limits())
    return next((pin for pin in pins if pin.reason is Reason.PINNED), None)


def _set_pin(store: Store, settings: Settings, trace: TraceStatus, *, pinned: bool) -> Pinned:
    require_inside(store, trace)
    before = _current_pin(store, settings, trace.trace_id)
    if pinned or before:
        revision = before.revision + 1 if before else 0
        publish_pins(store, [Pin(trace_id=trace.trace_id, revision=revision, withdrawn=not pinned)])
    return Pinned(
        trace_id=trace.trace_id, received=trace.summary is not None, pinned=pinned, final=trace.is_final
    )
