"""Where requests go that cannot be loaded. Moving a `.spool` file up one folder queues it again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fleetlens_collector.record import Record, count_of_spans
from fleetlens_collector.spool import disk, segment


class SetAside:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._measured_at: int | None = None
        self.size = 0

    def keep(self, batch_id: str, records: Sequence[Record], reason: str) -> Path:
        encoder = segment.Encoder(batch_id)
        data = encoder.header + encoder.encode(records)
        self._write(f"{batch_id}.txt", reason.encode(errors="replace"))
        return self._write(str(segment.Name(batch_id, len(data), count_of_spans(records))), data)

    def keep_damaged(self, batch_id: str, data: bytes) -> Path:
        return self._write(f"{batch_id}.damaged", data)

    def move_in(self, path: Path) -> None:
        disk.make_directory(self.directory)
        path.rename(self.directory / path.name)
        self._measured_at = None

    def measure(self) -> None:
        """Notice files that an operator has moved or deleted."""
        try:
            changed_at = self.directory.stat().st_mtime_ns
        except FileNotFoundError:
            self.size = 0
            return
        if changed_at != self._measured_at:
            with suppress(FileNotFoundError):  # files are being moved: the next call tries again
                self.size = sum(path.stat().st_size for path in self.directory.iterdir())
                self._measured_at = changed_at

    def _write(self, name: str, data: bytes) -> Path:
        path = self.directory / name
        disk.make_directory(self.directory)
        disk.write_file(path, data)
        self.size += len(data)
        self._measured_at = None
        return path
