"""Adds to each redacted span the text that a search reads.

Every model call repeats the conversation so far, so most of a span's content is in an earlier span too. A
search finds runs, so a text is needed only once in each trace. Leaving out the repeats makes the text
several times smaller to index and to scan.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from fleetlens_collector.decoding.attributes import byte_views, owner_indices
from fleetlens_collector.histories import MIN_HISTORY_BYTES, Histories
from fleetlens_collector.redaction.scrubber import CUT_MARK
from fleetlens_core.clock import HOUR
from fleetlens_core.conventions.envelopes import is_withheld
from fleetlens_core.conventions.searchable import Holds, SearchedAttributes, texts_in, texts_in_history
from fleetlens_core.phrases import fold
from fleetlens_core.settings import Settings

_HASHES_PER_GENERATION = 200_000  # about 15 MB
_SHORT = 32  # bytes; a placeholder for content is shorter, and so is the mark on a value that was cut
_CUT = CUT_MARK.encode()
_LIST_START = ord("[")
_INPUTS_BYTES = 8 * 2**20  # enough for 14,000 active runs
_INPUT, _ERROR = Holds.INPUT.value, Holds.ERROR.value

_Numbers = NDArray[np.integer]


@dataclass(slots=True)
class _Seen:
    """Hashes of the texts that are stored, or that this batch is about to store."""

    recent: set[int]
    older: set[int]
    used: set[int] = field(default_factory=set)
    seed: int = 0
    """A hash of the current span's trace id."""

    def has(self, key: int) -> bool:
        return key in self.recent or key in self.used or key in self.older

    def is_new(self, text: bytes | memoryview | msgspec.Raw) -> bool:
        key = xxh3_64_intdigest(text, self.seed)
        if key in self.recent or key in self.used:
            return False
        self.used.add(key)
        return key not in self.older


class SearchText:
    """Remembers hashes of the texts that were stored lately. Forgetting one only stores its text again."""

    def __init__(self, settings: Settings) -> None:
        self._attributes = SearchedAttributes(settings)
        self._recent: set[int] = set()
        self._older: set[int] = set()
        self._recent_since = 0
        self._inputs: Histories[int] = Histories(_INPUTS_BYTES)

    def add_columns(self, spans: pa.Table, now: int) -> tuple[pa.Table, set[int]]:
        """Return the spans with their search columns, and the hashes to `remember` once they are stored."""
        if now - self._recent_since > HOUR or len(self._recent) > _HASHES_PER_GENERATION:
            is_stale = now - self._recent_since > 2 * HOUR
            self._older, self._recent, self._recent_since = set() if is_stale else self._recent, set(), now
        seen = _Seen(self._recent, self._older)
        texts: dict[int, list[str]] = {}
        has_content = np.zeros(spans.num_rows, np.bool_)
        is_cut = spans["span_dropped"].to_numpy() > 0
        for row, trace_id, holds, value in self._values(spans):
            seen.seed = xxh3_64_intdigest(trace_id)
            is_history = holds == _INPUT and len(value) >= MIN_HISTORY_BYTES
            if found := self._new_in_history(value, seen) if is_history else texts_in(value, seen.is_new):
                texts.setdefault(row, []).extend(map(fold, found))
            ending = bytes(value[-_SHORT:])
            if holds != _ERROR and (len(value) > _SHORT or _is_recorded(ending)):
                has_content[row] = True
            if _CUT in ending:
                is_cut[row] = True
        folded = [""] * spans.num_rows
        while texts:  # each text is freed once it is copied
            row, found = texts.popitem()
            folded[row] = "\n".join(found)
        columns = {"search_text": pa.array(folded, pa.large_string()), "has_content": has_content}
        for name, column in (*columns.items(), ("is_cut", is_cut)):
            spans = spans.append_column(name, pa.array(column))
        return spans, seen.used

    def remember(self, hashes: set[int]) -> None:
        self._recent |= hashes

    def _new_in_history(self, messages: memoryview, seen: _Seen) -> list[str]:
        key = xxh3_64_intdigest(messages, seen.seed)
        if messages[0] == _LIST_START and not seen.has(key):
            earlier = self._inputs.take(seen.seed, messages)
            known = earlier.length if earlier and seen.has(earlier.state) else 0  # its batch may have failed
            if (found := texts_in_history(messages, known, seen.is_new)) is not None:
                seen.used.add(key)
                self._inputs.keep(seen.seed, messages, key)
                return found
        return texts_in(messages, seen.is_new)

    def _values(self, spans: pa.Table) -> Iterator[tuple[int, bytes, int, memoryview]]:
        """Yield the row, the trace id, the `Holds` and the value of everything that is searched."""
        first = 0
        for batch in spans.to_batches():
            for rows, holds, values in self._sources(batch):
                if len(searched := np.flatnonzero(holds)):
                    owners = rows[searched]
                    trace_ids = batch["trace_id"].take(owners).cast(pa.binary()).to_pylist()
                    views = byte_views(values.cast(pa.string()), searched)
                    yield from zip(
                        (owners + first).tolist(), trace_ids, holds[searched].tolist(), views, strict=True
                    )
            first += batch.num_rows

    def _sources(self, batch: pa.RecordBatch) -> Iterator[tuple[_Numbers, _Numbers, pa.Array]]:
        """Yield columns of rows, `Holds` and values: for attributes, status messages and event attributes."""
        keys = batch["span_keys"].flatten().dictionary_encode()
        holds = np.array([self._attributes.of_span(key) for key in keys.dictionary.to_pylist()], np.uint8)
        yield _parents(batch["span_keys"]), holds[keys.indices.to_numpy()], batch["span_values"].flatten()

        messages = batch["status_message"]
        yield np.arange(batch.num_rows), (pc.binary_length(messages).to_numpy() > 0) * _ERROR, messages

        key_lists = batch["event_keys"].flatten()
        if not len(keys := key_lists.flatten().dictionary_encode()):
            return
        events, names = _parents(key_lists), batch["event_names"].flatten().dictionary_encode()
        name_list, key_list = names.dictionary.to_pylist(), keys.dictionary.to_pylist()
        codes = names.indices.to_numpy()[events].astype(np.int64) * len(key_list) + keys.indices.to_numpy()
        distinct, code_at = np.unique(codes, return_inverse=True)
        pairs = (divmod(code, len(key_list)) for code in distinct.tolist())
        holds = np.array([self._attributes.of_event(name_list[n], key_list[k]) for n, k in pairs], np.uint8)
        values = batch["event_values"].flatten().flatten()
        yield _parents(batch["event_names"])[events], holds[code_at], values


def _parents(lists: pa.ListArray) -> _Numbers:
    return owner_indices(lists.offsets.to_numpy())


def _is_recorded(value: bytes) -> bool:
    return bool(value) and not is_withheld(value.decode(errors="replace"))
