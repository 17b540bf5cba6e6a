"""Adds to each redacted span the text that a search reads.

Every model call repeats the conversation so far, so most of a span's content is in an earlier span too. A
search finds runs, so a text is needed only once in each trace. Leaving out the repeats makes the text
several times smaller to index and to scan.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from fleetlens_collector.redaction.scrubber import CUT_MARK
from fleetlens_core.clock import HOUR
from fleetlens_core.conventions.envelopes import is_withheld
from fleetlens_core.conventions.searchable import Holds, SearchedAttributes, texts_in
from fleetlens_core.phrases import fold
from fleetlens_core.settings import Settings

_HASHES_PER_GENERATION = 200_000  # about 15 MB
_SHORT = 32  # bytes; a placeholder for content is shorter, and so is the mark on a value that was cut
_CUT = CUT_MARK.encode()


class SearchText:
    """Remembers hashes of the texts that were stored lately. Forgetting one only stores its text again."""

    def __init__(self, settings: Settings) -> None:
        self._attributes = SearchedAttributes(settings)
        self._recent: set[int] = set()
        self._older: set[int] = set()
        self._recent_since = 0

    def add_columns(self, spans: pa.Table, now: int) -> tuple[pa.Table, set[int]]:
        """Return the spans with their search columns, and the hashes to `remember` once they are stored."""
        if now - self._recent_since > HOUR or len(self._recent) > _HASHES_PER_GENERATION:
            is_stale = now - self._recent_since > 2 * HOUR
            self._older, self._recent, self._recent_since = set() if is_stale else self._recent, set(), now
        recent, older, used, seed = self._recent, self._older, set[int](), 0

        def is_new(text: bytes | msgspec.Raw) -> bool:
            key = xxh3_64_intdigest(text, seed)
            if key in recent or key in used:
                return False
            used.add(key)
            return key not in older

        texts: dict[int, list[str]] = {}
        has_content = np.zeros(spans.num_rows, np.bool_)
        is_cut = spans["span_dropped"].to_numpy() > 0
        trace_ids = spans["trace_id"].cast(pa.binary()).to_pylist()
        for row, holds, value in self._values(spans):
            seed = xxh3_64_intdigest(trace_ids[row])
            if found := texts_in(value, is_new):
                texts.setdefault(row, []).extend(found)
            if holds == Holds.CONTENT and (len(value) > _SHORT or _is_recorded(value)):
                has_content[row] = True
            if _CUT in value[-_SHORT:]:
                is_cut[row] = True
        folded = [""] * spans.num_rows
        for row, found in texts.items():
            folded[row] = "\n".join(map(fold, found))
        columns = {"search_text": pa.array(folded, pa.large_string()), "has_content": has_content}
        for name, column in (*columns.items(), ("is_cut", is_cut)):
            spans = spans.append_column(name, pa.array(column))
        return spans, used

    def remember(self, hashes: set[int]) -> None:
        self._recent |= hashes

    def _values(self, spans: pa.Table) -> Iterator[tuple[int, int, bytes]]:
        """Yield the row, the `Holds` and the value of everything that is searched."""
        for batch, first in _slices(spans):
            keys = batch["span_keys"].flatten().dictionary_encode()
            holds = np.array([self._attributes.of_span(key) for key in keys.dictionary.to_pylist()], np.uint8)
            holds = holds[keys.indices.to_numpy()]
            searched = np.flatnonzero(holds)
            rows = pc.list_parent_indices(batch["span_keys"]).to_numpy()[searched] + first
            values = batch["span_values"].flatten().take(searched).cast(pa.large_binary())
            yield from zip(rows.tolist(), holds[searched].tolist(), values.to_pylist(), strict=True)

            messages = batch["status_message"]
            for row in np.flatnonzero(pc.binary_length(messages).to_numpy()).tolist():
                yield first + row, Holds.ERROR, messages[row].as_py().encode()

            with_events = np.flatnonzero(pc.list_value_length(batch["event_names"]).to_numpy())
            columns = (batch[f"event_{name}"].take(with_events) for name in ("names", "keys", "values"))
            for row, *of_events in zip(with_events.tolist(), *(c.to_pylist() for c in columns), strict=True):
                for name, event_keys, event_values in zip(*of_events, strict=True):
                    for key, value in zip(event_keys, event_values, strict=True):
                        if kind := self._attributes.of_event(name, key):
                            yield first + row, kind, value.encode()


def _is_recorded(value: bytes) -> bool:
    return bool(value) and not is_withheld(value.decode(errors="replace"))


def _slices(spans: pa.Table, max_bytes: int = 16 * 2**20) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Yield slices and their first rows, so that only a part of the content is copied at a time."""
    first = 0
    for batch in spans.to_batches(max(1, spans.num_rows * max_bytes // max(spans.nbytes, 1))):
        yield batch, first
        first += batch.num_rows
