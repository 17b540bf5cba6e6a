"""Loads the spool into the store, and deletes a segment only when the store holds all of it."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import Counter

from fleetlens_collector.record import Record, Signal
from fleetlens_collector.spool import segment
from fleetlens_collector.spool.directory import Spool
from fleetlens_collector.spool.parts import Part, derived_id
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.store.errors import OverLimitError, RefusedError, StoreError

_LOG = logging.getLogger(__name__)
_DAMAGED = Counter("fleetlens_spool_damaged_segments", "Spool files in which a checksum failed.")

# Enough to single out about twenty spans in requests of 512. Past it, something is wrong with most
# spans, and whole requests are set aside so that the batches behind are not held up.
_MOST_CUTS_WITHIN_REQUESTS = 200


@dataclass
class _Batch:
    path: Path
    parts: list[Part]
    """Still to load, last first."""
    refused: list[Record] = field(default_factory=list)
    reason: str = ""
    cuts: int = 0


class SpoolJob:
    name = "spool"
    interval = 1.0

    def __init__(self, spool: Spool, load: Callable[[str, list[Record]], object]) -> None:
        self._spool = spool
        self._load = load
        self._batch: _Batch | None = None

    def tick(self) -> bool:
        if self._batch is None:
            path = self._spool.next_segment()
            if path is None:
                return False
            self._batch = self._read(path)
        batch = self._batch
        if batch.parts:
            batch.parts[-1:] = reversed(self._try(batch, batch.parts[-1]))
        if batch.parts:
            return True
        self._finish(batch)
        self._batch = None
        return self._spool.has_sealed

    def _read(self, path: Path) -> _Batch:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            _LOG.error("%s was removed before it was loaded.", path)
            return _Batch(path, [])
        contents = segment.decode(data)
        if contents.damaged:
            copy = self._spool.set_aside.keep_damaged(path.stem, data)
            _DAMAGED.inc()
            _LOG.error("A spool file is damaged. Its intact requests are loaded; a copy is at %s.", copy)
        return _Batch(path, [Part(path.stem, contents.records)] if contents.records else [])

    def _try(self, batch: _Batch, part: Part) -> list[Part]:
        """What is left to load of the part. Raises if the fault is not in its data."""
        try:
            self._load(part.batch_id, part.records)
        except RefusedError:
            return _isolate(batch, part)
        except (OverLimitError, MemoryError):
            if halves := part.halves():
                return halves
            raise
        except (StoreError, OSError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in a Rust library is not an Exception
            return _isolate(batch, part)
        return []

    def _finish(self, batch: _Batch) -> None:
        if batch.refused:
            batch_id = derived_id(batch.path.stem, "set aside")
            path = self._spool.set_aside.keep(batch_id, batch.refused, batch.reason)
            spans = sum(record.items for record in batch.refused if record.signal is Signal.TRACES)
            count_spans(SpanStage.SET_ASIDE, spans)
            _LOG.error(
                "Set aside %d spans and %d log records that cannot be loaded, in %s. The reason is in %s.",
                spans,
                sum(record.items for record in batch.refused) - spans,
                path,
                path.with_suffix(".txt").name,
            )
        self._spool.release(batch.path)


def _isolate(batch: _Batch, part: Part) -> list[Part]:
    """Call it while handling the part's failure."""
    within_request = len(part.records) == 1
    halves = [] if within_request and batch.cuts >= _MOST_CUTS_WITHIN_REQUESTS else part.halves()
    if halves:
        batch.cuts += within_request
    else:
        batch.refused += part.records
        batch.reason = batch.reason or traceback.format_exc()
    return halves
