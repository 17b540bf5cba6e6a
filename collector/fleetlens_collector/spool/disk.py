"""File operations that survive a power cut."""

import errno
import os
from pathlib import Path

DAMAGE_ERRNOS = (errno.EIO, errno.EBADMSG, errno.EISDIR)
"""The read errors that mean that one file is damaged, for example by a bad sector."""

# The spool leaves part of the disk free. The embedded store uses the same disk, so with a full disk the spool
# could never be loaded.
_RESERVE_SHARE = 0.1
_MAX_RESERVE_BYTES = 256 * 2**20


def free_bytes(directory: Path) -> int:
    """Return how many more bytes the spool may write to the disk."""
    disk = os.statvfs(directory)
    reserve = min(_MAX_RESERVE_BYTES, int(disk.f_blocks * disk.f_frsize * _RESERVE_SHARE))
    return disk.f_bavail * disk.f_frsize - reserve


def make_directory(directory: Path) -> None:
    """Create a directory that only its owner can read, because spooled requests are not yet redacted."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    sync_directory(directory.parent)


def create(path: Path) -> int:
    """Create a file, and return a descriptor on which every write is synced to disk."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_DSYNC, 0o600)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def write_file(path: Path, data: bytes) -> None:
    """Write a file atomically: it appears complete, or not at all."""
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
