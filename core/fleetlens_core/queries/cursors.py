"""The `cursors` table: how far each reader of a feed has read. `store/feeds.py` explains feeds."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from fleetlens_core.model import Row
from fleetlens_core.store import Store


class Cursor(Row, kw_only=True):
    reader: str
    replicas: int
    replica: int
    position: int
    """The replica has handled the batches that were published up to this time."""


_IN_MEMORY: WeakKeyDictionary[Store, dict[str, int]] = WeakKeyDictionary()
"""The positions of a temporary store's readers. Such a store has one replica, and does not use the table."""


def save_cursor(store: Store, cursor: Cursor) -> None:
    if store.temporary:
        positions = _IN_MEMORY.setdefault(store, {})
        positions[cursor.reader] = max(cursor.position, positions.get(cursor.reader, 0))
    else:
        store.insert("cursors", [cursor])


def read_cursors(store: Store, readers: Sequence[str]) -> list[Cursor]:
    """Return the latest cursor of each replica, for every number of replicas that a reader has run with."""
    if store.temporary:
        rows = [(reader, 1, 0, at) for reader, at in _IN_MEMORY.get(store, {}).items() if reader in readers]
    else:
        rows = store.rows(
            "SELECT reader, replicas, replica, max(position) FROM cursors"
            " WHERE reader IN {readers:Array(String)} GROUP BY reader, replicas, replica",
            {"readers": list(readers)},
        )
    return [
        Cursor(reader=reader, replicas=replicas, replica=replica, position=position)
        for reader, replicas, replica, position in rows
    ]
