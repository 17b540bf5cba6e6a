"""A value that is loaded from files, and loaded again when they change."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from prometheus_client import Gauge

from fleetlens_core.errors import FleetlensError

_LOG = logging.getLogger(__name__)
_FAILED = Gauge(
    "fleetlens_credentials_reload_failed", "1 while a token or certificate file cannot be used.", ["file"]
)

CHECK_SECONDS = 1
"""The time between checks, and how long a file must be unchanged before it is loaded."""

T = TypeVar("T")


class WatchedFiles(Generic[T]):
    """Checks the files for changes when the value is requested, at most once a second.

    `load` receives the current value, or None on the first call. It must raise FleetlensError if the files
    cannot be used. On the first call that error reaches the caller. Later it is only logged, and the previous
    value stays in use.
    """

    def __init__(self, paths: Sequence[Path], load: Callable[[T | None], T]) -> None:
        self._paths = paths
        self._load = load
        self._lock = threading.Lock()
        self._last_tried = self._last_seen = self._read()
        self._value = load(None)
        self._checked_at = time.monotonic()

    def current(self) -> T:
        if self._paths and time.monotonic() - self._checked_at >= CHECK_SECONDS:
            with self._lock:
                if time.monotonic() - self._checked_at >= CHECK_SECONDS:
                    self._check()
                    self._checked_at = time.monotonic()
        return self._value

    def _check(self) -> None:
        # Compare contents and not times, because Kubernetes updates a mounted Secret by swapping a symlink.
        content, previous = self._read(), self._last_seen
        self._last_seen = content
        if content == self._last_tried or not (content == previous or self._writes_have_finished()):
            return
        name = str(self._paths[0])
        try:
            value = self._load(self._value)
        except FleetlensError as error:
            self._last_tried = content
            _FAILED.labels(name).set(1)
            _LOG.error("Cannot reload %s, so its earlier contents stay in use. %s", name, error)
            return
        if self._read() == content:  # otherwise a write began during the load
            self._last_tried, self._value = content, value
            _FAILED.labels(name).set(0)
            _LOG.info("Reloaded %s", name)

    def _writes_have_finished(self) -> bool:
        """Return False if a file changed so recently that it may be only half written."""
        try:
            return all(time.time() - path.stat().st_mtime >= CHECK_SECONDS for path in self._paths)
        except OSError:
            return False

    def _read(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() if path.is_file() else b"" for path in self._paths]
        except OSError:
            return None
