"""The spool job: loads each segment into ClickHouse, and deletes it only when all of it is stored."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from prometheus_client import Counter

from fleetlens_collector.record import Record, count_spans_in
from fleetlens_collector.spool import disk, segment
from fleetlens_collector.spool.directory import count_crashes, counting_crashes
from fleetlens_collector.spool.parts import Part, child_batch_id
from fleetlens_collector.spool.set_aside import Loss, SetAside
from fleetlens_collector.spool.trial import TrialProcess
from fleetlens_core.metrics import SpanStage, count_spans
from fleetlens_core.store.errors import OverLimitError, RefusedError, StoreError

_LOG = logging.getLogger(__name__)
_DAMAGED = Counter(
    "fleetlens_spool_damaged_segments", "Spool files that were cut short, overwritten or removed."
)
_TRIAL_CRASHES = Counter("fleetlens_spool_trial_deaths", "Times that a batch killed the trial process.")

# How often single requests in one batch may be split in search of bad spans. This is enough to find about
# twenty bad spans in requests of 512. If more are bad, whole requests are set aside, so that the search does
# not delay later batches.
_MAX_SPLITS_WITHIN_REQUESTS = 200
_SPLITS_PER_CRASH = 5  # a split after a crash counts extra, because a new trial process takes seconds
_MAX_OPEN_BATCHES = 4
_MAX_LOSSES = 1000
# One crash during a batch is usually an ordinary kill, and is not worth the delay of a trial.
_CRASHES_BEFORE_TRIAL = 2
# The sender of a batch that crashed a trial may send more like it. So for this long after such a crash, every
# batch gets a trial.
_TRIAL_FOR_ALL_SECONDS = 600


class Segments(Protocol):
    """The part of `Spool` that the job uses. The spool itself may be in the receiving process."""

    set_aside: SetAside

    def next_segment(self, skip: Container[Path] = ()) -> Path | None: ...

    @property
    def has_sealed(self) -> bool: ...

    def release(self, path: Path) -> None: ...


@dataclass
class _Batch:
    """A segment that is being loaded."""

    path: Path
    parts: list[Part]
    """The parts that are not loaded yet. The last one in the list is next."""
    needs_trial: bool = False
    bad_records: list[Record] = field(default_factory=list)
    """The records to set aside when the other parts are loaded."""
    reason: str = ""
    crashes_process: bool = False
    splits: int = 0


class SpoolJob:
    """Reads segments from the spool, and passes their records to `load`.

    It holds up to four segments in memory, and each tick loads one part of one segment. Most segments are a
    single part. A segment that has to be split takes turns with later segments, so that it does not block
    them. Records that cannot be loaded are written to the `set-aside` folder.
    """

    name = "spool"
    interval = 1.0

    def __init__(
        self, spool: Segments, load: Callable[[str, list[Record]], object], trial: TrialProcess | None = None
    ) -> None:
        self._spool = spool
        self._load = load
        self._trial = trial
        self._batches: deque[_Batch] = deque()
        self._new_file_is_next = True
        self._trial_for_all_until = 0.0
        self._losses: deque[Loss] = deque(maxlen=_MAX_LOSSES)

    def tick(self) -> bool:
        is_new = self._open_next_file()
        if not self._batches:
            return False
        # If the load raises, the next tick retries this part and opens no new file. Otherwise an outage would
        # fill the memory with segments.
        self._new_file_is_next = False
        batch = self._batches[0]
        if batch.parts:
            # Replace the next part with its two halves, or with nothing if it is done.
            batch.parts[-1:] = reversed(self._load_part(batch, batch.parts[-1]))
        if batch.parts:
            self._batches.rotate(-1)
        else:
            self._finish(batch)
            self._batches.popleft()
        self._new_file_is_next = not is_new
        return self._spool.has_sealed

    def take_losses(self) -> list[Loss]:
        """Return the losses since the last call, up to the latest 1,000. One other thread may call this."""
        return [self._losses.popleft() for _ in range(len(self._losses))]

    def _open_next_file(self) -> bool:
        """Read the next segment if it is its turn. Return True if a segment was read."""
        if self._batches and not (self._new_file_is_next and len(self._batches) < _MAX_OPEN_BATCHES):
            return False
        if self._trial and not self._trial_for_all and not any(batch.needs_trial for batch in self._batches):
            self._trial.close()
        path = self._spool.next_segment(skip={batch.path for batch in self._batches})
        if path:
            self._batches.appendleft(self._read(path))
        return path is not None

    def _read(self, path: Path) -> _Batch:
        """Read a segment, and report it if it is missing or damaged."""
        name = segment.Name.parse(path)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            _DAMAGED.inc()
            self._report(Loss(path.name, "A spool file was removed before it was loaded.", name.spans))
            return _Batch(path, [])
        except OSError as error:
            if error.errno not in disk.DAMAGE_ERRNOS:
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
            lost = None if name.spans is None else name.spans - count_spans_in(contents.records)
            problem = f"A spool file was {fault}, so only its intact requests are loaded."
            self._report(Loss(copy.name, problem, lost))
        parts = [Part(name.batch_id, contents.records)] if contents.records else []
        return _Batch(path, parts, needs_trial=count_crashes(path) >= _CRASHES_BEFORE_TRIAL)

    def _load_part(self, batch: _Batch, part: Part) -> list[Part]:
        """Try to load a part, and return the parts that replace it: none, or its two halves.

        An error that the data did not cause, such as an outage, is raised so that the part is retried.
        """
        if halves := part.halves_if_large():
            return halves
        if crash := self._crash_in_trial(batch, part):
            halves = _split_failed(batch, part, _SPLITS_PER_CRASH)
            # Something else may have killed the trial process, so try again before setting data aside.
            if not halves and (crash := self._crash_in_trial(batch, part)):
                batch.bad_records += part.records
                batch.reason = batch.reason or f"The process that tried to load these requests {crash}.\n"
                batch.crashes_process = True
            if crash:
                return halves
        try:
            with counting_crashes(batch.path):
                self._load(part.batch_id, part.records)
        except RefusedError:
            return _split_or_set_aside(batch, part)
        except (OverLimitError, MemoryError):
            if halves := part.halves():
                return halves
            raise
        except (StoreError, OSError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in a Rust library is not an Exception
            return _split_or_set_aside(batch, part)
        return []

    @property
    def _trial_for_all(self) -> bool:
        return time.monotonic() < self._trial_for_all_until

    def _crash_in_trial(self, batch: _Batch, part: Part) -> str | None:
        """Run a trial if the batch needs one. Return how the trial process crashed, or None."""
        if self._trial is None or not (batch.needs_trial or self._trial_for_all):
            return None
        if crash := self._trial.find_crash(part.records):
            if not self._trial_for_all:
                _LOG.warning("A trial load of %s %s. Looking for the spans at fault.", batch.path, crash)
            _TRIAL_CRASHES.inc()
            self._trial_for_all_until = time.monotonic() + _TRIAL_FOR_ALL_SECONDS
        return crash

    def _finish(self, batch: _Batch) -> None:
        """Set aside the batch's bad records, and then delete its segment."""
        if batch.bad_records:
            batch_id = child_batch_id(segment.Name.parse(batch.path).batch_id, "set aside")
            path = self._spool.set_aside.keep(batch_id, batch.bad_records, batch.reason)
            spans = count_spans_in(batch.bad_records)
            logs = sum(record.items for record in batch.bad_records) - spans
            count_spans(SpanStage.SET_ASIDE, spans)
            what = f"Spans and {logs:,} log records" if logs else "Spans"
            why = "loading them kills the process" if batch.crashes_process else "they cannot be loaded"
            self._report(Loss(path.name, f"{what} were set aside because {why}.", spans))
            batch.bad_records = []
        self._spool.release(batch.path)

    def _report(self, loss: Loss) -> None:
        self._losses.append(loss)
        spans = "unknown" if loss.spans is None else f"{loss.spans:,}"
        folder = self._spool.set_aside.directory
        _LOG.error("%s Spans not loaded: %s. File: %s. See %s.", loss.problem, spans, loss.file, folder)


def _split_failed(batch: _Batch, part: Part, splits: int) -> list[Part]:
    """Return the halves of a failed part, or [] if it cannot be split or the batch has no splits left."""
    if len(part.records) == 1:
        if batch.splits >= _MAX_SPLITS_WITHIN_REQUESTS:
            return []
        batch.splits += splits
    return part.halves()


def _split_or_set_aside(batch: _Batch, part: Part) -> list[Part]:
    """Split a failed part, or else mark it as bad. Call this inside `except`, to save the traceback."""
    halves = _split_failed(batch, part, 1)
    if not halves:
        batch.bad_records += part.records
        batch.reason = batch.reason or traceback.format_exc()
    return halves
