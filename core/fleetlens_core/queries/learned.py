"""The `learned` table: small values that one job works out and other jobs read, by topic and key."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from fleetlens_core.clock import SECOND
from fleetlens_core.model import Row
from fleetlens_core.model.learned import Learned
from fleetlens_core.store import Store

T = TypeVar("T")

_REFRESH_EVERY = 30 * SECOND
_MAX_ENTRIES = 100_000


class _Entry(Row, kw_only=True):
    topic: str
    key: str
    value: str


def learn(store: Store, topic: str, values: Mapping[str, Any]) -> None:
    """Store small values that msgspec can encode. Each replaces the earlier value of its topic and key."""
    encode = msgspec.json.encode
    store.insert("learned", [_Entry(topic=topic, key=k, value=encode(v).decode()) for k, v in values.items()])


def refresh_learned(store: Store, learned: Learned) -> None:
    """Load the table into the snapshot, unless that was done in the last 30 seconds."""
    now = store.clock.now()
    if learned.loaded_at is not None and now - learned.loaded_at < _REFRESH_EVERY:
        return
    entries = store.select(_Entry, f"FROM learned FINAL ORDER BY inserted_at DESC LIMIT {_MAX_ENTRIES}")
    learned.load({(entry.topic, entry.key): entry.value.encode() for entry in entries}, now)


def read_learned(store: Store) -> Learned:
    """Return a new snapshot of the table."""
    learned = Learned()
    refresh_learned(store, learned)
    return learned


def learned_in_topic(store: Store, topic: str, value_type: type[T], limit: int) -> dict[str, T]:
    """Return a topic's values by key."""
    rows = store.rows(
        "SELECT key, value FROM learned FINAL WHERE topic = {topic:String} LIMIT {limit:UInt32}",
        {"topic": topic, "limit": limit},
    )
    return {key: msgspec.json.decode(value, type=value_type) for key, value in rows}


def learned_value(store: Store, topic: str, key: str, value_type: type[T]) -> T | None:
    text = store.scalar(
        "SELECT value FROM learned FINAL WHERE topic = {topic:String} AND key = {key:String}",
        {"topic": topic, "key": key},
    )
    return msgspec.json.decode(text, type=value_type) if text else None
