"""The lock that lets only one process use a data directory at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fleetlens_core.errors import FleetlensError


@contextmanager
def locked(data_dir: Path) -> Iterator[None]:
    """Lock the directory. The kernel holds the lock, so it is released even if the process is killed."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(data_dir / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise FleetlensError(
            f"Cannot use the data directory {data_dir}: {error.strerror}. Choose another with --data-dir."
        ) from error
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FleetlensError(
                f"The data directory {data_dir} is in use by another Fleetlens process."
                " Stop that process, or choose another directory with --data-dir."
            ) from None
        yield
    finally:
        os.close(lock)
