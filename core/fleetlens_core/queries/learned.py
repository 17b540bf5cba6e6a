"""What fleet-wide jobs have learned, for the stages that see only some of the traces."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from fleetlens_core.clock import SECOND
from fleetlens_core.model import Row
from fleetlens_core.store import Store

T = TypeVar("T")

_REFRESH_EVERY = 30 * SECOND
_MOST_ENTRIES = 100_000


class _Entry(Row, kw_only=True):
    topic: str
    key: str
    value: str


def learn(store: Store, topic: str, values: Mapping[str, Any]) -> None:
    """Record small values that msgspec can encode. Each replaces the last under its topic and key."""
    encode = msgspec.json.encode
    store.insert("learned", [_Entry(topic=topic, key=k, value=encode(v).decode()) for k, v in values.items()])


class Learned:
    """A snapshot. Reading it does no I/O, so detectors stay pure."""

    def __init__(self, values: Mapping[tuple[str, str], Any] | None = None) -> None:
        self._texts = {at: msgspec.json.encode(value) for at, value in (values or {}).items()}
        self._decoded: dict[tuple[str, str], Any] = {}
        self._refreshed_at: int | None = None

    def get(self, topic: str, key: str, value_type: type[T]) -> T | None:
        at = topic, key
        if at not in self._texts:
            return None
        if at not in self._decoded:
            self._decoded[at] = msgspec.json.decode(self._texts[at], type=value_type)
        value: T = self._decoded[at]
        return value

    def refresh(self, store: Store) -> None:
        """Read the table again, unless that was done just now."""
        now = store.clock.now()
        if self._refreshed_at is not None and now - self._refreshed_at < _REFRESH_EVERY:
            return
        entries = store.select(_Entry, f"FROM learned FINAL ORDER BY inserted_at DESC LIMIT {_MOST_ENTRIES}")
        self._texts = {(entry.topic, entry.key): entry.value.encode() for entry in entries}
        self._decoded = {}
        self._refreshed_at = now
