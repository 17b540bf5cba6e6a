"""Where requests go that cannot be loaded. Moving a `.spool` file up one folder queues it again."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fleetlens_collector.record import Record
from fleetlens_collector.spool import disk, segment


class SetAside:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._measured_at: int | None = None
        self.size = 0

    def keep(self, batch_id: str, records: Sequence[Record], reason: str) -> Path:
        encoder = segment.Encoder()
        self._write(f"{batch_id}.txt", reason.encode(errors="replace"))
        return self._write(f"{batch_id}{segment.SUFFIX}", encoder.header + encoder.encode(records))

    def keep_damaged(self, batch_id: str, data: bytes) -> Path:
        return self._write(f"{batch_id}.damaged", data)

    def measure(self) -> None:
        """Notice files that an operator has moved or deleted."""
        try:
            changed_at = self._directory.stat().st_mtime_ns
        except FileNotFoundError:
            self.size = 0
            return
        if changed_at != self._measured_at:
            with suppress(FileNotFoundError):  # files are being moved: the next call tries again
                self.size = sum(path.stat().st_size for path in self._directory.iterdir())
                self._measured_at = changed_at

    def _write(self, name: str, data: bytes) -> Path:
        path = self._directory / name
        disk.make_directory(self._directory)
        disk.write_file(path, data)
        self.size += len(data)
        self._measured_at = None
        return path
