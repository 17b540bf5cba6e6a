"""Which trace ids the store may already hold, so that a new trace costs no look-up."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetlens_core.store import Store

_TABLES = ("trace_index", "scores", "notes")
_IDS_PER_WORD = 3  # at this fill, under 1% of new ids are mistaken for known ones
_BITS_PER_ID = 5
_FEWEST_WORDS = 1 << 18
_MOST_WORDS = 1 << 25  # 256 MB, for 100 million ids; beyond that, mistakes grow more common
_PAGE = 1_000_000


class KnownTraces:
    """A blocked Bloom filter: it never misses an id, and a false hit costs only a look-up."""

    def __init__(self, store: Store, share: str) -> None:
        """`share` is an SQL condition on `trace_id` that picks this replica's traces."""
        stored = store.scalar(f"SELECT count() FROM trace_index WHERE {share}")
        wanted = 2 * stored // _IDS_PER_WORD
        self._words = np.zeros(min(max(wanted, _FEWEST_WORDS), _MOST_WORDS), np.uint64)
        self._room = max(len(self._words) * _IDS_PER_WORD, 2 * stored) - stored
        # While a damaged index is being rebuilt, only the summaries have all the ids.
        partial = store.scalar(
            "SELECT count() FROM damage FINAL WHERE place = 'trace_index' AND NOT repaired"
        )
        for table in (*_TABLES, "summaries") if partial else _TABLES:
            after = ""
            while True:
                page = store.frame(
                    f"SELECT trace_id FROM {table} WHERE trace_id > {{after:String}} AND {share}"
                    f" ORDER BY trace_id LIMIT {_PAGE}",
                    {"after": after},
                )["trace_id"]
                self._set(page)
                if len(page) < _PAGE:
                    break
                after = page[-1]

    @property
    def full(self) -> bool:
        """Time to build a new one, which also forgets the ids that have expired."""
        return bool(self._room < 0)

    def add(self, trace_ids: Sequence[str]) -> None:
        if trace_ids:
            self._room -= len(trace_ids)
            self._set(pl.Series(trace_ids, dtype=pl.String))

    def among(self, trace_ids: Sequence[str]) -> list[str]:
        if not trace_ids:
            return []
        words, bits = self._locate(pl.Series(trace_ids, dtype=pl.String))
        return [trace_ids[at] for at in np.flatnonzero(self._words[words] & bits == bits).tolist()]

    def _set(self, trace_ids: pl.Series) -> None:
        np.bitwise_or.at(self._words, *self._locate(trace_ids))

    def _locate(self, trace_ids: pl.Series) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        hashes = trace_ids.hash().to_numpy()
        bits = np.zeros(len(hashes), np.uint64)
        for n in range(_BITS_PER_ID):
            bits |= np.uint64(1) << (hashes >> np.uint64(6 * n) & np.uint64(63))
        return (hashes >> np.uint64(32)) % np.uint64(len(self._words)), bits
