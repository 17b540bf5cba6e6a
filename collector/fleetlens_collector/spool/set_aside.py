"""The `set-aside` folder, for acknowledged requests that cannot be loaded.

An operator can queue a `.spool` file again by moving it up into the spool's own folder.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fleetlens_collector.record import Record, count_spans_in
from fleetlens_collector.spool import disk, segment

FOLDER = "set-aside"


class SetAside:
    """Writes to the folder and tracks its size, which counts towards `spool.max_bytes`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._measured_mtime: int | None = None
        self.size = 0

    def keep(self, batch_id: str, records: Sequence[Record], reason: str) -> Path:
        """Save the records as a segment, with the reason in a `.txt` file beside it."""
        encoder = segment.Encoder(batch_id)
        data = encoder.header + encoder.encode(records)
        self._write(f"{batch_id}.txt", reason.encode(errors="replace"))
        return self._write(str(segment.Name(batch_id, len(data), count_spans_in(records))), data)

    def keep_damaged(self, batch_id: str, data: bytes) -> Path:
        """Save a copy of a damaged segment."""
        return self._write(f"{batch_id}.damaged", data)

    def move_in(self, path: Path) -> None:
        disk.make_directory(self.directory)
        path.rename(self.directory / path.name)
        self._measured_mtime = None

    def measure(self) -> None:
        """Update `size`, since an operator may have moved or deleted files."""
        try:
            changed_at = self.directory.stat().st_mtime_ns
        except FileNotFoundError:
            self.size = 0
            return
        if changed_at != self._measured_mtime:
            with suppress(FileNotFoundError):  # a file was just moved; the next call measures again
                self.size = sum(path.stat().st_size for path in self.directory.iterdir())
                self._measured_mtime = changed_at

    def _write(self, name: str, data: bytes) -> Path:
        path = self.directory / name
        disk.make_directory(self.directory)
        disk.write_file(path, data)
        self.size += len(data)
        self._measured_mtime = None
        return path


@dataclass(frozen=True)
class Loss:
    """Acknowledged data that did not reach ClickHouse. It is reported in alerts and on the front page."""

    file: str
    """The name of the file in `spool/set-aside`, or of the missing file. No two losses share a name."""
    problem: str
    """One sentence that tells the user what happened."""
    spans: int | None
    """How many spans were not loaded, or None if that is not known."""
