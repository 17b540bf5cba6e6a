"""Writes that survive a power cut."""

import errno
import os
from pathlib import Path

UNREADABLE = (errno.EIO, errno.EBADMSG, errno.EISDIR)
"""Read errors that mean damage to one file, such as a bad sector."""

# An embedded store shares the disk. If the spool took the last byte, it could never be emptied.
_RESERVE_SHARE = 0.1
_LARGEST_RESERVE = 256 * 2**20


def room(directory: Path) -> int:
    """Bytes that the spool may still take from the disk."""
    disk = os.statvfs(directory)
    reserve = min(_LARGEST_RESERVE, int(disk.f_blocks * disk.f_frsize * _RESERVE_SHARE))
    return disk.f_bavail * disk.f_frsize - reserve


def make_directory(directory: Path) -> None:
    """Only the owner may look inside: requests are spooled before they are redacted."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    sync_directory(directory.parent)


def create(path: Path) -> int:
    """A descriptor whose writes are on disk when they return."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_DSYNC, 0o600)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def write_file(path: Path, data: bytes) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    descriptor = create(partial)
    try:
        write_all(descriptor, data)
    finally:
        os.close(descriptor)
    partial.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
