"""A batch of records into the tables."""

from collections.abc import Sequence

import pyarrow as pa

from fleetlens_collector.decoding import decode_batch, decode_logs
from fleetlens_collector.dialects import Normaliser
from fleetlens_collector.record import Record, Signal
from fleetlens_core.feed import Stream, publish
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


class Loader:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._normaliser = Normaliser(settings)
        self.strips_content = False

    def prepare(self, records: Sequence[Record]) -> list[Record]:
        return list(records)

    def load(self, batch_id: str, records: Sequence[Record]) -> None:
        """Durable on return. A repeat with the same id and records adds no rows."""
        frames, columns = decode_batch([each for each in records if each.signal is Signal.TRACES])
        read = [self._normaliser.spans(frames)]
        if events := decode_logs([each for each in records if each.signal is Signal.LOGS]):
            read.append(self._normaliser.logs(events))
        steps = pa.concat_tables([each.steps for each in read], promote_options="permissive")
        scores = [score for each in read for score in each.scores]
        spans = columns.table()
        for score in scores:
            score.batch_id = batch_id
        self._store.insert_arrow("steps", _tagged(steps, batch_id), batch_id)
        self._store.insert("scores", scores, batch_id)
        self._store.insert_arrow("hot_spans", _tagged(spans, batch_id), batch_id)
        publish(self._store, batch_id, {Stream.SPANS: steps.num_rows + len(scores)})
        count_spans(SpanStage.STORED, spans.num_rows)


def _tagged(rows: pa.Table, batch_id: str) -> pa.Table:
    return rows.append_column("batch_id", pa.repeat(batch_id, rows.num_rows))
