"""What jobs keep between ticks, in forms that stay small and quick at thousands of runs a second."""

from collections import deque
from typing import Generic, TypeVar

import msgspec
import polars as pl

from fleetlens_core.clock import MINUTE

T = TypeVar("T")

_ROWS_REMEMBERED_FOR = 2 * MINUTE  # a run's last revisions come within about a minute
_MAX_ROWS = 2_000_000  # 8 bytes each

_MIN_SESSIONS = 20_000
_MAX_SESSIONS = 250_000
_SESSIONS_REMEMBERED_FOR = 15 * MINUTE


class HandledRows:
    """Hashes of the rows that a job has lately handled. Most revisions change none of one job's columns.

    This only saves work. A row may come again after it has been forgotten.
    """

    def __init__(self) -> None:
        self._hashes: deque[tuple[int, pl.Series]] = deque()

    def leave_out(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows that have not been passed to `add`."""
        if rows.is_empty() or not self._hashes:
            return rows
        hashes, handled = rows.hash_rows(), pl.concat([each for _, each in self._hashes], rechunk=True)
        # In this order, the lookup table is built from the few new rows.
        return rows.filter(~hashes.is_in(handled.filter(handled.is_in(hashes.implode())).implode()))

    def add(self, rows: pl.DataFrame, now: int) -> None:
        if not rows.is_empty():
            self._hashes.append((now, rows.hash_rows()))
        while self._hashes and (
            self._hashes[0][0] < now - _ROWS_REMEMBERED_FOR
            or sum(len(each) for _, each in self._hashes) > _MAX_ROWS
        ):
            self._hashes.popleft()


class SessionMemory(Generic[T]):
    """A small value for each recent session, packed into bytes under a hash of the session's key.

    It remembers at least the latest 20,000 sessions, and those of the last 15 minutes up to 250,000. It holds
    at most about twice that, in two generations, of which the older is dropped whole.
    """

    def __init__(self, value_type: type[T]) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(value_type).decode
        self._newer: dict[int, bytes] = {}
        self._older: dict[int, bytes] = {}
        self._newer_since = 0

    def get(self, key: tuple[object, ...]) -> T | None:
        """Return a copy. A change to it must be `put`."""
        hashed = hash(key)
        packed = self._newer.get(hashed) or self._older.get(hashed)
        return self._decode(packed) if packed else None

    def put(self, key: tuple[object, ...], value: T) -> None:
        hashed = hash(key)
        self._older.pop(hashed, None)
        self._newer[hashed] = self._encode(value)

    def trim(self, now: int) -> None:
        """Call this after each batch of runs."""
        is_old = now - self._newer_since >= _SESSIONS_REMEMBERED_FOR
        if len(self._newer) >= (_MIN_SESSIONS if is_old else _MAX_SESSIONS):
            self._older, self._newer, self._newer_since = self._newer, {}, now
