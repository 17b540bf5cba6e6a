"""The spans of kept traces that a destination has not had. `forwarded` records those that it has."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from fleetlens_analytics.sampling.forwarding.placeholders import Placeholder, is_placeholder, missing_parents
from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries import lookup
from fleetlens_core.queries.spans import StoredSpan, both_tables, select_spans
from fleetlens_core.settings.forwarding import ForwardingDestination
from fleetlens_core.store import Store
from fleetlens_core.tracestate import sent_threshold, with_threshold

_MOST_SPANS = 2000  # in a request; their keys fit in one bound parameter
_IN_TRACES = "trace_id IN {ids:Array(String)} AND batch_id BETWEEN {first:String} AND {last:String}"


class _Receipt(Row, kw_only=True):
    destination: str
    trace_id: str
    first_seen: int
    span_ids: list[str]
    placeholder_ids: list[str]


class _Listed(NamedTuple):
    trace_id: str
    span_id: str
    parent_span_id: str
    start_time: int
    end_time: int
    content_bytes: int


class Unsent:
    """For a few traces at a time. It holds their span ids, and the content of only one page."""

    def __init__(self, store: Store, destination: ForwardingDestination, verdicts: Sequence[Verdict]) -> None:
        self._store = store
        self._destination = destination
        self._verdicts = {verdict.trace_id: verdict for verdict in verdicts}
        self._runs = lookup.summaries(store, {verdict.trace_id: verdict.first_seen for verdict in verdicts})

    def pages(self) -> Iterator[list[StoredSpan]]:
        """Each is in order of trace id, and about as large as a request may be."""
        if not self._runs:
            return
        sent, stood_in = self._receipts()
        columns = ", ".join(_Listed._fields)
        rows = self._store.rows(
            f"SELECT * FROM {both_tables(columns, _IN_TRACES)}"
            " ORDER BY trace_id, span_id LIMIT 1 BY trace_id, span_id",
            self._bounds(self._runs),
        )
        listed = [_Listed(*row) for row in rows]
        yield from self._read(each for each in listed if each[:2] not in sent)
        if self._destination.placeholders:
            yield from self._placeholders(listed, stood_in)

    def mark_sent(self, spans: Sequence[StoredSpan]) -> None:
        receipts = []
        for trace_id, group in groupby(spans, lambda span: span.trace_id):
            members = list(group)
            receipts.append(
                _Receipt(
                    destination=self._destination.name,
                    trace_id=trace_id,
                    first_seen=self._verdicts[trace_id].first_seen,
                    span_ids=[span.span_id for span in members if not is_placeholder(span)],
                    placeholder_ids=[span.span_id for span in members if is_placeholder(span)],
                )
            )
        self._store.insert("forwarded", receipts)

    def _receipts(self) -> tuple[set[tuple[str, str]], set[tuple[str, str]]]:
        rows = self._store.rows(
            "SELECT trace_id, span_ids, placeholder_ids FROM forwarded WHERE destination = {name:String}"
            " AND hour IN {hours:Array(UInt32)} AND trace_id IN {ids:Array(String)}",
            {
                "name": self._destination.name,
                "hours": sorted({verdict.first_seen // HOUR for verdict in self._verdicts.values()}),
                "ids": list(self._verdicts),
            },
        )
        spans = {(trace_id, span_id) for trace_id, span_ids, _ in rows for span_id in span_ids}
        return spans, {(trace_id, span_id) for trace_id, _, span_ids in rows for span_id in span_ids}

    def _placeholders(
        self, listed: Sequence[_Listed], stood_in: set[tuple[str, str]]
    ) -> Iterator[list[StoredSpan]]:
        by_child: dict[tuple[str, str], Placeholder] = {}
        for trace_id, spans in groupby(listed, lambda each: each.trace_id):
            # An open trace's parents are still to come, and an entry point's are not missing.
            if self._verdicts[trace_id].closed and self._runs[trace_id].orphans:
                for missing in missing_parents([each[1:5] for each in spans]):
                    if (trace_id, missing.span_id) not in stood_in:
                        by_child[trace_id, missing.child_id] = missing
        for children in self._read(each for each in listed if each[:2] in by_child):
            yield [by_child[child.trace_id, child.span_id].above(child) for child in children]

    def _read(self, listed: Iterable[_Listed]) -> Iterator[list[StoredSpan]]:
        for page in _paged(listed, self._destination.request_bytes):
            spans = select_spans(
                self._store,
                f"{_IN_TRACES} AND span_id BETWEEN {{low:String}} AND {{high:String}}"
                " AND concat(trace_id, span_id) IN {keys:Array(String)}",
                {
                    **self._bounds({each.trace_id for each in page}),
                    "low": min(each.span_id for each in page),
                    "high": max(each.span_id for each in page),
                    "keys": [each.trace_id + each.span_id for each in page],
                },
            )
            for span in spans:
                span.trace_state = _weighted(span.trace_state, self._verdicts[span.trace_id])
            if spans:
                yield spans

    def _bounds(self, trace_ids: Iterable[str]) -> dict[str, Any]:
        """The batches that the traces came in, so that a read does not follow the stored history."""
        runs = [self._runs[trace_id] for trace_id in trace_ids]
        return {
            "ids": [run.trace_id for run in runs],
            "first": min(run.first_batch for run in runs),
            "last": max(run.last_batch for run in runs),
        }


def _paged(listed: Iterable[_Listed], most_bytes: int) -> Iterator[list[_Listed]]:
    page: list[_Listed] = []
    size = 0
    for each in listed:
        if page and (size + each.content_bytes > most_bytes or len(page) == _MOST_SPANS):
            yield page
            page, size = [], 0
        page.append(each)
        size += each.content_bytes
    if page:
        yield page


def _weighted(trace_state: str, verdict: Verdict) -> str:
    """A stage may only raise the threshold, and must erase it where it did not use the trace's randomness."""
    threshold = max(verdict.threshold, sent_threshold(trace_state) or 0)
    return with_threshold(trace_state, threshold if verdict.consistent else None)
