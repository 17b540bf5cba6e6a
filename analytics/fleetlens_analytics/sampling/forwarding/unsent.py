"""Finds the spans of kept traces that a destination has not received yet.

A destination can also ask for *placeholders*: marked spans that stand in for parents that never arrived.
Placeholders are forwarded but never stored.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from fleetlens_core.model.attribute_values import ValueType
from fleetlens_core.model.span import Origin, StoredSpan
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.forwarded import Receipt, insert_receipts, read_receipts
from fleetlens_core.queries.spans import ListedSpan, list_spans, read_listed_spans
from fleetlens_core.queries.summaries.sampling import read_slim_summaries
from fleetlens_core.settings.sampling import ForwardingDestination
from fleetlens_core.store import Store
from fleetlens_core.tracestate import sent_threshold, with_threshold

_MAX_SPANS_PER_PAGE = 2000  # so that their ids fit in one bound parameter
_PLACEHOLDER_SCOPE = Origin(name="fleetlens")
_SPAN_KIND_INTERNAL = 1


class UnsentSpans:
    """The unsent spans of a group of traces. It holds all their ids, but the content of only one page."""

    def __init__(self, store: Store, destination: ForwardingDestination, verdicts: Sequence[Verdict]) -> None:
        self._store = store
        self._destination = destination
        self._verdicts = {verdict.trace_id: verdict for verdict in verdicts}
        self._runs = read_slim_summaries(store, {each.trace_id: each.first_seen for each in verdicts})

    def pages(self) -> Iterator[list[StoredSpan]]:
        """Yield pages of spans. Each is sorted by trace id, and is at most about the size of one request."""
        if not self._runs:
            return
        receipts = read_receipts(self._store, self._destination.name, self._verdicts.values())
        sent = {(each.trace_id, span_id) for each in receipts for span_id in each.span_ids}
        listed = list_spans(self._store, self._runs.values())
        yield from self._read(span for span in listed if (span.trace_id, span.span_id) not in sent)
        if self._destination.placeholders:
            yield from self._placeholder_pages(listed, receipts)

    def mark_sent(self, spans: Sequence[StoredSpan]) -> None:
        receipts = []
        for trace_id, group in groupby(spans, lambda span: span.trace_id):
            members = list(group)
            receipts.append(
                Receipt(
                    destination=self._destination.name,
                    trace_id=trace_id,
                    first_seen=self._verdicts[trace_id].first_seen,
                    span_ids=[span.span_id for span in members if not is_placeholder(span)],
                    placeholder_ids=[span.span_id for span in members if is_placeholder(span)],
                )
            )
        insert_receipts(self._store, receipts)

    def _placeholder_pages(
        self, listed: Sequence[ListedSpan], receipts: Iterable[Receipt]
    ) -> Iterator[list[StoredSpan]]:
        sent = {(each.trace_id, span_id) for each in receipts for span_id in each.placeholder_ids}
        by_child: dict[tuple[str, str], _MissingParent] = {}
        for trace_id, spans in groupby(listed, lambda span: span.trace_id):
            # An open trace's parents may still arrive. The summary counts no orphans when the absent parent
            # is only the caller of an entry point.
            if self._verdicts[trace_id].closed and self._runs[trace_id].orphans:
                for missing in _missing_parents(list(spans)):
                    if (trace_id, missing.span_id) not in sent:
                        by_child[trace_id, missing.child_id] = missing
        for children in self._read(span for span in listed if (span.trace_id, span.span_id) in by_child):
            yield [by_child[child.trace_id, child.span_id].placeholder(child) for child in children]

    def _read(self, listed: Iterable[ListedSpan]) -> Iterator[list[StoredSpan]]:
        for page in _split_into_pages(listed, self._destination.request_bytes):
            runs = [self._runs[trace_id] for trace_id in {span.trace_id for span in page}]
            spans = read_listed_spans(self._store, runs, page)
            for span in spans:
                span.trace_state = _record_threshold(span.trace_state, self._verdicts[span.trace_id])
            if spans:
                yield spans


def _split_into_pages(listed: Iterable[ListedSpan], max_bytes: int) -> Iterator[list[ListedSpan]]:
    page: list[ListedSpan] = []
    size = 0
    for span in listed:
        if page and (size + span.content_bytes > max_bytes or len(page) == _MAX_SPANS_PER_PAGE):
            yield page
            page, size = [], 0
        page.append(span)
        size += span.content_bytes
    if page:
        yield page


def _record_threshold(trace_state: str, verdict: Verdict) -> str:
    """Return `trace_state` with the verdict's sampling threshold.

    OpenTelemetry lets a sampler only raise the threshold. A sampler that did not decide by the trace's own
    random value must remove the threshold.
    """
    threshold = max(verdict.threshold, sent_threshold(trace_state) or 0)
    return with_threshold(trace_state, threshold if verdict.consistent else None)


@dataclass(frozen=True, kw_only=True)
class _MissingParent:
    span_id: str
    parent_span_id: str
    child_id: str
    """The earliest child. The placeholder copies its resource, so that both appear in the same service."""
    start_time: int
    end_time: int

    def placeholder(self, child: StoredSpan) -> StoredSpan:
        return StoredSpan(
            trace_id=child.trace_id,
            span_id=self.span_id,
            parent_span_id=self.parent_span_id,
            trace_state=child.trace_state,
            name="(missing span)",
            kind=_SPAN_KIND_INTERNAL,
            start_time=self.start_time,
            end_time=self.end_time,
            span_keys=("fleetlens.placeholder",),
            span_types=(ValueType.BOOL,),
            span_values=("true",),
            resource=child.resource,
            resource_schema_url=child.resource_schema_url,
            scope=_PLACEHOLDER_SCOPE,
        )


def is_placeholder(span: StoredSpan) -> bool:
    return span.scope is _PLACEHOLDER_SCOPE


def _missing_parents(spans: Sequence[ListedSpan]) -> list[_MissingParent]:
    """Describe the parents that one trace lacks.

    A missing parent covers the time of its children. Its own parent is unknown, so it is placed under the
    root span if there is one.
    """
    present = {span.span_id for span in spans}
    root_id = next((span.span_id for span in spans if not span.parent_span_id), "")
    orphans: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for span in spans:
        if span.parent_span_id and span.parent_span_id not in present:
            start, end = span.start_time or span.end_time, max(span.start_time, span.end_time)
            orphans[span.parent_span_id].append((start, end, span.span_id))
    return [
        _MissingParent(
            span_id=parent_id,
            parent_span_id=root_id,
            child_id=min(children)[2],
            start_time=min(children)[0],
            end_time=max(end for _, end, _ in children),
        )
        for parent_id, children in orphans.items()
    ]
