"""The loader: decodes, normalises and redacts a batch of records, and stores the rows."""

import ctypes
from collections.abc import Callable, Sequence

import pyarrow as pa

from fleetlens_collector.decoding import decode_batch, decode_logs
from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.derived import DerivedRows
from fleetlens_collector.log_events.agent_spans import agent_spans, as_standard_events
from fleetlens_collector.log_events.content_spans import content_spans
from fleetlens_collector.log_events.prompt_starts import in_runs_of_prompts
from fleetlens_collector.log_events.requests import as_records
from fleetlens_collector.log_events.unread import unread_signs
from fleetlens_collector.normalising import Normaliser
from fleetlens_collector.record import Record, Signal
from fleetlens_collector.redaction import Redactor
from fleetlens_collector.search_text import SearchText
from fleetlens_collector.spool.parts import Part
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.queries.prompts import insert_prompts
from fleetlens_core.queries.scores import insert_scores
from fleetlens_core.queries.spans import insert_hot_spans
from fleetlens_core.queries.steps import insert_steps
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Stream, publish

# The embedded engine needs several times the size of the spans to insert them, which is a large batch's peak.
_LARGE_BATCH_BYTES = 8 * 2**20


class Loader:
    """Turns records into rows of `steps`, `scores`, `prompts`, `prompt_starts` and `hot_spans`.

    It holds only bounded caches of hashes and digests, which are safe to lose.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._normaliser = Normaliser(settings)
        self._redactor = Redactor(settings)
        self._search_text = SearchText(settings)
        self.strips_content = not settings.redaction.store_content
        """True if records must go through `prepare` before they are written to the spool."""

    def prepare(self, records: Sequence[Record]) -> list[Record]:
        """Return new records that hold the finished rows in place of the requests and their content.

        There is one record for each signal, or more if the requests are too large to decode at once.
        """
        return [
            Record(
                signal=signal,
                payload=b"",
                items=sum(each.items for each in group),
                received_at=min(each.received_at for each in group),
                derived=self._derive(group).pack(),
            )
            for part in Part("", list(records)).split_to_size()
            for signal in Signal
            if (group := [each for each in part.records if each.signal is signal])
        ]

    def load(self, batch_id: str, records: Sequence[Record]) -> None:
        """Store the records as one batch. The rows are on disk when this returns.

        It is safe to load a batch again with the same id. ClickHouse skips the repeated rows, unless they
        fall into a new partition. In that case the jobs that read the rows skip them.
        """
        derived = in_runs_of_prompts(self._store, self._derive(records))
        # Insert the steps first. The sweep deletes hot spans once the tracker has caught up, so a hot span
        # without a step could be deleted before it was analysed.
        steps = self._insert(insert_steps, derived.steps, batch_id)
        insert_scores(self._store, derived.scores, batch_id)
        self._insert(insert_prompts, derived.prompts, batch_id)
        searchable = [self._search_text.add_columns(part, self._store.clock.now()) for part in derived.spans]
        if self._store.embedded and sum(part.nbytes for part in derived.spans) > _LARGE_BATCH_BYTES:
            _release_free_memory()
        spans = self._insert(insert_hot_spans, [part for part, _ in searchable], batch_id)
        for _, hashes in searchable:
            self._search_text.remember(hashes)
        publish(self._store, batch_id, {Stream.SPANS: steps + len(derived.scores)})
        count_spans(SpanStage.STORED, spans)

    def _derive(self, records: Sequence[Record]) -> DerivedRows:
        """Build the rows. Normalising comes before redaction, so different secrets get different hashes."""
        derived, normalised_signals = DerivedRows(), []
        requests = [each for each in records if not each.derived]
        logs = [decode_logs([each]) for each in requests if each.signal is Signal.LOGS]
        traces = [each for each in requests if each.signal is Signal.TRACES]
        events = [event for each in logs for event in as_standard_events(each)]
        traces += as_records([*(span for each in logs for span in agent_spans(each)), *unread_signs(events)])
        if traces:
            frames, columns = decode_batch(traces)
            normalised_signals.append(self._normaliser.spans(frames))
            derived.spans.append(self._redactor.spans(columns).table())
        if events:
            normalised_signals.append(logged := self._normaliser.logs(events))
            derived.spans += self._content_spans(events, logged.steps)
        for normalised in normalised_signals:
            derived.steps.append(self._redactor.steps(normalised.steps))
            derived.scores += self._redactor.scores(normalised.scores)
            if normalised.prompts.num_rows:
                derived.prompts.append(self._redactor.prompts(normalised.prompts))
        for record in records:
            if record.derived:
                derived.extend(DerivedRows.unpack(record.derived))
        return derived

    def _content_spans(self, events: Sequence[LogEvent], steps: pa.Table) -> list[pa.Table]:
        if self.strips_content or not steps.num_rows:
            return []
        owners = set(zip(steps["trace_id"].to_pylist(), steps["span_id"].to_pylist(), strict=True))
        _, columns = decode_batch(as_records(list(content_spans(events, owners))))
        return [self._redactor.spans(columns).table()]

    def _insert(
        self, insert: Callable[[Store, pa.Table, str], None], parts: Sequence[pa.Table], batch_id: str
    ) -> int:
        """Join the parts, tag the rows with the batch id and insert them. Return the number of rows."""
        if not (parts := [part for part in parts if part.num_rows]):
            return 0
        rows = pa.concat_tables(parts, promote_options="permissive").combine_chunks()
        tag = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), rows.num_rows), [batch_id])
        insert(self._store, rows.append_column("batch_id", tag), batch_id)
        return int(rows.num_rows)


def _release_free_memory() -> None:
    """Return to the system what decoding has freed."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
