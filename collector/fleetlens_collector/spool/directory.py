"""The spool's directory: one open segment that is written to, and sealed segments that wait to be loaded.

A segment is one batch, and its file name holds the batch id. A sealed segment never changes, so loading it
again gives the same id and the same records. A restart seals the segment that was open.
"""

import fcntl
import os
import threading
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fleetlens_collector.record import Record, count_spans_in
from fleetlens_collector.spool import disk, segment
from fleetlens_collector.spool.set_aside import FOLDER, SetAside
from fleetlens_core.batch_ids import new_batch_id
from fleetlens_core.clock import Clock
from fleetlens_core.errors import FleetlensError

# A segment is sealed when it reaches either limit. Decoding a batch takes several times its size in memory,
# and a larger batch would not be cheaper per span.
SEGMENT_BYTES = 16 * 2**20
SEGMENT_ITEMS = 20_000

# The size of the file with this suffix counts the crashes that happened while its segment was loaded.
_CRASHES_SUFFIX = ".deaths"


class SpoolFullError(FleetlensError):
    """The records were not written. A later attempt may succeed."""


@dataclass
class _OpenSegment:
    path: Path
    descriptor: int
    opened_at: int
    encoder: segment.Encoder
    size: int = 0
    items: int = 0
    spans: int = 0


class Spool:
    """The segments on disk. One thread may write while another thread loads."""

    def __init__(self, directory: Path, max_bytes: int, clock: Clock) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._directory_lock: int | None = None
        self._open: _OpenSegment | None = None
        # The size and the write time of each sealed segment, oldest first.
        self._sealed: dict[Path, tuple[int, int]] = {}
        self._disk_free = 0
        self.size = 0
        """The number of bytes that wait to be loaded."""
        self.set_aside = SetAside(directory / FOLDER)

    def open(self) -> None:
        """Lock the directory against other processes, and find the segments that are already there."""
        try:
            disk.make_directory(self._directory)
            self._directory_lock = os.open(self._directory, os.O_RDONLY)
            fcntl.flock(self._directory_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._recover()
            self._find_segments()
        except BlockingIOError:
            message = f"Another process uses {self._directory}. Stop it, or choose another --data-dir."
            raise FleetlensError(message) from None
        except OSError as error:
            message = f"Cannot use {self._directory}: {error.strerror}. Choose a writable --data-dir."
            raise FleetlensError(message) from error

    def close(self) -> None:
        self.seal()
        if self._directory_lock is not None:
            os.close(self._directory_lock)
            self._directory_lock = None

    def write(self, records: Sequence[Record]) -> None:
        """Write the records to disk with one sync, or raise `SpoolFullError`."""
        needed = segment.encoded_size(records)
        with self._lock:
            if needed > self._free_bytes():
                raise SpoolFullError(
                    f"The spool is full (spool.max_bytes is {self._max_bytes:,}). Is ClickHouse keeping up?"
                )
            try:
                self._append(records, needed)
            except OSError as error:
                self._abandon_write()
                raise SpoolFullError(f"The spool cannot be written: {error.strerror}.") from error

    def has_room(self) -> bool:
        """Return True if over 1% of `spool.max_bytes` is free and the disk is not full."""
        try:
            return self._free_bytes() > self._max_bytes // 100 and disk.free_bytes(self._directory) > 0
        except OSError:
            return False

    def seal(self) -> None:
        with self._lock:
            self._seal()

    def next_segment(self, skip: Container[Path] = ()) -> Path | None:
        """Return the oldest segment that is not in `skip`, or None.

        The open segment is sealed only if no other segment waits. A backlog then consists of full batches,
        which are the cheapest to load per span.
        """
        with self._lock:
            if all(path in skip for path in self._sealed):
                self._seal()
                self._find_segments()
            return next((path for path in self._sealed if path not in skip), None)

    @property
    def has_sealed(self) -> bool:
        return bool(self._sealed)

    def release(self, path: Path) -> None:
        """Delete a loaded segment. No sync is needed: if a power cut restores it, it is loaded again."""
        _set_crashes(path, 0)
        path.unlink(missing_ok=True)
        with self._lock:
            self.size -= self._sealed.pop(path, (0, 0))[0]
            self.set_aside.measure()  # the job may have added to it from another process

    def oldest_age(self) -> int:
        """Return how long the oldest segment has waited, in nanoseconds."""
        with self._lock:
            now = self._clock.now()
            opened_at = self._open.opened_at if self._open else now
            return max(0, now - next((at for _, at in self._sealed.values()), opened_at))

    def _free_bytes(self) -> int:
        return self._max_bytes - self.size - self.set_aside.size

    def _append(self, records: Sequence[Record], needed: int) -> None:
        if self._open is None or needed > self._disk_free:
            self._disk_free = disk.free_bytes(self._directory)
        if needed > self._disk_free:
            raise SpoolFullError("The disk that holds the spool is full.")
        current = self._open or self._open_segment()
        self._write(current, current.encoder.encode(records))
        current.items += sum(record.items for record in records)
        current.spans += count_spans_in(records)
        if current.size >= SEGMENT_BYTES or current.items >= SEGMENT_ITEMS:
            self._seal()

    def _open_segment(self) -> _OpenSegment:
        now = self._clock.now()
        name = segment.Name(new_batch_id(now), is_open=True)
        path = self._directory / str(name)
        self._open = current = _OpenSegment(path, disk.create(path), now, segment.Encoder(name.batch_id))
        # Sync the header before any record, so that a crash cannot leave records without a header.
        self._write(current, current.encoder.header)
        disk.sync_directory(self._directory)
        return current

    def _write(self, current: _OpenSegment, data: bytes) -> None:
        disk.write_all(current.descriptor, data)
        current.size += len(data)
        self.size += len(data)
        self._disk_free -= len(data)

    def _abandon_write(self) -> None:
        """Remove a failed write and seal the segment, so that no record follows the broken bytes.

        If the file cannot be truncated, the reader skips those bytes.
        """
        if current := self._open:
            with suppress(OSError):
                os.ftruncate(current.descriptor, current.size)
            self._seal()

    def _seal(self) -> None:
        current, self._open = self._open, None
        if current is None:
            return
        with suppress(OSError):
            os.close(current.descriptor)
            if current.size <= segment.HEADER_BYTES:
                current.path.unlink()
                self.size -= current.size
                return
        path = _rename_as_sealed(current.path, current.size, current.spans)
        self._sealed[path] = (current.size, current.opened_at)

    def _recover(self) -> None:
        """Check the file versions, and seal the segment that a crash left open."""
        for path in sorted(self._directory.glob(f"*{segment.SUFFIX}")):
            try:
                segment.check_version(path)
                _seal_if_open(path)
            except OSError as error:
                if error.errno not in disk.DAMAGE_ERRNOS:
                    raise
        for path in self._directory.glob(f"*{_CRASHES_SUFFIX}"):
            if not path.with_suffix(segment.SUFFIX).exists():
                path.unlink()

    def _find_segments(self) -> None:
        """Add the segments that an earlier process left or an operator put back. None may be open."""
        for path in sorted(self._directory.glob(f"*{segment.SUFFIX}")):
            if path not in self._sealed:
                status = path.stat()
                self._sealed[path] = (status.st_size, status.st_mtime_ns)
                self.size += status.st_size
        self.set_aside.measure()


def _seal_if_open(path: Path) -> None:
    """Seal an open segment without its incomplete last write. Leave a damaged one for the job to report."""
    if (name := segment.Name.parse(path)).is_open:
        contents = segment.decode(path.read_bytes(), name)
        if contents.damaged:
            return
        if records := contents.records:
            _rename_as_sealed(path, segment.encoded_size(records), count_spans_in(records))
        else:
            path.unlink()


def _rename_as_sealed(path: Path, size: int, spans: int) -> Path:
    """Put the size in the file's name. This may fail or be lost: the file also loads under its old name."""
    try:
        return path.rename(path.with_name(str(segment.Name(segment.Name.parse(path).batch_id, size, spans))))
    except OSError:
        return path


def count_crashes(segment_path: Path) -> int:
    """Return how many times the process died while it was loading this segment."""
    try:
        return segment_path.with_suffix(_CRASHES_SUFFIX).stat().st_size
    except OSError:
        return 0


@contextmanager
def counting_crashes(segment_path: Path) -> Iterator[None]:
    """Raise the segment's crash count during a load, and lower it after, so only a crash leaves it raised.

    The count is not synced, because a power cut is not the batch's fault. A failure to write the count never
    stops a load.
    """
    crashes = count_crashes(segment_path)
    _set_crashes(segment_path, crashes + 1)
    try:
        yield
    finally:
        _set_crashes(segment_path, crashes)


def _set_crashes(segment_path: Path, crashes: int) -> None:
    path = segment_path.with_suffix(_CRASHES_SUFFIX)
    with suppress(OSError):
        if crashes:
            path.touch(0o600)
            os.truncate(path, crashes)
        else:
            path.unlink()
