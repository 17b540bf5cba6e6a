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
_CHECK_SECONDS = 1

T = TypeVar("T")


class WatchedFiles(Generic[T]):
    """Looks at the files when the value is asked for, at most once a second.

    `load` is given the value in use, or None at first. It raises FleetlensError for files that cannot be
    used. At first that error reaches the caller; later it is logged, and the value stays as it was.
    """

    def __init__(self, paths: Sequence[Path], load: Callable[[T | None], T]) -> None:
        self._paths = paths
        self._load = load
        self._lock = threading.Lock()
        self._tried = self._seen = self._read()
        self._value = load(None)
        self._checked_at = time.monotonic()

    def current(self) -> T:
        if self._paths and time.monotonic() - self._checked_at >= _CHECK_SECONDS:
            with self._lock:
                if time.monotonic() - self._checked_at >= _CHECK_SECONDS:
                    self._check()
                    self._checked_at = time.monotonic()
        return self._value

    def _check(self) -> None:
        # Bytes are compared, because a mounted Secret changes by swapping a link.
        content, previous = self._read(), self._seen
        self._seen = content
        if content == self._tried or not (content == previous or self._at_rest()):
            return
        name = str(self._paths[0])
        try:
            value = self._load(self._value)
        except FleetlensError as error:
            self._tried = content
            _FAILED.labels(name).set(1)
            _LOG.error("Keeping what was loaded earlier from %s. %s", name, error)
            return
        if self._read() == content:  # otherwise a write began during the load
            self._tried, self._value = content, value
            _FAILED.labels(name).set(0)
            _LOG.info("Loaded %s again", name)

    def _at_rest(self) -> bool:
        """Return False if a file may be half written."""
        try:
            return all(time.time() - path.stat().st_mtime >= _CHECK_SECONDS for path in self._paths)
        except OSError:
            return False

    def _read(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() if path.is_file() else b"" for path in self._paths]
        except OSError:
            return None
