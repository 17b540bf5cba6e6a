"""Loads the spool into the store, and deletes a segment only when the store holds all of it."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import Counter

from fleetlens_collector.record import Record, count_of_spans
from fleetlens_collector.spool import disk, segment
from fleetlens_collector.spool.deaths import count_deaths, loading
from fleetlens_collector.spool.directory import Spool
from fleetlens_collector.spool.losses import Loss
from fleetlens_collector.spool.parts import Part, derived_id
from fleetlens_collector.spool.trial import Trial
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.store.errors import OverLimitError, RefusedError, StoreError

_LOG = logging.getLogger(__name__)
_DAMAGED = Counter(
    "fleetlens_spool_damaged_segments", "Spool files that were cut short, overwritten or removed."
)
_TRIAL_DEATHS = Counter("fleetlens_spool_trial_deaths", "Times that a batch killed the trial process.")

# Enough to single out about twenty spans in requests of 512. Past it, something is wrong with most
# spans, and whole requests are set aside so that the batches behind are not held up.
_MOST_CUTS_WITHIN_REQUESTS = 200
_CUTS_PER_DEATH = 5  # starting a trial process takes seconds
_MOST_OPEN_BATCHES = 4
_MOST_LOSSES = 1000
# One death during a batch is usually an ordinary kill, and is not worth the delay of a trial.
_DEATHS_BEFORE_TRIAL = 2
# The sender of a batch that kills may send more, so for this long every batch gets a trial.
_CAUTION_SECONDS = 600


@dataclass
class _Batch:
    path: Path
    parts: list[Part]
    """Still to load, last first."""
    suspect: bool = False
    refused: list[Record] = field(default_factory=list)
    reason: str = ""
    kills: bool = False
    cuts: int = 0


class SpoolJob:
    """Reads spool files and holds up to four in memory. Each tick loads one part of one.

    Most files are one part. A file that has to be divided takes turns with the files behind it.
    """

    name = "spool"
    interval = 1.0

    def __init__(
        self, spool: Spool, load: Callable[[str, list[Record]], object], trial: Trial | None = None
    ) -> None:
        self._spool = spool
        self._load = load
        self._trial = trial
        self._batches: deque[_Batch] = deque()
        self._new_file_is_next = True
        self._cautious_until = 0.0
        self._losses: deque[Loss] = deque(maxlen=_MOST_LOSSES)

    def tick(self) -> bool:
        is_new = self._open_next_file()
        if not self._batches:
            return False
        # After an error the same part is tried again, so an outage does not fill memory with files.
        self._new_file_is_next = False
        batch = self._batches[0]
        if batch.parts:
            batch.parts[-1:] = reversed(self._try(batch, batch.parts[-1]))
        if batch.parts:
            self._batches.rotate(-1)
        else:
            self._finish(batch)
            self._batches.popleft()
        self._new_file_is_next = not is_new
        return self._spool.has_sealed

    def take_losses(self) -> list[Loss]:
        """Those since the last call, or the latest thousand. One other thread may call it."""
        return [self._losses.popleft() for _ in range(len(self._losses))]

    def _open_next_file(self) -> bool:
        if self._batches and not (self._new_file_is_next and len(self._batches) < _MOST_OPEN_BATCHES):
            return False
        if self._trial and not self._cautious and not any(batch.suspect for batch in self._batches):
            self._trial.close()
        path = self._spool.next_segment(but={batch.path for batch in self._batches})
        if path:
            self._batches.appendleft(self._read(path))
        return path is not None

    def _read(self, path: Path) -> _Batch:
        name = segment.Name.of(path)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            _DAMAGED.inc()
            self._report(Loss(path.name, "A spool file was removed before it was loaded.", name.spans))
            return _Batch(path, [])
        except OSError as error:
            if error.errno not in disk.UNREADABLE:
                raise
            self._spool.set_aside.move_in(path)
            _DAMAGED.inc()
            self._report(Loss(path.name, f"A spool file cannot be read: {error.strerror}.", name.spans))
            return _Batch(path, [])
        contents = segment.decode(data, name)
        if contents.damaged:
            copy = self._spool.set_aside.keep_damaged(name.batch_id, data)
            _DAMAGED.inc()
            fault = "cut short" if len(data) < (name.size or 0) else "damaged"
            lost = None if name.spans is None else name.spans - count_of_spans(contents.records)
            problem = f"A spool file was {fault}, so only its intact requests are loaded."
            self._report(Loss(copy.name, problem, lost))
        parts = [Part(name.batch_id, contents.records)] if contents.records else []
        return _Batch(path, parts, suspect=count_deaths(path) >= _DEATHS_BEFORE_TRIAL)

    def _try(self, batch: _Batch, part: Part) -> list[Part]:
        """What is left to load of the part. Raises if the fault is not in its data."""
        if halves := part.halves_if_large():
            return halves
        if death := self._death_in_trial(batch, part):
            halves = _divide(batch, part, _CUTS_PER_DEATH)
            # Something else may have killed the trial process, so nothing is set aside for one death.
            if not halves and (death := self._death_in_trial(batch, part)):
                batch.refused += part.records
                batch.reason = batch.reason or f"The process that tried to load these requests {death}.\n"
                batch.kills = True
            if death:
                return halves
        try:
            with loading(batch.path):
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

    @property
    def _cautious(self) -> bool:
        return time.monotonic() < self._cautious_until

    def _death_in_trial(self, batch: _Batch, part: Part) -> str | None:
        if self._trial is None or not (batch.suspect or self._cautious):
            return None
        if death := self._trial.death(part.records):
            if not self._cautious:
                _LOG.warning("A trial load of %s %s. Looking for the spans at fault.", batch.path, death)
            _TRIAL_DEATHS.inc()
            self._cautious_until = time.monotonic() + _CAUTION_SECONDS
        return death

    def _finish(self, batch: _Batch) -> None:
        if batch.refused:
            batch_id = derived_id(segment.Name.of(batch.path).batch_id, "set aside")
            path = self._spool.set_aside.keep(batch_id, batch.refused, batch.reason)
            spans = count_of_spans(batch.refused)
            logs = sum(record.items for record in batch.refused) - spans
            count_spans(SpanStage.SET_ASIDE, spans)
            what = f"Spans and {logs:,} log records" if logs else "Spans"
            why = "loading them kills the process" if batch.kills else "they cannot be loaded"
            self._report(Loss(path.name, f"{what} were set aside because {why}.", spans))
            batch.refused = []
        self._spool.release(batch.path)

    def _report(self, loss: Loss) -> None:
        self._losses.append(loss)
        spans = "unknown" if loss.spans is None else f"{loss.spans:,}"
        folder = self._spool.set_aside.directory
        _LOG.error("%s Spans not loaded: %s. File: %s. See %s.", loss.problem, spans, loss.file, folder)


def _divide(batch: _Batch, part: Part, cuts: int) -> list[Part]:
    """The halves of a part that failed. Empty if it cannot be divided, or the batch has had enough cuts."""
    if len(part.records) == 1:
        if batch.cuts >= _MOST_CUTS_WITHIN_REQUESTS:
            return []
        batch.cuts += cuts
    return part.halves()


def _isolate(batch: _Batch, part: Part) -> list[Part]:
    """Call it while handling the part's failure."""
    halves = _divide(batch, part, 1)
    if not halves:
        batch.refused += part.records
        batch.reason = batch.reason or traceback.format_exc()
    return halves
