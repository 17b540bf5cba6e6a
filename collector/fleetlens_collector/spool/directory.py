"""The spool's directory: one open segment that takes writes, and sealed ones that wait to be loaded.

A segment is one batch, and is named by its id. A sealed segment never changes, so a replay has
the same id and the same records. After a restart every segment is sealed.
"""

import fcntl
import os
import threading
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fleetlens_collector.record import Record, count_of_spans
from fleetlens_collector.spool import deaths, disk, segment
from fleetlens_collector.spool.set_aside import SetAside
from fleetlens_core.clock import Clock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.store.feeds import new_batch_id

# A batch is decoded in memory at several times its size. Larger ones are no cheaper per span.
SEGMENT_BYTES = 16 * 2**20
SEGMENT_ITEMS = 20_000


class SpoolFullError(FleetlensError):
    """Nothing was written. It may work later."""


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
    """Safe for one thread that writes and one that loads."""

    def __init__(self, directory: Path, max_bytes: int, clock: Clock) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._clock = clock
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._open: _OpenSegment | None = None
        self._sealed: dict[Path, tuple[int, int]] = {}  # oldest first: size, and when it was written
        self._disk_room = 0
        self.size = 0
        """Bytes waiting to be loaded."""
        self.set_aside = SetAside(directory / "set-aside")

    def open(self) -> None:
        try:
            disk.make_directory(self._directory)
            self._owner = os.open(self._directory, os.O_RDONLY)
            fcntl.flock(self._owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
        if self._owner is not None:
            os.close(self._owner)
            self._owner = None

    def write(self, records: Sequence[Record]) -> None:
        """All the records are on disk on return, for one sync. Raises `SpoolFullError`."""
        needed = segment.encoded_size(records)
        with self._lock:
            if needed > self._room():
                raise SpoolFullError(
                    f"The spool is full (spool.max_bytes is {self._max_bytes:,}). Is ClickHouse keeping up?"
                )
            try:
                self._append(records, needed)
            except OSError as error:
                self._abandon_write()
                raise SpoolFullError(f"The spool cannot be written: {error.strerror}.") from error

    def has_room(self) -> bool:
        """Whether a hundredth of the spool is free, and the disk is not full."""
        try:
            return self._room() > self._max_bytes // 100 and disk.room(self._directory) > 0
        except OSError:
            return False

    def seal(self) -> None:
        with self._lock:
            self._seal()

    def next_segment(self, but: Container[Path] = ()) -> Path | None:
        """The oldest segment. The open one is sealed only when no other waits, so a backlog is made of
        full batches, which load at the least cost per span."""
        with self._lock:
            if all(path in but for path in self._sealed):
                self._seal()
                self._find_segments()
            return next((path for path in self._sealed if path not in but), None)

    @property
    def has_sealed(self) -> bool:
        return bool(self._sealed)

    def release(self, path: Path) -> None:
        """Not synced: a segment that comes back after a power cut is only loaded again."""
        deaths.set_deaths(path, 0)
        path.unlink(missing_ok=True)
        with self._lock:
            self.size -= self._sealed.pop(path)[0]

    def oldest_age(self) -> int:
        with self._lock:
            now = self._clock.now()
            opened_at = self._open.opened_at if self._open else now
            return max(0, now - next((at for _, at in self._sealed.values()), opened_at))

    def _room(self) -> int:
        return self._max_bytes - self.size - self.set_aside.size

    def _append(self, records: Sequence[Record], needed: int) -> None:
        if self._open is None or needed > self._disk_room:
            self._disk_room = disk.room(self._directory)
        if needed > self._disk_room:
            raise SpoolFullError("The disk that holds the spool is full.")
        current = self._open or self._begin()
        self._write(current, current.encoder.encode(records))
        current.items += sum(record.items for record in records)
        current.spans += count_of_spans(records)
        if current.size >= SEGMENT_BYTES or current.items >= SEGMENT_ITEMS:
            self._seal()

    def _begin(self) -> _OpenSegment:
        now = self._clock.now()
        name = segment.Name(new_batch_id(now), is_open=True)
        path = self._directory / str(name)
        self._open = current = _OpenSegment(path, disk.create(path), now, segment.Encoder(name.batch_id))
        # The header is synced alone, so that no crash can leave a longer file without one.
        self._write(current, current.encoder.header)
        disk.sync_directory(self._directory)
        return current

    def _write(self, current: _OpenSegment, data: bytes) -> None:
        disk.write_all(current.descriptor, data)
        current.size += len(data)
        self.size += len(data)
        self._disk_room -= len(data)

    def _abandon_write(self) -> None:
        """Nothing may follow a failed write in its file. If the cut fails too, reading skips the tail."""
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
        """Seal the segment that a crash left open, without its torn tail. The job reports a damaged one."""
        for path in sorted(self._directory.glob(f"*{segment.SUFFIX}")):
            try:
                segment.check_version(path)
                _seal_if_open(path)
            except OSError as error:
                if error.errno not in disk.UNREADABLE:
                    raise
        for path in self._directory.glob(f"*{deaths.SUFFIX}"):
            if not path.with_suffix(segment.SUFFIX).exists():
                path.unlink()

    def _find_segments(self) -> None:
        """Those left by an earlier process, or put back by an operator. No segment is open."""
        for path in sorted(self._directory.glob(f"*{segment.SUFFIX}")):
            if path not in self._sealed:
                status = path.stat()
                self._sealed[path] = (status.st_size, status.st_mtime_ns)
                self.size += status.st_size
        self.set_aside.measure()


def _seal_if_open(path: Path) -> None:
    if (name := segment.Name.of(path)).is_open:
        contents = segment.decode(path.read_bytes(), name)
        if contents.damaged:
            return
        if records := contents.records:
            _rename_as_sealed(path, segment.encoded_size(records), count_of_spans(records))
        else:
            path.unlink()


def _rename_as_sealed(path: Path, size: int, spans: int) -> Path:
    """Not synced, and allowed to fail: under its open name the file loads just as well."""
    try:
        return path.rename(path.with_name(str(segment.Name(segment.Name.of(path).batch_id, size, spans))))
    except OSError:
        return path
