"""Spares the scrubber the messages that it found clean in an earlier call of the same run.

The built-in patterns allow this. Where two messages of a JSON list meet, at `},{"`, only a quoted value can
run on. But such a value would also have matched in the earlier list, which then was not clean.
"""

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleetlens_collector.decoding.attributes import byte_views, text_offsets
from fleetlens_collector.decoding.columns import RowGroup
from fleetlens_collector.histories import MIN_HISTORY_BYTES, Histories
from fleetlens_collector.redaction.scrubber import Scrubber
from fleetlens_core.conventions.registry import input_keys
from fleetlens_core.settings import Settings

_MAX_BYTES = 8 * 2**20  # enough for 14,000 active runs


class _Scan(msgspec.Struct, gc=False):
    is_clean: bool = False
    """It is set after the batch's scan. By then a later call in the batch may already depend on it."""


class CleanHistories:
    def __init__(self, settings: Settings, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        # A user's pattern could match across messages.
        self._keys = frozenset() if settings.redaction.patterns else input_keys(settings)
        self._scans: Histories[_Scan] = Histories(_MAX_BYTES)

    def candidates(self, spans: RowGroup, max_bytes: int) -> pa.BooleanArray:
        """Return a mask of the attribute values that the scrubber might change."""
        attributes, values = spans.attributes, spans.attributes.values
        sizes = np.diff(text_offsets(values))
        is_input = attributes.keys_where(lambda keys: [key in self._keys for key in keys.to_pylist()])
        inputs = np.flatnonzero(is_input & (sizes >= MIN_HISTORY_BYTES) & (sizes <= max_bytes))
        if not len(inputs):
            return self._scrubber.candidates(values, max_bytes)
        runs = spans.columns["trace_id"].take(np.searchsorted(attributes.offsets, inputs, "right") - 1)
        skipped, scans = np.zeros(len(values), np.int64), []
        for at, run, sent in zip(inputs.tolist(), runs.to_pylist(), byte_views(values, inputs), strict=True):
            earlier, scan = self._scans.take(run, sent), _Scan()
            self._scans.keep(run, sent, scan)
            scans.append((at, earlier, scan))
            if earlier:
                skipped[at] = earlier.length
        found = self._scrubber.candidates(_without_starts(values, skipped), max_bytes)
        mask = found.to_numpy(zero_copy_only=False, writable=True)
        for at, earlier, scan in scans:
            scan.is_clean = not mask[at] and (earlier is None or earlier.state.is_clean)
            mask[at] = not scan.is_clean
        return pa.array(mask)


def _without_starts(texts: pa.Array, skipped: NDArray[np.int64]) -> pa.Array:
    """Cut each text in two, and take the second pieces. Only those are copied."""
    if not skipped.any():
        return texts
    offsets = np.repeat(text_offsets(texts), 2)[:-1].astype(np.int64)
    offsets[1::2] += skipped
    pieces = pa.LargeStringArray.from_buffers(2 * len(texts), pa.py_buffer(offsets), texts.buffers()[2])
    return pieces.take(np.arange(1, len(pieces), 2))
